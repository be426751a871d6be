"""Which index arithmetic fits in 32 bits.

The magnitude of each index is bounded by a polynomial in the magnitudes of the sizes. One polynomial covers them all,
so a launch has a single number to compare with the limit.
"""

from __future__ import annotations

import math
from collections.abc import Iterable

from cinnpy.ir import index
from cinnpy.ir.dtypes import INT64
from cinnpy.ir.expr import Const, Expr, IndexOp, Select, Sum, Var
from cinnpy.ir.walk import ordered, postorder

INT_LIMIT = (1 << 31) - 1

Polynomial = dict[tuple[Var, ...], float]  # the coefficient of each product of sizes; none is negative


class Widths:
    """Only `sizes` are taken to be small. With none, what is narrow is so at every launch."""

    def __init__(self, sizes: Iterable[Var]) -> None:
        self.bound: Polynomial = {}  # covers every node that has been called narrow
        self._sizes = frozenset(sizes)
        self._variables: dict[Expr, Polynomial | None] = {size: {(size,): 1} for size in self._sizes}
        self._known = dict(self._variables)

    def enter(self, var: Var, start: Expr, stop: Expr) -> None:
        """From here on, `var` runs from `start` to `stop`."""
        first, last = self._of(start), self._of(stop)
        self._variables[var] = None if first is None or last is None else _larger(first, last)
        self._known = dict(self._variables)

    def is_narrow(self, node: Expr) -> bool:
        magnitude = self._of(node)
        if magnitude is not None and not isinstance(node, Const):
            self.bound = _larger(self.bound, magnitude)
        return magnitude is not None

    def _of(self, root: Expr) -> Polynomial | None:
        known = self._known
        if root.dtype is INT64 and root not in known:
            for node in postorder([root], skip=lambda node: node in known or node.dtype is not INT64):
                magnitude = self._magnitude(node)
                known[node] = magnitude if magnitude is not None and sum(magnitude.values()) < INT_LIMIT else None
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
                    # A later factor may be 0, so the products on the way have to fit too.
                    product = _larger(product, _times(product, part))
                return product
            case IndexOp("floordiv" | "div", (_, divisor)):
                return _total([{(): 1}, self._divided(parts[0], divisor)])
            case IndexOp("mod" | "rem"):
                return parts[1]
        return _larger(*parts)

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


def _larger(a: Polynomial, b: Polynomial) -> Polynomial:
    return {term: max(a.get(term, 0), b.get(term, 0)) for term in a | b}


def _total(parts: Iterable[Polynomial]) -> Polynomial:
    total: Polynomial = {}
    for part in parts:
        for term, weight in part.items():
            total[term] = total.get(term, 0) + weight
    return total


def _times(a: Polynomial, b: Polynomial) -> Polynomial:
    return _total({tuple(ordered(x + y)): p * q} for x, p in a.items() for y, q in b.items())
