"""Steps that spread a scan or a recurrence over threads. `explain` tries each on a copy before it suggests it."""

from __future__ import annotations

from cinnpy.ir.errors import ScheduleError
from cinnpy.schedule import Schedule
from cinnpy.schedule.handles import Loop

SKEWS = (0, 1, 2)  # of the points, before they are tiled
_TILE, _CHUNK, _THREADS = 128, 4096, 256


def strips(s: Schedule, block: str, depth: int, count: int) -> None:
    """Gives each thread a strip of the loop at `depth`, for the whole of the loops around it."""
    *around, loop = s.get_loops(block)[: depth + 1]
    strip, _ = s.split(loop, [count, -1])
    s.reorder([strip, *around])
    s.parallel(strip)


def chunked_scan(s: Schedule, block: str, depth: int) -> None:
    chunks, _ = s.split(s.get_loops(block)[depth], [-1, _CHUNK])
    before = {each.name for each in s.get_all_blocks()}
    s.rfactor(chunks)
    totals = next(each for each in s.get_all_blocks() if each.name not in before)
    s.parallel(chunks)
    s.parallel(s.get_loops(totals)[-2])


def wavefront_of_tiles(s: Schedule, block: str, depth: int, factor: int) -> None:
    outer, inner = _pair(s, block, depth)
    if factor:
        outer, inner = s.skew(outer, inner, factor)
    rows, columns, *_ = s.tile(outer, inner, _TILE, _TILE)
    s.parallel(_wavefront(s, rows, columns, 1))


def gpu_wavefront(s: Schedule, block: str, depth: int, factor: int) -> None:
    outer, inner = _pair(s, block, depth)
    blocks, threads = s.split(_wavefront(s, outer, inner, factor), [-1, _THREADS])
    s.bind(threads, "threadIdx.x")
    if not depth:  # only the outermost loop can run on the host
        s.bind(blocks, "blockIdx.x")


def _pair(s: Schedule, block: str, depth: int) -> list[Loop]:
    if len(loops := s.get_loops(block)[depth : depth + 2]) < 2:
        raise ScheduleError("A wavefront needs two loops.")
    return loops


def _wavefront(s: Schedule, outer: Loop, inner: Loop, factor: int) -> Loop:
    outer, waves = s.skew(outer, inner, factor)
    s.reorder([waves, outer])
    return outer
