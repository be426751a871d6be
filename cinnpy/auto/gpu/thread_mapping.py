"""Distributes a loop over the threads of a GPU thread block."""

from __future__ import annotations

from cinnpy.auto.context import AxisLoop, ScheduleContext
from cinnpy.schedule.handles import Loop

THREADS = 256
WARP = 32
VECTOR_BYTES = 16
_MAX_UNROLLED = 32


def distribute(ctx: ScheduleContext, loop: AxisLoop, threads: int, lanes: int, vectorize: bool) -> Loop:
    """Distributes the loop cyclically, `lanes` consecutive iterations to a thread. Returns the serial outer loop."""
    s = ctx.s
    serial, thread, *lane = s.split(loop.loop, [-1, threads, lanes] if lanes > 1 else [-1, threads])
    s.reorder([thread, serial])
    s.bind(thread, "threadIdx.x")
    if loop.is_fixed and loop.size <= _MAX_UNROLLED * threads:
        s.unroll(serial)
    for each in lane:
        (s.vectorize if vectorize else s.unroll)(each)
    return serial


def bind_terms(ctx: ScheduleContext, name: str, loop: AxisLoop, threads: int) -> None:
    """Shares out a reduction's terms: in turn, or a stretch to each thread where their order matters."""
    reducer = ctx.block(name).reducer
    in_order = reducer is not None and not reducer.commutes
    ctx.s.bind(ctx.s.split(loop.loop, [threads, -1] if in_order else [-1, threads])[not in_order], "threadIdx.x")
