"""Runs the user's function, and its helpers, with other globals.

NumPy's protocols see only the calls that are given a traced array. They miss `np.zeros`, `range` and captured arrays.
"""

from __future__ import annotations

import builtins
import functools
import random
import sys
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from cinnpy.numpy.arrays import Array, Traced, call_function
from cinnpy.numpy.bytecode import instruction_names, outer_assignments
from cinnpy.numpy.objects import watched
from cinnpy.numpy.operands import (
    constant_array,
    through_operator,
)
from cinnpy.numpy.recording import refusal
from cinnpy.numpy.substitutes import BUILTINS, MATHS, Subscripted, Ufunc, converter, from_math

_CAPTURED = "it is captured from outside the function, and is no argument"


def _import(*args: Any) -> Any:
    return adopted(__import__(*args))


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
            converter(value)
            if is_converted and not is_compared and not _is_abstract(value)
            else BUILTINS.get(value, value)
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
        return value if user is not None and "IS_OP" in instruction_names(user) else Ufunc(value)
    if any(value is x for x in (np.r_, np.c_, np.mgrid, np.ogrid)):
        return Subscripted(value)
    if not callable(value):
        return watched(value)
    module = (getattr(value, "__module__", None) or "").partition(".")[0]
    if module == "numpy":
        return functools.partial(_from_numpy, value) if hasattr(value, "__name__") else value
    if module == "math" and value.__name__ in MATHS:
        return functools.partial(from_math, value)
    if hasattr(type(value), "_is_jitted"):
        return adopted(value._function) if value._is_numpy else functools.partial(_from_tensors, value)
    if isinstance(value, types.MethodType) and isinstance(value.__func__, types.FunctionType):
        return types.MethodType(adopted(value.__func__), watched(value.__self__))
    if isinstance(value, functools.partial) and value.func not in (_from_numpy, from_math, _from_tensors):
        return functools.partial(adopted(value.func), *map(adopted, value.args), **value.keywords)
    if isinstance(value, types.BuiltinFunctionType):
        return BUILTINS.get(value, value)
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
        names = _Globals(function.__globals__, __builtins__=vars(builtins) | {"__import__": _import})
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
