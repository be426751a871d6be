"""Asks isl whether two points of a program's statements can touch the same element."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from cinnpy.ir.analysis.dependences import equal
from cinnpy.ir.arith.isl import Model
from cinnpy.ir.arith.ranges import Ranges
from cinnpy.ir.expr import FALSE, Expr, Load, Var, index
from cinnpy.ir.expr.operators import all_of, any_of
from cinnpy.ir.expr.walk import substituter
from cinnpy.ir.nodes.block import Axis
from cinnpy.numpy.program import Stage, Update

Access = tuple[Stage | Update, Load]
Relation = Callable[[Sequence[Expr], Sequence[Expr]], Expr]  # of the two points


def differ(ours: Sequence[Expr], theirs: Sequence[Expr]) -> Expr:
    return any_of(index.less(*x) for a, b in zip(ours, theirs, strict=True) for x in ((a, b), (b, a)))


def may_meet(first: Access, second: Access, relation: Relation, around: Sequence[Axis]) -> bool:
    """Whether some points in that `relation` access one element, in the same step of the loops `around`."""
    ranges, points, elements, tests = Ranges(), [], [], []
    for axis in around:
        ranges = ranges.within(axis.var, axis.extent)
    for statement, load in (first, second):
        axes = statement.axes + (statement.over if isinstance(statement, Stage) else ())
        own = {axis.var: Var(axis.var.name) for axis in axes}
        renamed = substituter(own)
        for axis in axes:
            ranges = ranges.within(own[axis.var], renamed(axis.extent))
        points.append([*own.values()])
        elements.append([*map(renamed, load.indices)])
        tests += [renamed(test) for test in statement.guard if not test.has_load]
    # A loaded index may be anything.
    pairs = [pair for pair in zip(*elements, strict=True) if not (pair[0].has_load or pair[1].has_load)]
    tests += [*equal([a for a, _ in pairs], [b for _, b in pairs]), relation(*points)]
    if all_of(tests) is FALSE:
        return False
    model = Model(Ranges())
    return model.any_of(model.points(ranges, ranges.bounds, [], tests, splits=8)) is not None


def reads_what_it_writes(update: Update, around: Sequence[Axis]) -> bool:
    """Whether a point of the update may read an element that another of its points writes."""
    is_one_to_one = all(axis.kind == "spatial" for axis in update.axes)
    own = [x for x in update.loads if x.buffer is update.buffer and not (is_one_to_one and x is update.place)]
    return bool(update.axes) and any(may_meet((update, x), (update, update.place), differ, around) for x in own)
