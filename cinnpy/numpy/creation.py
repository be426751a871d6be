"""NumPy's functions that make arrays, convert them, or choose among their elements."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from cinnpy.ir.arith.simplify import simplify
from cinnpy.ir.expr import ONE, Expr, index
from cinnpy.ir.expr.dtypes import BOOL
from cinnpy.ir.expr.operators import all_of, cast, select
from cinnpy.numpy.arrays import Array, Scalar, Traced, call_function, row_major
from cinnpy.numpy.dispatch import IMPLEMENTATIONS, implements
from cinnpy.numpy.indexing import bounded
from cinnpy.numpy.operands import (
    Extents,
    as_array,
    broadcast,
    common_mask,
    constant_array,
    converted,
    dense,
    dtype_of,
    element_type,
    extents_of,
    has_traced,
    is_row_major,
    new_array,
    operand,
    position,
    result_of,
    spread,
)
from cinnpy.numpy.program import AXES
from cinnpy.numpy.recording import current
from cinnpy.numpy.ufuncs import stored


def extents_for(shape: Any) -> Extents:
    sizes = list(shape) if isinstance(shape, list | tuple) or np.ndim(shape) else [shape]
    extents = [simplify(bounded(position(size)), current().scope.ranges) for size in sizes]
    if any((index.as_int(extent) or 0) < 0 for extent in extents):
        raise ValueError("negative dimensions are not allowed")
    if not all(current().scope.ranges.interval(extent)[1] < index.SIZE_LIMIT for extent in extents):
        raise current().need_value("a shape here depends on data, or is too large", "Use a constant shape and a mask.")
    return tuple(x if current().scope.ranges.proves(x) else index.maximum(x, 0) for x in extents)


def generated(name: str, shape: Any, dtype: Any, element: Callable[..., Expr]) -> Any:
    extents = extents_for(shape)
    return new_array(name, extents, cast(element(*AXES[: len(extents)]), element_type(dtype)))


def _is_c(order: str | None, like: Any = None) -> bool:
    if order not in (None, *"CFAK"):
        raise ValueError(f"order must be one of C, F, A and K, not {order!r}")
    return order in (None, "C") or (order != "F" and is_row_major(like))


@implements(np.full)
def full(shape: Any, fill_value: Any, dtype: Any = None, order: str = "C", name: str = "full") -> Any:
    extents, value = extents_for(shape), operand(fill_value)
    own = element_type(np.result_type(dtype_of(value)) if dtype is None else dtype)
    if broadcast(extents, extents_of(value)) != extents:
        raise ValueError("the fill value does not broadcast to the shape")
    return new_array(name, extents, spread(value, extents, own), _is_c(order))


def _filled(name: str, value: int, shape: Any, dtype: Any = None, order: str = "C") -> Any:
    return full(shape, value, np.dtype(dtype), order, name)


@implements(np.full_like)
def full_like(
    a: Any, fill_value: Any, dtype: Any = None, order: str = "K", subok: bool = True, shape: Any = None
) -> Any:
    like = dense(a)
    size, own = like.shape if shape is None else shape, like.dtype if dtype is None else dtype
    return full(size, fill_value, own, "C" if _is_c(order, like) else "F")


def _filled_like(value: int, a: Any, *args: Any, **keywords: Any) -> Any:
    return full_like(a, value, *args, **keywords)


for _name, _value in {"zeros": 0, "ones": 1, "empty": 0}.items():
    IMPLEMENTATIONS[getattr(np, _name)] = partial(_filled, _name, _value)
    IMPLEMENTATIONS[getattr(np, f"{_name}_like")] = partial(_filled_like, _value)


@implements(np.array)
def array(object: Any, dtype: Any = None, *, copy: bool | None = True, order: Any = "K", ndmin: int = 0) -> Any:
    if not has_traced(object):
        return constant_array(np.array(object, dtype, order=order, ndmin=ndmin))
    source = as_array(object)
    source = source[(None,) * (ndmin - source.ndim)] if ndmin > source.ndim else source
    own = source.element_type if dtype is None else element_type(dtype)
    if not copy and own is source.element_type:
        if order in (None, "K", "A") or (source.ndim < 2 and source.layout == (1,) * source.ndim):
            return source
        if order == "C" and is_contiguous(source):
            return source
        if source.layout is None or order == "F":
            current().frozen[source.buffer] = "NumPy may or may not have copied it"
            return source
    result = new_array("copy", source.extents, converted(source.element, own), _is_c(order or "K", source))
    return result.but(mask=source.mask)


def is_contiguous(a: Array) -> bool:
    steps = zip(a.layout or (), row_major(a.extents) or [None] * a.ndim, a.extents, strict=False)
    return a.layout is not None and all(ours == due or extent is ONE for ours, due, extent in steps)


@implements(np.asarray, np.asanyarray)
def asarray(a: Any, dtype: Any = None, order: str | None = None, *, copy: bool | None = None) -> Any:
    return array(a, dtype, copy=copy, order=order)


@implements(np.ascontiguousarray)
def ascontiguousarray(a: Any, dtype: Any = None) -> Any:
    return array(a, dtype, copy=None, order="C", ndmin=1)


@implements(np.copy)
def copy(a: Any, order: str = "K") -> Any:
    return array(a, order=order)


@implements(np.astype)
def astype(x: Any, dtype: Any, *, copy: bool = True) -> Any:
    if isinstance(x, Scalar):
        return result_of("astype", (), converted(x.node, element_type(dtype)))
    return array(x, np.dtype(dtype), copy=copy or None)


@implements(np.arange)
def arange(start: Any, stop: Any = None, step: Any = 1, dtype: Any = None) -> Any:
    start, stop = (0, start) if stop is None else (start, stop)
    kind = np.result_type(*map(dtype_of, (start, stop, step)), np.int64)
    if kind.kind == "i":
        first, step = bounded(position(start)), int(step)
        count = index.ceildiv((bounded(position(stop)) - first) * (1 if step > 0 else -1), abs(range(0, 0, step).step))
        return generated("arange", Scalar(index.maximum(count, 0), True), dtype or kind, lambda k: first + k * step)
    start, stop, step = map(float, (start, stop, step))
    own = np.dtype(dtype or kind).type
    counts = generated("arange", max(math.ceil((stop - start) / step), 0), own, lambda k: k)
    return own(start) + counts * (own(start + step) - own(start))


@implements(np.linspace)
def linspace(
    start: Any, stop: Any, num: Any = 50, endpoint: bool = True, retstep: bool = False, dtype: Any = None
) -> Any:
    start, stop, num = operand(start), operand(stop), int(num)
    if np.ndim(start) or np.ndim(stop):
        raise ValueError("the ends must be scalars")
    own, parts = np.result_type(dtype_of(start), dtype_of(stop), 1.0), num - bool(endpoint)
    counts, span = generated("linspace", num, own, lambda k: k), np.subtract(stop, start, dtype=own)
    step = span / parts if parts > 0 else np.nan
    result = counts * (step if parts > 0 else span) + start
    result = where(counts == parts, stop, result) if endpoint and num > 1 else result
    result = result if dtype is None else (np.floor(result) if np.dtype(dtype).kind in "iu" else result).astype(dtype)
    return (result, step) if retstep else result


@implements(np.tri)
def tri(N: Any, M: Any = None, k: Any = 0, dtype: Any = float) -> Any:
    return generated(
        "tri", (N, N if M is None else M), dtype, lambda i, j: index.less_equal(j, i + bounded(position(k)))
    )


@implements(np.eye)
def eye(N: Any, M: Any = None, k: Any = 0, dtype: Any = float) -> Any:
    shift = bounded(position(k))
    is_on = lambda i, j: all_of([index.less_equal(j, i + shift), index.less_equal(i + shift, j)])  # noqa: E731
    return generated("eye", (N, N if M is None else M), dtype, is_on)


IMPLEMENTATIONS[np.identity] = lambda n, dtype=float: eye(n, dtype=dtype)


@implements(np.tril)
def tril(m: Any, k: Any = 0) -> Any:
    return where(tri(np.shape(m)[-2:][0], np.shape(m)[-1], k, bool), m, as_array(m).dtype.type(0))


@implements(np.triu)
def triu(m: Any, k: Any = 0) -> Any:
    return where(tri(np.shape(m)[-2:][0], np.shape(m)[-1], k - 1, bool), as_array(m).dtype.type(0), m)


@implements(np.indices)
def indices(dimensions: Any, dtype: Any = int) -> Any:
    return np.stack(_coordinates(dimensions, dtype))


def _coordinates(shape: Any, dtype: Any) -> list[Any]:
    return [generated("indices", shape, dtype, lambda *at, k=k: at[k]) for k in range(len(shape))]


@implements(np.fromfunction)
def fromfunction(function: Callable[..., Any], shape: Any, *, dtype: Any = float, **keywords: Any) -> Any:
    return function(*_coordinates(shape, dtype), **keywords)


@implements(np.meshgrid)
def meshgrid(*xi: Any, copy: bool = True, sparse: bool = False, indexing: str = "xy") -> Any:
    order = [1, 0, *range(2, len(xi))] if {"xy": len(xi) > 1, "ij": False}[indexing] else range(len(xi))
    lines: list[Any] = [
        np.ravel(as_array(x))[tuple(slice(None) if k == own else None for k in range(len(xi)))]
        for x, own in zip(xi, order, strict=True)
    ]
    grids = lines if sparse else np.broadcast_arrays(*lines)
    return tuple(x.copy() if copy else x for x in grids)


@implements(np.nonzero)
def nonzero(a: Any) -> Any:
    a = dense(a)
    chosen = a if a.dtype == bool else a.astype(bool)
    return tuple(x[chosen] for x in _coordinates(a.shape, int))


@implements(np.where)
def where(condition: Any, *sides: Any) -> Any:
    if not sides:
        return nonzero(condition)
    given = [*map(operand, (condition, *sides))]
    extents, own = broadcast(*map(extents_of, given)), element_type(np.result_type(*map(dtype_of, given[1:])))
    value = select(spread(given[0], extents, BOOL), *[spread(x, extents, own) for x in given[1:]])
    return new_array("where", extents, value, is_row_major(*given)).but(mask=common_mask(given))


@implements(np.select)
def select_(condlist: Any, choicelist: Any, default: Any = 0) -> Any:
    own = np.result_type(*[dtype_of(operand(x)) for x in (*choicelist, default)])
    result = call_function(np.asarray, (default, own), {})
    for condition, choice in reversed(list(zip(condlist, choicelist, strict=True))):
        result = where(condition, choice, result)
    return result


@implements(np.clip)
def clip(a: Any, a_min: Any = None, a_max: Any = None, out: Any = None, *, min: Any = None, max: Any = None) -> Any:
    result = operand(a)
    bounds = [(np.maximum, min if a_min is None else a_min), (np.minimum, max if a_max is None else a_max)]
    own = np.result_type(np.result_type(dtype_of(result)), *[dtype_of(operand(x)) for _, x in bounds if x is not None])
    result = np.positive(result, dtype=own) if own.kind != "b" else np.logical_or(result, False)
    for (ufunc, bound), limit in zip(
        bounds, (np.iinfo(own).min, np.iinfo(own).max) if own.kind in "iu" else (None, None), strict=True
    ):
        is_beyond = type(bound) is int and limit is not None and ufunc(float(bound), float(limit)) == limit
        result = result if bound is None or is_beyond else ufunc(result, bound, dtype=own)
    return result if out is None else stored(result, out)


@implements(np.round, np.around)
def round_(a: Any, decimals: int = 0) -> Any:
    if a.dtype.kind in "iu":
        return a.copy() if decimals >= 0 else round_(a.astype(float), decimals).astype(a.dtype)
    scale = 10.0 ** abs(decimals)
    return np.rint(a * scale) / scale if decimals > 0 else np.rint(a / scale) * scale if decimals else np.rint(a)


@implements(np.nan_to_num)
def nan_to_num(x: Any, *, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
    if x.dtype.kind != "f":
        return x.copy()
    low, high = (
        end if given is None else given
        for given, end in ((neginf, np.finfo(x.dtype).min), (posinf, np.finfo(x.dtype).max))
    )
    return where(x != x, nan, where(x == np.inf, high, where(x == -np.inf, low, x))).astype(x.dtype)[()]


@implements(np.isclose)
def isclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Any:
    a, b = operand(a), operand(b) * 1.0
    result = (np.abs(a - b) <= atol + rtol * abs(b)) & np.isfinite(b) | (a == b)
    return result | (a != a) & (b != b) if equal_nan else result


@implements(np.copyto)
def copyto(dst: Any, src: Any, casting: str = "same_kind", where: Any = True) -> None:
    source = operand(src)
    stored(
        source
        if isinstance(source, Traced) and not getattr(source, "is_weak", False)
        else full((), source, np.result_type(dst.dtype, dtype_of(source))),
        dst,
        casting,
        where,
    )


@implements(np.putmask)
def putmask(a: Any, mask: Any, values: Any) -> None:
    if np.ndim(values) and np.shape(values) != a.shape:
        raise ValueError("the values must be one, or have the array's shape")
    copyto(a, values, "unsafe", mask)


IMPLEMENTATIONS.update({
    np.shape: lambda a: as_array(a).shape,
    np.ndim: lambda a: a.ndim if isinstance(a, Traced) else as_array(a).ndim,
    np.size: lambda a, axis=None: as_array(a).size if axis is None else as_array(a).shape[axis],
    np.result_type: lambda *x: np.result_type(*[dtype_of(each) if isinstance(each, Traced) else each for each in x]),
    np.isscalar: lambda x: isinstance(x, Scalar) or (not isinstance(x, Traced) and np.isscalar(x)),
    np.iscomplexobj: lambda x: not has_traced(x) and np.iscomplexobj(x),
    np.flatnonzero: lambda a: nonzero(np.ravel(a))[0],
    np.diag_indices_from: lambda arr: (arange(len(arr)),) * arr.ndim,
    np.real: lambda x: x.real,
    np.imag: lambda x: np.broadcast_to(as_array(x.dtype.type(0)), x.shape)[()],
    np.fix: np.trunc,
    np.logspace: lambda start, stop, num=50, endpoint=True, base=10.0: base ** linspace(start, stop, num, endpoint),
    np.sinc: lambda x: where(x == 0, 1, np.sin(np.pi * x) / (np.pi * x))[()],
    np.allclose: lambda *x, **options: np.all(isclose(*x, **options)).item(),
    np.array_equal: lambda a, b: np.shape(a) == np.shape(b) and np.all(as_array(a) == b).item(),
})  # fmt: skip
