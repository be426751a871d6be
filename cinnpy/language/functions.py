"""The elementwise functions, under NumPy's names wherever NumPy has one. docs/semantics.md gives their rules."""

from __future__ import annotations

from cinnpy.ir.expr.dtypes import BOOL
from cinnpy.language.value import (
    Operand,
    Value,
    as_node,
    call,
    cast,
    common_type,
    elementwise,
    operate,
    unwrap,
)

__all__ = [
    "abs", "arccos", "arcsin", "arctan", "arctan2", "bitwise_and", "bitwise_or", "bitwise_xor", "ceil", "clamp", "cos",
    "cosh", "erf", "erfc", "exp", "exp2", "expm1", "floor", "floor_divide", "fma", "fmod", "frac", "invert", "isfinite",
    "isinf", "isnan", "left_shift", "lgamma", "log", "log1p", "log2", "log10", "logical_and", "logical_not",
    "logical_or", "logical_xor", "maximum", "minimum", "negative", "power", "reciprocal", "relu", "remainder",
    "right_shift", "round", "rsqrt", "sigmoid", "sigmoid_backward", "sign", "signbit", "sin", "sinh", "sqrt", "square",
    "tan", "tanh", "tanh_backward", "threshold", "trunc", "trunc_divide",
]  # fmt: skip


def _unless_kind(unchanged: str, name: str, x: Operand) -> Value:
    """Applies the operator `name`, or returns `x` as it is if its `DType.kind` is in `unchanged`."""
    node = as_node(x)
    return Value(node) if node.dtype.kind in unchanged else call(name, x)


@elementwise
def power(base: Operand, exponent: Operand) -> Value:
    """`base ** exponent`. An integer to a negative power is 0, unless the base is 1 or -1.

    As in NumPy, a small exponent that is a Python number becomes multiplications, and 0.5 becomes `sqrt`.
    """
    return operate("power", base, exponent)


@elementwise
def clamp(x: Operand, min: Operand | None = None, max: Operand | None = None) -> Value:
    """`x` clamped first to `min` and then to `max`. A bound that is None or NaN is ignored, and a NaN `x` stays NaN."""
    bounds = {name: bound for name, bound in (("clamp_min", min), ("clamp_max", max)) if bound is not None}
    result = cast(x, common_type([unwrap(operand) for operand in (x, *bounds.values())]))
    for name, bound in bounds.items():
        result = call(name, result, bound)
    return result


@elementwise
def abs(x: Operand) -> Value:
    """The absolute value. The least integer of a signed type wraps, and so is returned unchanged."""
    return _unless_kind("b", "abs", x)


@elementwise
def negative(x: Operand) -> Value:
    """`-x`."""
    return call("negative", x)


@elementwise
def sign(x: Operand) -> Value:
    """-1, 0 or 1, and NaN for a NaN."""
    return _unless_kind("b", "sign", x)


@elementwise
def signbit(x: Operand) -> Value:
    """Whether the sign bit is set, as it is for -0.0. False for every NaN."""
    return call("signbit", x)


@elementwise
def square(x: Operand) -> Value:
    """`x * x`."""
    return _unless_kind("b", "square", x)


@elementwise
def reciprocal(x: Operand) -> Value:
    """`1 / x`, which is a float32 for an integer."""
    return call("reciprocal", x)


@elementwise
def sqrt(x: Operand) -> Value:
    """The square root, correctly rounded."""
    return call("sqrt", x)


@elementwise
def rsqrt(x: Operand) -> Value:
    """`1 / sqrt(x)`."""
    return call("rsqrt", x)


@elementwise
def exp(x: Operand) -> Value:
    """e to the power `x`."""
    return call("exp", x)


@elementwise
def exp2(x: Operand) -> Value:
    """2 to the power `x`."""
    return call("exp2", x)


@elementwise
def expm1(x: Operand) -> Value:
    """`exp(x) - 1`, accurate near 0."""
    return call("expm1", x)


@elementwise
def log(x: Operand) -> Value:
    """The natural logarithm."""
    return call("log", x)


@elementwise
def log2(x: Operand) -> Value:
    """The logarithm to base 2."""
    return call("log2", x)


@elementwise
def log10(x: Operand) -> Value:
    """The logarithm to base 10."""
    return call("log10", x)


@elementwise
def log1p(x: Operand) -> Value:
    """`log(1 + x)`, accurate near 0."""
    return call("log1p", x)


@elementwise
def sin(x: Operand) -> Value:
    """The sine of `x` radians."""
    return call("sin", x)


@elementwise
def cos(x: Operand) -> Value:
    """The cosine of `x` radians."""
    return call("cos", x)


@elementwise
def tan(x: Operand) -> Value:
    """The tangent of `x` radians."""
    return call("tan", x)


@elementwise
def arcsin(x: Operand) -> Value:
    """The inverse sine, from -pi/2 to pi/2."""
    return call("arcsin", x)


@elementwise
def arccos(x: Operand) -> Value:
    """The inverse cosine, from 0 to pi."""
    return call("arccos", x)


@elementwise
def arctan(x: Operand) -> Value:
    """The inverse tangent, from -pi/2 to pi/2."""
    return call("arctan", x)


@elementwise
def arctan2(y: Operand, x: Operand) -> Value:
    """The angle of the point (x, y), from -pi to pi."""
    return call("arctan2", y, x)


@elementwise
def sinh(x: Operand) -> Value:
    """The hyperbolic sine."""
    return call("sinh", x)


@elementwise
def cosh(x: Operand) -> Value:
    """The hyperbolic cosine."""
    return call("cosh", x)


@elementwise
def tanh(x: Operand) -> Value:
    """The hyperbolic tangent."""
    return call("tanh", x)


@elementwise
def erf(x: Operand) -> Value:
    """The error function."""
    return call("erf", x)


@elementwise
def erfc(x: Operand) -> Value:
    """`1 - erf(x)`, accurate for large `x`."""
    return call("erfc", x)


@elementwise
def lgamma(x: Operand) -> Value:
    """The logarithm of the absolute value of the gamma function."""
    return call("lgamma", x)


@elementwise
def floor(x: Operand) -> Value:
    """Rounds down. An integer stays as it is."""
    return _unless_kind("biu", "floor", x)


@elementwise
def ceil(x: Operand) -> Value:
    """Rounds up. An integer stays as it is."""
    return _unless_kind("biu", "ceil", x)


@elementwise
def round(x: Operand) -> Value:
    """Rounds to the nearest whole number, with ties to even. An integer stays as it is."""
    return _unless_kind("biu", "round", x)


@elementwise
def trunc(x: Operand) -> Value:
    """Rounds towards 0. An integer stays as it is."""
    return _unless_kind("biu", "trunc", x)


@elementwise
def frac(x: Operand) -> Value:
    """`x - trunc(x)`."""
    return call("frac", x)


@elementwise
def floor_divide(a: Operand, b: Operand) -> Value:
    """`a // b`: the quotient rounded down. An integer divided by 0 gives 0."""
    return call("floor_divide", a, b)


@elementwise
def remainder(a: Operand, b: Operand) -> Value:
    """`a % b`: the remainder of `floor_divide`, which has the sign of `b`."""
    return call("remainder", a, b)


@elementwise
def trunc_divide(a: Operand, b: Operand) -> Value:
    """The quotient rounded towards 0, as in C. An integer divided by 0 gives 0."""
    return call("trunc_divide", a, b)


@elementwise
def fmod(a: Operand, b: Operand) -> Value:
    """The remainder with the sign of `a`, as in C."""
    return call("fmod", a, b)


@elementwise
def minimum(a: Operand, b: Operand) -> Value:
    """The lesser operand, or NaN if either is NaN. -0.0 counts as less than 0.0."""
    return call("minimum", a, b)


@elementwise
def maximum(a: Operand, b: Operand) -> Value:
    """The greater operand, or NaN if either is NaN. 0.0 counts as greater than -0.0."""
    return call("maximum", a, b)


@elementwise
def relu(x: Operand) -> Value:
    """`maximum(x, 0)`."""
    return _unless_kind("b", "relu", x)


@elementwise
def threshold(x: Operand, limit: Operand, value: Operand) -> Value:
    """`value` where `x <= limit`, else `x`."""
    return call("threshold", x, limit, value)


@elementwise
def sigmoid(x: Operand) -> Value:
    """`1 / (1 + exp(-x))`."""
    return call("sigmoid", x)


@elementwise
def sigmoid_backward(gradient: Operand, y: Operand) -> Value:
    """`gradient * (1 - y) * y`: the gradient at the input of a sigmoid whose output was `y`."""
    return call("sigmoid_backward", gradient, y)


@elementwise
def tanh_backward(gradient: Operand, y: Operand) -> Value:
    """`gradient * (1 - y * y)`: the gradient at the input of a tanh whose output was `y`."""
    return call("tanh_backward", gradient, y)


@elementwise
def fma(a: Operand, b: Operand, c: Operand) -> Value:
    """`a * b + c`, rounded once."""
    return call("fma", a, b, c)


@elementwise
def isnan(x: Operand) -> Value:
    """Whether `x` is a NaN."""
    return call("isnan", x)


@elementwise
def isinf(x: Operand) -> Value:
    """Whether `x` is infinite, of either sign."""
    return call("isinf", x)


@elementwise
def isfinite(x: Operand) -> Value:
    """Whether `x` is neither infinite nor a NaN."""
    return call("isfinite", x)


@elementwise
def bitwise_and(a: Operand, b: Operand) -> Value:
    """`a & b`, on integers or bools."""
    return call("bitwise_and", a, b)


@elementwise
def bitwise_or(a: Operand, b: Operand) -> Value:
    """`a | b`, on integers or bools."""
    return call("bitwise_or", a, b)


@elementwise
def bitwise_xor(a: Operand, b: Operand) -> Value:
    """`a ^ b`, on integers or bools."""
    return call("bitwise_xor", a, b)


@elementwise
def invert(x: Operand) -> Value:
    """`~x`, on integers or bools."""
    return call("invert", x)


@elementwise
def left_shift(x: Operand, count: Operand) -> Value:
    """`x << count`. A count that is negative, or at least the bit width, gives 0."""
    return call("left_shift", x, count)


@elementwise
def right_shift(x: Operand, count: Operand) -> Value:
    """`x >> count`. A count that is negative, or at least the bit width, gives 0, or -1 for a negative `x`."""
    return call("right_shift", x, count)


@elementwise
def logical_and(a: Operand, b: Operand) -> Value:
    """Whether both are nonzero. It does not short-circuit: only `where` guards a load."""
    return call("bitwise_and", cast(a, BOOL), cast(b, BOOL))


@elementwise
def logical_or(a: Operand, b: Operand) -> Value:
    """Whether either is nonzero. It does not short-circuit: only `where` guards a load."""
    return call("bitwise_or", cast(a, BOOL), cast(b, BOOL))


@elementwise
def logical_xor(a: Operand, b: Operand) -> Value:
    """Whether exactly one is nonzero. Both are read: only `where` guards a load."""
    return call("bitwise_xor", cast(a, BOOL), cast(b, BOOL))


@elementwise
def logical_not(x: Operand) -> Value:
    """Whether `x` is zero."""
    return ~cast(x, BOOL)
