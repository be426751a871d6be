"""Vector accesses whose lanes are at constant offsets, as contiguous loads and stores and shuffles.

`offsets` gives each lane's distance from `origin` in elements, or None for an inactive lane.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby

from llvmlite import ir

from cinnpy.backends.llvm.codegen.builder import Builder, Type, Value, bytes_of, constant
from cinnpy.ir.analysis.accesses import windows

Offsets = Sequence[int | None]


def load(b: Builder, element: Type, origin: Value, offsets: Offsets) -> Value:
    """Reads nothing below the lowest lane or above the highest. Inactive lanes get anything."""
    active = [offset for offset in offsets if offset is not None]
    low, high = min(active), max(active)
    size = min(b.machine.shuffle_lanes(bytes_of(element)), len(offsets))
    padded = [*offsets, *[None] * (-len(offsets) % size)]
    registers = [_register(b, element, origin, padded[k : k + size], low, high) for k in range(0, len(offsets), size)]
    whole = b.concatenate(registers)
    return whole if len(padded) == len(offsets) else b.shuffle(whole, range(len(offsets)))


def _register(b: Builder, element: Type, origin: Value, offsets: Offsets, low: int, high: int) -> Value:
    size, length = len(offsets), min(len(offsets), high - low + 1)
    wanted = {offset for offset in offsets if offset is not None}
    starts = [min(start, high + 1 - length) for start in windows(wanted, length)]
    result = constant(ir.VectorType(element, size), 0)
    if 2 * len(starts) > len(wanted):
        starts, length = sorted(wanted), 1  # a load, a permute and a blend do not pay for a single element
    for start in starts:
        window = b.read(ir.VectorType(element, length), origin, start)
        inside = [x - start if x is not None and 0 <= x - start < length else None for x in offsets]
        placed = b.shuffle(window, [pick or 0 for pick in inside])
        blend = [lane if pick is None else size + lane for lane, pick in enumerate(inside)]
        result = placed if start == starts[0] else b.shuffle(result, blend, placed)
    return result


def store(b: Builder, origin: Value, offsets: Offsets, value: Value) -> None:
    """Writes each run of adjacent elements at once. Of two lanes at one offset, the later is stored."""
    lanes = sorted({offset: lane for lane, offset in enumerate(offsets) if offset is not None}.items())
    for _, group in groupby(enumerate(lanes), lambda pair: pair[1][0] - pair[0]):
        run = [entry for _, entry in group]
        picks = [lane for _, lane in run]
        b.write(b.shuffle(value, picks) if len(run) > 1 else b.lane(value, picks[0]), origin, run[0][0])


def transposed(b: Builder, vectors: Sequence[Value]) -> list[Value]:
    """Transposes each square of `len(vectors)` lanes. Up to 128 bits a square, each step is one unpack instruction."""
    side, width = len(vectors), vectors[0].type.count
    low = [k - k % side + k % side // 2 + k % 2 * width for k in range(width)]
    high = [pick + side // 2 for pick in low]
    for _ in range(side.bit_length() - 1):
        vectors = [b.shuffle(vectors[k // 2], high if k % 2 else low, vectors[(k + side) // 2]) for k in range(side)]
    return list(vectors)
