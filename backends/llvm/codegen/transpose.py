"""Transposes tiles in registers, where unrolled vector code would read or write memory by columns.

for k in vectorized(8): ... = A[k * n + 0]
for k in vectorized(8): ... = A[k * n + 1]    becomes one short load from each row of A, and shuffles
...
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

from llvmlite import ir

from cinnpy.backends.llvm.codegen import shuffles
from cinnpy.backends.llvm.codegen.builder import Value, constant, memory_type
from cinnpy.backends.llvm.codegen.conversions import from_memory
from cinnpy.backends.llvm.codegen.lanes import Lanes
from cinnpy.backends.llvm.codegen.values import Values
from cinnpy.ir.analysis.accesses import transposed_side
from cinnpy.ir.expr import Buffer, Expr, Load, Var, index
from cinnpy.ir.expr.walk import loads, substitute
from cinnpy.ir.nodes.stmt import Body, For, Issue, Store, all_exprs, walk

_LANE = Var("lane")  # stands for the variable of any vectorized loop
_MAX_INTERLEAVED = 4  # up to this many columns with no gaps between the rows, one shuffle does as well as a transpose


@dataclass(frozen=True)
class _Rows:
    """What the columns of one tile share. In each active lane, a row starts at `start` in `buffer`."""

    buffer: Buffer
    start: Expr
    lanes: Lanes
    active: tuple[bool, ...]

    @property
    def pitch(self) -> int | None:
        """The distance between the first two rows, if it is a constant."""
        found = self.lanes.decompose(self.start)
        return abs(found.offsets[1] - found.offsets[0]) if found.is_fixed else None


_Run = tuple[int, ...]  # adjacent columns, which are transposed together


class Transposer:
    """The transposed accesses of the vectorized loops in `body`, which must be emitted in order."""

    def __init__(self, values: Values, body: Body) -> None:
        self._values, self._b = values, values.b
        self._reads: dict[For, list[tuple[Load, _Rows, int, _Run]]] = defaultdict(list)
        self._writes: dict[tuple[For, Store], tuple[_Rows, int, list[_Run]]] = {}
        self._loaded: dict[tuple[_Rows, _Run], list[Value]] = {}
        self._held: dict[tuple[_Rows, int], Value] = {}
        loops = [stmt for stmt in body if isinstance(stmt, For) and stmt.kind == "vectorize"]
        if len(loops) > 1 or any(len(loads(all_exprs(loop.body))) > 2 for loop in loops):
            self._plan_reads(loops, values.written_by(body))
        if len(loops) > 1:
            self._plan_writes(body)

    def _plan_reads(self, loops: Sequence[For], changed: set[Buffer]) -> None:
        tiles: dict[_Rows, dict[int, list[tuple[For, Load]]]] = defaultdict(lambda: defaultdict(list))
        for loop in loops:
            lanes, active, stores = _unconditional_stores(loop)
            for load in loads(store.value for store in stores):
                if load.mask is None and load.buffer not in changed and (found := _column(load, lanes, active)):
                    tiles[found[0]][found[1]].append((loop, load))
        for rows, users in tiles.items():
            if (rows.pitch or _MAX_INTERLEAVED) >= _MAX_INTERLEAVED:
                first_runs = {x: run for run in _runs(rows, sorted(users))[::-1] for x in run}
                for column, run in first_runs.items():
                    for loop, load in users[column]:
                        self._reads[loop].append((load, rows, column, run))

    def _plan_writes(self, body: Body) -> None:
        """A store may wait only while other columns of its tile are stored, and only if nothing reads its buffer."""
        read = {load.buffer for load in _loads_in(body)} | {
            x for y in walk(body) if isinstance(y, Issue) for x in y.inputs
        }
        columns = [(stmt, self._only_column(stmt, read) if isinstance(stmt, For) else None) for stmt in body]
        for _, group in groupby(columns, lambda each: each[1] and (each[1][0].buffer, each[1][0].start)):
            tiles: dict[_Rows, list[tuple[int, For, Store]]] = defaultdict(list)
            for loop, found in group:
                if found and isinstance(loop, For):
                    tiles[found[0]].append((found[1], loop, found[2]))
            for rows, stores in tiles.items():
                order = [column for column, _, _ in stores]
                is_interleaved = rows.pitch == len(order) == order[-1] - order[0] + 1 <= _MAX_INTERLEAVED
                runs = [] if order != sorted(set(order)) else [tuple(order)] if is_interleaved else _runs(rows, order)
                for column, loop, store in stores:
                    if any(column in run for run in runs):
                        self._writes[loop, store] = rows, column, [run for run in runs if run[-1] == column]

    def _only_column(self, loop: For, read: set[Buffer]) -> tuple[_Rows, int, Store] | None:
        if loop.kind != "vectorize":
            return None
        lanes, active, stores = _unconditional_stores(loop)
        candidates = [store for store in stores if store.place.buffer not in read]
        if len(candidates) != 1 or candidates[0].atomic or len(stores) < len(lanes.guarded(loop.body)[1]):
            return None
        found = _column(candidates[0].place, lanes, active)
        return found and (*found, candidates[0])

    def loaded(self, loop: For) -> dict[Load, Value]:
        """The values of the loop's transposed loads. Call it just before emitting the loop."""
        found = {}
        for load, rows, column, run in self._reads.get(loop, ()):
            if (rows, run) not in self._loaded:
                self._loaded[rows, run] = self._read(rows, run)
            found[load] = from_memory(self._b, self._loaded[rows, run][run.index(column)], load.dtype)
        return found

    def holds(self, loop: For, store: Store, value: Value) -> bool:
        """Takes over a store that is a column of a tile, and writes the tiles that it completes."""
        if (loop, store) not in self._writes:
            return False
        rows, column, runs = self._writes[loop, store]
        self._held[rows, column] = self._b.splat(value, rows.lanes.width)
        for run in runs:
            self._write(rows, run, [self._held[rows, x] for x in run])
        return True

    def _address(self, rows: _Rows, lane: int, column: int) -> Value:
        start = substitute(rows.start, {rows.lanes.var: index.of(rows.lanes.values[lane])})
        return self._values.address(rows.buffer, start + column)

    def _read(self, rows: _Rows, run: _Run) -> list[Value]:
        b, side = self._b, len(run)
        kind = ir.VectorType(memory_type(rows.buffer.dtype), side)
        pieces = [
            b.read(kind, self._address(rows, lane, run[0])) if is_active else constant(kind, 0)
            for lane, is_active in enumerate(rows.active)
        ]
        return shuffles.transposed(b, [b.concatenate(pieces[k::side]) for k in range(side)])

    def _write(self, rows: _Rows, run: _Run, columns: list[Value]) -> None:
        b, side = self._b, len(run)
        if rows.pitch == side:
            found = rows.lanes.decompose(rows.start)
            lanes = list(zip(found.offsets, rows.active, strict=True))
            offsets = [offset + column if is_active else None for column in run for offset, is_active in lanes]
            shuffles.store(b, self._values.address(rows.buffer, found.base), offsets, b.concatenate(columns))
            return
        vectors = shuffles.transposed(b, columns)
        for lane in (lane for lane, is_active in enumerate(rows.active) if is_active):
            first = lane - lane % side
            b.write(b.shuffle(vectors[lane % side], range(first, first + side)), self._address(rows, lane, run[0]))


def _unconditional_stores(loop: For) -> tuple[Lanes, tuple[bool, ...], list[Store]]:
    """The loop's lanes, which of them are active, and the stores that all of those run."""
    lanes = Lanes.of(loop)
    active, body = lanes.guarded(loop.body)
    is_usable = lanes.width > 1 and lanes.width.bit_count() == 1 and any(active)
    return lanes, active, [stmt for stmt in body if isinstance(stmt, Store) and is_usable]


def _loads_in(body: Body) -> Iterator[Load]:
    for stmt in body:
        yield from loads((*stmt.place.indices, stmt.value) if isinstance(stmt, Store) else stmt.exprs)
        for inner in stmt.bodies:
            yield from _loads_in(inner)


def _column(access: Load, lanes: Lanes, active: tuple[bool, ...]) -> tuple[_Rows, int] | None:
    """The rows and the column of an access whose lanes are in different rows."""
    position = access.indices[0]
    if position.has_load or not lanes.varies(position):
        return None
    usual = lanes.fast_path_index(access)
    found = lanes.decompose(position if usual is None else usual[0])
    if found.is_fixed and abs(found.offsets[1] - found.offsets[0]) < 2:
        return None
    coefficients, column = index.terms(position)
    start = substitute(index.from_terms(coefficients), {lanes.var: _LANE})
    return _Rows(access.buffer, start, Lanes(_LANE, lanes.values, frozenset([_LANE])), active), column


def _runs(rows: _Rows, columns: list[int]) -> list[_Run]:
    """Covers each stretch of two or more adjacent columns by runs of one length. The last two may overlap."""
    runs = []
    for _, group in groupby(enumerate(columns), lambda pair: pair[1] - pair[0]):
        stretch = [column for _, column in group]
        side = transposed_side(min(len(stretch), rows.lanes.width), rows.buffer.dtype.itemsize)
        firsts = [min(first, len(stretch) - side) for first in range(0, len(stretch), side) if side > 1]
        runs += [tuple(stretch[first : first + side]) for first in firsts]
    return runs
