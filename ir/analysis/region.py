"""Bounds inference: bounding boxes, possibly strided, of the indices that a set of iterations accesses."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

from cinnpy.ir.analysis.space import Space
from cinnpy.ir.arith.isl import Model
from cinnpy.ir.arith.ranges import LONGEST_DATA_BOUND, Ranges
from cinnpy.ir.arith.simplify import simplify
from cinnpy.ir.expr import ONE, ZERO, Const, Expr, IndexOp, Var, index
from cinnpy.ir.expr.walk import Rewriter
from cinnpy.ir.nodes.block import Axis, Block


@dataclass(frozen=True)
class Span:
    """The values `base + stride * position + ...`, with one position for each (stride, extent), coarsest first."""

    base: Expr
    steps: tuple[tuple[int, Expr], ...]

    @staticmethod
    def dense(base: Expr, extent: Expr) -> Span:
        return Span(base, () if extent is ONE else ((1, extent),))

    @property
    def size(self) -> Expr:
        return index.product(extent for _, extent in self.steps)

    def offset_of(self, value: Expr) -> Expr:
        """How many of the span's values come before `value`, which is one of them."""
        rest, offset = value - self.base, index.of(0)
        for stride, extent in self.steps:
            offset, rest = offset * extent + rest // stride, rest % stride
        return offset


def span(uses: Sequence[tuple[Expr, Space]], extent: Expr | None, even: bool = True) -> Span | None:
    """A span that covers each index over all values of its space's free variables. None if there is no bound.

    Only values below `extent` matter. With `even`, a size that varies with the fixed loops is replaced by its constant
    upper bound, if it has one.
    """
    whole = None if extent is None else Span.dense(ZERO, extent)
    outer = uses[0][1].outer
    if any(value.has_load for value, _ in uses):
        return whole
    values = [(simplify(value, space.ranges), space) for value, space in uses]
    strided = {_strided(value, space) for value, space in values}
    if len(strided) == 1 and (found := strided.pop()) is not None:
        return found
    lows = [space.ranges.extreme(value, space.free, upper=False) for value, space in values]
    highs = [space.ranges.extreme(value, space.free, upper=True) for value, space in values]
    low = _hull(lows, upper=False) or (None if extent is None else ZERO)
    high = _hull(highs, upper=True) or (None if extent is None else extent - 1)
    if low is None or high is None:
        return None
    low, high = simplify(low, outer), simplify(high, outer)
    if extent is not None:
        if outer.proves(-low) or not _varies(low, outer):
            low = simplify(index.maximum(low, 0), outer) if outer.proves(-low) or outer.proves(low) else low
        if outer.proves(high - extent + 1) and (low is ZERO or not _varies(high, outer)):
            high = extent - 1
    size = simplify(high - low + 1, outer)
    if even and _varies(size, outer) and not any(atom in outer.bounds for atom in index.terms(size)[0]):
        size = constant_bound(size, outer) or size
    if extent is not None and outer.proves(size - extent):
        return whole
    return Span.dense(low, size)


def _varies(value: Expr, outer: Ranges) -> bool:
    return not value.free.isdisjoint(outer.bounds)


def _hull(bounds: Sequence[Expr | None], upper: bool) -> Expr | None:
    known = [bound for bound in bounds if bound is not None and not bound.has_load]
    return reduce(index.maximum if upper else index.minimum, known) if len(known) == len(bounds) else None


def _strided(value: Expr, space: Space) -> Span | None:
    """The exact span of a linear index with a stride above 1. None for any other index."""
    coefficients, _ = index.terms(value)
    moving = {atom: weight for atom, weight in coefficients.items() if not atom.free.isdisjoint(space.free)}
    base = value - index.from_terms(moving)
    steps: list[tuple[int, Expr]] = []
    for atom, weight in sorted(moving.items(), key=lambda term: abs(term[1])):
        if not isinstance(atom, Var) or (extent := space.free[atom]).has_load or _varies(extent, space.ranges):
            return None
        if weight < 0:
            base, weight = base + (extent - 1) * weight, -weight
        reached = index.as_int(index.combine((count - 1, stride) for stride, count in steps))
        if reached is None:
            return None
        if steps and weight % steps[-1][0] == 0 and weight <= steps[-1][0] * (index.as_int(steps[-1][1]) or 0):
            stride, count = steps[-1]
            steps[-1] = stride, count + (extent - 1) * (weight // stride)
        elif weight > reached:
            steps.append((weight, extent))
        else:
            return None
    return Span(base, tuple(reversed(steps))) if any(stride > 1 for stride, _ in steps) else None


def constant_bound(value: Expr, ranges: Ranges) -> Const | None:
    """The maximum of `value` over the loops of `ranges`, if there is one that is independent of the symbolic sizes."""
    model = Model(ranges)
    greatest = model.supremum(model.points(ranges, (), [value]))
    if math.isinf(greatest) or (greatest >= LONGEST_DATA_BOUND and _is_data_dependent(value, ranges)):
        return None
    return Const(greatest)


def invariant_bound(value: Expr, ranges: Ranges) -> Expr | None:
    """A loop-invariant upper bound on `value`. It does not hold in the iterations that a split's tail guard skips."""
    if value.has_load:
        return None
    if not _varies(value, ranges):
        return value
    ranges = ranges.about(value)
    bound = constant_bound(value, ranges) or ranges.extreme(value, ranges.bounds, upper=True)
    return None if bound is None or bound.has_load else bound


def _is_data_dependent(value: Expr, ranges: Ranges) -> bool:
    """Whether `value` depends on a ragged (data-dependent) loop, directly or through the bounds of another loop."""
    return any(first.has_load or last.has_load for first, last in ranges.about(value).bounds.values())


def reach_of(block: Block, values: Sequence[Expr]) -> tuple[Axis, int, int] | None:
    """The axis, weight and lag such that the indices `values` reach as far as `weight * axis + lag`, clamps aside."""
    ranges, spatial = Ranges(), {axis.var: axis for axis in block.axes_of("spatial")}
    for axis in block.axes_of("reduce"):
        ranges = ranges.within(axis.var, axis.extent)

    def unclamped(node: Expr) -> Expr:
        is_clamp = isinstance(node, IndexOp) and node.name in ("min", "max")
        moving = [x for x in node.operands if not x.free.isdisjoint(spatial)]
        return moving[0] if is_clamp and len(moving) == 1 else node

    furthest = [ranges.extreme(Rewriter(unclamped)(value), ranges.bounds, upper=True) for value in values]
    forms = [index.terms(value) for value in furthest if value is not None]
    match list({term for coefficients, _ in forms for term in coefficients.items()}):
        case [(Var() as var, weight)] if var in spatial and None not in furthest:
            return spatial[var], weight, max(offset for _, offset in forms)
    return None
