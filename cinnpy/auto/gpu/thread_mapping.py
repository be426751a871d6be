"""Sharing a loop out among the threads of a GPU block."""

from __future__ import annotations

from cinnpy.auto.context import AxisLoop, ScheduleContext
from cinnpy.schedule.handles import Loop

THREADS = 256
VECTOR_BYTES = 16
_MOST_UNROLLED = 32


def share_out(ctx: ScheduleContext, loop: AxisLoop, threads: int, lanes: int, vectorize: bool) -> Loop:
    """Neighbouring threads take neighbouring groups of `lanes`, turn after turn. Returns the loop over turns."""
    s = ctx.s
    turn, thread, *lane = s.split(loop.loop, [-1, threads, lanes] if lanes > 1 else [-1, threads])
    s.reorder([thread, turn])
    s.bind(thread, "threadIdx.x")
    if loop.is_fixed and loop.size <= _MOST_UNROLLED * threads:
        s.unroll(turn)
    for each in lane:
        (s.vectorize if vectorize else s.unroll)(each)
    return turn
