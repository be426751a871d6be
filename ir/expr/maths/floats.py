"""What the routines need to know about float32 and float64, and the bit tricks that they share."""

from __future__ import annotations

import math

from cinnpy.ir.expr.dtypes import FLOAT32, DType
from cinnpy.ir.expr.maths.term import Term

LN2, LOG2_E = math.log(2), 1 / math.log(2)


def is_single(x: Term) -> bool:
    return x.dtype is FLOAT32


def fraction_bits(x: Term) -> int:
    return 23 if is_single(x) else 52


def bias(x: Term) -> int:
    return 127 if is_single(x) else 1023


def unsigned_bits(x: Term) -> Term:
    return x.bitcast(DType[f"uint{x.dtype.bits}"])


def rounder(x: Term, offset: int = 0) -> float:
    """The magic constant whose addition rounds to an integer n, and leaves `n + offset` in the sum's low bits."""
    return float((3 << fraction_bits(x) - 1) + offset)


def two_to_the(rounded: Term) -> Term:
    """The power of two whose biased exponent is in the low bits of `rounded`."""
    return (rounded.bits << fraction_bits(rounded)).bitcast(rounded.dtype)


def clamped(x: Term, low: float, high: float) -> Term:
    """Clamps `x` in two instructions, and propagates NaN."""
    return x.apply("clamp_min", low).apply("clamp_max", high)


def with_sign_of(x: Term, magnitude: Term) -> Term:
    """`copysign` for a magnitude whose sign bit is known to be clear."""
    return (magnitude.bits | (x.bits & x.like(-0.0).bits)).bitcast(x.dtype)


def flipped_by(x: Term, value: Term) -> Term:
    """`value`, negated if the sign bit of `x` is set."""
    return (value.bits ^ (x.bits & x.like(-0.0).bits)).bitcast(x.dtype)


def is_normal(x: Term) -> Term:
    """Whether `x` is positive, finite and not subnormal."""
    return is_between(x, 2.0 ** (1 - bias(x)), math.inf)


def is_between(x: Term, low: float, high: float) -> Term:
    """`low <= x < high`, for positive bounds, in one comparison."""
    first = unsigned_bits(x.like(low))
    return unsigned_bits(x) - first < unsigned_bits(x.like(high)) - first
