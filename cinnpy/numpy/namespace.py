"""Runs the user's function, and its helpers, with other globals.

NumPy's protocols see only the calls that are given a traced array. They miss `np.zeros`, `range` and captured arrays.
"""

from __future__ import annotations

import builtins
import functools
import math
import operator
import random
import sys
import types
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from cinnpy.ir.expr import index
from cinnpy.numpy.arrays import Array, Scalar, Traced, call_function, number
from cinnpy.numpy.bytecode import instruction_names, outer_assignments
from cinnpy.numpy.dispatch import adopted_result
from cinnpy.numpy.loops import Range, Steps, steps_of
from cinnpy.numpy.objects import watched
from cinnpy.numpy.operands import (
    as_array,
    constant_array,
    dtype_of,
    has_traced,
    is_index,
    is_weak,
    operand,
    required,
    spread,
    through_operator,
)
from cinnpy.numpy.recording import refusal

_CAPTURED = "it is captured from outside the function, and is no argument"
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
def _converter(real: type) -> type:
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
        if not (is_weak(a) or is_weak(b)) and a.dtype != b.dtype:  # the result's type depends on which it is
            return real(a, b)
        chosen = call_function(np.where, ((operator.gt if real is max else operator.lt)(b, a), b, a), {})[()]
        return chosen.item() if are_weak else chosen

    return functools.reduce(better, items)


def _sum(items: Any, start: Any = 0) -> Any:
    if isinstance(items, Array) and items.ndim:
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


_BUILTINS: dict[Any, Any] = {
    enumerate: _enumerate,
    zip: _zip,
    np.ndindex: _ndindex,
    np.vectorize: _vectorize,
    sum: _sum,
    len: lambda x: x.shape[0] if isinstance(x, Array) and x.ndim else len(x),
    builtins.__import__: lambda *args: adopted(__import__(*args)),
    **{x: functools.partial(_extreme, x) for x in (min, max)},
    **{x: functools.partial(_truth, x.__name__) for x in (any, all)},
}


def _from_math(real: Callable[..., Any], *args: Any) -> Any:
    if not has_traced(args):
        return real(*args)
    if real is math.log and len(args) == 2:
        return adopted(real)(args[0]) / adopted(real)(args[1])
    given = [_converter(float)(x) for x in args]
    result = getattr(np, MATHS[real.__name__])(*given)
    if real.__name__ in _PARTIAL:
        is_defined = np.isfinite(result) | ~np.isfinite(given[0]) | ~np.isfinite(given[-1])
        result = required(is_defined, result, f"the argument of math.{real.__name__} is out of its range")
    return _converter(int)(result) if real in (math.floor, math.ceil, math.trunc) else result.item()


def _from_numpy(real: Any, /, *args: Any, **keywords: Any) -> Any:
    return call_function(real, args, keywords)


def _from_tensors(jitted: Any, *args: Any) -> Any:
    """Calls a plain `jit` function, which returns one tensor."""

    def call(*tensors: Any) -> Any:
        given = iter(tensors)
        return jitted(*[next(given) if isinstance(x, Array) else x for x in args])

    return through_operator(call, *[x for x in args if isinstance(x, Array)])


class _Module:
    def __init__(self, module: types.ModuleType) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        return adopted(getattr(self._module, name), sys._getframe(1).f_code)


class _Ufunc:
    """NumPy does not dispatch on a list of traced arrays, as in `np.maximum.reduce([a, b])`."""

    def __init__(self, real: np.ufunc, method: str = "__call__") -> None:
        self._real, self._method = real, method

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        given = [as_array(x) if type(x) is list and has_traced(x) else x for x in args[: self._real.nin]]
        return adopted_result(getattr(self._real, self._method)(*given, *args[len(given) :], **keywords))

    def __getattr__(self, name: str) -> Any:
        return _Ufunc(self._real, name) if name in ("reduce", "accumulate", "outer") else getattr(self._real, name)

    def __eq__(self, other: object) -> bool:
        return self._real is getattr(other, "_real", other)

    def __hash__(self) -> int:
        return hash(self._real)


class _Subscripted:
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


class _Globals(dict[str, Any]):
    def __getitem__(self, name: str) -> Any:
        value = super().__getitem__(name) if name in self else getattr(builtins, name, self)
        if value is self:
            raise KeyError(name)
        return adopted(value, sys._getframe(1).f_code)


def adopted(value: Any, user: types.CodeType | None = None) -> Any:
    """What the code `user` is given in place of a global, an attribute of a module, or a variable of a closure."""
    if isinstance(value, Traced):
        return value
    if isinstance(value, type):
        is_converted = value in (int, float, bool, range, type, np.ndarray) or issubclass(value, np.number | np.bool_)
        # A stand-in would fail a test with `is`.
        is_compared = user is not None and value not in (range, type) and "IS_OP" in instruction_names(user)
        return (
            _converter(value)
            if is_converted and not is_compared and not _is_abstract(value)
            else _BUILTINS.get(value, value)
        )
    owner = getattr(value, "__self__", value)
    if isinstance(owner, random.Random | np.random.Generator | np.random.RandomState) or value is np.random.default_rng:
        raise refusal(
            "random numbers would be drawn only once, when the function is traced", "Pass them as an argument."
        )
    if isinstance(value, np.ndarray):
        return constant_array(value, _CAPTURED) if value.dtype.kind in "biufc" else value
    if isinstance(value, types.ModuleType):
        return _Module(value)
    if isinstance(value, np.ufunc):
        return value if user is not None and "IS_OP" in instruction_names(user) else _Ufunc(value)
    if any(value is x for x in (np.r_, np.c_, np.mgrid, np.ogrid)):
        return _Subscripted(value)
    if not callable(value):
        return watched(value)
    module = (getattr(value, "__module__", None) or "").partition(".")[0]
    if module == "numpy":
        return functools.partial(_from_numpy, value) if hasattr(value, "__name__") else value
    if module == "math" and value.__name__ in MATHS:
        return functools.partial(_from_math, value)
    if hasattr(type(value), "_is_jitted"):
        return adopted(value._function) if value._is_numpy else functools.partial(_from_tensors, value)
    if isinstance(value, types.MethodType) and isinstance(value.__func__, types.FunctionType):
        return types.MethodType(adopted(value.__func__), watched(value.__self__))
    if isinstance(value, functools.partial) and value.func not in (_from_numpy, _from_math, _from_tensors):
        return functools.partial(adopted(value.func), *map(adopted, value.args), **value.keywords)
    if isinstance(value, types.BuiltinFunctionType):
        return _BUILTINS.get(value, value)
    is_users = isinstance(value, types.FunctionType) and module not in (*sys.stdlib_module_names, "cinnpy", "scipy")
    return with_our_globals(value) if is_users else watched(value)


def _is_abstract(kind: type) -> bool:
    return issubclass(kind, np.generic) and kind not in np.sctypeDict.values()


def with_our_globals(function: types.FunctionType) -> Callable[..., Any]:
    """It is made at each call, since the constants that it captures belong to the statement that is being traced."""
    if isinstance(function.__globals__, _Globals):
        return function
    code = function.__code__

    @functools.wraps(function)
    def call(*args: Any, **keywords: Any) -> Any:
        if outer := outer_assignments(code):
            line = f"{code.co_filename}, line {outer[1]}"
            raise refusal(f"{outer[0]} is outside the function, and a kernel cannot set it", "Return it instead.", line)
        names = _Globals(function.__globals__, __builtins__=vars(builtins) | {"__import__": _BUILTINS[__import__]})
        cells = tuple(_adopted_cell(cell, code) for cell in function.__closure__ or ())
        defaults = tuple(
            adopted(x) if callable(x) or isinstance(x, np.ndarray) else x for x in function.__defaults__ or ()
        )
        ours = types.FunctionType(code, names, function.__name__, defaults, cells)
        ours.__kwdefaults__ = function.__kwdefaults__
        return ours(*args, **keywords)

    return call


def _adopted_cell(cell: types.CellType, code: types.CodeType) -> types.CellType:
    try:
        value = cell.cell_contents
    except ValueError:  # it is not yet set
        return cell
    ours = adopted(value, code)
    return cell if ours is value else types.CellType(ours)
