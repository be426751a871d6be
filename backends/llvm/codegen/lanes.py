"""How an index changes from lane to lane of a vectorized loop."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from cinnpy.ir.analysis import accesses
from cinnpy.ir.expr import ONE, TRUE, ZERO, Const, Expr, IndexOp, Load, Sum, Var, index
from cinnpy.ir.expr.evaluate import evaluate
from cinnpy.ir.expr.operators import all_of
from cinnpy.ir.expr.walk import Rewriter, postorder, substitute
from cinnpy.ir.nodes.stmt import For


@dataclass(frozen=True)
class Spread:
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
    """`var` takes `values`, one in each lane. `varying` is it, and the inner loop variables that differ by lane."""

    var: Var
    values: range
    varying: frozenset[Var]
    _spreads: dict[Expr, Spread] = field(default_factory=dict, compare=False)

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

    def in_powers_of_two(self) -> Iterator[Lanes]:
        left = self.values
        while left:
            size = 1 << len(left).bit_length() - 1
            yield Lanes(self.var, left[:size], self.varying)
            left = left[size:]

    def including(self, var: Var) -> Lanes:
        return replace(self, varying=self.varying | {var}, _spreads={})

    def spread(self, value: Expr) -> Spread:
        if value not in self._spreads:
            self._spreads[value] = self._spread(value)
        return self._spreads[value]

    def _spread(self, value: Expr) -> Spread:
        coefficients, offset = index.terms(value)
        base, rest, stride, offsets = {}, {}, [], [0] * self.width
        for atom, weight in coefficients.items():
            if not self.varies(atom):
                base[atom] = weight
            elif self._is_known(atom):
                steps = self.values if atom is self.var else [evaluate(atom, {self.var: k}) for k in self.values]
                offsets = [total + weight * step for total, step in zip(offsets, steps, strict=True)]
            elif (step := accesses.stride(atom, self.var)) is not None and not self.varies(step):
                stride.append((step, weight))
            else:
                rest[atom] = weight
        step, first = index.combine(stride), index.from_terms(base, offset)
        first = first + step * self.values.start if self.values.start else first
        return Spread(first, tuple(offsets), step, index.from_terms(rest))

    def _is_known(self, atom: Expr) -> bool:
        return atom.free == {self.var} and all(isinstance(x, Var | Const | Sum | IndexOp) for x in postorder([atom]))

    def usual_form(self, access: Load) -> tuple[Expr, Expr] | None:
        """An index with fixed distances that the access has most of the time, and the test for when it does.

        Mostly a clamp is not reached, a vector lies within one row of a fused loop, and a view's last stride is 1.
        """
        position = access.indices[0]
        if self.spread(position).is_fixed:
            return None
        tests: list[Expr] = []
        usual = Rewriter(
            lambda node: self._usual(node, tests),
            keep=lambda node: not self.varies(node) or not isinstance(node, Sum | IndexOp),
        )(position)
        step = self.spread(usual).stride
        if isinstance(step, Var) and step in (access.buffer.strides or ()):
            tests += [index.less_equal(step, 1), index.less_equal(1, step)]
            usual = substitute(usual, {step: ONE})
        test = all_of(tests)
        hopeless = isinstance(test, Const) and test is not TRUE
        return (usual, test) if self.spread(usual).is_fixed and not hopeless else None

    def _usual(self, node: Expr, tests: list[Expr]) -> Expr:
        if not isinstance(node, IndexOp) or node.name == "mul" or self._is_known(node):
            return node
        moving, fixed = node.operands
        if node.name in ("min", "max") and self.varies(fixed):
            moving, fixed = fixed, moving
        spread = self.spread(moving)
        if self.varies(fixed) or not spread.is_fixed:
            return node
        least, reach = spread.base + min(spread.offsets), max(spread.offsets) - min(spread.offsets)
        if node.name in ("min", "max"):
            tests.append(
                index.less_equal(least + reach, fixed) if node.name == "min" else index.less_equal(fixed, least)
            )
            return moving
        if isinstance(fixed, Const) and fixed.value <= reach:
            return node
        tests += [index.less(0, fixed), index.less(least % fixed + reach, fixed)]
        return least // fixed if node.name in ("div", "floordiv") else moving - least + least % fixed
