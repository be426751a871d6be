"""Tightens loop bounds, to skip the iterations in which guards disable every side effect."""

from __future__ import annotations

from functools import partial

from cinnpy.ir.arith.ranges import Ranges
from cinnpy.ir.arith.simplify import simplify
from cinnpy.ir.expr import FALSE, TRUE, Buffer, Expr, Load, Select
from cinnpy.ir.expr.operators import in_range
from cinnpy.ir.expr.walk import loads
from cinnpy.ir.nodes.program import Program
from cinnpy.ir.nodes.stmt import Allocate, Body, Check, For, If, Issue, Stmt, Store, buffers_written, descend, walk
from cinnpy.ir.passes.loops.loop_ranges import comparisons, narrowed

_MAX_NESTED = 6  # each tightened loop makes the later proofs inside it dearer


def tighten_loops(program: Program) -> Program:
    return program.with_bodies(_body)


def _body(body: Body, ranges: Ranges, left: int = _MAX_NESTED) -> Body:
    def tightened(stmt: Stmt) -> Stmt:
        new = _tightened(stmt, ranges)
        return descend(new, ranges, partial(_body, left=left - (new.exprs != stmt.exprs)))

    return tuple(map(tightened, body)) if left else body


def _tightened(loop: Stmt, ranges: Ranges) -> Stmt:
    if not (isinstance(loop, For) and loop.kind in ("serial", "parallel")):
        return loop
    private = {buffer for stmt in walk(loop.body) if isinstance(stmt, Allocate) for buffer in stmt.buffers}
    values = _needed(loop.body, ranges.within(loop.var, loop.stop, loop.start), private) or ()
    loaded = set(loads(loop.exprs))

    def is_movable(load: Load) -> bool:
        """A load may be in range only inside the loops that it is in."""
        is_same = load.free <= ranges.bounds.keys() and load.buffer not in private.union(buffers_written(loop.body))
        return is_same and all(simplify(in_range(x, load.buffer.size), ranges) is TRUE for x in load.indices)

    return narrowed(loop, [value for value in values if all(x in loaded or is_movable(x) for x in loads([value]))])


def _needed(body: Body, ranges: Ranges, private: set[Buffer]) -> list[Expr] | None:
    """Values that are all at least 0 whenever `body` has a side effect outside `private`. None if it has none."""
    common: list[Expr] | None = None
    for stmt in body:
        values = _needed_by(stmt, ranges, private)
        if values is not None:
            common = values if common is None else [value for value in common if value in values]
    return common


def _needed_by(stmt: Stmt, ranges: Ranges, private: set[Buffer]) -> list[Expr] | None:
    match stmt:
        case Store() if stmt.place.buffer in private:
            return None
        case Issue():  # its results matter only through the stores that follow it
            return None
        case Check():
            return _implied(stmt.failed)
        case Allocate():
            return _needed(stmt.body, ranges, private)
        case If() if not stmt.otherwise:
            values = _needed(stmt.then, ranges, private)
            return None if values is None else [*_implied(stmt.condition), *values]
        case For():
            inner = ranges.within(stmt.var, stmt.stop, stmt.start)
            values = _needed(stmt.body, inner, private)
            if values is None:
                return None
            return [bound for value in values if (bound := inner.extreme(value, [stmt.var], upper=True)) is not None]
    return []


def _implied(condition: Expr) -> list[Expr]:
    if isinstance(condition, Select) and condition.operands[2] is FALSE:
        return [value for part in condition.operands[:2] for value in _implied(part)]
    return [part.value for part in comparisons(condition)]
