"""Distributes a loop over the threads of a GPU thread block."""

from __future__ import annotations

import math
from collections.abc import Sequence

from cinnpy.auto.context import AxisLoop, ScheduleContext
from cinnpy.ir.nodes.stmt import THREAD_AXES
from cinnpy.schedule.handles import Loop

THREADS = 256
VECTOR_BYTES = 16
BLOCKS_TO_FILL_GPU = 128  # about one for each multiprocessor
_MAX_UNROLLED = 32

Threads = int | Sequence[int]  # along threadIdx.x, and then any other axes


def distribute(ctx: ScheduleContext, loop: AxisLoop, threads: Threads, lanes: int, vectorize: bool) -> Loop:
    """Distributes the loop cyclically, `lanes` consecutive iterations to a thread. Returns the serial outer loop."""
    s, shape = ctx.s, [threads] if isinstance(threads, int) else threads
    serial, *parts = s.split(loop.loop, [-1, *shape[::-1], *[lanes] * (lanes > 1)])
    s.reorder([*parts[: len(shape)], serial])
    for part, axis in zip(parts, THREAD_AXES[: len(shape)][::-1], strict=False):
        s.bind(part, axis)
    if loop.is_fixed and loop.size <= _MAX_UNROLLED * math.prod(shape) * (lanes if vectorize else 1):
        s.unroll(serial)
    for each in parts[len(shape) :]:
        (s.vectorize if vectorize else s.unroll)(each)
    return serial


def bind_terms(ctx: ScheduleContext, name: str, loop: AxisLoop, threads: int) -> None:
    """Shares out a reduction's terms: in turn, or a stretch to each thread where their order matters."""
    reducer = ctx.block(name).reducer
    in_order = reducer is not None and not reducer.commutes
    ctx.s.bind(ctx.s.split(loop.loop, [threads, -1] if in_order else [-1, threads])[not in_order], "threadIdx.x")


def unroll_and_vectorize(ctx: ScheduleContext, name: str, under: Loop) -> None:
    *outer, last = [x.loop for x in ctx.loops(name, ctx.depth_of(under))] or [None]
    for loop in filter(None, outer):
        ctx.s.unroll(loop)
    if last:
        ctx.s.vectorize(last)


def power_of_two(size: int, least: int, most: int) -> int:
    """The smallest one that is at least `size`, within the limits."""
    return min(max(1 << (size - 1).bit_length(), least), most)
