"""Quotients and remainders, bit for bit as NumPy gives them.

On floats, one division estimates the whole quotient, and an `fma` gives the exact remainder, whose sign tells whether
the estimate was one too high.
"""

from __future__ import annotations

import math

from cinnpy.ir.expr.dtypes import FLOAT64
from cinnpy.ir.expr.maths.floats import flipped_by, fraction_bits, is_single, with_sign_of
from cinnpy.ir.expr.maths.term import Term


def trunc_divide(a: Term, b: Term) -> Term:
    return (a / b).apply("trunc") if a.dtype.is_float else a.apply("trunc_quotient", b)


def fmod(a: Term, b: Term) -> Term:
    if not a.dtype.is_float:
        return a.apply("trunc_remainder", b)
    size, divisor = abs(a), abs(b)
    rest = (-(size / divisor).apply("trunc")).fma(divisor, size)
    # A `rest` below the divisor is exact. Otherwise the quotient is too large for the type, or is not finite.
    wider = fmod(a.cast(FLOAT64), b.cast(FLOAT64)).cast(a.dtype) if is_single(a) else a.unexpanded("fmod", b)
    return (abs(rest) < divisor).select(with_sign_of(a, rest + (rest < 0).select(divisor, 0)), wider)


def remainder(a: Term, b: Term) -> Term:
    general = _remainder_by_fmod(a, b)
    if not a.dtype.is_float or a.prefers_libm:
        return general
    is_ordinary, _, rest = _floored_step(a, b)
    return is_ordinary.select(with_sign_of(b, rest + (rest < 0).select(abs(b), 0)), general)


def floor_divide(a: Term, b: Term) -> Term:
    general = _floor_divide_by_fmod(a, b)
    if not a.dtype.is_float or a.prefers_libm:
        return general
    is_ordinary, quotient, rest = _floored_step(a, b)
    return is_ordinary.select(quotient - (rest < 0).select(a.like(1), 0), general)


def _floored_step(a: Term, b: Term) -> tuple[Term, Term, Term]:
    """Whether one step is enough, the estimated quotient, and its remainder times the sign of `b`.

    NumPy rounds twice on the way to its quotient, so that is the true floor only while two bits are spare.
    """
    quotient = (a / b).apply("floor")
    is_ordinary = (abs(quotient) < 2.0 ** (fraction_bits(a) - 2)) & (abs(b) < math.inf)
    return is_ordinary, quotient, flipped_by(b, (-quotient).fma(b, a))


def _overshoots(rest: Term, divisor: Term) -> Term:
    """Whether the truncated quotient that left `rest` is one above the floored one."""
    return rest.differs(0) & ((rest < 0) ^ (divisor < 0))


def _remainder_by_fmod(a: Term, b: Term) -> Term:
    rest = a.apply("fmod", b)
    if a.dtype.kind == "u":
        return rest
    floored = _overshoots(rest, b).select(rest + b, rest)
    return rest.equals(0).select(rest.apply("copysign", b), floored) if a.dtype.is_float else floored


def _floor_divide_by_fmod(a: Term, b: Term) -> Term:
    if a.dtype.kind == "u":
        return a.apply("trunc_quotient", b)
    rest = a.apply("fmod", b)
    excess = _overshoots(rest, b).cast(a.dtype)
    if not a.dtype.is_float:
        return a.apply("trunc_quotient", b) - excess
    # floor(a / b) would round up to a whole number first: 1.0 // 0.1 is 9.
    nearly = (a - rest) / b - excess
    below = nearly.apply("floor")
    whole = (nearly - below > 0.5).select(below + 1, below)
    return b.equals(0).select(a / b, nearly.equals(0).select(nearly.apply("copysign", a / b), whole))
