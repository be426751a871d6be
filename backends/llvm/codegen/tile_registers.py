"""Emits instructions on AMX's tile registers, each of which is loaded and stored whole, as rows at a stride.

In the IR such an instruction stages its registers as any other does. A staging that only copies rows is left out here,
and the register is loaded from their source. Results that a loop only adds to stay in registers throughout it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import combinations
from typing import NamedTuple

from llvmlite import ir

from cinnpy.backends.llvm.codegen.builder import I16, VOID, Type, Value, mangled
from cinnpy.backends.llvm.codegen.instructions import inlined, vector_type
from cinnpy.backends.llvm.codegen.values import Values
from cinnpy.ir.analysis.accesses import constant_stride, stride
from cinnpy.ir.expr import ZERO, Buffer, Const, Expr, Load, index
from cinnpy.ir.expr.walk import substitute
from cinnpy.ir.nodes.intrinsic import TILE_ROW_BYTES, TILE_ROWS, TILES
from cinnpy.ir.nodes.stmt import Body, For, If, Issue, Stmt, Store, buffers_used, buffers_written, walk


class _TileType(ir.Type):  # type: ignore[misc]
    def _to_string(self) -> str:
        return "x86_amx"


_TILE, _SHAPE = _TileType(), (I16(TILE_ROWS), I16(TILE_ROW_BYTES))


class _Rows(NamedTuple):
    """Where a register is in memory, in elements."""

    buffer: Buffer
    start: Expr
    pitch: Expr

    @staticmethod
    def of(staged: Buffer) -> _Rows:
        return _Rows(staged, ZERO, index.of(TILE_ROW_BYTES // staged.dtype.itemsize))

    @property
    def elements(self) -> set[int] | None:
        start, pitch, width = index.as_int(self.start), index.as_int(self.pitch), _Rows.of(self.buffer).pitch
        if start is None or pitch is None or not isinstance(width, Const):
            return None
        return {start + row * pitch + k for row in range(TILE_ROWS) for k in range(int(width.value))}


class _Use(NamedTuple):
    """An instruction, where it finds the registers that it reads, and where its result goes."""

    issue: Issue
    sources: tuple[_Rows, ...]
    target: _Rows


class TileRegisters:
    def __init__(self, values: Values) -> None:
        self._values = values
        self._held: dict[_Rows, Value] = {}  # a variable for each result that a loop keeps in a register

    def emit(self, body: Body, emit_others: Callable[[Body], None]) -> None:
        loaded: dict[_Rows, Value] = {}
        for step in _steps(body):
            if isinstance(step, _Use):
                self._issue(step, loaded)
            else:
                emit_others((step,))
            written = [step.target.buffer] if isinstance(step, _Use) else buffers_written([step])
            loaded = {rows: x for rows, x in loaded.items() if rows.buffer not in written}

    @contextmanager
    def kept_during(self, loop: For) -> Iterator[None]:
        b = self._values.b
        found = _accumulators(loop) if b.machine.has(TILES) else {}
        kept = {rows: kind for rows, kind in found.items() if rows not in self._held}
        for rows, kind in kept.items():
            variable = b.stack(TILE_ROWS * TILE_ROW_BYTES)
            b.write(self._load(rows, kind), variable)
            self._held[rows] = variable
        yield
        for rows, kind in kept.items():
            self._store(b.read(kind, self._held.pop(rows)), rows)

    def _issue(self, use: _Use, loaded: dict[_Rows, Value]) -> None:
        given = {}
        for (register, _), rows in zip(use.issue.registers, use.sources, strict=True):
            if rows not in loaded:
                loaded[rows] = self._load(rows, vector_type(register))
            given[register.value.name] = loaded[rows]
        self._store(inlined(self._values.b, use.issue.intrinsic, given), use.target)

    def _operands(self, rows: _Rows) -> list[Value]:
        pitch = self._values.of(rows.pitch * rows.buffer.dtype.itemsize)
        return [*_SHAPE, self._values.address(rows.buffer, rows.start), pitch]

    def _load(self, rows: _Rows, kind: Type) -> Value:
        b = self._values.b
        if rows in self._held:
            return b.read(kind, self._held[rows])
        tile = b.external("llvm.x86.tileloadd64.internal", _TILE, self._operands(rows))
        return b.external(f"llvm.x86.cast.tile.to.vector.{mangled(kind)}", kind, [tile])

    def _store(self, vector: Value, rows: _Rows) -> None:
        b = self._values.b
        if rows in self._held:
            b.write(vector, self._held[rows])
            return
        tile = b.external(f"llvm.x86.cast.vector.to.tile.{mangled(vector.type)}", _TILE, [vector])
        b.external("llvm.x86.tilestored64.internal", VOID, [*self._operands(rows), tile])
        self._values.invalidate_loads()


def is_on_tiles(stmt: Stmt) -> bool:
    return isinstance(stmt, Issue) and stmt.intrinsic.is_on_tiles


def _steps(body: Body) -> list[Stmt | _Use]:
    """`body`, with each instruction in place of the plain copies to and from its staging."""
    steps: list[Stmt | _Use] = []
    for stmt in body:
        last, copy = steps[-1] if steps else None, _copy(stmt)
        if isinstance(stmt, Issue) and is_on_tiles(stmt):
            steps.append(_Use(stmt, tuple(_take_source(steps, x) for x in stmt.inputs), _Rows.of(stmt.output)))
        elif isinstance(last, _Use) and copy and copy[0] == last.target == _Rows.of(last.issue.output):
            steps[-1] = last._replace(target=copy[1])
        else:
            steps.append(stmt)
    return steps


def _take_source(steps: list[Stmt | _Use], staged: Buffer) -> _Rows:
    """Removes the last of `steps` that fills `staged`, if the register can be loaded from its source instead."""
    own, written = _Rows.of(staged), set[Buffer]()
    for k, step in reversed([*enumerate(steps)]):
        if isinstance(step, _Use):
            break
        if (copy := _copy(step)) and copy[1] == own and copy[0].buffer not in written:
            del steps[k]
            return copy[0]
        if staged in buffers_used([step]):
            break
        written.update(buffers_written([step]))
    return own


def _copy(stmt: Stmt) -> tuple[_Rows, _Rows] | None:
    """The source and the target, if it copies one register's worth of rows and does nothing else."""
    match stmt:
        case For(body=(For(body=(Store(place, Load(mask=None) as source, False),), kind="vectorize") as lanes,)):
            extents = stmt.start, stmt.stop, lanes.start, lanes.stop
            if extents != (ZERO, index.of(TILE_ROWS), ZERO, _Rows.of(place.buffer).pitch):
                return None
            ends = []
            for load in source, place:
                (position,) = load.indices
                pitch = stride(position, stmt.var)
                is_regular = pitch is not None and pitch.free.isdisjoint((stmt.var, lanes.var))
                if pitch is None or not is_regular or position.has_load or constant_stride(position, lanes.var) != 1:
                    return None
                ends.append(_Rows(load.buffer, substitute(position, {stmt.var: ZERO, lanes.var: ZERO}), pitch))
            return ends[0], ends[1]
    return None


def _accumulators(loop: For) -> dict[_Rows, Type]:
    """The results at fixed places of a private buffer, which nothing else in the loop touches."""
    if not any(map(is_on_tiles, walk(loop.body))):
        return {}
    uses, others = list[_Use](), set[Buffer]()

    def visit(body: Body) -> None:
        for step in _steps(body):
            if isinstance(step, _Use):
                uses.append(step)
            elif isinstance(step, For | If) and not any(x.has_load for x in step.exprs):
                for inner in [step.then, step.otherwise] if isinstance(step, If) else [step.body]:
                    visit(inner)
            else:
                others.update(buffers_used([step]))

    visit(loop.body)
    kept = {x.target: vector_type(x.issue.intrinsic.result) for x in uses}
    others.update(rows.buffer for x in uses for rows in x.sources if rows not in kept)
    others.update(x.issue.output for x in uses)
    places = {rows: rows.elements for rows in kept}
    for rows, own in places.items():
        size = index.as_int(rows.buffer.size) if rows.buffer.memory == "local" else None
        if not own or not size or min(own) < 0 or max(own) >= size:  # it is loaded even if the loop does not run
            others.add(rows.buffer)
    for (a, first), (b, second) in combinations(places.items(), 2):
        if a.buffer is b.buffer and first and second and first & second:
            others.add(a.buffer)
    return {rows: kind for rows, kind in kept.items() if rows.buffer not in others}
