"""The GPU suite: drawn layers and the hand schedules of gpu_kernels.py, beside PyTorch, torch.compile and a copy.

Times come from device events. Each ratio is the peer's time over ours, so above 1 means that cinnpy is faster. PyTorch
runs cuBLAS with TF32 off, cuDNN and its fused attention. The copy moves as many bytes as the kernel has to.
"""

import argparse
import statistics
import sys
import time
from collections import defaultdict
from functools import partial

import gpu_kernels
import torch
from drawn_work import function_of
from gpu_work import KINDS, drawn_layer, module_of

import cinnpy as cn

ROUNDS, REPEATS = 5, 10
TOLERANCES = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2, torch.int32: 0}
MEMORY_BOUND = ("skinny", "norm", "stream", "by hand")
_CHECKED_HEADS = 2  # the reference for attention stores all the scores


def by_hand(rows, width, side):
    """Each kernel's kind, name, schedule, peer, and the shapes and types of its inputs."""
    functional, matrix, vector = torch.nn.functional, (rows, width), (rows * width,)
    cases = [
        ("chain", gpu_kernels.chain, lambda a, b: functional.silu(a * b + 1), [vector, vector]),
        ("sum", gpu_kernels.total, torch.sum, [vector]),
        ("softmax", partial(gpu_kernels.softmax, width), lambda x: torch.softmax(x, -1), [matrix]),
        (
            "layernorm",
            partial(gpu_kernels.layernorm, width),
            lambda x, gain, bias: functional.layer_norm(x, (width,), gain, bias),
            [matrix, (width,), (width,)],
        ),
        ("transpose", gpu_kernels.transpose, lambda x: x.t().contiguous(), [matrix]),
        ("matmul", gpu_kernels.matmul, torch.matmul, [(side, side), (side, side)]),
    ]
    for name, schedule, peer, shapes in cases:
        yield name if name == "matmul" else "by hand", name, schedule, peer, [(x, "float32") for x in shapes]


def drawn(seed, count):
    for case in (drawn_layer(seed, number) for number in range(count)):
        inputs, module = [(x.shape, x.dtype) for x in case.operands], module_of(case, "cuda")
        yield case.kind, str(case), partial(cn.auto_schedule, module), function_of(case.torch), inputs


def random(shape, dtype, device):
    if dtype == "int8":
        return torch.randint(-128, 128, shape, dtype=torch.int8, device=device)
    return (torch.randn(shape, device=device) / 4 + 1 / 64).to(getattr(torch, dtype))


def check(kind, name, result, peer, inputs):
    if kind == "attention":
        result, *inputs = (x[:1, :_CHECKED_HEADS] for x in (result, *inputs))
    exact = peer(*[x.double() if x.is_floating_point() else x for x in inputs])
    exact = exact.to(result.dtype).double() if exact.ndim == 0 else exact.double()  # a whole sum may overflow a half
    error = torch.where(result == exact, 0, result.double() - exact).abs().max() / exact.abs().max()
    if not error.item() <= TOLERANCES[result.dtype]:
        sys.exit(f"{name} is wrong: its error is {error.item():.2g} of its largest value.")


def milliseconds(run):
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    run()  # keeps the GPU busy while the rest is queued
    start.record()
    for _ in range(REPEATS):
        run()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / REPEATS


def measure(kind, name, schedule, peer, described):
    """The median time of each contender. All allocate their output."""
    inputs = [random(*each, "cuda") for each in described]
    torch.compiler.reset()
    kernel, compiled = cn.build(schedule()), torch.compile(peer)
    result = torch.from_dlpack(kernel(*inputs))
    check(kind, name, result, peer, inputs)
    contenders = {
        "cinnpy": lambda: kernel(*inputs, torch.empty_like(result)),
        "PyTorch": lambda: peer(*inputs),
        "torch.compile": lambda: compiled(*inputs),
    }
    if kind in MEMORY_BOUND:
        size = sum(x.nbytes for x in (*inputs, result)) // 2
        contenders["copy"] = torch.randint(256, (size,), dtype=torch.uint8, device="cuda").clone
    for run in contenders.values():
        run()
    rounds = [{label: milliseconds(run) for label, run in contenders.items()} for _ in range(ROUNDS)]
    return {label: statistics.median(times[label] for times in rounds) for label in contenders}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=5 * len(KINDS), help="of drawn layers")
    parser.add_argument("--seconds", type=float, default=520, help="after which no case is started")
    parser.add_argument("--rows", type=int, default=65536)
    parser.add_argument("--width", type=int, default=4096)
    parser.add_argument("--side", type=int, default=4096, help="of the hand-scheduled matmul")
    parser.add_argument("only", nargs="*", help=f"kinds of work: {', '.join(KINDS)} or 'by hand'")
    options, start = parser.parse_args(), time.monotonic()
    if not torch.cuda.is_available():
        print("There is no GPU here that PyTorch can use, so nothing was run or timed. `make gpu-report` needs none.")
        return
    suite = [*drawn(options.seed, options.count), *by_hand(options.rows, options.width, options.side)]
    suite = [case for case in suite if not options.only or case[0] in options.only]
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    torch.manual_seed(options.seed)
    print(torch.cuda.get_device_name())
    ratios = defaultdict(list)
    for number, (kind, name, *case) in enumerate(suite):
        if time.monotonic() - start > options.seconds:
            print(f"The time is up, so {len(suite) - number} cases were not run.")
            break
        times = measure(kind, name, *case)
        ours = times.pop("cinnpy")
        print(f"{ours:8.3f} ms  {'  '.join(f'{x} {t / ours:.2f}x' for x, t in times.items())}  {name}", flush=True)
        for label, theirs in times.items():
            ratios[kind, case[-1][0][1], label].append(theirs / ours)
    for (kind, dtype, label), each in sorted(ratios.items()):
        print(f"{kind:12}{dtype:10}{label:15}mean {statistics.geometric_mean(each):.2f}x, worst {min(each):.2f}x")


if __name__ == "__main__":
    main()
