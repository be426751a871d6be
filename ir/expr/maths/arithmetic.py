"""Signs, and integer powers."""

from __future__ import annotations

from cinnpy.ir.expr.maths.term import Term


def sign(x: Term) -> Term:
    if x.dtype.is_float:
        return (abs(x) > 0).select(x.like(1).apply("copysign", x), abs(x))
    return (x > 0).cast(x.dtype) - (x < 0).cast(x.dtype)


def signbit(x: Term) -> Term:
    return (x.bits < 0) & x.equals(x) if x.dtype.is_float else x < 0


def integer_power(base: Term, exponent: Term) -> Term:
    """Exponentiation by squaring. With a constant exponent, the unneeded multiplications fold away."""
    result, square = base.like(1), base
    for bit in range(base.dtype.bits - (base.dtype.kind == "i")):
        result = ((exponent >> bit) & 1).equals(0).select(result, result * square)
        square = square * square
    is_fraction = (exponent < 0) & abs(base).differs(1)
    return is_fraction.select(0, result)
