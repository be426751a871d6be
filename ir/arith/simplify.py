"""Simplifies index arithmetic using the variables' ranges. The user's own arithmetic is left alone."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator
from functools import partial

from cinnpy.ir.arith.ranges import Ranges
from cinnpy.ir.expr import (
    FALSE,
    TRUE,
    ZERO,
    Buffer,
    Const,
    Expr,
    FusedIndex,
    IndexOp,
    Load,
    NonNegative,
    SplitIndex,
    Sum,
    Var,
    index,
)
from cinnpy.ir.expr.dtypes import BOOL
from cinnpy.ir.expr.walk import Rewriter, plain_rule


def simplifier(ranges: Ranges, kept: Collection[Buffer] = ()) -> Rewriter:
    """It leaves alone the accesses to the buffers `kept`."""
    rule = partial(_simplify_node, ranges=ranges)
    if kept:
        return Rewriter(rule, keep=lambda node: isinstance(node, Load) and node.buffer in kept)
    return Rewriter(rule, memory=ranges.simplified)


def simplify(value: Expr, ranges: Ranges) -> Expr:
    return simplifier(ranges)(value)


def _simplify_node(node: Expr, ranges: Ranges) -> Expr:
    match node:
        case Var() if node in ranges.bounds:
            first, last = ranges.bounds[node]
            return first if first is last else node
        case SplitIndex() | FusedIndex():
            return _simplify_node(plain_rule(node), ranges)
        case Sum():
            # Rebuilding a division pulls whole terms out of it, and leaves a new division among the atoms.
            parts = [_simplify_node(x, ranges) if isinstance(x, IndexOp) else x for x in node.operands]
            return recombined(index.combine(zip(parts, node.coefficients, strict=True), node.offset), ranges)
        case IndexOp("floordiv" | "mod" as name, (dividend, divisor)):
            return _divide(dividend, divisor, ranges)[name == "mod"]
        case IndexOp("min" | "max" as name, (a, b)):
            if ranges.proves(b - a):
                return a if name == "min" else b
            if ranges.proves(a - b):
                return b if name == "min" else a
        case NonNegative():
            decided = ranges.decide(node)
            return _without_division(node, ranges) if decided is None else Const(decided, BOOL)
        case Load(buffer, indices) if node.mask is TRUE:
            return Load(buffer, indices)
        case Load() if node.mask is FALSE:
            return Const(0, node.dtype)
    return node


def _without_division(test: NonNegative, ranges: Ranges) -> Expr:
    """Turns `x // 3 < y` into `x < 3 * y`, which is linear, so that a loop can be cut where it flips."""
    divisions = [(x, weight) for x, weight in index.terms(test.value)[0].items() if not isinstance(x, Var)]
    match divisions:
        case [(IndexOp("floordiv", (dividend, Const(divisor))) as atom, 1 | -1 as weight)]:
            rest = test.value - atom * weight
            if all(abs(bound) * divisor < index.SIZE_LIMIT for bound in ranges.interval(rest)):
                return index.non_negative(rest * divisor + (dividend if weight > 0 else divisor - 1 - dividend))
    return test


def _divide(dividend: Expr, divisor: Expr, ranges: Ranges) -> tuple[Expr, Expr]:
    """The quotient and the remainder."""
    if isinstance(divisor, Const):
        return _divide_by_constant(dividend, divisor.value, ranges)
    if not ranges.proves(divisor - 1):
        return dividend // divisor, dividend % divisor
    whole = _multiples(dividend, divisor)
    rest = dividend - whole * divisor
    for shift in (0, -1):
        shifted = rest - divisor * shift
        if ranges.proves(shifted) and ranges.proves(divisor - 1 - shifted):
            return whole + shift, shifted
    return whole + rest // divisor, rest % divisor


def _multiples(dividend: Expr, divisor: Expr) -> Expr:
    """What the terms of `dividend` that are multiples of the divisor's leading term contribute to the quotient."""
    leading, scale = max(index.terms(divisor)[0].items(), key=lambda term: len(index.factors(term[0])))
    whole: Expr = ZERO
    for atom, weight in index.terms(dividend)[0].items():
        others = list(index.factors(atom))
        for factor in index.factors(leading):
            if factor not in others:
                break
            others.remove(factor)
        else:
            if weight % scale == 0:
                whole += index.product(others) * (weight // scale)
    return whole


def _divide_by_constant(dividend: Expr, divisor: int, ranges: Ranges) -> tuple[Expr, Expr]:
    low, high = ranges.interval(dividend)
    if math.isfinite(low) and math.isfinite(high) and low // divisor == high // divisor:
        quotient = int(low // divisor)
        return Const(quotient), dividend - quotient * divisor
    if low >= 0 and high < 2 * divisor and ranges.proves(divisor - 1 - dividend):  # by the guard of a split
        return ZERO, dividend
    # With dividend = coarse * step + fine, where step divides the divisor and 0 <= fine < step, only coarse matters.
    steps = {math.gcd(weight, divisor) for weight in index.terms(dividend)[0].values()}
    for step in sorted(steps - {1}, reverse=True):
        coarse, fine = index.divide_terms(dividend, step)
        low, high = ranges.interval(fine)
        if math.isfinite(low) and math.isfinite(high) and low // step == high // step:
            carry = int(low // step)
            quotient_of, rest = _divide_by_constant(coarse + carry, divisor // step, ranges)
            return quotient_of, rest * step + fine - carry * step
    return dividend // divisor, dividend % divisor


def recombined(value: Expr, ranges: Ranges) -> Expr:
    """Folds `x // d * d + x % d` back into `x`. The pattern arises when a fused loop indexes a dense buffer."""
    coefficients, _ = index.terms(value)
    for atom, weight in coefficients.items():
        factors = index.factors(atom)
        for position, factor in enumerate(factors):
            match factor:
                case IndexOp("mod", (whole, divisor)) if ranges.proves(divisor - 1):
                    quotients = [whole // divisor, *_merged_quotients(whole, divisor)]
                case FusedIndex(is_high=False):
                    whole, divisor = factor.whole, factor.stride
                    others = [x for term in coefficients for x in index.factors(term) if isinstance(x, FusedIndex)]
                    quotients = [x for x in others if x.is_high and x.operands[:2] == (whole, divisor)]
                case _:
                    continue
            scale = index.product(factors[:position] + factors[position + 1 :]) * weight
            for partner in [quotient * divisor * scale for quotient in quotients]:
                if all(coefficients.get(x) == share for x, share in index.terms(partner)[0].items()):
                    return recombined(value - atom * weight - partner + whole * scale, ranges)
    return value


def _merged_quotients(whole: Expr, divisor: Expr) -> Iterator[Expr]:
    """`(p + x // a) // d` in its other form, `(p * a + x) // (a * d)`."""
    for atom, weight in index.terms(whole)[0].items():
        match atom:
            case IndexOp("floordiv", (inner, Const(first))) if weight == 1 and first > 0 and isinstance(divisor, Const):
                yield ((whole - atom) * first + inner) // (divisor * first)


def rejoined(value: Expr) -> Expr:
    """The variable of a fused loop, where `value` is the row-major position of the loops that were fused."""
    is_fused = isinstance(value, Sum) and any(isinstance(atom, FusedIndex) for atom in value.operands)
    return recombined(value, Ranges()) if is_fused else value


def unfusing_rule(node: Expr) -> Expr:
    node = plain_rule(node) if isinstance(node, SplitIndex) else node
    is_linear = not isinstance(node, Sum) or all(isinstance(atom, Var) for atom in node.operands)
    return node if is_linear else recombined(node, Ranges())


def unfused(value: Expr) -> Expr:
    """Recombines the halves of fused indices in `value`. It must come before any simplifying, which would hide them."""
    return Rewriter(unfusing_rule)(value)
