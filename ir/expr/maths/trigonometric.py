"""Sine, cosine and tangent: Cody-Waite range reduction by a multiple of pi, then a polynomial or rational function."""

from __future__ import annotations

import math

from cinnpy.ir.expr.maths import coefficients
from cinnpy.ir.expr.maths.floats import clamped, is_single, rounder
from cinnpy.ir.expr.maths.term import Term

# pi in three parts. All are positive, which preserves -0.
_PI_32 = (3.141592502593994, 1.5099578831723193e-07, 1.0780605906948477e-14)
_PI_64 = (math.pi, 1.224646799147353e-16, 2.165713347843828e-32)


def _reduce(x: Term, count: Term, unit: float = 1) -> Term:
    """`x - count * unit * pi`."""
    for part in _PI_32 if is_single(x) else _PI_64:
        x = count.fma(-part * unit, x)
    return x


def _parity(rounded: Term) -> Term:
    """The last bit of `rounded`, moved to the sign bit."""
    return rounded.bits << rounded.dtype.bits - 1


def _unless_huge(name: str, x: Term, ordinary: Term, single_limit: float = 2.0**20) -> Term:
    """Calls libm where the range reduction is not accurate enough."""
    return (abs(x) > (single_limit if is_single(x) else 2.0**40)).select(x.unexpanded(name), ordinary)


def _sine_of_rest(x: Term, rounded: Term, turns: Term) -> Term:
    """`sin(x - turns * pi)`, negated if the last bit of `rounded` is set."""
    rest = _reduce(x, turns)
    signed = (rest.bits ^ _parity(rounded)).bitcast(x.dtype)
    series = (rest * rest).polynomial(coefficients.SIN_32 if is_single(x) else coefficients.SIN_64)
    # Rounding can push the result past 1, which would make arccos or sqrt(1 - y * y) NaN.
    return clamped(signed * series, -1, 1)


def sin(x: Term) -> Term:
    rounded = x.times_plus(1 / math.pi, rounder(x))
    return _unless_huge("sin", x, _sine_of_rest(x, rounded, rounded - rounder(x)))


def cos(x: Term) -> Term:
    rounded = x.times_plus(1 / math.pi, 0.5) + rounder(x)
    return _unless_huge("cos", x, _sine_of_rest(x, rounded, rounded - rounder(x) - 0.5))


def tan(x: Term) -> Term:
    """A rational function of `x - n * pi / 2`. An odd n gives its negated reciprocal, so one division serves both."""
    top = coefficients.TAN_TOP_32 if is_single(x) else coefficients.TAN_TOP_64
    bottom = coefficients.TAN_BOTTOM_32 if is_single(x) else coefficients.TAN_BOTTOM_64
    rounded = x.times_plus(2 / math.pi, rounder(x))
    rest = _reduce(x, rounded - rounder(x), 0.5)
    square = rest * rest
    # Adding 0 makes a zero cube positive. Its product with the negative polynomial is then -0, which preserves -0.
    numerator = rest.times_plus(square, 0).times_plus(square.polynomial(top[1:]), rest)
    denominator, is_odd = square.polynomial(bottom), _parity(rounded) < 0
    quotient = is_odd.select(-denominator, numerator) / is_odd.select(numerator, denominator)
    return _unless_huge("tan", x, quotient, single_limit=2.0**17)
