"""How an index changes from lane to lane of a vectorized loop."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

from cinnpy.ir.analysis import accesses
from cinnpy.ir.expr import ONE, TRUE, ZERO, Const, Expr, IndexOp, Load, NonNegative, Op, Select, Sum, Var, index
from cinnpy.ir.expr.dtypes import BOOL
from cinnpy.ir.expr.evaluate import evaluate, evaluate_node
from cinnpy.ir.expr.operators import all_of
from cinnpy.ir.expr.walk import Rewriter, postorder, substitute
from cinnpy.ir.nodes.stmt import Body, For, If


@dataclass(frozen=True)
class LaneIndex:
    """In lane `k` the index is `base + offsets[k] + k * stride + rest`. Only `rest` depends on the lane."""

    base: Expr
    offsets: tuple[int, ...]
    stride: Expr
    rest: Expr

    @property
    def is_fixed(self) -> bool:
        """Whether the distances between the lanes are known at compile time."""
        return self.stride is ZERO and self.rest is ZERO


@dataclass(frozen=True)
class Lanes:
    """The lanes of a vectorized loop: `var` takes one of `values` in each.

    `varying` holds `var` and the variables of inner loops that differ from lane to lane.
    """

    var: Var
    values: range
    varying: frozenset[Var]
    _decomposed: dict[Expr, LaneIndex] = field(default_factory=dict, compare=False)

    @staticmethod
    def of(loop: For) -> Lanes:
        start, stop = index.as_int(loop.start), index.as_int(loop.stop)
        assert start is not None and stop is not None, "a vectorized loop has constant bounds"
        return Lanes(loop.var, range(start, stop), frozenset([loop.var]))

    @property
    def width(self) -> int:
        return len(self.values)

    def varies(self, node: Expr) -> bool:
        return not self.varying.isdisjoint(node.free)

    def including(self, var: Var) -> Lanes:
        return replace(self, varying=self.varying | {var}, _decomposed={})

    def decompose(self, value: Expr) -> LaneIndex:
        if value not in self._decomposed:
            self._decomposed[value] = self._decompose(value)
        return self._decomposed[value]

    def _decompose(self, value: Expr) -> LaneIndex:
        coefficients, offset = index.terms(value)
        base, rest, stride, offsets = {}, {}, [], [0] * self.width
        for atom, weight in coefficients.items():
            if not self.varies(atom):
                base[atom] = weight
            elif self._is_constant_per_lane(atom):
                steps = self.values if atom is self.var else _in_each_lane(atom, self.var, self.values)
                offsets = [total + weight * step for total, step in zip(offsets, steps, strict=True)]
            elif atom.free & self.varying == {self.var} and (step := accesses.stride(atom, self.var)) is not None:
                stride.append((step, weight))
            else:
                rest[atom] = weight
        step, first = index.combine(stride), index.from_terms(base, offset)
        first = first + step * self.values.start if self.values.start else first
        return LaneIndex(first, tuple(offsets), step, index.from_terms(rest))

    def _is_constant_per_lane(self, atom: Expr) -> bool:
        return len(atom.free) == 1 and self.var in atom.free and not atom.has_load and _is_on_indices(atom)

    def known(self, condition: Expr) -> tuple[bool, ...] | None:
        """The value of `condition` in each lane, if it depends on nothing else."""
        return _in_each_lane(condition, self.var, self.values) if self._is_constant_per_lane(condition) else None

    def guarded(self, body: Body) -> tuple[tuple[bool, ...], Body]:
        """The active lanes and the statements under the guard, if `body` is one guard that is known in each lane."""
        match body:
            case (If(condition, then, ()),) if (known := self.known(condition)) is not None:
                return known, then
        return (True,) * self.width, body

    def fast_path_index(self, access: Load) -> tuple[Expr, Expr] | None:
        """A simpler index for the common case, with constant lane offsets, and the run-time test for that case.

        In the common case no clamp takes effect, a vector lies within one row of a fused loop, and a view's last stride
        is 1.
        """
        position = access.indices[0]
        if self.decompose(position).is_fixed:
            return None
        tests: list[Expr] = []
        fast = Rewriter(
            lambda node: self._simplify_for_fast_path(node, tests),
            keep=lambda node: not self.varies(node) or not isinstance(node, Sum | IndexOp),
        )(position)
        step = self.decompose(fast).stride
        if isinstance(step, Var) and step in (access.buffer.strides or ()) and not access.buffer.known_strides:
            tests += [index.less_equal(step, 1), index.less_equal(1, step)]
            fast = substitute(fast, {step: ONE})
        test = all_of(tests)
        never_holds = isinstance(test, Const) and test is not TRUE
        return (fast, test) if self.decompose(fast).is_fixed and not never_holds else None

    def _simplify_for_fast_path(self, node: Expr, tests: list[Expr]) -> Expr:
        if not isinstance(node, IndexOp) or node.name == "mul" or self._is_constant_per_lane(node):
            return node
        moving, fixed = node.operands
        if node.name in ("min", "max") and self.varies(fixed):
            moving, fixed = fixed, moving
        lane_index = self.decompose(moving)
        if self.varies(fixed) or not lane_index.is_fixed:
            return node
        least, span = lane_index.base + min(lane_index.offsets), max(lane_index.offsets) - min(lane_index.offsets)
        if node.name in ("min", "max"):
            tests.append(
                index.less_equal(least + span, fixed) if node.name == "min" else index.less_equal(fixed, least)
            )
            return moving
        if isinstance(fixed, Const) and fixed.value <= span:
            return node
        tests += [index.less(0, fixed), index.less(least % fixed + span, fixed)]
        return least // fixed if node.name in ("div", "floordiv") else moving - least + least % fixed


@lru_cache(maxsize=256)
def _is_on_indices(value: Expr) -> bool:
    """Whether `value` holds only index arithmetic and logic, which is quick to evaluate."""
    kinds = Var | Const | Sum | IndexOp | NonNegative | Select
    return all(isinstance(x, kinds) or (isinstance(x, Op) and x.operands[0].dtype is BOOL) for x in postorder([value]))


@lru_cache(maxsize=256)
def _in_each_lane(value: Expr, var: Var, lanes: range) -> tuple[Any, ...]:
    known: dict[Expr, Sequence[Any]] = {var: lanes}
    for node in postorder([value], lambda node: node is var):
        rows = zip(*[known[operand] for operand in node.operands], strict=True)
        is_constant = isinstance(node, Const)
        known[node] = [evaluate(node, {})] * len(lanes) if is_constant else [evaluate_node(node, [*x]) for x in rows]
    return tuple(known[value])
