"""Symbolic scalars as users write them, and the rules by which their types promote."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import reduce, wraps
from typing import Any, ParamSpec, Protocol, Self, TypeAlias, TypeVar, overload

import numpy as np

from cinnpy.ir import expr
from cinnpy.ir.errors import DefinitionError
from cinnpy.ir.expr import Const, Expr, Number, operators
from cinnpy.ir.expr.dtypes import BOOL, FLOAT32, FLOAT64, INT64, UINT64, DType, as_dtype, promote
from cinnpy.ir.support.caching import WeakSet
from cinnpy.ir.support.hooks import Hook
from cinnpy.language.numpy_functions import TAKE_TENSORS, unsupported
from cinnpy.language.traced_call import scalar_arguments, specialise

Operand: TypeAlias = "Value | bool | int | float | np.generic"

_P = ParamSpec("_P")
_Self = TypeVar("_Self", bound="Arithmetic")
_AS_IN_PYTHON = ("add", "subtract", "multiply", "divide", "negative", "abs")
_OPERATOR_UFUNCS = (
    "add", "subtract", "multiply", "divide", "floor_divide", "remainder", "power", "bitwise_and", "bitwise_or",
    "bitwise_xor", "left_shift", "right_shift", "less", "less_equal", "equal", "not_equal",
)  # fmt: skip
_MIRRORED = {"greater": "less", "greater_equal": "less_equal"}
_ON_BOOLS = {"add": "bitwise_or", "multiply": "bitwise_and"}
scalar_vars = WeakSet()  # the variables made by `Var`, as opposed to axis variables


def _binary(name: str, swapped: bool = False) -> Callable[[_Self, Any], _Self]:
    def method(self: _Self, other: object) -> _Self:
        return self._operate(name, (other, self) if swapped else (self, other))

    return method


class Arithmetic:
    """A base class that maps Python's operators to rows of the operator table."""

    def __array_function__(self, function: Any, types: object, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
        name = f"{function.__module__}.{function.__name__}".removeprefix("numpy.")
        if name in TAKE_TENSORS:
            return function._implementation(*args, **keywords)
        if isinstance(self, Value):  # NumPy holds it as an object, which some functions can work with
            with suppress(Exception):
                return function._implementation(*map(python_number, args), **keywords)
        raise unsupported(name, self)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **keywords: Any) -> Any:
        # An operator with a NumPy scalar on its left arrives here.
        name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
        if "out" in keywords:
            raise unsupported(name, self, "Nothing is written in place: use `a = a + b` for `a += b` or out=a.")
        is_operator = name in (*_OPERATOR_UFUNCS, *_MIRRORED)
        if keywords or not is_operator:
            numbers = [x if (n := python_number(x)) is x else DType[x.dtype].numpy.type(n) for x in inputs]
            if any(isinstance(x, Arithmetic) for x in (*numbers, *keywords.values())):
                raise unsupported(name, self, f"Leave out {min(keywords)}=." if is_operator else "")
            return getattr(ufunc, method)(*numbers, **keywords)
        first = next(x for x in inputs if isinstance(x, Arithmetic))
        owner = next((x for x in inputs if isinstance(x, Arithmetic) and not isinstance(x, Value)), first)
        return owner._operate(_MIRRORED[name], inputs[::-1]) if name in _MIRRORED else owner._operate(name, inputs)

    @property
    def dtype(self) -> str:
        raise NotImplementedError

    def _operate(self, name: str, operands: tuple[Any, ...]) -> Self:
        raise NotImplementedError

    __add__, __radd__ = _binary("add"), _binary("add", True)
    __sub__, __rsub__ = _binary("subtract"), _binary("subtract", True)
    __mul__, __rmul__ = _binary("multiply"), _binary("multiply", True)
    __truediv__, __rtruediv__ = _binary("divide"), _binary("divide", True)
    __floordiv__, __rfloordiv__ = _binary("floor_divide"), _binary("floor_divide", True)
    __mod__, __rmod__ = _binary("remainder"), _binary("remainder", True)
    __pow__, __rpow__ = _binary("power"), _binary("power", True)
    __and__, __rand__ = _binary("bitwise_and"), _binary("bitwise_and", True)
    __or__, __ror__ = _binary("bitwise_or"), _binary("bitwise_or", True)
    __xor__, __rxor__ = _binary("bitwise_xor"), _binary("bitwise_xor", True)
    __lshift__, __rlshift__ = _binary("left_shift"), _binary("left_shift", True)
    __rshift__, __rrshift__ = _binary("right_shift"), _binary("right_shift", True)
    __lt__, __gt__ = _binary("less"), _binary("less", True)
    __le__, __ge__ = _binary("less_equal"), _binary("less_equal", True)

    def __neg__(self) -> Self:
        return self._operate("negative", (self,))

    def __pos__(self) -> Self:
        return self

    def __abs__(self) -> Self:
        return self._operate("abs", (self,))

    def __round__(self, ndigits: int | None = None) -> Self:
        if ndigits:
            raise DefinitionError(f"`{self}` can be rounded only to a whole number. Scale it before and after.")
        return self._operate("round", (self,)) if DType[self.dtype].is_float else self

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __invert__(self) -> Self:
        return self._operate("invert", (self,))


class Value(Arithmetic):
    """A scalar that is known only when the kernel runs."""

    def __init__(self, node: Expr) -> None:
        self.node = node

    @property
    def dtype(self) -> str:
        return self.node.dtype.name

    def astype(self, dtype: object) -> Value:
        return cast(self, dtype)

    def _operate(self, name: str, operands: tuple[Any, ...]) -> Any:
        if any(isinstance(x, Arithmetic) and not isinstance(x, Value) for x in operands):
            return NotImplemented
        if name == "multiply" and any(isinstance(x, list | tuple) for x in operands) and scalar_arguments(self.node):
            return NotImplemented  # Python then repeats the list
        return operate(name, *operands)

    def __eq__(self, other: object) -> Any:
        return self._operate("equal", (self, other)) if _is_operand(other) else NotImplemented

    def __ne__(self, other: object) -> Any:
        return self._operate("not_equal", (self, other)) if _is_operand(other) else NotImplemented

    def __hash__(self) -> int:
        number = specialise(self.node)  # hashes like its number, so that it works as a dict key
        return hash(self.node if number is None else number)

    def __repr__(self) -> str:
        return repr(self.node)

    def __bool__(self) -> bool:
        match self.node:
            case Const(value):
                return bool(value)
            case expr.Op("equal" | "not_equal" as name, (a, b)) if a is b and not a.dtype.is_float:
                return name == "equal"
        if (number := specialise(self.node)) is not None:
            return bool(number)
        raise DefinitionError(
            f"`{self}` is known only when the kernel runs, so Python cannot branch on it.\n\n"
            "Write cn.where(condition, a, b) for `a if condition else b`, cn.maximum and cn.minimum for max and min, "
            "and `&`, `|` and `~` for `and`, `or` and `not`. Write `0 <= i < n` as `(0 <= i) & (i < n)`."
        )

    def __float__(self) -> float:
        if (number := specialise(self.node)) is not None:
            return float(number)
        raise DefinitionError(
            f"`{self}` is known only when the kernel runs, so it is not a Python float.\n\n"
            'Use cn.exp, cn.sqrt and the like in place of math\'s functions, and cn.cast(x, "float32") for float(x).'
        )

    def __int__(self) -> int:
        number = specialise(self.node)
        return self.__index__() if number is None else int(number)

    def __index__(self) -> int:
        if (number := specialise(self.node)) is not None:
            return operator.index(number)  # type: ignore[arg-type]  # which refuses a float
        raise DefinitionError(
            f"`{self}` is known only when the kernel runs, so it is not a Python int.\n\n"
            "To loop over it, use cn.reduce_axis in place of range. To index with it, make the list or array a "
            'placeholder. For int(x), write cn.cast(x, "int64").'
        )


class Var(Value):
    """A symbolic size, inferred from the arrays' shapes at each call, or a scalar argument if `lower` lists it."""

    node: expr.Var

    def __init__(self, name: str, dtype: object = "int64") -> None:
        super().__init__(expr.Var(checked_name(name), as_dtype(dtype)))
        scalar_vars.add(self.node)

    @property
    def name(self) -> str:
        return self.node.name


def as_size(extent: Expr) -> int | Value:
    """An extent as users see it.

    A bare variable comes back as a `Var`, so that it can be an argument or get a value.
    """
    if isinstance(extent, Const):
        return int(extent.value)
    size = object.__new__(Var if extent in scalar_vars else Value)
    Value.__init__(size, extent)
    return size


class PythonFloat(Value):
    """A symbolic Python float argument. It behaves as a float literal would, or raises an error where it cannot.

    It takes the type of the other operand, and arithmetic with other Python numbers is done in float64.
    """

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # so that `isinstance(x, float)` holds in the traced function
        return float

    def _operate(self, name: str, operands: tuple[Any, ...]) -> Any:
        if any(isinstance(x, Arithmetic) and type(x) is not PythonFloat for x in operands):
            return super()._operate(name, operands)
        if name not in _AS_IN_PYTHON or not all(isinstance(x, int | float) for x in operands):
            raise DefinitionError(f"{name} of `{self}` needs its value.")
        return PythonFloat(operators.apply(name, *[converted(unwrap(x), FLOAT64) for x in operands]))

    __hash__ = None  # type: ignore[assignment]


class UnknownFloat(float):
    """An unwrapped `PythonFloat`, which type promotion treats as a literal."""

    node: Expr


def python_number(value: Any) -> Any:
    """Converts a NumPy scalar, or `jit`'s symbol for one, to a Python number. Any other value is returned unchanged."""
    if isinstance(value, np.generic | np.ndarray) and value.ndim == 0:
        return float(value) if value.dtype.kind == "f" else value.item()
    number = specialise(value.node) if isinstance(value, Value) else None
    return value if number is None else number


def checked_name(name: object) -> str:
    if not isinstance(name, str) or not name:
        raise DefinitionError(f"A name must be a string that is not empty, not {name!r}.")
    return name


def _is_operand(operand: object) -> bool:
    return isinstance(operand, Value | int | float | np.generic)


def unwrap(operand: object) -> Expr | Number:
    """The node of a symbolic operand, or the Python number of a literal one."""
    if type(operand) is PythonFloat:
        unknown = UnknownFloat("nan")
        unknown.node = operand.node
        return unknown
    if isinstance(operand, Value):
        return operand.node
    operand = python_number(operand)
    if isinstance(operand, int | float):
        return operand
    if isinstance(operand, Arithmetic):
        raise whole_tensor_error(operand)
    hint = " Pass an array to the kernel through a placeholder." if isinstance(operand, np.ndarray | list) else ""
    raise DefinitionError(f"Expected a number or a symbolic value, not {type(operand).__name__}.{hint}")


def whole_tensor_error(tensor: object) -> DefinitionError:
    return DefinitionError(f"{tensor!r} is a whole tensor where one element is wanted. Index it, as in A[i, j].")


# Looks up the function behind a tensor's method or operator. `cinnpy.ops`, a higher layer, defines it.
tensor_operator: Hook[[str], Callable[..., Any]] = Hook()


class _WholeTensor(Protocol):
    buffer: expr.Buffer


_Tensor = TypeVar("_Tensor", bound=_WholeTensor)


class Elementwise(Protocol[_P]):
    @overload
    def __call__(self, a: _Tensor, /, *args: object, **keywords: object) -> _Tensor: ...
    @overload
    def __call__(self, a: object, b: _Tensor, /, *args: object, **keywords: object) -> _Tensor: ...
    @overload
    def __call__(self, a: object, b: object, c: _Tensor, /) -> _Tensor: ...  # type: ignore[overload-overlap]
    @overload
    def __call__(self, *args: _P.args, **keywords: _P.kwargs) -> Value: ...


def elementwise(function: Callable[_P, Value]) -> Elementwise[_P]:
    """Lets a function of elements take whole tensors too, which it broadcasts."""

    @wraps(function)
    def on_either(*args: Any, **keywords: Any) -> Any:
        if any(isinstance(x, Arithmetic) and not isinstance(x, Value) for x in (*args, *keywords.values())):
            return tensor_operator("apply")(function.__name__, function, *args, **keywords)
        return function(*args, **keywords)

    return on_either


def _literal_type(number: Number, beside: DType | None) -> DType:
    if isinstance(number, bool):
        return beside or BOOL
    if beside is not None and beside.is_float:
        return beside
    if isinstance(number, float):
        return FLOAT32
    for dtype in (beside, INT64, UINT64):
        if dtype is not None and dtype.is_integer and dtype.limits[0] <= number <= dtype.limits[1]:
            return dtype
    raise DefinitionError(f"No integer type holds {number}.")


def common_type(operands: Sequence[Expr | Number]) -> DType:
    typed = [x.dtype for x in operands if isinstance(x, Expr)]
    # Floats first, so that uint64 and a signed type may meet inside a floating-point operation.
    dtype = reduce(promote, sorted(typed, key=lambda each: not each.is_float)) if typed else None
    for number in sorted((x for x in operands if not isinstance(x, Expr)), key=lambda x: not isinstance(x, float)):
        dtype = promote(dtype or BOOL, _literal_type(number, dtype))
    assert dtype is not None
    return dtype


def converted(operand: Expr | Number, dtype: DType) -> Expr:
    if isinstance(operand, Expr):
        return operators.cast(operand, dtype)
    if isinstance(operand, UnknownFloat):
        return operators.cast(operand.node, dtype)
    if dtype.is_float and isinstance(operand, int) and not INT64.limits[0] <= operand <= UINT64.limits[1]:
        if operand.bit_length() > 1023:
            raise DefinitionError(f"No type holds an integer of {operand.bit_length()} bits.")
        operand = float(operand)
    elif isinstance(operand, int):
        _literal_type(operand, None)
    return operators.constant(operand, dtype)


def as_node(operand: object) -> Expr:
    """The operand in its own type, which for a Python number is bool, int64 or float32."""
    unwrapped = unwrap(operand)
    return converted(unwrapped, common_type([unwrapped]))


def call(name: str, *operands: Operand) -> Value:
    """Applies the operator `name`, after promoting the operands to a common type."""
    unwrapped = [unwrap(operand) for operand in operands]
    dtype = common_type(unwrapped)
    if dtype is BOOL:
        name = _ON_BOOLS.get(name, name)
    row = operators.OPERATORS[name]
    if row.kinds == "f" and not dtype.is_float:
        dtype = FLOAT32
    if dtype.kind not in row.kinds:
        raise DefinitionError(f"{row.symbol or name} is not defined on {dtype}. Convert the operands with cn.cast.")
    if dtype.is_half and any(not isinstance(x, Expr) or (x.dtype.is_integer and not x.has_load) for x in unwrapped):
        # A half type could not hold a size such as 100,000, and would round a literal before it is used.
        wide = [x if not isinstance(x, Expr) or not x.has_load else converted(x, dtype) for x in unwrapped]
        result = operators.apply(name, *[converted(x, FLOAT32) for x in wide])
        return Value(result if row.is_test else operators.cast(result, dtype))
    return Value(operators.apply(name, *[converted(x, dtype) for x in unwrapped]))


def operate(name: str, *operands: Operand) -> Value:
    """Applies the operator `name` as Python's operator does: like `call`, but small constant powers are expanded."""
    return _power(*operands) if name == "power" else call(name, *operands)


def _power(base: Operand, exponent: Operand) -> Value:
    number = unwrap(exponent)
    if isinstance(number, UnknownFloat):
        raise DefinitionError(f"How to raise to the power `{exponent}` depends on its value.")
    dtype = common_type([unwrap(base), number])
    # Expand small powers here: in a pass, inlining a constant exponent could change the bits of the result.
    if dtype.is_float and isinstance(number, int | float) and number in _SMALL_POWERS:
        return cast(_SMALL_POWERS[number](cast(base, promote(dtype, FLOAT32))), dtype)
    return call("power", base, exponent)


@elementwise
def where(condition: Operand, a: Operand, b: Operand) -> Value:
    """`a` where `condition` holds, else `b`. Only the chosen side is read, so it can guard a load."""
    sides = [unwrap(a), unwrap(b)]
    dtype = common_type(sides)
    return Value(operators.select(converted(unwrap(condition), BOOL), *[converted(side, dtype) for side in sides]))


@elementwise
def cast(x: Operand, dtype: object) -> Value:
    """`x` as `dtype`. Integers wrap, and a float saturates into an integer type, with NaN giving 0."""
    return Value(converted(unwrap(x), as_dtype(dtype)))


def const(value: Operand, dtype: object) -> Value:
    """A constant of the given type. Unlike `cast`, it rejects a number that an integer type cannot hold."""
    number, wanted = unwrap(python_number(value)), as_dtype(dtype)
    if isinstance(number, Expr):
        raise DefinitionError(f"const takes a number, not `{number}`. Use cn.cast to convert a symbolic value.")
    if not wanted.is_float and not (wanted.limits[0] <= number <= wanted.limits[1] and number == int(number)):
        raise DefinitionError(f"{wanted} cannot hold {number}. Use cn.cast to wrap or saturate it.")
    return Value(converted(number, wanted))


_SMALL_POWERS: dict[float, Callable[[Value], Value]] = {
    -1: lambda x: call("reciprocal", x),
    -0.5: lambda x: where(x == -math.inf, 0.0, call("rsqrt", x + 0.0)),
    0.5: lambda x: call("sqrt", x),
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    4: lambda x: call("square", x * x),
}
