"""Logarithms and powers. An argument is split into `2 ** n * (1 + f)`, with `1 + f` within a factor sqrt(2) of 1."""

from __future__ import annotations

import math

from cinnpy.ir.expr.dtypes import FLOAT32, FLOAT64, INT32
from cinnpy.ir.expr.maths import arithmetic, coefficients
from cinnpy.ir.expr.maths.floats import (
    LN2,
    LOG2_E,
    bias,
    clamped,
    fraction_bits,
    is_between,
    is_single,
    rounder,
    two_to_the,
    unsigned_bits,
)
from cinnpy.ir.expr.maths.term import Term


def _exponent(x: Term) -> Term:
    """The n of a normal positive `x`, shifted into the exponent field of a float."""
    return (x.bits - x.like(math.sqrt(0.5)).bits) & -(1 << fraction_bits(x))


def _fraction(x: Term, exponent: Term) -> Term:
    return (x.bits - exponent).bitcast(x.dtype) - 1


def _plus_exponent(value: Term, exponent: Term, unit: float) -> Term:
    """`value + n * unit`."""
    if is_single(value):
        return exponent.cast(FLOAT32).times_plus(unit * 2.0**-23, value)
    # AVX2 has no int64-to-float conversion and no 64-bit arithmetic shift, so n goes into the low bits of a float.
    shifted = (unsigned_bits(exponent) >> 52) ^ unsigned_bits(value.like(rounder(value, 2048)))
    return (shifted.bitcast(FLOAT64) - rounder(value, 2048)).times_plus(unit, value)


def _log1p_near_zero(f: Term) -> Term:
    if is_single(f):
        return f.polynomial(coefficients.LOG_32).times_plus(f * f, f)
    ratio = f / (f + 2)
    square = ratio * ratio
    # log1p(f) is 2 * atanh(ratio), and 2 * ratio is f - f * ratio.
    return (-ratio).times_plus(square.polynomial(coefficients.ATANH_64).times_plus(-square, f), f)


def _with_special_cases(name: str, x: Term, ordinary: Term) -> Term:
    """Handles zero, negative, non-finite and subnormal arguments.

    Only subnormals call libm, and a vector skips the code for that call if no lane needs it.
    """
    smallest = 2.0 ** (1 - bias(x))
    special = x.equals(0).select(-math.inf, (x < 0).select(math.nan, x))
    rare = ((x > 0) & (x < smallest)).select(x.unexpanded(name), special)
    return is_between(x, smallest, math.inf).select(ordinary, rare)


def log(x: Term) -> Term:
    exponent = _exponent(x)
    return _with_special_cases("log", x, _plus_exponent(_log1p_near_zero(_fraction(x, exponent)), exponent, LN2))


def log2(x: Term) -> Term:
    exponent = _exponent(x)
    f = _fraction(x, exponent)
    near = f * f.polynomial(coefficients.LOG2_32) if is_single(x) else _log1p_near_zero(f) * LOG2_E
    return _with_special_cases("log2", x, _plus_exponent(near, exponent, 1))


def log1p(x: Term) -> Term:
    # f is computed from x, since x + 1 has lost digits. The negations are ordered so as to preserve -0.
    down = 0 - _exponent(x + 1)
    scale = (down + x.like(1).bits).bitcast(x.dtype)
    f = x.times_plus(scale, -(1 - scale))
    ordinary = _plus_exponent(_log1p_near_zero(f), down, -LN2)
    huge = 2.0 ** (bias(x) - 2)
    special = x.equals(-1).select(-math.inf, (x < -1).select(math.nan, x))
    rare = is_between(x, huge, math.inf).select(x.unexpanded("log"), special)
    return ((x > -1) & (x < huge)).select(ordinary, rare)


def power(base: Term, exponent: Term) -> Term | None:
    if not base.dtype.is_float:
        return arithmetic.integer_power(base, exponent)
    if not is_single(base):
        return None
    size = abs(base)
    # The product may reach 150, so its fraction needs more digits than a float32 has.
    product = clamped(_wide_log2(size) * exponent.cast(FLOAT64), -200, 200)
    shift = rounder(product, bias(product))
    rounded = product + shift
    series = (product - (rounded - shift)).polynomial(coefficients.POWER_EXP2_64)
    magnitude = (series * two_to_the(rounded)).cast(FLOAT32)

    is_whole = exponent.apply("trunc").equals(exponent)
    is_odd = is_whole & (exponent * 0.5).apply("trunc").differs(exponent * 0.5)
    is_one = exponent.equals(0) | base.equals(1) | (size.equals(1) & is_whole)
    signed = (is_one.select(1, magnitude).bits | (base.bits & is_odd.select(base.like(-0.0).bits, 0))).bitcast(FLOAT32)
    return (~is_whole & (base < 0) & (base > -math.inf)).select(math.nan, signed)


def _wide_log2(x: Term) -> Term:
    """log2 of a non-negative float32, as a float64 that is accurate to 37 bits."""
    is_subnormal = x < 2.0**-126
    # Converting a subnormal's bits normalises it, with no slow arithmetic on it.
    normal = is_subnormal.select(x.bits.cast(FLOAT32), x)
    exponent = _exponent(normal)
    whole = ((exponent >> 23) - (-is_subnormal.cast(INT32) & 149)).cast(FLOAT32)
    whole = x.equals(0).select(-math.inf, (x < math.inf).select(whole, x))
    f = _fraction(normal, exponent).cast(FLOAT64)
    ratio = f / (f + 2)
    return (ratio * ratio).polynomial(coefficients.POWER_LOG2_64).times_plus(ratio, whole.cast(FLOAT64))
