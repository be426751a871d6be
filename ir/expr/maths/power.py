"""`base ** exponent`, as the exponential of `exponent * log(base)` with the product held in extra precision."""

from __future__ import annotations

import math

from cinnpy.ir.expr.dtypes import FLOAT32, FLOAT64, INT32
from cinnpy.ir.expr.maths import arithmetic, coefficients, logarithm
from cinnpy.ir.expr.maths.exponential import scaled
from cinnpy.ir.expr.maths.floats import LOG2_E, bias, clamped, is_normal, is_single, rounder, two_to_the
from cinnpy.ir.expr.maths.term import Term

# float64 works with 1.5 * log(x), whose series in s = (x - 1) / (x + 1) starts with exact coefficients: 3 * s + s ** 3.
# This is 1.5 * log(2) in two parts. The first has few bits, so that its product with n is exact.
_OCTAVE = (1.039720770839267, 6.509030338887058e-13)
_TWO_THIRDS = (2 / 3, 3.700743415417188e-17)


def power(base: Term, exponent: Term) -> Term:
    if not base.dtype.is_float:
        return arithmetic.integer_power(base, exponent)
    return _power32(base, exponent) if is_single(base) else _power64(base, exponent)


def _with_sign(base: Term, exponent: Term, magnitude: Term) -> Term:
    """The power, given that of `|base|`. Also handles the cases that are 1 whatever the other operand is."""
    is_whole = exponent.apply("trunc").equals(exponent)
    is_odd = is_whole & (exponent * 0.5).apply("trunc").differs(exponent * 0.5)
    is_one = exponent.equals(0) | base.equals(1) | (abs(base).equals(1) & is_whole)
    signed = is_one.select(1, magnitude).bits | (base.bits & is_odd.select(base.like(-0.0).bits, 0))
    return (~is_whole & (base < 0) & (base > -math.inf)).select(math.nan, signed.bitcast(base.dtype))


def _power32(base: Term, exponent: Term) -> Term:
    # The product may reach 150, so its fraction needs more digits than a float32 has.
    product = clamped(_wide_log2(abs(base)) * exponent.cast(FLOAT64), -200, 200)
    shift = rounder(product, bias(product))
    rounded = product + shift
    series = (product - (rounded - shift)).polynomial(coefficients.POWER_EXP2_64)
    return _with_sign(base, exponent, (series * two_to_the(rounded)).cast(FLOAT32))


def _wide_log2(x: Term) -> Term:
    """log2 of a non-negative float32, as a float64 that is accurate to 37 bits."""
    is_subnormal = x < 2.0**-126
    # Converting a subnormal's bits normalises it, with no slow arithmetic on it.
    normal = is_subnormal.select(x.bits.cast(FLOAT32), x)
    exponent, fraction = logarithm.split(normal)
    whole = ((exponent >> 23) - (-is_subnormal.cast(INT32) & 149)).cast(FLOAT32)
    whole = x.equals(0).select(-math.inf, (x < math.inf).select(whole, x))
    f = fraction.cast(FLOAT64)
    ratio = f / (f + 2)
    return (ratio * ratio).polynomial(coefficients.POWER_LOG2_64).times_plus(ratio, whole.cast(FLOAT64))


def _power64(base: Term, exponent: Term) -> Term:
    """A vector skips the code for special cases if all its bases are positive and all its results are normal."""
    size = abs(base)
    high, low = _double_log(size)
    product, shift = exponent * (high + low), rounder(base)
    rounded = product.times_plus(LOG2_E / 1.5, shift)
    whole = rounded - shift
    rest_high = exponent.fma(high, whole * -_OCTAVE[0])
    rest_low = exponent.times_plus(low, whole * -_OCTAVE[1])
    rest = rest_high + rest_low
    # The linear term uses the two parts, not their rounded sum, so that results such as 10 ** 2 come out exact.
    tail = rest.long_polynomial((_TWO_THIRDS[1], *coefficients.POWER_EXP_TAIL_64))
    series = rest_high.times_plus(_TWO_THIRDS[0], tail.times_plus(rest, rest_low * _TWO_THIRDS[0])) + 1
    ordinary = (series.bits + (rounded.bits << 52)).bitcast(FLOAT64)

    # Beyond the range of `scaled`, and for a zero or non-finite operand, the magnitude is 0, infinity or NaN.
    direction = (size - 1) * exponent.apply("sign")
    saturated = (direction < 0).select(0, direction * math.inf)
    is_in_range = is_normal(size) & (abs(product) < 1.5 * 800)
    magnitude = is_in_range.select(scaled(series, rounded + 2 * bias(base)), saturated)
    is_subnormal = (size > 0) & (size < 2.0**-1022)
    rare = is_subnormal.select(base.unexpanded("power", exponent), _with_sign(base, exponent, magnitude))
    return (is_normal(base) & (abs(product) < 1.5 * 707)).select(ordinary, rare)


def _double_log(x: Term) -> tuple[Term, Term]:
    """`1.5 * log(x)` for a normal positive float64, as an unevaluated sum that is accurate to 62 bits."""
    exponent, f = logarithm.split(x)
    whole = logarithm.wide_exponent(exponent)
    s = f / (f + 2)
    residual = (-s).fma(f, s.times_plus(-2, f))  # what the division left over: f - s * (f + 2)
    square = s * s
    factor = s.fma(s, 3)
    factor_low = square.polynomial(coefficients.POWER_LOG_TAIL_64).times_plus(square * square, s.fma(s, 3 - factor))
    octaves = whole * _OCTAVE[0]
    high = s.fma(factor, octaves)
    low = whole.times_plus(_OCTAVE[1], s.fma(factor, octaves - high))
    return high, s.times_plus(factor_low, residual.times_plus(s.polynomial(coefficients.POWER_SLOPE_64), low))
