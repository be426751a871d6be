"""Distributes a loop over the threads of a GPU thread block."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from cinnpy.auto.context import AxisLoop, ScheduleContext
from cinnpy.ir.expr import ONE, Buffer
from cinnpy.ir.nodes.stmt import THREAD_AXES
from cinnpy.schedule.handles import Loop

THREADS = 256
VECTOR_BYTES = 16
BLOCKS_TO_FILL_GPU = 128  # about one for each multiprocessor
THREADS_TO_FILL_GPU = 1 << 15
IN_FLIGHT = 4  # loads of a thread, to cover the latency of memory
_MAX_UNROLLED = 32  # elements of a thread

Threads = int | Sequence[int]  # along threadIdx.x, and then any other axes. One of 0 is left alone


def distribute(ctx: ScheduleContext, loop: AxisLoop, threads: Threads, lanes: int, vectorize: bool) -> None:
    """Distributes the loop cyclically, `lanes` consecutive iterations to a thread."""
    s, shape = ctx.s, [threads] if isinstance(threads, int) else threads
    axes = [(axis, n) for axis, n in zip(THREAD_AXES, shape, strict=False) if n][::-1]
    shape = [n for _, n in axes]
    serial, *parts = s.split(loop.loop, [-1, *shape, *[lanes] * (lanes > 1)])
    s.reorder([*parts[: len(shape)], serial])
    for part, (axis, _) in zip(parts, axes, strict=False):
        s.bind(part, axis)
    if loop.is_fixed and loop.size <= max(_MAX_UNROLLED, 8 * lanes) * math.prod(shape):
        s.unroll(serial)
    elif lanes > 1 and loop.size > IN_FLIGHT * lanes * math.prod(shape):  # NVRTC unrolls only the loops of scalars
        s.unroll(s.split(serial, [-1, IN_FLIGHT])[1])
    for each in parts[len(shape) :]:
        (s.vectorize if vectorize else s.unroll)(each)


def bind_terms(ctx: ScheduleContext, name: str, loop: AxisLoop, threads: int, axis: str = THREAD_AXES[0]) -> None:
    """Shares out a reduction's terms: in turn, or a stretch to each thread where their order matters."""
    reducer = ctx.block(name).reducer
    in_order = reducer is not None and not reducer.commutes
    ctx.s.bind(ctx.s.split(loop.loop, [threads, -1] if in_order else [-1, threads])[not in_order], axis)


def unroll_and_vectorize(ctx: ScheduleContext, name: str, under: Loop) -> None:
    loops = ctx.loops(name, ctx.depth_of(under))
    for each in loops:
        (ctx.s.vectorize if each is loops[-1] else ctx.s.unroll)(each.loop)


def power_of_two(size: int, least: int, most: int) -> int:
    """The smallest one that is at least `size`, within the limits."""
    return min(max(1 << (size - 1).bit_length(), least), most)


def lanes_for(buffers: Iterable[Buffer]) -> int:
    """The elements in a vector of the widest type, scalars aside."""
    return VECTOR_BYTES // max((x.dtype.itemsize for x in buffers if x.size is not ONE), default=4)
