"""Converts PyTorch's dtypes, symbolic sizes and strides to cinnpy's."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import reduce
from typing import Any

import sympy
import torch
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

import cinnpy as cn
from cinnpy.ir.expr.dtypes import DType

_DTYPES = {getattr(torch, dtype.name): dtype.name for dtype in DType}
_SIZE_FUNCTIONS: dict[str, Callable[[Any, Any], Any]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "Max": cn.maximum,
    "Min": cn.minimum,
}


class Unsupported(Exception):
    """The operator must fall back to eager PyTorch. The message says why."""


@dataclass(frozen=True)
class Result:
    """The shape and type that PyTorch gives an operator's result."""

    shape: tuple[Any, ...]
    dtype: str
    is_on_gpu: bool = False
    is_used: bool = True  # for one of several results: whether anything reads it
    is_in_place: bool = False  # it is to take its first operand's memory, so only what changes should be written


def dtype_name(dtype: torch.dtype) -> str:
    if dtype not in _DTYPES:
        raise Unsupported(f"cinnpy has no type {dtype}")
    return _DTYPES[dtype]


def value_with(expr: Any, known: Mapping[Any, Any]) -> Any:
    """Evaluates a symbolic number with Python's semantics. `known` has values for its symbols or subexpressions."""
    parts = {part: part if part.is_Symbol else sympy.Dummy() for part in known}
    value = sympy_interp(PythonReferenceAnalysis, {parts[x]: value for x, value in known.items()}, expr.xreplace(parts))
    return int(value) if expr.is_integer else float(value)


class Symbols:
    """Maps PyTorch's symbols to `Var`s. An expression that is not index arithmetic also gets a `Var` of its own.

    `hints` has the value that each integer `Var` had when the graph was traced.
    """

    def __init__(self) -> None:
        self.variables: dict[Any, cn.Var] = {}
        self.hints: dict[cn.Var, int] = {}

    def size(self, value: float | torch.SymInt | torch.SymFloat) -> Any:
        if not isinstance(value, torch.SymInt | torch.SymFloat):
            return value
        expr, traced = value.node.expr, value.node.shape_env.backed_var_to_val
        if not expr.free_symbols <= traced.keys():
            raise Unsupported("a size depends on data")
        if isinstance(value, torch.SymFloat):
            return self.variables.setdefault(expr, cn.Var(f"number{len(self.variables)}", "float64"))
        return self._translated(expr, value.node.shape_env)

    def _translated(self, expr: Any, env: Any) -> Any:
        if expr.is_Integer:
            return int(expr)
        if expr.is_Pow and expr.exp.is_Integer and expr.exp > 0:
            return reduce(operator.mul, [self._translated(expr.base, env)] * int(expr.exp))
        if type(expr).__name__ in _SIZE_FUNCTIONS and all(x.is_integer for x in expr.args):
            return reduce(_SIZE_FUNCTIONS[type(expr).__name__], [self._translated(x, env) for x in expr.args])
        whole = self._variable(expr, env)
        if env.bound_sympy(expr).lower >= 0:
            return whole
        # A Var in an index is a size and cannot be negative, so a signed value becomes the difference of two Vars.
        return self._variable(sympy.Max(expr, 0), env) - self._variable(sympy.Max(-expr, 0), env)

    def _variable(self, expr: Any, env: Any) -> Any:
        if expr not in self.variables:
            self.variables[expr] = var = cn.Var(str(expr) if expr.is_Symbol else f"size{len(self.variables)}")
            self.hints[var] = abs(int(expr.xreplace(env.backed_var_to_val)))
        return self.variables[expr]

    def result(self, fake: torch.Tensor) -> Result:
        if fake.layout is not torch.strided or fake.is_nested or fake.device.type not in ("cpu", "cuda"):
            raise Unsupported(f"a tensor is {fake.layout} on {fake.device.type}")
        return Result(tuple(map(self.size, fake.shape)), dtype_name(fake.dtype), fake.is_cuda)


def hint(value: int | torch.SymInt) -> int:
    return int(value.node.hint or 0) if isinstance(value, torch.SymInt) else value


def _unguarded(value: int | torch.SymInt) -> Any:
    """The int or SymPy expression, which can be compared without installing a PyTorch guard."""
    return value.node.expr if isinstance(value, torch.SymInt) else value


def memory_order(fake: torch.Tensor) -> tuple[int, ...] | None:
    """The axes in order of decreasing stride, or None if the tensor is not dense in that order.

    Symbolic strides are taken at their traced values. If the layout differs at run time, the kernel makes a copy.
    """
    moving = [axis for axis in range(fake.ndim) if _unguarded(fake.shape[axis]) != 1]
    by_stride = sorted(moving, key=lambda axis: -hint(fake.stride()[axis]))
    expected = 1
    for axis in reversed(by_stride):
        if hint(fake.stride()[axis]) != expected and 0 not in map(hint, fake.shape):
            return None
        expected *= hint(fake.shape[axis])
    taken = iter(by_stride)
    return tuple(next(taken) if axis in moving else axis for axis in range(fake.ndim))


def described(fake: Any) -> str:
    """A cache key with everything about a value that the generated code depends on."""
    if isinstance(fake, torch.Tensor):
        strides = fake.stride() if fake.layout is torch.strided else fake.layout
        return f"{fake.dtype}{list(fake.shape)}{strides}{fake.device}"
    return f"({', '.join(map(described, fake))})" if isinstance(fake, list | tuple) else repr(fake)
