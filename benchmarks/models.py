"""Whole models under torch.compile, beside ONNX Runtime, OpenVINO and Inductor: `make bench-models`.

Each row is measured in a process of its own, with empty caches. Inference is frozen.
"""

import argparse
import copy
import ctypes
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from functools import partial

import model_work
import torch
from harness import check, ms, race, ratio, table
from run import benchmark_environment, describe_machine

import cinnpy as cn
from cinnpy.pytorch import Report
from cinnpy.pytorch.compiling import GraphCompiler

BATCHES = (1, 8)
DECODINGS = (("float32", None), ("bfloat16", None), ("float32", 8), ("float32", 4))
STARTED = ("MiniLM", "ResNet-50", "MobileNetV2", "SmolLM2")


def _compiled(model, **options):
    report = Report()
    return torch.compile(model, backend="cinnpy", dynamic=False, options={"report": report, **options}), report


def _runtimes(model, x):
    os.environ["CI"] = "true"  # OpenVINO then sends no telemetry
    import onnxruntime
    import openvino

    path, threads = f"{tempfile.gettempdir()}/model.onnx", torch.get_num_threads()
    try:  # the runtimes know the older exporter's patterns best
        torch.onnx.export(model, (x,), path, input_names=["x"], dynamo=False)
    except torch.onnx.errors.UnsupportedOperatorError:
        torch.onnx.export(model, (x,), path, input_names=["x"], dynamo=True, verbose=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(path, options)
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads}
    request = openvino.Core().compile_model(path, "CPU", settings).create_infer_request()
    return {
        "ONNX Runtime": lambda: session.run(None, {"x": x.numpy()})[0],
        "OpenVINO": lambda: request.infer([x.numpy()], share_inputs=True, share_outputs=True)[0],
    }


@torch.no_grad()
def infer(name, batch):
    model, x = model_work.load(name, batch)
    (fast, report), exact = _compiled(model, freeze=True), model(x)
    contenders = {"cinnpy": partial(fast, x), **_runtimes(model, x)}
    for label, run in contenders.items():
        check(f"{name} under {label}", run(), exact, 1e-4 if label == "cinnpy" else 1e-3)
    error = float((fast(x) - exact).abs().max() / exact.abs().max())
    return race(contenders, rounds=15 if batch == 1 else 5) | {"error": error, "fallbacks": len(report.fallbacks)}


def _memory_reader(size):
    """The fastest way that we know to read so many bytes: each thread takes four long streams."""
    A, r, stream = cn.placeholder((8, 4, size // 2048, 16), "int32"), cn.reduce_axis(size // 2048), cn.reduce_axis(4)
    S = cn.compute((8, 16), lambda task, lane: cn.reduce_sum(A[task, stream, r, lane], [r, stream], dtype="int32"))
    s = cn.Schedule(cn.lower("read", [A, S]))
    task, lane, step, streams = s.get_loops(S)
    s.reorder([task, step, streams, lane])
    s.parallel(task), s.unroll(streams), s.vectorize(lane)
    return partial(cn.build(s), torch.ones(A.shape, dtype=torch.int32))


@torch.no_grad()
def decode(batch):
    contenders, found = {}, {}
    for dtype, bits in DECODINGS:
        model, label = model_work.load_decoder(dtype), f"{bits}-bit" if bits else dtype
        fast, report = _compiled(model, freeze=True, quantize=bits)
        ours, eager = (model_work.Decoding(model, forward, batch) for forward in (fast, model))
        if label == "float32":
            check("Decoding", ours(), eager())
        size = sum(x.numel() for x in model.parameters()) * (bits / 8 if bits else model.dtype.itemsize)
        found[label] = {"bytes": size, "perplexity": ours.perplexity() if batch == 1 else None}
        found[label] |= {"fallbacks": len(report.fallbacks)}
        contenders[label] = model_work.Decoding(model, fast, batch)
        contenders |= {} if bits else {f"eager {label}": eager}
    size = int(found["float32"]["bytes"])
    return found, race(contenders | {"read": _memory_reader(size)}, rounds=15), size


def train(name):
    model, x, labels = model_work.load_training(name)
    fast, report = _compiled(copy.deepcopy(model))
    models = {"eager": model, "Inductor": torch.compile(copy.deepcopy(model)), "cinnpy": fast}
    steps = {label: model_work.training_step(each, x, labels) for label, each in models.items()}
    losses = {label: [step(), step()] for label, step in steps.items()}
    check(f"Training {name}", losses["cinnpy"], losses["eager"])
    return race(steps, rounds=15) | {"fallbacks": len(report.fallbacks)}


def _resident():
    ctypes.CDLL(None).malloc_trim(0)
    with open("/proc/self/status") as status:
        return 1024 * next(int(line.split()[1]) for line in status if line.startswith("VmRSS"))


@torch.no_grad()
def start(name, compiler):
    """The seconds of a first call, those of them that are ours, and the resident bytes after a few more."""
    is_decoder, ours = name == "SmolLM2", []
    model, x = (model_work.load_decoder("float32"), None) if is_decoder else model_work.load(name, 1)

    def timed(function):
        def run(*args, **keywords):
            begun, result = time.perf_counter(), function(*args, **keywords)
            ours.append(time.perf_counter() - begun)
            return result

        return run

    def compile_graph(*args, original=GraphCompiler.compile, **keywords):
        graph = timed(timed(original)(*args, **keywords))  # its first call packs the weights
        graph._boxed_call = True
        return graph

    GraphCompiler.compile = compile_graph
    fast = _compiled(model, freeze=True)[0] if compiler == "cinnpy" else torch.compile(model, dynamic=False)
    run = model_work.Decoding(model, fast, 1) if is_decoder else partial(fast, x)
    begun, _ = time.perf_counter(), run()
    seconds, share = time.perf_counter() - begun, sum(ours)
    run(), run()
    return seconds, share, _resident()


def _measured(*tasks):
    """Runs each task in a new process. They share their caches."""
    with tempfile.TemporaryDirectory() as folder:
        settings = {"CINNPY_CACHE_DIR": f"{folder}/cinnpy", "TORCHINDUCTOR_CACHE_DIR": f"{folder}/inductor"}
        settings |= {"TMPDIR": folder, "TQDM_DISABLE": "1"}
        for function, *args in tasks:
            command = [sys.executable, __file__, "--task", json.dumps([function.__name__, *args])]
            environment = benchmark_environment() | settings | {"TORCHINDUCTOR_FREEZING": str(int(function is start))}
            output = subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout
            yield json.loads(output.splitlines()[-1])


def inference(names):
    peers, ratios = ("ONNX Runtime", "OpenVINO"), {batch: [] for batch in BATCHES}
    row = table("Inference in float32, ms", "Model", "Batch", "cinnpy", *peers, "Ratio", "Error", "Fallbacks")
    for name in names:
        for batch in BATCHES:
            (x,) = _measured((infer, name, batch))
            ratios[batch].append(min(x[peer] for peer in peers) / x["cinnpy"])
            times = [ms(x[label]) for label in ("cinnpy", *peers)]
            row(name, batch, *times, f"{ratios[batch][-1]:.2f}", f"{x['error']:.0e}", x["fallbacks"])
    for batch, each in ratios.items():
        row("geometric mean", batch, "", "", "", f"{statistics.geometric_mean(each):.2f}", "", "")


def decoding(_):
    columns = "Weights", "Batch", "cinnpy, ms", "Eager, ms", "To float32", "Bandwidth", "Perplexity", "Fallbacks"
    row = table(f"A token of {model_work.DECODER}", *columns)
    for batch in BATCHES:
        ((found, times, size),) = _measured((decode, batch))
        bandwidth = size / times["read"]
        for label, x in found.items():
            seconds, eager = times[label], times.get(f"eager {label}")
            share = f"{x['bytes'] / seconds / bandwidth:.0%} of {bandwidth / 1e9:.1f} GB/s"
            speeds = ms(seconds), ms(eager) if eager else "", ratio(times["float32"], seconds), share
            row(label, batch, *speeds, f"{x['perplexity']:.2f}" if batch == 1 else "", x["fallbacks"])


def training(names):
    row = table("A training step on a batch of 8, ms", "Model", "cinnpy", "Eager", "Inductor", "Ratio", "Fallbacks")
    for name in names:
        (x,) = _measured((train, name))
        times = [ms(x[label]) for label in ("cinnpy", "eager", "Inductor")]
        row(name, *times, ratio(x["Inductor"], x["cinnpy"]), x["fallbacks"])


def starting(names):
    columns = "Cold, s", "Ours of that", "Warm, s", "Ours of that", "Inductor cold, s", "Resident, MB", "Inductor's"
    row = table("The first call", "Model", *columns)
    for name in names:
        cold, warm, theirs = _measured(*[(start, name, compiler) for compiler in ("cinnpy", "cinnpy", "Inductor")])
        seconds = [f"{x:.1f}" for x in (*cold[:2], *warm[:2], theirs[0])]
        row(name, *seconds, f"{cold[2] / 1e6:.0f}", f"{theirs[2] / 1e6:.0f}")


def main():
    sections = {inference: model_work.MODELS, decoding: ["SmolLM2"], training: model_work.TRAINED, starting: STARTED}
    by_name, models = {x.__name__: x for x in sections}, {name for names in sections.values() for name in names}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help=f"any of: {', '.join([*by_name, *sorted(models)])}")
    parser.add_argument("--task", type=json.loads, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.task:
        warnings.simplefilter("ignore")
        print(json.dumps(globals()[arguments.task[0]](*arguments.task[1:])))
        return
    only = set(arguments.only)
    if unknown := only - models - set(by_name):
        parser.error(f"no section or model is named {', '.join(sorted(unknown))}")
    describe_machine()
    for section in [x for name, x in by_name.items() if name in only] or sections:
        if names := [name for name in sections[section] if name in only or only.isdisjoint(models)]:
            section(names)


if __name__ == "__main__":
    main()
