"""The exponentials, and the sigmoid.

Range reduction takes an integer n out of the argument, a polynomial covers the rest, and `2 ** n` is built from bits.
"""

from __future__ import annotations

from cinnpy.ir.expr.maths import coefficients
from cinnpy.ir.expr.maths.floats import (
    LOG2_E,
    bias,
    clamped,
    fraction_bits,
    is_single,
    rounder,
    two_to_the,
    unsigned_bits,
)
from cinnpy.ir.expr.maths.term import Term

# log(2) in two parts (Cody-Waite). The first has few bits, so that its product with n is exact, and is rounded down,
# which preserves -0.
_LN2_32 = (0.693145751953125, 1.4286068203094173e-06)
_LN2_64 = (0.6931471805598903, 5.497923018708371e-14)


def ln2_parts(x: Term) -> tuple[float, float]:
    return _LN2_32 if is_single(x) else _LN2_64


def reduce_by_ln2(x: Term, offset: int, sign: int = 1) -> tuple[Term, Term, Term]:
    """Range reduction, `x = sign * n * log(2) + r`. Returns a float with `n + offset` in its low bits, n, and r."""
    rounded = x.times_plus(sign * LOG2_E, rounder(x, offset))
    whole = rounded - rounder(x, offset)
    high, low = ln2_parts(x)
    return rounded, whole, whole.times_plus(-sign * low, whole.times_plus(-sign * high, x))


def scaled(value: Term, rounded: Term) -> Term:
    """`value * 2 ** n`, in two multiplications so that the result can be subnormal or infinite.

    `rounded` holds n plus twice the bias.
    """
    bits, shift = unsigned_bits(rounded), fraction_bits(value)
    first = bits >> 1 << shift
    return value * first.bitcast(value.dtype) * ((bits << shift) - first).bitcast(value.dtype)


def exp_series(x: Term) -> tuple[float, ...]:
    return coefficients.EXP_32 if is_single(x) else coefficients.EXP_64


def expm1_series(x: Term) -> tuple[float, ...]:
    return coefficients.EXPM1_32 if is_single(x) else coefficients.EXPM1_64


def exp(x: Term) -> Term:
    limit = 120 if is_single(x) else 800
    rounded, _, rest = reduce_by_ln2(clamped(x, -limit, limit), 2 * bias(x))
    return scaled(rest.polynomial(exp_series(x)), rounded)


def exp2(x: Term) -> Term:
    limit, shift = bias(x) + 70, rounder(x, 2 * bias(x))
    x = clamped(x, -limit, limit)
    rounded = x + shift
    rest = x - (rounded - shift)
    return scaled(rest.polynomial(coefficients.EXP2_32 if is_single(x) else coefficients.EXP2_64), rounded)


def expm1(x: Term) -> Term:
    rounded, whole, rest = reduce_by_ln2(clamped(x, -40, 89 if is_single(x) else 710), bias(x) - 1)
    # The largest 2 ** n overflows, so compute with half of it.
    small, half = rest * rest.polynomial(expm1_series(x)), two_to_the(rounded)
    halved = small.times_plus(half, half - 0.5)
    return whole.equals(0).select(small, halved + halved)


def sigmoid(x: Term) -> Term:
    """`1 / (1 + exp(-x))`, with numerator and denominator scaled down so that the result can be subnormal."""
    shift, low, high = (48, -120, 20) if is_single(x) else (100, -775, 40)
    rounded, _, rest = reduce_by_ln2(clamped(x, low, high), bias(x) - shift, sign=-1)
    falling = rest.polynomial([c * (-1) ** k for k, c in enumerate(exp_series(x))])
    return 2.0**-shift / falling.times_plus(two_to_the(rounded), 2.0**-shift)
