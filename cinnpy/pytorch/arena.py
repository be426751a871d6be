"""The memory of the tensors that live only between the kernels of one native call."""

from __future__ import annotations

import bisect
from collections.abc import Sequence

import numpy as np

from cinnpy.backends.runtime.arrays import Array

_LINE = 64
_GAP = 5 * _LINE  # between tensors, so that those of equal size do not fall on the same cache sets
_MAX_KEPT = 256 << 20
_spare: list[Array] = []  # one block serves all graphs, so that no call pays for page faults


def offsets_for(lives: Sequence[tuple[int, int, int]]) -> tuple[list[int], int]:
    """Each tensor's offset, and the arena's size. A life is (first step, last step, bytes), in order of first step.

    A tensor takes the lowest gap that holds it, which keeps the arena small enough to stay in the caches.
    """
    offsets, total = [], 0
    live: list[tuple[int, int, int]] = []  # start, end and last step, in order of address
    for first, last, size in lives:
        live, start, size = [x for x in live if x[2] >= first], 0, -(-size // _LINE) * _LINE + _GAP
        for begin, end, _ in live:
            if begin - start >= size:
                break
            start = end
        bisect.insort(live, (start, start + size, last))
        offsets.append(start)
        total = max(total, start + size)
    return offsets, total


def acquire(size: int) -> Array:
    """At least so many bytes, which start on a cache line."""
    try:
        if len(block := _spare.pop()) >= size:
            return block
    except IndexError:  # there is none yet, or another thread has it
        pass
    block = np.empty(size + _LINE, np.uint8)
    return block[-block.ctypes.data % _LINE :]


def release(block: Array) -> None:
    if not _spare and len(block) <= _MAX_KEPT:
        _spare.append(block)
