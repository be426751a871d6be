"""The operator table: what each operator accepts and means. Everything that evaluates or emits one follows it."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from cinnpy.ir.expr import values
from cinnpy.ir.expr.maths import (
    arithmetic,
    derivatives,
    division,
    exponential,
    hyperbolic,
    inverse_trigonometric,
    logarithm,
    power,
    special,
    trigonometric,
)
from cinnpy.ir.expr.maths.term import Term

Derivative = Callable[..., Term | tuple[Term | None, ...]]


@dataclass(frozen=True)
class Operator:
    """One row.

    An operator with neither `expand` nor `libm` is a primitive, which each back end emits itself.
    """

    name: str
    arity: int
    kinds: str  # accepted `DType.kind`s; if only "f", integers are converted to float32 first
    reference: Callable[..., Any]  # on NumPy arrays or scalars of one type, never a half type
    symbol: str | None = None  # how it is printed, if not as a call
    is_test: bool = False  # the result is a bool
    exact: bool = True  # `reference` matches the back ends bit for bit, so constants may be folded
    expand: Callable[..., Term] | None = None  # in terms of other operators
    libm: str | None = None  # the C function for float64; float32 appends "f". The GPU prefers it to `expand`
    # On floats: from the result's cotangent, the result and the operands, the cotangent of each operand. One that is
    # left out or None is zero.
    derivative: Derivative | None = None


def _formula(name: str, arity: int, kinds: str, formula: Callable[..., Any]) -> Operator:
    """An operator whose one formula is both its NumPy reference and its expansion."""
    return Operator(name, arity, kinds, formula, expand=formula)


def _inexact(
    name: str, libm: str | None, reference: Callable[..., Any], expand: Callable[..., Term], arity: int = 1
) -> Operator:
    """A function whose last bits differ between targets. The reference computes it in float64."""
    return Operator(name, arity, "f", values.through_float64(reference), exact=False, expand=expand, libm=libm)


_ROWS = [
    Operator("add", 2, "iuf", np.add, "+"),
    Operator("subtract", 2, "iuf", np.subtract, "-"),
    Operator("multiply", 2, "iuf", np.multiply, "*"),
    Operator("divide", 2, "f", np.divide, "/"),
    Operator("negative", 1, "iuf", np.negative, "-"),
    Operator("abs", 1, "iuf", np.abs),
    Operator("minimum", 2, "biuf", values.minimum),
    Operator("maximum", 2, "biuf", values.maximum),
    Operator("trunc_quotient", 2, "iu", values.trunc_quotient),
    Operator("trunc_remainder", 2, "iu", values.trunc_remainder),
    Operator("sqrt", 1, "f", np.sqrt),
    Operator("floor", 1, "f", np.floor),
    Operator("ceil", 1, "f", np.ceil),
    Operator("trunc", 1, "f", np.trunc),
    Operator("round", 1, "f", np.rint),
    Operator("copysign", 2, "f", np.copysign),
    Operator("fma", 3, "f", values.fma),
    # a * b + c, rounded once or twice as suits the target: the step of a sum of products.
    Operator("multiply_add", 3, "f", lambda a, b, c: a * b + c, exact=False),
    Operator("equal", 2, "biuf", np.equal, "==", is_test=True),
    Operator("not_equal", 2, "biuf", np.not_equal, "!=", is_test=True),
    Operator("less", 2, "biuf", np.less, "<", is_test=True),
    Operator("less_equal", 2, "biuf", np.less_equal, "<=", is_test=True),
    Operator("bitwise_and", 2, "biu", np.bitwise_and, "&"),
    Operator("bitwise_or", 2, "biu", np.bitwise_or, "|"),
    Operator("bitwise_xor", 2, "biu", np.bitwise_xor, "^"),
    Operator("invert", 1, "biu", np.invert, "~"),
    # A shift count that is negative, or at least the bit width, gives 0 (or -1 for a negative value shifted right).
    Operator("left_shift", 2, "iu", np.left_shift, "<<"),
    Operator("right_shift", 2, "iu", np.right_shift, ">>"),
    # The rest are not primitives.
    Operator("floor_divide", 2, "iuf", np.floor_divide, "//", expand=division.floor_divide),
    Operator("remainder", 2, "iuf", np.remainder, "%", expand=division.remainder),
    Operator("trunc_divide", 2, "iuf", values.trunc_divide, expand=division.trunc_divide),
    Operator("fmod", 2, "iuf", np.fmod, expand=division.fmod, libm="fmod"),
    Operator("power", 2, "iuf", values.power, exact=False, expand=power.power, libm="pow"),
    Operator("sign", 1, "iuf", np.sign, expand=arithmetic.sign),
    Operator("signbit", 1, "biuf", lambda x: np.signbit(x) & (x == x), is_test=True, expand=arithmetic.signbit),
    Operator("isnan", 1, "f", np.isnan, is_test=True, expand=lambda x: x.differs(x)),
    Operator("isinf", 1, "f", np.isinf, is_test=True, expand=lambda x: abs(x).equals(math.inf)),
    Operator("isfinite", 1, "f", np.isfinite, is_test=True, expand=lambda x: abs(x) < math.inf),
    Operator("relu", 1, "iuf", lambda x: values.where(x <= 0, 0, x), expand=lambda x: (x <= 0).select(0, x)),
    Operator(
        "threshold", 3, "iuf", lambda x, t, v: values.where(x <= t, v, x), expand=lambda x, t, v: (x <= t).select(v, x)
    ),
    Operator("clamp_min", 2, "biuf", lambda x, b: values.where(x < b, b, x), expand=lambda x, b: (x < b).select(b, x)),
    Operator("clamp_max", 2, "biuf", lambda x, b: values.where(b < x, b, x), expand=lambda x, b: (b < x).select(b, x)),
    _formula("square", 1, "iuf", lambda x: x * x),
    _formula("reciprocal", 1, "f", lambda x: 1 / x),
    _formula("sigmoid_backward", 2, "f", lambda gradient, y: gradient * (1 - y) * y),
    _formula("tanh_backward", 2, "f", lambda gradient, y: gradient * (1 - y * y)),
    Operator("rsqrt", 1, "f", lambda x: 1 / np.sqrt(x), expand=lambda x: 1 / x.apply("sqrt")),
    Operator("frac", 1, "f", lambda x: x - np.trunc(x), expand=lambda x: x - x.apply("trunc")),
    _inexact("exp", "exp", np.exp, exponential.exp),
    _inexact("exp2", "exp2", np.exp2, exponential.exp2),
    _inexact("expm1", "expm1", np.expm1, exponential.expm1),
    _inexact("sigmoid", None, values.sigmoid, exponential.sigmoid),
    _inexact("sinh", "sinh", np.sinh, hyperbolic.sinh),
    _inexact("cosh", "cosh", np.cosh, hyperbolic.cosh),
    _inexact("tanh", "tanh", np.tanh, hyperbolic.tanh),
    _inexact("log", "log", np.log, logarithm.log),
    _inexact("log2", "log2", np.log2, logarithm.log2),
    _inexact("log10", "log10", np.log10, logarithm.log10),
    _inexact("log1p", "log1p", np.log1p, logarithm.log1p),
    _inexact("sin", "sin", np.sin, trigonometric.sin),
    _inexact("cos", "cos", np.cos, trigonometric.cos),
    _inexact("tan", "tan", np.tan, trigonometric.tan),
    _inexact("arcsin", "asin", np.arcsin, inverse_trigonometric.arcsin),
    _inexact("arccos", "acos", np.arccos, inverse_trigonometric.arccos),
    _inexact("arctan", "atan", np.arctan, inverse_trigonometric.arctan),
    _inexact("arctan2", "atan2", np.arctan2, inverse_trigonometric.arctan2, arity=2),
    _inexact("erf", "erf", values.each(math.erf), special.erf),
    _inexact("erfc", "erfc", values.each(math.erfc), special.erfc),
    _inexact("lgamma", "lgamma", values.each(values.lgamma), special.lgamma),
]

# The column of derivatives. Every row that gives a float has one.
_DERIVATIVES: dict[str, Derivative] = {
    "add": lambda g, y, a, b: (g, g),
    "subtract": lambda g, y, a, b: (g, -g),
    "multiply": lambda g, y, a, b: (g * b, g * a),
    "divide": lambda g, y, a, b: (g / b, -(g / b * y)),
    "negative": lambda g, y, x: -g,
    "abs": lambda g, y, x: (x > 0).select(g, (x < 0).select(-g, 0)),
    "minimum": derivatives.minimum,
    "maximum": derivatives.maximum,
    "sqrt": lambda g, y, x: g / (y + y),
    **dict.fromkeys(["floor", "ceil", "trunc", "round", "sign", "floor_divide", "trunc_divide"], lambda *_: ()),
    "copysign": lambda g, y, a, b: a.equals(0).select(0, a.equals(y).select(g, -g)),
    **dict.fromkeys(["fma", "multiply_add"], lambda g, y, a, b, c: (g * b, g * a, g)),
    "remainder": lambda g, y, a, b: (g, -(g * a.apply("floor_divide", b))),
    "fmod": lambda g, y, a, b: (g, -(g * ((a - y) / b).apply("round"))),
    "power": derivatives.power,
    "relu": lambda g, y, x: (x <= 0).select(0, g),
    "threshold": lambda g, y, x, t, v: ((x <= t).select(0, g), None, (x <= t).select(g, 0)),
    "clamp_min": lambda g, y, x, b: derivatives.chosen(~(x < b), g),
    "clamp_max": lambda g, y, x, b: derivatives.chosen(~(b < x), g),
    "square": lambda g, y, x: g * (x + x),
    "reciprocal": lambda g, y, x: -(g * (y * y)),
    "sigmoid_backward": lambda g, y, h, s: (g * (1 - s) * s, g * h * (1 - (s + s))),
    "tanh_backward": lambda g, y, h, t: (g * (1 - t * t), g * h * t * -2),
    "rsqrt": lambda g, y, x: g * (y * y * y * -0.5),
    "frac": lambda g, y, x: g,
    "exp": lambda g, y, x: g * y,
    "exp2": lambda g, y, x: g * (y * math.log(2)),
    "expm1": lambda g, y, x: g * (y + 1),
    "sigmoid": lambda g, y, x: g.apply("sigmoid_backward", y),
    "sinh": lambda g, y, x: g * x.apply("cosh"),
    "cosh": lambda g, y, x: g * x.apply("sinh"),
    "tanh": lambda g, y, x: g.apply("tanh_backward", y),
    "log": lambda g, y, x: g / x,
    "log2": lambda g, y, x: g / (x * math.log(2)),
    "log10": lambda g, y, x: g / (x * math.log(10)),
    "log1p": lambda g, y, x: g / (x + 1),
    "sin": lambda g, y, x: g * x.apply("cos"),
    "cos": lambda g, y, x: -(g * x.apply("sin")),
    "tan": lambda g, y, x: g * (y * y + 1),
    "arcsin": lambda g, y, x: g * ((1 - x) * (x + 1)).apply("rsqrt"),
    "arccos": lambda g, y, x: -(g * ((1 - x) * (x + 1)).apply("rsqrt")),
    "arctan": lambda g, y, x: g / (x * x + 1),
    "arctan2": derivatives.arctan2,
    "erf": lambda g, y, x: g * derivatives.gaussian(x),
    "erfc": lambda g, y, x: -(g * derivatives.gaussian(x)),
    "lgamma": lambda g, y, x: g * derivatives.digamma(x),
}
OPERATORS = {row.name: replace(row, derivative=_DERIVATIVES.get(row.name)) for row in _ROWS}
