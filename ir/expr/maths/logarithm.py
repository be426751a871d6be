"""Logarithms. An argument is split into `2 ** n * (1 + f)`, with `1 + f` within a factor sqrt(2) of 1."""

from __future__ import annotations

import math

from cinnpy.ir.expr.dtypes import FLOAT32, FLOAT64
from cinnpy.ir.expr.maths import coefficients
from cinnpy.ir.expr.maths.floats import (
    LN2,
    LOG2_E,
    bias,
    fraction_bits,
    is_between,
    is_normal,
    is_single,
    rounder,
    unsigned_bits,
)
from cinnpy.ir.expr.maths.term import Term

_LOG10_E = 0.4342944819032518
# log10(2) in two parts. The first has few bits, so that its product with n is exact.
_LOG10_2_32 = (0.301025390625, 4.605038981195214e-06)
_LOG10_2_64 = (0.301029995663157, 8.241712586023572e-13)


def _exponent(x: Term) -> Term:
    """The n of a normal positive `x`, shifted into the exponent field of a float."""
    return (x.bits - x.like(math.sqrt(0.5)).bits) & -(1 << fraction_bits(x))


def split(x: Term) -> tuple[Term, Term]:
    """The n of a normal positive `x`, shifted into the exponent field of a float, and its f."""
    exponent = _exponent(x)
    return exponent, (x.bits - exponent).bitcast(x.dtype) - 1


def wide_exponent(exponent: Term) -> Term:
    """The n of a float64, as a float64."""
    # AVX2 has no int64-to-float conversion and no 64-bit arithmetic shift, so n goes into the low bits of a float.
    as_float = exponent.bitcast(FLOAT64)
    shift = as_float.like(rounder(as_float, 2048))
    return ((unsigned_bits(exponent) >> 52) ^ unsigned_bits(shift)).bitcast(FLOAT64) - shift


def plus_exponent(value: Term, exponent: Term, unit: float) -> Term:
    """`value + n * unit`."""
    if is_single(value):
        return exponent.cast(FLOAT32).times_plus(unit * 2.0**-23, value)
    return wide_exponent(exponent).times_plus(unit, value)


def log1p_near_zero(f: Term) -> Term:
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
    return is_normal(x).select(ordinary, rare)


def log(x: Term) -> Term:
    exponent, f = split(x)
    return _with_special_cases("log", x, plus_exponent(log1p_near_zero(f), exponent, LN2))


def log2(x: Term) -> Term:
    exponent, f = split(x)
    near = f * f.polynomial(coefficients.LOG2_32) if is_single(x) else log1p_near_zero(f) * LOG2_E
    return _with_special_cases("log2", x, plus_exponent(near, exponent, 1))


def log10(x: Term) -> Term:
    exponent, f = split(x)
    high, low = _LOG10_2_32 if is_single(x) else _LOG10_2_64
    factor, other = (f, f.polynomial(coefficients.LOG10_32)) if is_single(x) else (log1p_near_zero(f), _LOG10_E)
    small = factor.times_plus(other, plus_exponent(x.like(-0.0), exponent, low))
    return _with_special_cases("log10", x, plus_exponent(small, exponent, high))


def log1p(x: Term) -> Term:
    # f is computed from x, since x + 1 has lost digits. The negations are ordered so as to preserve -0.
    down = 0 - _exponent(x + 1)
    scale = (down + x.like(1).bits).bitcast(x.dtype)
    f = x.times_plus(scale, -(1 - scale))
    ordinary = plus_exponent(log1p_near_zero(f), down, -LN2)
    huge = 2.0 ** (bias(x) - 2)
    special = x.equals(-1).select(-math.inf, (x < -1).select(math.nan, x))
    rare = is_between(x, huge, math.inf).select(x.unexpanded("log"), special)
    return ((x > -1) & (x < huge)).select(ordinary, rare)
