"""Three pretrained models under torch.compile, beside eager PyTorch and Inductor: `make bench-models`.

Each compiler's cold compile and memory are measured in a process of its own. A third process then races them.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from itertools import accumulate

from harness import ms, race, ratio, table
from run import benchmark_environment

MODELS = ["sentence-transformers/all-MiniLM-L6-v2", "distilbert/distilgpt2", "microsoft/resnet-50"]
COMPILERS = ["cinnpy", "Inductor"]


def _load(name):
    import torch
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    model = transformers.AutoModel.from_pretrained(name).eval()
    if model.main_input_name == "pixel_values":
        return model, {"pixel_values": torch.randn(1, 3, 224, 224)}
    inputs = {"input_ids": torch.randint(1000, 30000, (1, 128)), "attention_mask": torch.ones(1, 128, dtype=torch.long)}
    return model, inputs | {"use_cache": False}


def _peak_bytes(run):
    """The most that PyTorch's allocator holds during a call, beyond what it held before."""
    import torch

    with torch.profiler.profile(profile_memory=True) as profile:
        run()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return max(accumulate(event.nbytes() for event in events if event.name() == "[memory]"))


def _peak_resident(run):
    """The process's peak resident bytes during a call, which also counts what kernels allocate for themselves."""
    import ctypes

    ctypes.CDLL(None).malloc_trim(0)
    with open("/proc/self/clear_refs", "w") as control:
        control.write("5")
    run()
    with open("/proc/self/status") as status:
        return 1024 * next(int(line.split()[1]) for line in status if line.startswith("VmHWM"))


def _compiled(model, compiler, freeze, **options):
    import torch

    if compiler == "Inductor":
        return torch.compile(model, options={"freezing": freeze})
    return torch.compile(model, backend="cinnpy", options={"freeze": freeze, **options})


def cold(name, freeze, compiler):
    model, inputs = _load(name)
    eager = partial(model, **inputs)
    exact, eager_peak, report, options = eager().last_hidden_state, _peak_resident(eager), None, {}
    # Imports are not timed, on either side.
    if compiler == "Inductor":
        import torch._inductor.compile_fx  # noqa: F401
    else:
        from cinnpy.pytorch import Report

        options["report"] = report = Report()
    run = partial(_compiled(model, compiler, freeze, **options), **inputs)
    start = time.perf_counter()
    result = run().last_hidden_state
    seconds, error = time.perf_counter() - start, float((result - exact).norm() / exact.norm())
    if not error < 1e-4:
        raise SystemExit(f"{name} is wrong under {compiler}: its error is {error:.1e} of the norm.")
    found = {"compile": seconds, "error": error, "fallbacks": report and len(report.fallbacks)}
    return found | {"resident": _peak_resident(run) / eager_peak, "tensors": _peak_bytes(run) / _peak_bytes(eager)}


def warm(name, freeze):
    model, inputs = _load(name)
    models = {"eager": model} | {compiler: _compiled(model, compiler, freeze) for compiler in COMPILERS}
    return race({label: partial(each, **inputs) for label, each in models.items()}, rounds=25)


def _measured(name, freeze):
    with tempfile.TemporaryDirectory() as folder:
        settings = {"CINNPY_CACHE_DIR": f"{folder}/cinnpy", "TORCHINDUCTOR_CACHE_DIR": f"{folder}/inductor"}
        # Inductor keeps its precompiled headers in the temporary folder.
        settings |= {"TMPDIR": folder, "TORCHINDUCTOR_FREEZING": str(int(freeze))}

        def in_fresh_process(*task):
            command = [sys.executable, __file__, *["--freeze"] * freeze, "--task", name, *task]
            output = subprocess.run(command, env=benchmark_environment() | settings, stdout=subprocess.PIPE, check=True)
            return json.loads(output.stdout.splitlines()[-1])

        return [*map(in_fresh_process, COMPILERS), in_fresh_process()]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--freeze", action="store_true", help="freeze the weights, on both sides")
    parser.add_argument("--task", nargs="+", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.task:
        import torch

        name, *compiler = arguments.task
        with torch.no_grad():
            print(json.dumps((cold if compiler else warm)(name, arguments.freeze, *compiler)))
        return
    found = {name: _measured(name, arguments.freeze) for name in MODELS}
    title = f"Models on {os.cpu_count()} CPUs, {'frozen' if arguments.freeze else 'not frozen'}"
    row = table(title, "Model", "Eager, ms", "Inductor, ms", "cinnpy, ms", "Ratio", "Error", "Fallbacks")
    for name, (ours, _, x) in found.items():
        times = [ms(x[label]) for label in ("eager", "Inductor", "cinnpy")]
        row(name, *times, ratio(x["Inductor"], x["cinnpy"]), f"{ours['error']:.0e}", ours["fallbacks"])
    mean = statistics.geometric_mean(x["Inductor"] / x["cinnpy"] for _, _, x in found.values())
    row("geometric mean", "", "", "", f"{mean:.2f}", "", "")
    costs = {"compile": "Cold compile, s", "tensors": "Peak tensors", "resident": "Peak resident memory"}
    row = table("Costs: ours / Inductor's, with memory as a multiple of eager's", "Model", *costs.values())
    for name, (ours, theirs, _) in found.items():
        row(name, *[f"{ours[cost]:.3g} / {theirs[cost]:.3g}" for cost in costs])


if __name__ == "__main__":
    main()
