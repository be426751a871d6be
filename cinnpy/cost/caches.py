"""The cycles that a core waits for cache lines, from the footprint of each loop of a plan.

A loop reuses what its earlier iterations brought into a cache if one iteration's footprint fits there.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from cinnpy.cost.nests import Access, Nest, Plan
from cinnpy.cost.processor import Processor

LINE = 64
_LINE_CYCLES = (0, 2, 3.2, 8)  # to stream one line from each cache level, and from memory
_RUN_CYCLES = (0, 1.5, 2, 12)  # to start a run of adjacent lines there
_RAMP = 24  # beyond the second level, this many lines of a run take twice as long, until the prefetcher is ahead
_STREAMS = 24  # the runs that the prefetcher follows at once
_WAY = 4096  # addresses this far apart compete for the same few places
_USABLE = 0.8  # of a cache's capacity
_WRITE_COST = 1.6  # a written line is fetched, and later written back


class Footprint(NamedTuple):
    """`rows` runs of `run` bytes, at distances that are multiples of `pitch`."""

    rows: float
    run: float
    pitch: int

    @property
    def lines(self) -> float:
        return self.rows * max(self.run / LINE + (0.5 if self.pitch % LINE else 0), 1)

    @property
    def conflicting(self) -> float:
        """The size of the smallest cache in which its rows do not evict each other."""
        return self.rows * math.gcd(self.pitch, _WAY) if self.pitch else 0


def level_of(held: float, processor: Processor) -> int:
    """The first cache level that holds this many bytes, where 3 is memory."""
    return sum(held > _USABLE * size for size in processor.caches)


def streaming_cycles(size: float, held: float, processor: Processor) -> float:
    """To read `size` bytes once and in order, from the level that holds `held` bytes."""
    return size / LINE * _LINE_CYCLES[level_of(held, processor)]


def _footprint(access: Access, order: Sequence[int], extents: Sequence[int]) -> Footprint:
    if access.is_packed:
        return Footprint(1, access.itemsize * math.prod(extents[d] for d in order), 0)
    rows, run, pitch, last_step, last_count = 1.0, access.itemsize, 0, 0, 1
    for d in order:
        if (count := extents[d]) > 1:
            step = access.strides[d] * access.itemsize
            if not pitch and step <= max(run, LINE):
                run += (count - 1) * step
            elif last_step and step < last_step * last_count and step % last_step == 0:  # a window that slides
                more = (count - 1) * step // last_step
                rows, last_count = rows * (last_count + more) / last_count, last_count + more
            else:
                rows, pitch, last_step, last_count = rows * count, math.gcd(pitch, step), step, count
    return Footprint(rows, run, pitch)


def memory_cycles(nest: Nest, plan: Plan, processor: Processor) -> float:
    sizes, extents = nest.sizes, plan.tile.extents(len(nest.dims))
    boxes = [tuple(extents)]  # what the register tile covers, and then each loop from the innermost outwards
    for d, span in [*plan.loops[::-1], *[(d, sizes[d]) for d, _ in plan.tasks[::-1]]]:
        if span > extents[d]:
            extents[d] = min(span, sizes[d])
            boxes.append(tuple(extents))
    orders = [access.order for access in nest.accesses]
    table = [[_footprint(x, order, box) for x, order in zip(nest.accesses, orders, strict=True)] for box in boxes]
    occupied = [max(sum(x.lines for x in row) * LINE / _USABLE, *[x.conflicting for x in row]) for row in table]
    last, points = len(boxes) - 1, math.prod(sizes)
    reusing = [next((k for k in range(last) if occupied[k] > capacity), last) for capacity in processor.caches]
    repeats = [points / math.prod(boxes[k]) for k in reusing]
    total = 0.0
    for position, access in enumerate(nest.accesses):
        column = [row[position] for row in table]
        run = next((x.run for x in column if x.rows > _STREAMS), column[-1].run)
        # A line comes from where the data lies the first time, and after that from the level that has kept it.
        lines = [*[column[k].lines * count for k, count in zip(reusing, repeats, strict=True)], column[-1].lines]
        first = min(lines)
        fetched = [(level_of(access.held, processor), first)]
        fetched += [(level + 1, max(lines[level] - max(lines[level + 1], first), 0)) for level in range(3)]
        length = max(run / LINE, 1)
        ramp = 1 + min(_RAMP / length, 1)
        cycles = sum(n * (_LINE_CYCLES[k] * (ramp if k > 1 else 1) + _RUN_CYCLES[k] / length) for k, n in fetched)
        total += cycles * access.share * (_WRITE_COST if access.writes else 1)
    return total
