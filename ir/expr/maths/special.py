"""The special functions: erf, erfc and lgamma."""

from __future__ import annotations

import math

from cinnpy.ir.expr.maths import coefficients, logarithm
from cinnpy.ir.expr.maths.exponential import exp_series, expm1_series, ln2_parts
from cinnpy.ir.expr.maths.floats import (
    LN2,
    LOG2_E,
    bias,
    clamped,
    is_normal,
    is_single,
    rounder,
    two_to_the,
    with_sign_of,
)
from cinnpy.ir.expr.maths.term import Term

# An x, and lgamma(x) / ((x - 1) * (x - 2)) there, which both types hold almost exactly. The fit is relative to it.
_ANCHOR, _RATIO_AT_ANCHOR = 2.640625, 0.36945521771387996
_STIRLING_CONSTANT = 0.4189385332046727  # log(2 * pi) / 2 - 1 / 2


def erf(x: Term) -> Term:
    """`1 - (1 - v / 8) ** 8`, where v is a polynomial: one formula for the whole range, with no exponential.

    The squarings are done on v itself, which keeps its relative accuracy near 0 and damps its error near 1.
    """
    size = abs(x).apply("clamp_max", 4 if is_single(x) else 6)
    series = size.polynomial(coefficients.ERF_32) if is_single(x) else size.long_polynomial(coefficients.ERF_64)
    v = series.times_plus(size, size)
    for power in (8, 4, 2):
        v = (v * (-0.5 / power)).times_plus(v, v)
    return with_sign_of(x, v)


def erfc(x: Term) -> Term:
    """`exp(-a * a) / (2 * a + 1 - a * k)`, where a is `|x|` and k is a rational function.

    `a * k` is a small share of the denominator, which damps the rounding errors of k.
    """
    top = coefficients.ERFC_TOP_32 if is_single(x) else coefficients.ERFC_TOP_64
    bottom = coefficients.ERFC_BOTTOM_32 if is_single(x) else coefficients.ERFC_BOTTOM_64
    size = abs(clamped(x, -4, 10.1) if is_single(x) else clamped(x, -6, 27.3))
    denominator = size.times_plus(2, (-size).times_plus(size.polynomial(top) / size.polynomial(bottom), 1))

    # 2 ** n is scaled up and the polynomial down, so that only the last multiplication can give a subnormal.
    headroom = 64
    shift = rounder(x, bias(x) + headroom)
    rounded = (size * size).times_plus(-LOG2_E, shift)
    whole, (ln2_high, ln2_low) = rounded - shift, ln2_parts(x)
    rest = whole.times_plus(-ln2_low, (-size).fma(size, whole * -ln2_high))
    series = (1.0, *expm1_series(x)) if is_single(x) else exp_series(x)  # float32 needs one more term than exp has
    tail = rest.polynomial([c * 2.0**-headroom for c in series]) / denominator * two_to_the(rounded)
    return (x < 0).select(2 - tail, tail)


def lgamma(x: Term) -> Term:
    """Stirling's series from 4 up. Below that, a rational function times `(x - 1) * (x - 2)` for the two zeros.

    Below 0.5, it is `lgamma(x + 1) - log(x)`. Negative and subnormal arguments call libm.
    """
    top = coefficients.LGAMMA_TOP_32 if is_single(x) else coefficients.LGAMMA_TOP_64
    bottom = coefficients.LGAMMA_BOTTOM_32 if is_single(x) else coefficients.LGAMMA_BOTTOM_64
    stirling = coefficients.STIRLING_32 if is_single(x) else coefficients.STIRLING_64
    is_small, is_large = x < 0.5, x >= 4
    exponent, f = logarithm.split(x)
    log_fraction = logarithm.log1p_near_zero(f)

    past_one = x - is_small.select(0, x.like(1))  # exact, unlike x + 1
    shifted = past_one + 0.5  # from 0, where Horner's rule rounds least
    # The two ranges share one division.
    quotient = is_large.select(1, shifted.polynomial(top)) / is_large.select(x, shifted.polynomial(bottom))
    ratio = (past_one - (_ANCHOR - 1)).times_plus(quotient, _RATIO_AT_ANCHOR)
    recurrence = is_small.select(logarithm.plus_exponent(log_fraction, exponent, LN2), 0)
    moderate = past_one.fma(past_one, -past_one).times_plus(ratio, -recurrence)

    ln2_high, ln2_low = ln2_parts(x)
    exact_part = logarithm.plus_exponent(x.like(-1), exponent, ln2_high)
    log_less_one = exact_part + logarithm.plus_exponent(log_fraction, exponent, ln2_low)
    tail = (quotient * quotient).polynomial(stirling).times_plus(quotient, _STIRLING_CONSTANT)
    large = x.times_plus(log_less_one, log_less_one.times_plus(-0.5, tail))
    rare = (x.equals(0) | ~(abs(x) < math.inf)).select(x.equals(0).select(math.inf, abs(x)), x.unexpanded("lgamma"))
    return is_normal(x).select(is_large.select(large, moderate), rare)
