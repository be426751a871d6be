"""The cycles that a core spends issuing a nest's instructions, if all its data is in the first cache."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from cinnpy.cost.nests import Access, Factors, Nest, RegisterTile
from cinnpy.cost.processor import Processor
from cinnpy.ir.analysis.accesses import transposed_side, windows
from cinnpy.ir.passes.lowering.pad_vectors import padded_lanes

# Instructions for each cycle. They are much the same on the x86 and Arm cores of the last ten years.
_ARITHMETIC, _LOADS, _STORES, _SHUFFLES, _ISSUED = 2, 1.7, 1, 1.5, 4
_LOOP_STEP, _LOOP_ENTRY = 0.4, 3  # cycles
# The cost of a load that may cross a cache line, and of one in a window that slides by single elements.
_UNALIGNED, _SLIDING = 1.25, 2
# The instructions of a long formula wait for each other, unless there are several vectors to work on.
_LONG_CHAIN, _CHAIN_STALLS = 8, 0.4
_LATENCY_MARGIN = 1.15  # with just enough accumulators, any delay is lost for good
_TILE_VECTORS, _TILE_FLUSH = 16, 4  # vectors of dot products in a cycle, and cycles to clear and store one
_REORDER_WINDOW = 160  # instructions: a shorter chain of updates overlaps with the next chain


class Moves(NamedTuple):
    """Instructions that move data."""

    loads: float = 0
    stores: float = 0
    shuffles: float = 0


class Step(NamedTuple):
    """The cycles of one step of the innermost loop, and of storing a tile of results."""

    cycles: float
    flush: float
    instructions: float


def registers_of(nest: Nest, tile: RegisterTile, processor: Processor) -> int:
    return math.ceil(padded_lanes(tile.width) * nest.itemsize / processor.vector_bytes)


def fits(nest: Nest, tile: RegisterTile, processor: Processor) -> bool:
    """Whether the accumulators stay in registers, beside the operands that several of them share."""
    registers = registers_of(nest, tile, processor)
    rows = [(d, count) for d, count in tile.unrolled if nest.dims[d].kind == "spatial"]
    shared, kept, scratch = [], 0, 1
    for access in nest.accesses[:-1] if nest.latency else ():
        live = math.prod(n for d, n in rows if access.strides[d]) * (registers if _varies(access, tile.lanes) else 1)
        loaded = math.prod(n for d, n in tile.unrolled if access.strides[d])
        if loaded < math.prod(n for _, n in tile.unrolled):
            shared.append(live)
        if (
            _copies(access.strides, access.offsets, tile.unrolled)[0] < loaded
        ):  # a window, whose rows the next step of the sum reads again
            kept += live
        if any(access.strides[d] > 1 for d, _ in tile.lanes[-1:]):
            scratch = 3
    accumulators = math.prod(n for _, n in rows) * registers * nest.accumulators * bool(nest.latency)
    return accumulators + max(min(shared, default=1), kept) + scratch <= processor.registers


@lru_cache(maxsize=4096)
def step_of(nest: Nest, tile: RegisterTile, processor: Processor) -> Step:
    registers, copies = registers_of(nest, tile, processor), math.prod(n for _, n in tile.unrolled)
    if nest.is_memcpy:
        return Step(nest.itemsize / processor.vector_bytes, 0, 1)
    if nest.is_on_tiles:
        return Step(registers * copies / _TILE_VECTORS, _TILE_FLUSH * registers * copies, 1)
    # A vector that straddles the pieces of a concatenation loads from each of them.
    pieces = math.prod(
        min(1 + nest.dims[d].pieces * n / nest.dims[d].size, nest.dims[d].pieces, n) for d, n in tile.lanes
    )
    *reads, written = (_moves(nest, x, tile, registers, processor) for x in nest.accesses)
    loads, _, shuffles = (pieces * sum(column) for column in zip(Moves(), *reads, strict=True))
    arithmetic = (nest.instructions + pieces - 1) * registers * copies
    if nest.instructions > _LONG_CHAIN:
        arithmetic *= 1 + _CHAIN_STALLS / (registers * copies)
    partial = math.prod(n for d, n in tile.lanes if nest.dims[d].kind == "reduce")
    spilled = max(min(nest.reused, processor.registers) * registers - processor.registers, 0) * copies
    loads += spilled
    if not nest.is_reduction:
        moves, flush = Moves(loads, written.stores + spilled, shuffles + written.shuffles), 0.0
    elif partial > 1:  # the lanes are stored, and another block transposes and combines them
        results = math.prod(n for d, n in tile.unrolled if nest.dims[d].kind == "spatial")
        moves, flush = Moves(loads, 0, shuffles), results * nest.accumulators * (2 + 2 * registers)
    else:
        moves, flush = Moves(loads, 0, shuffles), _issue(written, 0)
    return Step(_issue(moves, arithmetic) + _LOOP_STEP, flush, sum(moves) + arithmetic + sum(written) * bool(flush))


def _issue(moves: Moves, arithmetic: float) -> float:
    ports = moves.loads / _LOADS, moves.stores / _STORES, moves.shuffles / _SHUFFLES, arithmetic / _ARITHMETIC
    return max(*ports, (arithmetic + moves.shuffles) / (_ARITHMETIC + 0.5), (sum(moves) + arithmetic) / _ISSUED)


def stencil_cycles(loads: int, arithmetic: int) -> float:
    """A rough price for one vector of a stage whose loops are not known yet."""
    return _issue(Moves(loads * _SLIDING, 1), arithmetic) + 1


def core_cycles(
    nest: Nest, tile: RegisterTile, processor: Processor, spans: Sequence[int], inner: int, chain: float
) -> float:
    """`spans` are the extents that the register tile divides. The innermost loop takes `inner` steps, and an
    accumulator is updated in `chain` steps in a row.
    """
    step, extents = step_of(nest, tile, processor), tile.extents(len(nest.dims))
    updates = math.prod(n for d, n in tile.unrolled if nest.dims[d].kind != "spatial")
    waiting = _LATENCY_MARGIN * nest.latency * updates * min(chain * step.instructions / _REORDER_WINDOW, 1)
    waiting += _LOOP_STEP * bool(waiting)
    steps, work = 1.0, 1.0
    in_lanes = dict(tile.lanes)
    for d, (dim, span, factor) in enumerate(zip(nest.dims, spans, extents, strict=True)):
        length = span if span < dim.size and span % factor else dim.size
        whole, left = divmod(length, factor)
        if factor > 1 and not dim.is_fixed:  # a tail under a mask that is known only at run time
            whole, tail = length // factor, 1.5
        elif left and d in in_lanes:  # whole registers, and stores in pieces
            tail = min(left / factor + 0.7 / registers_of(nest, tile, processor), 1.3)
        else:
            tail = (left / factor + 0.3) * bool(left)
        steps *= dim.size / length * (whole + bool(tail))
        work *= dim.size / length * (whole + (tail and max(tail, min(waiting / step.cycles, 1))))
    return max(work * step.cycles, steps * waiting) + steps * (step.flush / chain + _LOOP_ENTRY / inner)


def _varies(access: Access, factors: Factors) -> bool:
    return any(access.strides[d] for d, _ in factors)


def _offsets(strides: Sequence[int], factors: Factors, starts: Sequence[int] = (0,)) -> list[int]:
    steps = [range(0, count * strides[d], strides[d]) if strides[d] else [0] * count for d, count in factors]
    return list(map(sum, itertools.product(starts, *steps)))


@lru_cache(maxsize=1024)
def _copies(strides: tuple[int, ...], taps: tuple[int, ...], unrolled: Factors) -> tuple[int, int]:
    """How many of the unrolled copies of a stencil's taps are at different addresses, and how many are adjacent."""
    offsets = set(_offsets(strides, tuple(x for x in unrolled if strides[x[0]]), taps))
    first = min(offsets)
    return len(offsets), next(n for n in itertools.count(1) if first + n not in offsets)


def _moves(nest: Nest, access: Access, tile: RegisterTile, registers: int, processor: Processor) -> Moves:
    """The instructions for all the unrolled copies of an access."""
    distinct, adjacent = _copies(access.strides, access.offsets, tile.unrolled)
    count, lanes, width = distinct * access.share, tile.lanes, tile.width
    if not _varies(access, lanes):
        return Moves(stores=count) if access.writes else Moves(loads=count)
    if (
        len(lanes) > 1
        and not access.writes
        and not any(access.strides[d] for d in (lanes[0][0], *nest.of_kind("reduce")))
    ):
        return Moves(loads=count * registers / 2)  # the same pattern in each step, which is hoisted
    if any(d in access.gathered for d, _ in lanes):
        vector = Moves(loads=width, shuffles=2 * width)
    else:
        is_symbolic = any(d in access.symbolic for d, _ in lanes)
        pattern = tuple((access.strides[d], n) for d, n in lanes)
        vector = _vector_moves(pattern, access.itemsize, access.writes, is_symbolic, adjacent, registers, processor)
        if not access.is_packed and not access.writes:
            slides = pattern[-1][0] == 1 and (adjacent > 1 or access.strides.count(1) > 1)
            vector = Moves(vector.loads * (_SLIDING if slides else _UNALIGNED), 0, vector.shuffles)
    return Moves(*[count * each for each in vector])


@lru_cache(maxsize=4096)
def _vector_moves(
    pattern: Factors, itemsize: int, writes: bool, is_symbolic: bool, columns: int, registers: int, processor: Processor
) -> Moves:
    """The instructions for one vector whose lanes have these (stride, count) pairs, as the code generator makes them.

    `columns` is the number of such vectors at adjacent addresses, which it can transpose together.
    """
    offsets = _offsets([stride for stride, _ in pattern], tuple(enumerate(count for _, count in pattern)))
    width, own = len(offsets), math.ceil(len(offsets) * itemsize / processor.vector_bytes)
    moved: float
    shuffles: float
    if not is_symbolic and offsets == list(range(width)):
        pieces = (width % min(processor.lanes(itemsize), 1 << width.bit_length())).bit_count()
        moved, shuffles = max(own, registers // (1 + writes)) + max(pieces - 1, 0), max(pieces - 1, 0)
    elif (side := transposed_side(min(columns, padded_lanes(width) & -padded_lanes(width)), itemsize)) > 1 and (
        is_symbolic or offsets[1] >= (2 if writes else 4)
    ):
        overlap = math.ceil(columns / side) * side / columns
        joins = max(width / side - own, 0) * (0.5 if side * itemsize == 16 else 1)
        moved, shuffles = overlap * width / side, overlap * (own * (side.bit_length() - 1) + joins)
        if writes and offsets[1] == columns <= 4:
            moved, shuffles = own, own * columns * (1 if itemsize >= 4 else 2)
    elif is_symbolic:
        moved, shuffles = width, width
    elif writes:
        present = set(offsets)
        moved = shuffles = max(sum(offset - 1 not in present for offset in present), own)
    else:
        size = processor.lanes(itemsize) if itemsize >= 4 else processor.byte_shuffle // itemsize
        parts = [set(offsets[first : first + size]) for first in range(0, width, size)]
        counts = [(len(windows(part, size)), len(part)) for part in parts]
        moved = sum(needed if 2 * needed <= wanted else wanted for needed, wanted in counts)
        shuffles = sum(2 * needed - 1 if 2 * needed <= wanted else wanted for needed, wanted in counts)
    return Moves(stores=moved, shuffles=shuffles) if writes else Moves(loads=moved, shuffles=shuffles)
