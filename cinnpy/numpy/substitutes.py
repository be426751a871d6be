"""What a traced function is given in place of the builtins, types and functions that NumPy's protocols miss."""

from __future__ import annotations

import builtins
import functools
import math
import operator
import types
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from cinnpy.ir.expr import ZERO, index
from cinnpy.numpy.arrays import Array, Scalar, Traced, call_function, number
from cinnpy.numpy.dispatch import adopted_result
from cinnpy.numpy.loops import Range, Steps, steps_of
from cinnpy.numpy.objects import is_scalar
from cinnpy.numpy.operands import (
    as_array,
    dtype_of,
    has_traced,
    is_index,
    is_weak,
    operand,
    required,
    spread,
)
from cinnpy.numpy.recording import refusal

_SAME_NAME = (
    "sqrt exp exp2 expm1 log log2 log10 log1p sin cos tan sinh cosh tanh fabs hypot copysign fmod cbrt degrees radians "
    "floor ceil trunc isnan isinf isfinite"
)
MATHS = {f"a{x}": f"arc{x}" for x in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")} | {"pow": "power"}
MATHS |= {x: x for x in _SAME_NAME.split()}
# These raise an error where NumPy's give NaN or infinity.
_PARTIAL = [
    "sqrt",
    "exp",
    "exp2",
    "expm1",
    "log",
    "log2",
    "log10",
    "log1p",
    "sinh",
    "cosh",
    "asin",
    "acos",
    "acosh",
    "atanh",
    "pow",
    "fmod",
]


class _Converter(type):
    """A type such as `float` or `np.int32` that can also be called on a traced value, and is equal to the real one."""

    real: type

    def __call__(cls, *args: Any, **keywords: Any) -> Any:
        if cls.real is range:
            return Range(*args)
        if cls.real is type:
            return args[0].__class__ if isinstance(args[0], Traced) else type(*args, **keywords)
        if cls.real is np.ndarray:
            return call_function(np.empty, args, keywords)
        if not has_traced(args):
            return adopted_result(cls.real(*args, **keywords))
        if issubclass(cls.real, np.generic):
            return call_function(np.array, (*args, cls.real), {})[()]
        return args[0].scalar().astype(cls.real).item()

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, (range, Range) if cls.real is range else cls.real)

    def __subclasscheck__(cls, subclass: type) -> bool:
        return issubclass(
            getattr(subclass, "real", subclass) if isinstance(subclass, _Converter) else subclass, cls.real
        )

    def __getattr__(cls, name: str) -> Any:
        return np.dtype(cls.real) if name == "dtype" else getattr(cls.real, name)

    def __getitem__(cls, item: Any) -> Any:
        return cls.real[item]  # type: ignore[index]

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is cls.real

    def __hash__(cls) -> int:
        return hash(cls.real)


@functools.cache
def converter(real: type) -> type:
    return _Converter(real.__name__, (), {"real": real})


def _enumerate(iterable: Any, start: Any = 0) -> Any:
    if (steps := steps_of(iterable)) is None:
        return enumerate(iterable, start)
    item = steps.item
    return Steps(steps.count, lambda k: (number(k, is_weak=True) + start, item(k)))


def _zip(*iterables: Any, strict: bool = False) -> Any:
    parts = [steps for steps in map(steps_of, iterables) if steps is not None]
    if not parts or len(parts) < len(iterables) or (strict and len({x.count for x in parts}) > 1):
        return zip(*iterables, strict=strict)
    return Steps(functools.reduce(index.minimum, [x.count for x in parts]), lambda k: tuple(x.item(k) for x in parts))


def _extreme(real: Callable[..., Any], *args: Any, **keywords: Any) -> Any:
    """Python keeps the first value unless a later one beats it."""
    items = args[0] if len(args) == 1 else args
    if isinstance(items, types.GeneratorType):
        args = (items := list(items),)
    if isinstance(items, Array) and items.ndim == 1 and not keywords:
        best: Any = (np.nanmax if real is max else np.nanmin)(items)
        return (
            np.where(items[0] != items[0], items[0], best)[()] if items.dtype.kind == "f" and not items.mask else best
        )
    if keywords or type(items) not in (list, tuple) or not any(isinstance(x, Scalar) for x in items):
        return real(*args, **keywords)

    def better(a: Any, b: Any) -> Any:
        are_weak = is_weak(a) and is_weak(b)
        if are_weak and is_index(spread(a, ())) and is_index(spread(b, ())):
            return number((index.maximum if real is max else index.minimum)(spread(a, ()), spread(b, ())), True)
        if not (is_scalar(a) and is_scalar(b)) or (not (is_weak(a) or is_weak(b)) and a.dtype != b.dtype):
            return real(a, b)  # the result's type or shape depends on which it is
        chosen = call_function(np.where, ((operator.gt if real is max else operator.lt)(b, a), b, a), {})[()]
        return chosen.item() if are_weak else chosen

    return functools.reduce(better, items)


def _sum(items: Any, start: Any = 0) -> Any:
    if isinstance(items, Array) and items.ndim and (items.mask or items.extents[0] is not ZERO):
        return start + np.sum(items, 0, np.result_type(items.dtype, 0))
    return sum(items, start)


def _truth(name: str, items: Any) -> Any:
    return (
        getattr(np, name)(items).item()
        if isinstance(items, Array) and items.ndim == 1
        else getattr(builtins, name)(items)
    )


def _ndindex(*shape: Any) -> Steps:
    sizes = [int(x) for x in (shape[0] if shape and type(shape[0]) is tuple else shape)]
    steps = [max(math.prod(sizes[k + 1 :]), 1) for k in range(len(sizes))]
    return Steps(
        index.of(math.prod(sizes)), lambda k: tuple(number(k // x % n, True) for x, n in zip(steps, sizes, strict=True))
    )


def _vectorize(*args: Any, **keywords: Any) -> NoReturn:
    raise refusal("np.vectorize is not supported", "Call the function in a `for` loop over the indices.")


BUILTINS: dict[Any, Any] = {
    enumerate: _enumerate,
    zip: _zip,
    np.ndindex: _ndindex,
    np.vectorize: _vectorize,
    sum: _sum,
    len: lambda x: x.shape[0] if isinstance(x, Array) and x.ndim else len(x),
    **{x: functools.partial(_extreme, x) for x in (min, max)},
    **{x: functools.partial(_truth, x.__name__) for x in (any, all)},
}


def from_math(real: Callable[..., Any], *args: Any) -> Any:
    if not has_traced(args):
        return real(*args)
    if real is math.log and len(args) == 2:
        return from_math(real, args[0]) / from_math(real, args[1])
    given = [converter(float)(x) for x in args]
    result = getattr(np, MATHS[real.__name__])(*given)
    if real.__name__ in _PARTIAL:
        is_defined = np.isfinite(result) | ~np.isfinite(given[0]) | ~np.isfinite(given[-1])
        result = required(is_defined, result, f"the argument of math.{real.__name__} is out of its range")
    return converter(int)(result) if real in (math.floor, math.ceil, math.trunc) else result.item()


class Ufunc:
    """NumPy does not dispatch on a list of traced arrays, as in `np.maximum.reduce([a, b])`."""

    def __init__(self, real: np.ufunc, method: str = "__call__") -> None:
        self._real, self._method = real, method

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        given = [as_array(x) if type(x) is list and has_traced(x) else x for x in args[: self._real.nin]]
        return adopted_result(getattr(self._real, self._method)(*given, *args[len(given) :], **keywords))

    def __getattr__(self, name: str) -> Any:
        return Ufunc(self._real, name) if name in ("reduce", "accumulate", "outer") else getattr(self._real, name)

    def __eq__(self, other: object) -> bool:
        return self._real is getattr(other, "_real", other)

    def __hash__(self) -> int:
        return hash(self._real)


class Subscripted:
    """`np.mgrid`, `np.r_` and their like."""

    def __init__(self, real: Any) -> None:
        self._real = real

    def __getitem__(self, key: Any) -> Any:
        parts = key if type(key) is tuple else (key,)
        if not has_traced(parts) or any(isinstance(x, str) for x in parts):
            return adopted_result(self._real[key])
        arrays = [np.r_[x] if type(x) is slice else x for x in parts]
        if self._real is np.c_:
            return np.column_stack([*map(as_array, arrays)])
        dtype = np.result_type(*[dtype_of(operand(x)) for x in arrays])
        return np.concatenate([np.atleast_1d(as_array(x)) for x in arrays], dtype=dtype)
