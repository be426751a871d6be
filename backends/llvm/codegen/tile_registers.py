"""Emits instructions on AMX's tile registers, each of which is loaded and stored whole, as rows at a stride.

In the IR such an instruction stages its registers as any other does. A staging that only copies rows is left out here,
and the register is loaded from their source. Results that a loop only adds to stay in registers throughout it.

The registers are allocated here, because LLVM aborts on some of the branches that its own passes put round them.
"""

from __future__ import annotations

import itertools
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from cinnpy.backends.llvm.codegen.builder import I8, VOID, constant_vector
from cinnpy.backends.llvm.codegen.instructions import emit_on_tiles
from cinnpy.backends.llvm.codegen.values import Values
from cinnpy.ir.analysis.accesses import constant_stride, stride
from cinnpy.ir.expr import ZERO, Buffer, Expr, Load, index
from cinnpy.ir.expr.walk import loads, substitute
from cinnpy.ir.nodes.intrinsic import TILE_COUNT, TILE_ROW_BYTES, TILE_ROWS, TILES
from cinnpy.ir.nodes.stmt import Body, Call, For, If, Issue, Stmt, Store, buffers_used, buffers_written, walk

_CONFIGURATION = struct.pack("<B15x8H16x8B8x", 1, *[TILE_ROW_BYTES] * TILE_COUNT, *[TILE_ROWS] * TILE_COUNT)


class _Rows(NamedTuple):
    """Where a register is in memory, in elements."""

    buffer: Buffer
    start: Expr
    pitch: Expr

    @staticmethod
    def of(staged: Buffer) -> _Rows:
        return _Rows(staged, ZERO, index.of(TILE_ROW_BYTES // staged.dtype.itemsize))

    def elements(self) -> list[int]:
        """Empty unless they are known."""
        start, pitch = index.as_int(self.start), index.as_int(self.pitch)
        if start is None or pitch is None:
            return []
        row = range(TILE_ROW_BYTES // self.buffer.dtype.itemsize)
        return [start + number * pitch + k for number in range(TILE_ROWS) for k in row]


class _Use(NamedTuple):
    """An instruction, the statements that stage each register that it reads, and where its result goes."""

    issue: Issue
    fills: dict[Buffer, Body]
    target: _Rows


class TileRegisters:
    def __init__(self, values: Values, emit: Callable[[Body], None]) -> None:
        self._values, self._emit = values, emit
        self._held: dict[_Rows, int] = {}  # the register of each result that a loop keeps
        self._is_configured = False

    def emit(self, body: Body) -> None:
        """`body` has an instruction among its own statements."""
        loaded: dict[int, object] = {}  # what each register was filled from, the least recently used first
        for step in _steps(body):
            if isinstance(step, _Use):
                with self._configured():
                    self._issue(step, loaded)
                if step.target in self._held:  # nothing was stored
                    continue
            else:
                self._emit((step,))
            loaded.clear()

    @contextmanager
    def around(self, loop: For) -> Iterator[None]:
        inside = [*walk(loop.body)] if self._values.b.machine.has(TILES) else []
        issues = [x for x in inside if isinstance(x, Issue) and is_on_tiles(x)]
        # Other code may use the registers in its own way.
        if not issues or any(isinstance(x, Call) or (isinstance(x, For) and x.kind == "parallel") for x in inside):
            yield
            return
        spare = self._free()[: -max(len(x.operands) + 1 for x in issues)]
        kept = dict(zip([x for x in _accumulators(loop) if x not in self._held], spare, strict=False))
        with self._configured():
            for rows, register in kept.items():
                self._move("tileloadd64", register, rows)
            self._held |= kept
            yield
            for rows in kept:
                self._move("tilestored64", self._held.pop(rows), rows)

    @contextmanager
    def _configured(self) -> Iterator[None]:
        b, was_configured = self._values.b, self._is_configured
        if not was_configured:
            b.write(constant_vector(I8, _CONFIGURATION), shapes := b.stack(len(_CONFIGURATION)))
            b.external("llvm.x86.ldtilecfg", VOID, [shapes])
        self._is_configured = True
        yield
        self._is_configured = was_configured
        if not was_configured:
            b.external("llvm.x86.tilerelease", VOID, [])

    def _free(self) -> list[int]:
        return [x for x in range(TILE_COUNT) if x not in self._held.values()]

    def _issue(self, use: _Use, loaded: dict[int, object]) -> None:
        issue, held = use.issue, self._held.get(use.target)
        taken: list[int] = []

        def take(key: object) -> tuple[int, bool]:
            """A register that no other operand has, and whether it holds `key` already."""
            unused = [x for x in [*[x for x in self._free() if x not in loaded], *loaded] if x not in taken]
            register = next((x for x in unused if key and loaded.get(x) == key), unused[0])
            is_loaded = loaded.pop(register, None) == key and bool(key)
            loaded[register] = key
            taken.append(register)
            return register, is_loaded

        for staged in issue.operands:
            register, is_loaded = take(_structure(use.fills[staged.buffer]))
            if not is_loaded:
                self._load(register, staged.buffer, use.fills[staged.buffer])
        result = take(())[0] if held is None else held
        if held is None and issue.intrinsic.reducer:
            self._load(result, issue.output, use.fills[issue.output])
        emit_on_tiles(self._values.b, issue.intrinsic, [*taken[: len(issue.operands)], result])
        if held is None:
            self._move("tilestored64", result, use.target)

    def _load(self, register: int, staged: Buffer, fill: Body) -> None:
        match fill:
            case (If(condition, then, otherwise),):
                load = partial(self._load, register, staged)
                self._values.under(self._values.of(condition), partial(load, then), partial(load, otherwise))
            case _ if source := _source(staged, fill):
                self._move("tileloadd64", register, source)
            case _:
                self._emit(fill)
                self._move("tileloadd64", register, _Rows.of(staged))

    def _move(self, name: str, register: int, rows: _Rows) -> None:
        values = self._values
        values.invalidate_loads()
        pitch = values.of(rows.pitch * rows.buffer.dtype.itemsize)
        values.b.external(f"llvm.x86.{name}", VOID, [I8(register), values.address(rows.buffer, rows.start), pitch])


def is_on_tiles(stmt: Stmt) -> bool:
    return isinstance(stmt, Issue) and stmt.intrinsic.is_on_tiles


def _steps(body: Body) -> list[Stmt | _Use]:
    """`body`, with each instruction in place of its staging, and of a plain copy of its result."""
    steps: list[Stmt | _Use] = []
    for stmt in body:
        last, copy = steps[-1] if steps else None, _copy(stmt)
        if isinstance(stmt, Issue) and is_on_tiles(stmt):
            staging: Body = ()
            while steps and isinstance(last := steps[-1], Stmt) and _only_fills(last, stmt.inputs):
                staging = (last, *staging)
                del steps[-1]
            steps.append(_Use(stmt, {x: _writing(x, staging) for x in stmt.inputs}, _Rows.of(stmt.output)))
        elif isinstance(last, _Use) and copy and copy[0] == last.target == _Rows.of(last.issue.output):
            steps[-1] = last._replace(target=copy[1])
        else:
            steps.append(stmt)
    return steps


def _only_fills(stmt: Stmt, staged: tuple[Buffer, ...]) -> bool:
    if isinstance(stmt, If):
        return not stmt.condition.has_load and all(_only_fills(x, staged) for x in stmt.then + stmt.otherwise)
    written, is_plain = buffers_written([stmt]), not any(isinstance(x, Issue | Call) for x in walk([stmt]))
    return is_plain and len(written) == 1 and written[0] in staged and _read((stmt,)).isdisjoint(staged)


def _writing(staged: Buffer, staging: Body) -> Body:
    return tuple(
        If(x.condition, _writing(staged, x.then), _writing(staged, x.otherwise)) if isinstance(x, If) else x
        for x in staging
        if staged in buffers_written([x])
    )


def _read(body: Body) -> set[Buffer]:
    exprs = [x for stmt in walk(body) for x in (stmt.exprs[1:] if isinstance(stmt, Store) else stmt.exprs)]
    return {load.buffer for load in loads(exprs)}


def _structure(body: Body) -> object:
    """Equal for two copies of the same statements."""
    return tuple((type(x), getattr(x, "var", None), x.exprs, *map(_structure, x.bodies)) for x in body)


def _source(staged: Buffer, fill: Body) -> _Rows | None:
    copy = _copy(fill[0]) if len(fill) == 1 else None
    return copy[0] if copy and copy[1] == _Rows.of(staged) else None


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
                pitch, step = stride(position, stmt.var), constant_stride(position, lanes.var)
                if pitch is None or lanes.var in pitch.free or step != 1 or position.has_load:
                    return None
                ends.append(_Rows(load.buffer, substitute(position, {stmt.var: ZERO, lanes.var: ZERO}), pitch))
            return ends[0], ends[1]
    return None


def _accumulators(loop: For) -> list[_Rows]:
    """The results at fixed places of a private buffer, which nothing else in the loop touches."""
    found, others = dict[_Rows, None](), set[Buffer]()

    def visit(body: Body) -> None:
        for step in _steps(body):
            if isinstance(step, _Use):
                staged = step.issue.output
                is_updated = _source(staged, step.fills.get(staged, ())) == step.target
                found.update({step.target: None} if is_updated else {})
                others.update([] if is_updated else [step.target.buffer])
                others.update(
                    *[buffers_used(x) for key, x in step.fills.items() if not is_updated or key is not staged]
                )
            elif isinstance(step, For | If):
                others.update(load.buffer for load in loads(step.exprs))
                for inner in step.bodies:
                    visit(inner)
            else:
                others.update(buffers_used([step]))

    visit(loop.body)
    for buffer in {rows.buffer for rows in found}:
        places = [rows.elements() for rows in found if rows.buffer is buffer]
        elements, size = [*itertools.chain(*places)], index.as_int(buffer.size) if buffer.memory == "local" else 0
        # They must not overlap, and are loaded even if the loop does not reach them.
        if not all(places) or len({*elements}) < len(elements) or min(elements) < 0 or max(elements) >= (size or 0):
            others.add(buffer)
    return [rows for rows in found if rows.buffer not in others]
