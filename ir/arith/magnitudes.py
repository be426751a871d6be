"""Bounds the absolute value of index arithmetic by a polynomial in the sizes, to show that it cannot overflow."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable

from cinnpy.ir.expr import Const, Expr, IndexOp, Select, Sum, Var, index
from cinnpy.ir.expr.dtypes import INT64
from cinnpy.ir.expr.walk import ordered, postorder

# The coefficient of each product of variables, which stand for their absolute values. No coefficient is negative.
Polynomial = dict[tuple[Var, ...], float]


class Magnitudes:
    """Computes and caches magnitude bounds.

    A node has none if it depends on something unbounded, or if `fits` rejects the bound of any subexpression.
    """

    def __init__(self, sizes: Iterable[Var], fits: Callable[[Polynomial], bool]) -> None:
        self._sizes, self._fits = frozenset(sizes), fits
        self._assumed: dict[Expr, Polynomial | None] = {size: {(size,): 1} for size in self._sizes}
        self._known = dict(self._assumed)

    def assume(self, node: Expr, magnitude: Polynomial | None) -> None:
        """Declares the magnitude of a variable, or of another node that is not index arithmetic."""
        self._assumed[node] = magnitude
        if node in self._known and self._known[node] != magnitude:
            self._known = dict(self._assumed)
        self._known[node] = magnitude

    def of(self, root: Expr) -> Polynomial | None:
        known = self._known
        if root.dtype is INT64 and root not in known:
            for node in postorder([root], skip=lambda node: node in known or node.dtype is not INT64):
                magnitude = self._magnitude(node)
                known[node] = magnitude if magnitude is not None and self._fits(magnitude) else None
        return known.get(root)

    def _magnitude(self, node: Expr) -> Polynomial | None:
        if isinstance(node, Const):
            return {(): abs(node.value)}
        if not isinstance(node, Sum | IndexOp | Select):
            return None
        operands = node.operands[1:] if isinstance(node, Select) else node.operands
        parts = [part for operand in operands if (part := self._known[operand]) is not None]
        if len(parts) < len(operands):
            return None
        match node:
            case Sum():
                scaled = [
                    _times(part, {(): abs(weight)}) for part, weight in zip(parts, node.coefficients, strict=True)
                ]
                return _total([{(): abs(node.offset)}, *scaled])
            case IndexOp("mul"):
                product = parts[0]
                for part in parts[1:]:
                    # A later factor may be 0, so the partial products must not overflow either.
                    product = larger(product, _times(product, part))
                return product
            case IndexOp("floordiv" | "div", (_, divisor)):
                return _total([{(): 1}, self._divided(parts[0], divisor)])
            case IndexOp("mod" | "rem"):
                return parts[1]
        return larger(*parts)

    def _divided(self, dividend: Polynomial, divisor: Expr) -> Polynomial:
        if isinstance(divisor, Const):
            return _times(dividend, {(): 1 / max(abs(divisor.value), 1)})
        for factor in index.factors(divisor):
            if factor in self._sizes:
                dividend = _total({_without(term, factor): weight} for term, weight in dividend.items())
        return dividend


def whole_terms(polynomial: Polynomial) -> list[tuple[int, tuple[Var, ...]]]:
    return [(math.ceil(weight), term) for term, weight in polynomial.items()]


def _without(term: tuple[Var, ...], factor: Expr) -> tuple[Var, ...]:
    position = next((position for position, size in enumerate(term) if size is factor), len(term))
    return term[:position] + term[position + 1 :]


def larger(a: Polynomial, b: Polynomial) -> Polynomial:
    return {term: max(a.get(term, 0), b.get(term, 0)) for term in a | b}


def _total(parts: Iterable[Polynomial]) -> Polynomial:
    total: Polynomial = {}
    for part in parts:
        for term, weight in part.items():
            total[term] = total.get(term, 0) + weight
    return total


def _times(a: Polynomial, b: Polynomial) -> Polynomial:
    return _total({tuple(ordered(x + y)): p * q} for x, p in a.items() for y, q in b.items())
