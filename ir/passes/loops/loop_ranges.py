"""Solves conditions for a loop variable, for the passes that partition loops or tighten their bounds."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from cinnpy.ir.analysis.accesses import constant_stride
from cinnpy.ir.expr import Expr, NonNegative, Var, index
from cinnpy.ir.expr.operators import conjuncts
from cinnpy.ir.nodes.stmt import For


def comparisons(condition: Expr) -> list[NonNegative]:
    """The index comparisons that `condition` implies."""
    return [part for part in conjuncts(condition) if isinstance(part, NonNegative)]


def threshold(value: Expr, var: Var, weight: int) -> Expr:
    """The first `var` at which `value >= 0` turns true (if the slope `weight` is positive) or false (if negative)."""
    rest = value - var * weight
    return index.ceildiv(-rest, weight) if weight > 0 else rest // -weight + 1


def narrowed(loop: For, values: Iterable[Expr]) -> For:
    """`loop` narrowed to the iterations in which each of `values` is at least 0. Non-linear values are ignored."""
    start, stop = loop.start, loop.stop
    for value in values:
        weight = constant_stride(value, loop.var) or 0
        if weight > 0:
            start = index.maximum(start, threshold(value, loop.var, weight))
        elif weight < 0:
            stop = index.minimum(stop, threshold(value, loop.var, weight))
    return replace(loop, start=start, stop=stop)


def clamped(value: Expr, start: Expr, stop: Expr) -> Expr:
    return value if value is start else index.maximum(index.minimum(value, stop), start)
