"""Takes a matmul from naive to tuned, one schedule step at a time: `python -m cinnpy.demo [size]`."""

from __future__ import annotations

import argparse
import time
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

import cinnpy as cn
from cinnpy.cost.processor import Processor


def matmul() -> cn.Schedule:
    m, n, k = cn.Var("m"), cn.Var("n"), cn.Var("k")
    a, b = cn.placeholder((m, k), name="A"), cn.placeholder((k, n), name="B")
    r = cn.reduce_axis(k, name="r")
    c = cn.compute((m, n), lambda i, j: cn.reduce_sum(a[i, r] * b[r, j], r), name="C")
    return cn.Schedule(cn.lower("matmul", [a, b, c]))


def steps(s: cn.Schedule) -> Iterator[str]:
    """Schedules `matmul()`, yielding a description after each step."""
    yield "as defined"
    processor = Processor.of(s.module.target)
    rows, width = 6, processor.lanes(4) * processor.registers // 8  # three quarters of the vector registers
    tiles_in_band = max(-(-1024 // (rows * max(processor.threads, 2))), 8)  # an even share for each thread
    i, j, r = s.get_loops("C")
    band, tile_row, row = s.split(i, [-1, tiles_in_band, rows])
    panel, tile_column, column = s.split(j, [-1, 128 // width, width])
    sweep, depth = s.split(r, [-1, 512])
    s.reorder([band, sweep, panel, tile_row, tile_column, depth, row, column])
    yield f"split, reorder: tiles of {rows} x {width}"
    s.vectorize(column)
    yield "vectorize"
    s.unroll(row)
    partial_sums = s.rfactor(sweep)
    s.reverse_compute_at("C", tile_column)
    s.unroll(s.get_loops("C")[-2])
    s.vectorize(s.get_loops("C")[-1])
    yield "unroll, rfactor: sums in registers"
    packed = s.cache_read(partial_sums, "B", "global")
    s.compute_at(packed, panel)
    s.transform_layout(packed, lambda r, j: (j // width, r, j % width))
    s.vectorize(s.get_loops(packed)[-1], width)
    yield "cache_read: pack panels of B"
    rows_of_a = s.cache_read(partial_sums, "A", "global")
    s.compute_at(rows_of_a, sweep)
    s.storage_align(rows_of_a, 0, 32, 16)  # an odd number of cache lines, so that rows do not evict each other
    s.vectorize(s.get_loops(rows_of_a)[-1], width)
    yield "cache_read: pack bands of A"
    s.parallel(band)
    yield f"parallel: {processor.threads} threads"


def _seconds(run: Callable[[], object]) -> float:
    """The median time over half a second of runs. It first pauses until other thread pools have stopped spinning."""
    time.sleep(0.3)
    times: list[float] = []
    end = time.perf_counter() + 0.5
    while not times or time.perf_counter() < end:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return float(np.median(times))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m cinnpy.demo", description=__doc__)
    parser.add_argument("size", nargs="?", type=int, default=1024, help="the side of the matrices")
    size = parser.parse_args().size
    if size < 1:
        parser.error("the size must be at least 1")
    a, b = np.random.default_rng(0).standard_normal((2, size, size), np.float32)
    exact, c = a.astype(np.float64) @ b.astype(np.float64), np.empty((size, size), np.float32)
    numpy_seconds = _seconds(partial(np.matmul, a, b, out=c))
    print(f"A float32 matmul of {size} x {size} x {size}. NumPy: {2 * size**3 / numpy_seconds / 1e9:.1f} GFLOP/s.\n")
    print(f"{'step':<38}{'GFLOP/s':>9}{'x NumPy':>9}{'error':>9}")
    s = matmul()
    for step in steps(s):
        c.fill(np.nan)
        seconds = _seconds(partial(cn.build(s), a, b, c))
        error = np.abs(c - exact).max() / np.abs(exact).max()
        if not error < 1e-4:
            raise SystemExit(f"The result after '{step}' is wrong: its error is {error:.1e}.")
        print(f"{step:<38}{2 * size**3 / seconds / 1e9:9.1f}{numpy_seconds / seconds:9.2f}{error:9.0e}", flush=True)
    print(f"\n{s}")


if __name__ == "__main__":
    main()
