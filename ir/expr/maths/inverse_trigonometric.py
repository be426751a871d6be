"""The inverse trigonometric functions. Each reduces its argument by symmetry to the range of one odd polynomial."""

from __future__ import annotations

import math

from cinnpy.ir.expr.maths import coefficients
from cinnpy.ir.expr.maths.floats import is_single, with_sign_of
from cinnpy.ir.expr.maths.term import Term


def _odd_series(s: Term, square: Term, single: tuple[float, ...], double: tuple[float, ...]) -> Term:
    series = square.polynomial(single) if is_single(s) else square.long_polynomial(double)
    return series.times_plus(s * square, s)


def _reduced_arcsin(size: Term) -> Term:
    """`arcsin(size)` up to 0.5, and `arccos(size) / 2` above it. The square root makes it NaN above 1."""
    reflected = size.times_plus(-0.5, 0.5)
    square, s = reflected.apply("clamp_max", size * size), reflected.apply("sqrt").apply("clamp_max", size)
    return _odd_series(s, square, coefficients.ARCSIN_32, coefficients.ARCSIN_64)


def arcsin(x: Term) -> Term:
    angle = _reduced_arcsin(abs(x))
    return with_sign_of(x, (abs(x) > 0.5).select(angle.times_plus(-2, math.pi / 2), angle))


def arccos(x: Term) -> Term:
    angle = with_sign_of(x, _reduced_arcsin(abs(x)))
    return (abs(x) > 0.5).select(angle.times_plus(2, (x < 0).select(x.like(math.pi), 0)), math.pi / 2 - angle)


def _first_quadrant(ratio: Term, is_steep: Term) -> Term:
    """The angle whose tangent is `ratio`, which is at most 1, or whose cotangent it is if `is_steep`."""
    angle = _odd_series(ratio, ratio * ratio, coefficients.ARCTAN_32, coefficients.ARCTAN_64)
    return is_steep.select(math.pi / 2 - angle, angle)


def arctan(x: Term) -> Term:
    size = abs(x)
    return with_sign_of(x, _first_quadrant(size.apply("clamp_max", 1 / size), size > 1))


def arctan2(y: Term, x: Term) -> Term:
    rise, run = abs(y), abs(x)
    # A clamp propagates a NaN in its first operand, so each argument is first once.
    ratio = rise.apply("clamp_max", run) / run.apply("clamp_min", rise)
    # Two zeros give 0, and two infinities give 1.
    angle = _first_quadrant(rise.equals(run).select((run > 0).select(x.like(1), 0), ratio), rise > run)
    return with_sign_of(y, (x.bits < 0).select(math.pi - angle, angle))
