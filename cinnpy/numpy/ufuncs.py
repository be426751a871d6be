"""NumPy's ufuncs and Python's operators. NumPy itself says which types each works in."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from cinnpy.ir.arith.simplify import simplify
from cinnpy.ir.expr import TRUE, Const, Expr
from cinnpy.ir.expr.dtypes import BOOL, FLOAT64, INT64, UINT64, DType
from cinnpy.ir.expr.operators import cast, select
from cinnpy.language import functions as fn
from cinnpy.language.definition import accumulator_type
from cinnpy.language.indexing import ARITHMETIC, COMPARISONS
from cinnpy.language.traced_call import specialise
from cinnpy.language.value import Value, call, where
from cinnpy.numpy import arrays
from cinnpy.numpy.arrays import Array, Scalar, number
from cinnpy.numpy.indexing import Selection, assign
from cinnpy.numpy.operands import (
    broadcast,
    checked,
    dtype_of,
    element_type,
    extents_of,
    is_index,
    is_weak,
    operand,
    result_of,
    spread,
)
from cinnpy.numpy.recording import current, refusal

_SMALL_EXPONENTS = (-1, -0.5, 0.5, 1, 2, 3, 4)
_MAX_SQUARED = 64  # the greatest constant exponent of an integer that becomes multiplications


def _power(base: Value, exponent: Value) -> Value:
    if not isinstance(exponent.node, Const):
        result = call("power", base, exponent)
        if base.node.dtype.is_float:
            return result
        return Value(checked((exponent >= 0).node, result.node, "an integer is raised to a negative power"))
    count = exponent.node.value
    if base.node.dtype.is_float:
        if count in (-1.5, 1.5, -2):
            root = fn.power(base, {-1.5: -0.5, 1.5: 0.5, -2: -1}[count])
            return root * root if count == -2 else where(base == -math.inf, math.inf**count, abs(root * root * root))
        return fn.power(base, count if count in _SMALL_EXPONENTS else exponent)
    if count < 0:
        raise refusal("an integer is raised to a negative power", "Make the base a float.")
    if not 0 < count <= _MAX_SQUARED:
        return call("power", base, exponent)
    half = _power(base * base, Value(Const(count // 2, base.node.dtype))) if count > 1 else None
    return base if half is None else half * base if count % 2 else half


def _hypot(a: Value, b: Value) -> Any:
    big, small = fn.maximum(abs(a), abs(b)), fn.minimum(abs(a), abs(b))
    finite = where(big == 0, big, big * fn.sqrt(1 + fn.square(small / big)))
    return where(fn.isinf(a) | fn.isinf(b), math.inf, finite)


def _log_of_sum(exp: Callable[[Value], Value], scale: float, a: Value, b: Value) -> Any:
    return where(a == b, a + math.log(2) * scale, fn.maximum(a, b) + fn.log1p(exp(-abs(a - b))) * scale)


def _arcsinh(x: Value) -> Value:
    size = abs(x)
    moderate = fn.log1p(size + size * size / (1 + fn.sqrt(1 + size * size)))
    return call("copysign", where(size > 1e8, fn.log(size) + math.log(2), moderate), x)


def _arccosh(x: Value) -> Value:
    moderate = fn.log1p(x - 1 + fn.sqrt(x - 1) * fn.sqrt(x + 1))
    return where(x > 1e8, fn.log(x) + math.log(2), moderate)


def _cbrt(x: Value) -> Any:
    root = call("copysign", fn.power(abs(x), 1 / 3), x)
    return where(fn.isfinite(root) & (root != 0), root - (root - x / (root * root)) / 3, root)


def _test(name: str, otherwise: bool) -> Callable[[Value], Any]:
    return lambda x: call(name, x) if x.node.dtype.is_float else Value(Const(otherwise, BOOL))


_SAME_NAME = (
    "add subtract multiply divide negative minimum maximum floor_divide remainder fmod copysign less less_equal equal "
    "not_equal bitwise_and bitwise_or bitwise_xor invert left_shift right_shift signbit sqrt exp exp2 expm1 log log2 "
    "log10 log1p sin cos tan arcsin arccos arctan arctan2 sinh cosh tanh"
)
_AS_OURS = "sign square floor ceil trunc logical_and logical_or logical_xor logical_not"
ELEMENTWISE: dict[str, Callable[..., Any]] = {
    **{name: partial(call, name) for name in _SAME_NAME.split()},
    **{name: getattr(fn, name) for name in _AS_OURS.split()},
    **dict.fromkeys(["absolute", "fabs"], fn.abs),
    **dict.fromkeys(["positive", "conjugate"], lambda x: x),
    **dict.fromkeys(["power", "float_power"], _power),
    **dict.fromkeys(["deg2rad", "radians"], lambda x: x * (math.pi / 180)),
    **dict.fromkeys(["rad2deg", "degrees"], lambda x: x * (180 / math.pi)),
    "greater": lambda a, b: b < a,
    "greater_equal": lambda a, b: b <= a,
    "rint": fn.round,
    "reciprocal": lambda x: fn.reciprocal(x) if x.node.dtype.is_float else fn.trunc_divide(1, x),
    "fmax": lambda a, b: where(b != b, a, where(a != a, b, fn.maximum(a, b))),
    "fmin": lambda a, b: where(b != b, a, where(a != a, b, fn.minimum(a, b))),
    "isnan": _test("isnan", False),
    "isinf": _test("isinf", False),
    "isfinite": _test("isfinite", True),
    "heaviside": lambda x, middle: where(x == 0, middle, where(x < 0, 0, where(x > 0, 1, x))),
    "hypot": _hypot,
    "logaddexp": partial(_log_of_sum, fn.exp, 1),
    "logaddexp2": partial(_log_of_sum, fn.exp2, 1 / math.log(2)),
    "arcsinh": _arcsinh,
    "arccosh": _arccosh,
    "arctanh": lambda x: (fn.log1p(x) - fn.log1p(-x)) * 0.5,
    "cbrt": _cbrt,
    "erf": fn.erf,  # these are SciPy's
    "erfc": fn.erfc,
    "expit": fn.sigmoid,
}
_COMPARISONS = ("less", "less_equal", "greater", "greater_equal", "equal", "not_equal")


def _kind_for(value: Any) -> Any:
    kind = dtype_of(value)
    return np.dtype(bool) if type(kind) is bool else type(kind) if is_weak(kind) else kind


def loop_types(ufunc: np.ufunc, given: Sequence[Any], dtype: Any, casting: Any) -> list[DType]:
    """The types of the operands and of the result."""
    kinds = [*map(_kind_for, given)]
    if all(isinstance(kind, type) for kind in kinds):
        kinds = [*map(np.dtype, kinds)]
    options = {} if dtype is None else {"signature": (*[None] * ufunc.nin, np.dtype(dtype))}
    found = [*map(element_type, ufunc.resolve_dtypes((*kinds, None), casting=casting, **options))]  # type: ignore[arg-type]
    if ufunc.__name__ in _COMPARISONS and found[0].is_integer and int in [x for x in kinds if isinstance(x, type)]:
        # A Python int is compared by its value, whether or not the other side's type can hold it.
        sides = [_widest(x, kind) for x, kind in zip(given, kinds, strict=True)]
        is_plain = all(type(x) is not int or found[0].limits[0] <= x <= found[0].limits[1] for x in given)
        return found if is_plain and not any(isinstance(x, Scalar) and x.is_weak for x in given) else [*sides, BOOL]
    return found


def _widest(value: Any, kind: Any) -> DType:
    return UINT64 if (type(value) is int and value > INT64.limits[1]) or kind == np.uint64 else INT64


def element_of(ufunc: np.ufunc, types: Sequence[DType], operands: Sequence[Expr]) -> Expr:
    name = ufunc.__name__
    if name not in ELEMENTWISE:
        raise refusal(f"np.{name} is not supported", "Write it with other functions, or apply it outside the function.")
    if name in _COMPARISONS and types[0] is not types[1]:  # a signed and an unsigned 64-bit integer
        signed = operands[types[1] is INT64]
        when_negative = ufunc(*[-1 if x is signed else 0 for x in operands])
        unsigned = ELEMENTWISE[name](*[Value(cast(x, UINT64)) for x in operands])
        return select((Value(signed) < 0).node, Const(bool(when_negative), BOOL), unsigned.node)
    result: Value = ELEMENTWISE[name](*[Value(cast(x, accumulator_type(x.dtype))) for x in operands])
    return cast(result.node, types[-1])


def apply_ufunc(
    ufunc: np.ufunc,
    *inputs: Any,
    out: Any = None,
    where: Any = True,
    dtype: Any = None,
    casting: Any = "same_kind",
) -> Any:
    if ufunc is np.divmod:
        return apply_ufunc(np.floor_divide, *inputs, dtype=dtype), apply_ufunc(np.remainder, *inputs, dtype=dtype)
    given = [*map(operand, inputs)]
    if ufunc is np.power and isinstance(given[1], Scalar) and given[1].is_weak:  # its value picks the algorithm
        given[1] = given[1] if (known := specialise(given[1].node)) is None else known
    types = loop_types(ufunc, given, dtype, casting)
    extents = broadcast(*map(extents_of, given))
    value = element_of(ufunc, types, [spread(x, extents, kind) for x, kind in zip(given, types, strict=False)])
    result = result_of(ufunc.__name__, extents, value, *given)
    if where is not True and out is None:
        raise refusal(f"np.{ufunc.__name__} with where= and no out= leaves elements unset", "Give it out= too.")
    return result if out is None else stored(result, out, casting, where)


def stored(result: Any, out: Any, casting: Any = "same_kind", where: Any = True) -> Array:
    """What a function returns if it is given `out=`."""
    (target,) = out if type(out) is tuple else (out,)
    if not isinstance(target, Array):
        raise refusal(
            "the result goes into an array that the trace does not follow",
            "Make that array inside the function, with np.zeros or the like, or pass it as an argument.",
        )
    if not np.can_cast(result.dtype, target.dtype, casting):
        raise refusal(
            f"the result is {result.dtype}, which cannot be stored as {target.dtype}", "NumPy would raise too."
        )
    chosen = TRUE if where is True else spread(_copied_mask(where), target.extents, BOOL)
    assign(Selection(target, True), result, chosen)
    return target


def _copied_mask(where: Any) -> Any:
    """A copy, since the mask may be the array that is about to change."""
    where = operand(where)
    return where.copy() if isinstance(where, Array) else where


@arrays.apply_operator.define
def _apply_operator(ufunc: np.ufunc, operands: Sequence[Any]) -> Any:
    if any(x is None or isinstance(x, str) for x in operands):
        return NotImplemented
    if ufunc is np.multiply and any(type(x) in (list, tuple) for x in operands) and any(map(is_weak, operands)):
        return NotImplemented  # Python then repeats the list
    if ufunc is np.divmod:
        return _apply_operator(np.floor_divide, operands), _apply_operator(np.remainder, operands)
    if all(map(is_weak, operands)):
        return _as_python(ufunc, operands)
    if ufunc is np.power and isinstance(operands[0], Array) and type(operands[1]) is int and operands[1] == 2:
        ufunc, operands = np.square, operands[:1]
    return arrays.call_ufunc(ufunc, "__call__", operands, {})


def _as_python(ufunc: np.ufunc, operands: Sequence[Any]) -> Any:
    """Python's arithmetic, in which a bool is an int and an int cannot overflow."""
    name, nodes = ufunc.__name__, [spread(x, ()) for x in operands]
    if any(x.dtype is not BOOL for x in nodes) or name not in ("bitwise_and", "bitwise_or", "bitwise_xor"):
        nodes = [cast(x, INT64) if x.dtype is BOOL else x for x in nodes]
    if all(map(is_index, nodes)) and (exact := _on_indices(name, nodes)) is not None:
        return number(exact, is_weak=True)
    if name == "power" and nodes[1].dtype is INT64 and not current().scope.ranges.proves(nodes[1]):
        exponent = int(operands[1]) if nodes[0].dtype is INT64 else operands[1]  # its sign decides the result's type
        nodes[1] = spread(exponent, (), FLOAT64 if type(exponent) is int and exponent < 0 else INT64)
    types = loop_types(ufunc, [Scalar(x) for x in nodes], None, "same_kind")
    value = element_of(ufunc, types, [*map(cast, nodes, types)])
    if name in ("divide", "floor_divide", "remainder"):
        is_index_divisor = is_index(nodes[1]) and current().scope.ranges.proves(nodes[1] - 1)
        value = value if is_index_divisor else checked((Value(nodes[1]) != 0).node, value, "division by zero")
    is_small_step = name in ("add", "subtract") and any(map(is_index, nodes))
    if value.dtype is INT64 and name in ("add", "subtract", "multiply", "power", "left_shift") and not is_small_step:
        a, b = (Value(cast(x, FLOAT64)) for x in nodes)
        rough = a * fn.exp2(fn.minimum(b, 64.0)) if name == "left_shift" else ELEMENTWISE[name](a, b)
        value = checked((abs(rough) < 2.0**63 - 2.0**12).node, value, "a Python int no longer fits in 64 bits")
    return number(current().snapshot(name, value), is_weak=True)


def _on_indices(name: str, nodes: list[Expr]) -> Expr | None:
    ranges = current().scope.ranges
    if name.startswith("greater"):
        name, nodes = name.replace("greater", "less"), nodes[::-1]
    if name in COMPARISONS:
        return simplify(COMPARISONS[name](*nodes), ranges)
    result = ARITHMETIC[own](*nodes) if (own := name.replace("absolute", "abs")) in ARITHMETIC else None
    return simplify(result, ranges) if result is not None and is_index(result) else None
