"""Classifies the arguments of a jit function, and computes their cache keys."""

from __future__ import annotations

import enum
import sys
import types
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np

from cinnpy.backends.runtime.arrays import view_of
from cinnpy.ir.errors import ArgumentError
from cinnpy.ir.expr.dtypes import DType
from cinnpy.ir.expr.index import SIZE_LIMIT
from cinnpy.ir.support.containers import children, holds_only_arrays
from cinnpy.ir.support.locks import critical_section
from cinnpy.jit.layouts import Layout
from cinnpy.language.value import Arithmetic

FLOAT = object()  # the key of any Python float
PLAIN_TYPES: frozenset[type] = frozenset([int, bool, str, types.NoneType])
_IMMUTABLE = (int, str, bytes, enum.Enum, np.dtype, type, types.NoneType, types.EllipsisType, types.FunctionType)
_ARRAY_KEY = attrgetter("dtype", "shape", "strides")
_KEY_FUNCTIONS: dict[type, Callable[[Any], Any]] = {
    np.ndarray: _ARRAY_KEY,
    float: lambda value: FLOAT,
    **dict.fromkeys(PLAIN_TYPES, lambda value: (type(value), value)),
}


@dataclass(frozen=True)
class Array:
    dtype: DType
    shape: tuple[int, ...]
    on_gpu: bool
    layout: Layout | None = None
    strides: tuple[int, ...] = ()  # with a layout, in elements


@dataclass(frozen=True)
class Scalar:
    """A NumPy scalar, or a Python float if `dtype` is None."""

    dtype: DType | None
    may_be_size: bool = False


def structure(value: Any, key_of_leaf: Callable[[Any], Hashable]) -> Hashable:
    if (pairs := children(value)) is None:
        return key_of_leaf(value)
    if key_of_leaf is key_of and holds_only_arrays(value):
        return type(value), *map(_ARRAY_KEY, value)
    return type(value), *[(type(key), key, structure(item, key_of_leaf)) for key, item in pairs]


def key_of(value: Any) -> Any:
    """A cheap cache key. Two arguments have equal keys only if `describe` gives equal results for them."""
    return (_KEY_FUNCTIONS.get(type(value)) or _register_key_function(value))(value)


def _register_key_function(value: Any) -> Callable[[Any], Any]:
    key: Callable[[Any], Any] = partial(describe, "An argument")
    if children(value) is not None:
        key = partial(structure, key_of_leaf=key_of)
    elif isinstance(value, np.integer) and value.dtype.kind in "iu":
        key = lambda each: (type(each), 0 <= int(each) < SIZE_LIMIT)  # noqa: E731
    elif isinstance(value, np.generic | Arithmetic) and not isinstance(value, str):
        key = type
    elif isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ())):
        key = _torch_key
    elif all(hasattr(type(value), name) for name in ("dtype", "__dlpack_device__")) and hasattr(value, "shape"):
        key = lambda each: (type(each), each.dtype, tuple(each.shape), each.__dlpack_device__())  # noqa: E731
    _KEY_FUNCTIONS[type(value)] = key
    return key


def _torch_key(tensor: Any) -> Hashable:
    # Only strided tensors on the host are read in place.
    is_plain = tensor.is_cuda or tensor.layout is not sys.modules["torch"].strided or tensor.is_contiguous()
    return tensor.dtype, tensor.shape, tensor.is_cuda, is_plain or (tensor.stride(), tensor.is_neg())


def describe(name: str, value: Any) -> Any:
    """An `Array`, a `Scalar`, or the type and value of something static."""
    if isinstance(value, np.generic) and not isinstance(value, str):
        dtype = _element_type(name, value.dtype.name)
        return Scalar(dtype, dtype.is_integer and 0 <= value.item() < SIZE_LIMIT)
    if isinstance(value, float):
        return Scalar(None)
    if isinstance(value, _IMMUTABLE) or hasattr(type(value), "_is_jitted"):
        return type(value), value
    if isinstance(value, np.ndarray):
        view = view_of(name, value)
    elif hasattr(value, "__dlpack__") or hasattr(value, "__cuda_array_interface__"):
        with critical_section():
            from cinnpy.backends.cuda.runtime.gpu_queue import view_anywhere

        view = view_anywhere(name, value)
    else:
        raise ArgumentError(
            f"{name} is a {type(value).__name__}, which could change without its kernel being rebuilt. A jit function "
            "takes arrays, numbers, strings, None, types, enums and functions, and tuples, lists and dicts of them."
        )
    # The keys of other libraries' arrays have no strides.
    has_strides = isinstance(value, np.ndarray | getattr(sys.modules.get("torch"), "Tensor", np.ndarray))
    layout = Layout.of(view) if has_strides else None
    dtype = _element_type(name, view.type_name)
    return Array(dtype, view.shape, not view.on_host, layout, view.element_strides if layout else ())


def bits_of(scalar: float | np.generic) -> Hashable:
    """A cache key for the scalar's value. Unlike `==`, it distinguishes 0.0 from -0.0, and matches NaN with NaN."""
    return scalar.hex() if isinstance(scalar, float) else scalar.tobytes()


def _element_type(name: str, type_name: str) -> DType:
    if type_name not in DType.__members__:
        raise ArgumentError(f"{name} has elements of type {type_name}. Use one of: {', '.join(DType.__members__)}.")
    return DType[type_name]
