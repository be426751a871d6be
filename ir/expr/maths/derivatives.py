"""The derivatives that are too long for a row of the operator table. At kinks and ties they are PyTorch's.

Each takes the result's cotangent `g`, the result `y` and the operands, and gives the cotangent of each operand.
"""

from __future__ import annotations

import math

from cinnpy.ir.expr.maths.term import Term

# B(2k) / 2k, the coefficients of digamma's asymptotic series. From 10 up they reach the precision of a float64.
_BERNOULLI = (1 / 12, -1 / 120, 1 / 252, -1 / 240, 1 / 132, -691 / 32760, 1 / 12)
_ASYMPTOTIC_FROM = 10


def chosen(takes_first: Term, g: Term) -> tuple[Term, Term]:
    return takes_first.select(g, 0), takes_first.select(0, g)


def maximum(g: Term, y: Term, a: Term, b: Term) -> tuple[Term, Term]:
    """Equal operands get half each."""
    share = a.equals(b).select(g * 0.5, g)
    return (a < b).select(0, share), (b < a).select(0, share)


def minimum(g: Term, y: Term, a: Term, b: Term) -> tuple[Term, Term]:
    return maximum(g, y, b, a)


def power(g: Term, y: Term, base: Term, exponent: Term) -> tuple[Term, Term]:
    by_base = exponent.equals(0).select(0, g * (exponent * base.apply("power", exponent - 1)))
    return by_base, (base.equals(0) & (exponent >= 0)).select(0, g * (y * base.apply("log")))


def arctan2(g: Term, angle: Term, y: Term, x: Term) -> tuple[Term, Term]:
    squared = x * x + y * y
    scale = squared.equals(0).select(0, g / squared)
    return scale * x, -(scale * y)


def gaussian(x: Term) -> Term:
    """The derivative of erf."""
    return (-(x * x)).apply("exp") * (2 / math.sqrt(math.pi))


def digamma(x: Term) -> Term:
    """The derivative of lgamma, by its recurrence and its asymptotic series. Negative arguments are reflected."""
    is_negative = x < 0
    z = is_negative.select(1 - x, x)
    far = z + _ASYMPTOTIC_FROM
    inverse_square = 1 / (far * far)
    total = far.apply("log") - 0.5 / far - inverse_square * inverse_square.polynomial(_BERNOULLI)
    for k in reversed(range(_ASYMPTOTIC_FROM)):
        total = total - 1 / (z + k)
    fraction = x - x.apply("round")
    reflected = fraction.equals(0).select(math.nan, total - math.pi / (fraction * math.pi).apply("tan"))
    return is_negative.select(reflected, total)
