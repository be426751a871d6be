"""Sine and cosine in float32: range reduction by a multiple of pi, then a polynomial for the sine."""

from __future__ import annotations

import math

from cinnpy.ir.expr.maths import coefficients
from cinnpy.ir.expr.maths.floats import clamped, is_single, rounder
from cinnpy.ir.expr.maths.term import Term

# pi in three parts. All are positive, which preserves -0.
_PI = (3.141592502593994, 1.5099578831723193e-07, 1.0780605906948477e-14)
_LIMIT = 2.0**20  # above this, three parts are not accurate enough, and libm is called


def _sine_of_rest(name: str, x: Term, rounded: Term, turns: Term) -> Term:
    """`sin(x - turns * pi)`, negated if the last bit of `rounded` is set."""
    rest = x
    for part in _PI:
        rest = turns.fma(-part, rest)
    signed = (rest.bits ^ (rounded.bits << 31)).bitcast(x.dtype)
    # Rounding can push the result past 1, which would make arccos or sqrt(1 - y * y) NaN.
    sine = clamped(signed * (rest * rest).polynomial(coefficients.SIN_32), -1, 1)
    return (abs(x) > _LIMIT).select(x.unexpanded(name), sine)


def sin(x: Term) -> Term | None:
    if not is_single(x):
        return None
    rounded = x.times_plus(1 / math.pi, rounder(x))
    return _sine_of_rest("sin", x, rounded, rounded - rounder(x))


def cos(x: Term) -> Term | None:
    if not is_single(x):
        return None
    rounded = x.times_plus(1 / math.pi, 0.5) + rounder(x)
    return _sine_of_rest("cos", x, rounded, rounded - rounder(x) - 0.5)
