"""The composite operators whose results are exact, or rounded in a stated way."""

from __future__ import annotations

from cinnpy.ir.expr.maths.term import Term


def sign(x: Term) -> Term:
    if x.dtype.is_float:
        return (abs(x) > 0).select(x.like(1).apply("copysign", x), abs(x))
    return (x > 0).cast(x.dtype) - (x < 0).cast(x.dtype)


def signbit(x: Term) -> Term:
    return (x.bits < 0) & x.equals(x) if x.dtype.is_float else x < 0


def fmod(a: Term, b: Term) -> Term | None:
    return None if a.dtype.is_float else a.apply("trunc_remainder", b)


def trunc_divide(a: Term, b: Term) -> Term:
    return (a / b).apply("trunc") if a.dtype.is_float else a.apply("trunc_quotient", b)


def _overshoots(rest: Term, divisor: Term) -> Term:
    """Whether the truncated quotient that left `rest` is one above the floored one."""
    return rest.differs(0) & ((rest < 0) ^ (divisor < 0))


def remainder(a: Term, b: Term) -> Term:
    rest = a.apply("fmod", b)
    if a.dtype.kind == "u":
        return rest
    floored = _overshoots(rest, b).select(rest + b, rest)
    return rest.equals(0).select(rest.apply("copysign", b), floored) if a.dtype.is_float else floored


def floor_divide(a: Term, b: Term) -> Term:
    if a.dtype.kind == "u":
        return a.apply("trunc_quotient", b)
    rest = a.apply("fmod", b)
    excess = _overshoots(rest, b).cast(a.dtype)
    if not a.dtype.is_float:
        return a.apply("trunc_quotient", b) - excess
    # floor(a / b) would round up to a whole number first: 1.0 // 0.1 is 9.
    nearly = (a - rest) / b - excess
    below = nearly.apply("floor")
    whole = (nearly - below > 0.5).select(below + 1, below)
    return b.equals(0).select(a / b, nearly.equals(0).select(nearly.apply("copysign", a / b), whole))


def integer_power(base: Term, exponent: Term) -> Term:
    """Exponentiation by squaring. With a constant exponent, the unneeded multiplications fold away."""
    result, square = base.like(1), base
    for bit in range(base.dtype.bits - (base.dtype.kind == "i")):
        result = ((exponent >> bit) & 1).equals(0).select(result, result * square)
        square = square * square
    is_fraction = (exponent < 0) & abs(base).differs(1)
    return is_fraction.select(0, result)
