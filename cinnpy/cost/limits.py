"""The roofline limits of this machine, peak arithmetic rate and memory bandwidth, measured by microbenchmarks."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np

from cinnpy.backends.runtime.thread_count import get_num_threads
from cinnpy.compiler import build
from cinnpy.ir.support.locks import critical_section
from cinnpy.language.lowering import lower
from cinnpy.language.reductions import reduce_axis, reduce_sum
from cinnpy.language.stages import compute
from cinnpy.language.tensor import placeholder
from cinnpy.language.value import Var
from cinnpy.schedule import Schedule

_ACCUMULATORS = 10  # independent accumulators, enough to hide the latency of a multiply-add
_CPU_STEPS, _GPU_STEPS = 1_000_000, 4096
_GPU_BLOCKS, _GPU_THREADS = 4096, 256
_MIN_BYTES, _MAX_BYTES = 1 << 20, 1 << 28


@cache
def peak_flops(threads: int, dtype: str = "float32") -> float:
    """The CPU's peak FLOP/s, on data in registers and L1. A multiply-add counts as two operations."""
    with critical_section():
        from cinnpy.backends.llvm.machine import Machine

    width = _ACCUMULATORS * Machine.host().vector_bits // (8 * np.dtype(dtype).itemsize)
    s = _repeated_sums(threads, width, _CPU_STEPS, dtype, "cpu")
    _rows_in_parallel(s)
    return 2 * threads * width * _CPU_STEPS / build(s).benchmark(np.ones((threads, width), dtype), 0.5)


@cache
def gpu_peak_flops(dtype: str = "float32") -> float:
    rows = _GPU_BLOCKS * _GPU_THREADS
    s = _repeated_sums(rows, _ACCUMULATORS, _GPU_STEPS, dtype, "cuda")
    row, column, step = s.get_loops("Y")
    s.reorder([step, column])
    s.unroll(column)
    s.unroll(s.split(step, [-1, 16])[1])
    _bind(s, row)
    return 2 * rows * _ACCUMULATORS * _GPU_STEPS / build(s).benchmark(np.ones((rows, _ACCUMULATORS), dtype), 0.5)


def streaming(read_bytes: int, written_bytes: int) -> Callable[[], Any]:
    """A memory-bound CPU call that reads about `read_bytes` sequentially and writes about `written_bytes` of sums."""
    width = 32
    rows = max(written_bytes // (4 * width), 2 * get_num_threads())
    depth = max(round(read_bytes / (4 * width * rows)), 1)
    x, r = placeholder((rows, depth, width), name="X"), reduce_axis(depth)
    s = Schedule(lower("stream", [x, compute((rows, width), lambda i, j: reduce_sum(x[i, r, j], r), name="Y")]))
    _rows_in_parallel(s)
    return partial(build(s), np.ones((rows, depth, width), np.float32))


def bandwidth(footprint: float, on_gpu: bool) -> float:
    """Bytes per second for a working set of about `footprint` bytes, which decides the cache level measured."""
    size = min(max(1 << max(int(footprint).bit_length() - 1, 0), _MIN_BYTES), _MAX_BYTES)
    return _gpu_bandwidth(size) if on_gpu else _cpu_bandwidth(size, get_num_threads())


@cache
def _cpu_bandwidth(size: int, threads: int) -> float:
    """The higher of the read-only bandwidth and the copy bandwidth."""
    rates = []
    for written in (0, size // 2):
        run: Any = streaming(size - written, written)
        arrays = (*run.args, run())
        rates.append(sum(array.nbytes for array in arrays) / run.func.benchmark(*arrays))
    return float(max(rates))


@cache
def _gpu_bandwidth(size: int) -> float:
    x = placeholder((size // 8,), name="X")
    s = Schedule(lower("stream", [x, compute(x.shape, lambda i: x[i], name="Y")], "cuda"))
    _bind(s, s.vectorize(s.get_loops("Y")[0], 4)[0])
    return size / build(s).benchmark(np.ones(size // 8, np.float32))


def _repeated_sums(rows: int, width: int, steps: int, dtype: str, target: str) -> Schedule:
    x, scale, r = placeholder((rows, width), dtype, name="X"), Var("scale", dtype), reduce_axis(steps)
    y = compute(x.shape, lambda i, j: reduce_sum(x[i, j] * scale, r), name="Y")
    return Schedule(lower("peak", [x, scale, y], target))


def _rows_in_parallel(s: Schedule) -> None:
    row, column, step = s.get_loops("Y")
    s.reorder([step, column])
    s.vectorize(column)
    s.parallel(row)


def _bind(s: Schedule, loop: Any) -> None:
    block, thread = s.split(loop, [-1, _GPU_THREADS])
    s.bind(block, "blockIdx.x")
    s.bind(thread, "threadIdx.x")
