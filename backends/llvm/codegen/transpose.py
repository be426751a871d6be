"""Reads a tile by rows and transposes it in registers, where unrolled vector code would read it by columns."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from itertools import groupby

from llvmlite import ir

from cinnpy.backends.llvm.codegen.builder import Builder, Value, bytes_of, memory_type
from cinnpy.backends.llvm.codegen.conversions import from_memory
from cinnpy.backends.llvm.codegen.lanes import LaneIndex, Lanes
from cinnpy.backends.llvm.codegen.values import Values
from cinnpy.ir.expr import ZERO, Buffer, Expr, Load, index
from cinnpy.ir.expr.walk import loads
from cinnpy.ir.nodes.stmt import Body, For, Store

_SIDES = (16, 8, 4)
# Whatever does not fit in registers is spilled to the stack, which may be small.
_MAX_TILE_BYTES = 8 << 10


def read_tiles(values: Values, body: Body) -> dict[For, dict[Load, Value]]:
    """Preloads the loads in the vectorized loops of `body` that read adjacent columns of a tile, for each loop."""
    tiles: dict[tuple[Buffer, LaneIndex], dict[int, list[tuple[For, Load]]]] = defaultdict(lambda: defaultdict(list))
    for loop, load, lane_index in _columns(values, body):
        coefficients, column = index.terms(lane_index.base)
        rows = LaneIndex(index.from_terms(coefficients), lane_index.offsets, lane_index.stride, ZERO)
        tiles[load.buffer, rows][column].append((loop, load))
    found: dict[For, dict[Load, Value]] = defaultdict(dict)
    budget = _MAX_TILE_BYTES
    for (buffer, rows), users in tiles.items():
        for columns in _runs(sorted(users), len(rows.offsets), buffer.dtype.itemsize, values.b.machine.vector_bits):
            budget -= len(columns) * len(rows.offsets) * buffer.dtype.itemsize
            if budget < 0:
                return found
            for column, vector in zip(columns, _read_columns(values, buffer, rows, columns), strict=True):
                for loop, load in users[column]:
                    found[loop][load] = from_memory(values.b, vector, load.dtype)
    return found


def _columns(values: Values, body: Body) -> Iterator[tuple[For, Load, LaneIndex]]:
    """The strided loads that run unconditionally and can be hoisted to the start of `body`."""
    loops = [stmt for stmt in body if isinstance(stmt, For) and stmt.kind == "vectorize"]
    stores = {loop: [stmt for stmt in loop.body if isinstance(stmt, Store)] for loop in loops}
    if sum(map(len, stores.values())) < _SIDES[-1]:
        return
    changed = values.written_by(body)
    for loop in loops:
        lanes = Lanes.of(loop)
        for load in loads(store.value for store in stores[loop] if lanes.width >= _SIDES[-1]):
            position = load.indices[0]
            if load.mask is None and load.buffer not in changed and not position.has_load:
                lane_index = lanes.decompose(position)
                is_strided = (
                    lane_index.stride is not ZERO or abs(lane_index.offsets[1] - lane_index.offsets[0]) >= _SIDES[-1]
                )
                if is_strided and lane_index.rest is ZERO and lane_index.stride not in (load.buffer.strides or ()):
                    yield loop, load, lane_index


def _runs(columns: list[int], width: int, itemsize: int, vector_bits: int) -> Iterator[list[int]]:
    """Runs of adjacent columns. Each run's length divides `width`, and is 4 or small enough for a vector register."""
    sides = [side for side in _SIDES if width % side == 0 and (8 * side * itemsize <= vector_bits or side == 4)]
    for _, group in groupby(enumerate(columns), lambda pair: pair[1] - pair[0]):
        run = [column for _, column in group]
        for side in sides:
            while len(run) >= side:
                yield run[:side]
                run = run[side:]


def _read_columns(values: Values, buffer: Buffer, rows: LaneIndex, columns: list[int]) -> list[Value]:
    b, side = values.b, len(columns)
    starts: list[Expr] = [
        rows.base + rows.stride * lane + (offset + columns[0]) for lane, offset in enumerate(rows.offsets)
    ]
    vectors = [b.read(ir.VectorType(memory_type(buffer.dtype), side), values.address(buffer, x)) for x in starts]
    squares = [_transposed(b, vectors[first : first + side]) for first in range(0, len(vectors), side)]
    return [b.concatenate(pieces) for pieces in zip(*squares, strict=True)]


def _transposed(b: Builder, rows: list[Value]) -> list[Value]:
    """Swaps whole 128-bit blocks, and then interleaves within them: each step is one instruction for each row."""
    side = len(rows)
    block = min(side, 16 // bytes_of(rows[0].type.element))
    distance = side // 2
    while distance >= block:
        low = [side + k - distance if k & distance else k for k in range(side)]
        high = [pick + distance for pick in low]
        rows = [b.shuffle(rows[k & ~distance], high if k & distance else low, rows[k | distance]) for k in range(side)]
        distance //= 2
    half = block // 2
    low = [k - k % block + k % block // 2 + k % 2 * side for k in range(side)]
    high = [pick + half for pick in low]
    for _ in range(block.bit_length() - 1):
        firsts = [k - k % block + k % block // 2 for k in range(side)]
        rows = [b.shuffle(rows[first], high if k % 2 else low, rows[first + half]) for k, first in enumerate(firsts)]
    return rows
