"""The hyperbolic functions, computed on `|x|` with the range reduction of the exponentials."""

from __future__ import annotations

from cinnpy.ir.expr.maths import coefficients
from cinnpy.ir.expr.maths.exponential import exp_series, expm1_series, reduce_by_ln2
from cinnpy.ir.expr.maths.floats import LN2, LOG2_E, bias, is_single, rounder, two_to_the, with_sign_of
from cinnpy.ir.expr.maths.term import Term


def _reduce(x: Term) -> tuple[Term, Term]:
    """Returns `2 ** n / 4` and r, for `|x| = n * log(2) + r`. The quarter is finite wherever sinh and cosh are."""
    rounded, _, rest = reduce_by_ln2(abs(x).apply("clamp_max", 89.5 if is_single(x) else 710.6), bias(x) - 2)
    return two_to_the(rounded), rest


def sinh(x: Term) -> Term:
    """`sinh(k) * cosh(r) + cosh(k) * sinh(r)`, where k is `n * log(2)`. It needs no division."""
    up, rest = _reduce(x)
    # 2 ** -n / 4, by negating the exponent. The clamp keeps it from underflowing, long after it is negligible.
    down = (x.like(0.25).bits * 2 - up.apply("clamp_max", 2.0**60).bits).bitcast(x.dtype)
    half_sinh, half_cosh, square = up - down, up + down, rest * rest
    odd = coefficients.SINH_32 if is_single(x) else coefficients.SINH_64
    even = coefficients.COSH_32 if is_single(x) else coefficients.COSH_64
    twice_sinh = square.polynomial([2 * c for c in odd]) * rest
    twice_cosh_excess = square.polynomial([2 * c for c in even]) * square
    small = half_cosh.times_plus(twice_sinh, half_sinh * twice_cosh_excess)
    return with_sign_of(x, small + half_sinh + half_sinh)


def cosh(x: Term) -> Term:
    scale, rest = _reduce(x)
    quarter = rest.polynomial(exp_series(x)) * scale
    return quarter.times_plus(2, 0.125 / quarter)


def tanh(x: Term) -> Term:
    """`e / (e + 1)`, where e is `expm1(2 * |x|) / 2`."""
    size, shift = abs(x).apply("clamp_max", 10 if is_single(x) else 20), rounder(x, bias(x))
    rounded = size.times_plus(2 * LOG2_E, shift)
    # One part of log(2) is enough: tanh saturates faster than the error grows.
    rest, scale = (rounded - shift).times_plus(-LN2 / 2, size), two_to_the(rounded)
    series = rest.polynomial([c * 2**k for k, c in enumerate(expm1_series(x))])
    grown = series.times_plus(rest * scale, scale.times_plus(0.5, -0.5))
    return with_sign_of(x, grown / (grown + 1))
