"""NumPy's statistics, searches and numerical calculus, written in NumPy's own terms."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from cinnpy.ir.expr import Expr, index
from cinnpy.ir.expr.operators import apply, select
from cinnpy.language.value import Value
from cinnpy.numpy.creation import full, linspace, where
from cinnpy.numpy.dispatch import IMPLEMENTATIONS, implements
from cinnpy.numpy.operands import (
    as_array,
    data_shaped,
    dtype_of,
    fixed,
    known,
    map_elements,
    operand,
    required,
)
from cinnpy.numpy.shapes import moveaxis, sort

_ROUNDINGS: dict[str, Any] = {"lower": np.floor, "higher": np.ceil, "nearest": np.rint}


@implements(np.quantile)
def quantile(a: Any, q: Any, axis: Any = None, *, method: str = "linear", keepdims: bool = False) -> Any:
    return _quantile(a, q, axis, method, keepdims, skips_nan=False)


@implements(np.nanquantile)
def nanquantile(a: Any, q: Any, axis: Any = None, *, method: str = "linear", keepdims: bool = False) -> Any:
    return _quantile(a, q, axis, method, keepdims, skips_nan=True)


def _quantile(a: Any, q: Any, axis: Any, method: str, keepdims: bool, skips_nan: bool) -> Any:
    a, q = fixed(a), known(q, "q")
    own = np.quantile(np.zeros(2, a.dtype), q, method=method).dtype  # type: ignore[call-overload]
    axes = tuple(range(a.ndim)) if axis is None else normalize_axis_tuple(axis, a.ndim)
    kept = [size for k, size in enumerate(a.shape) if k not in axes]
    rows = np.sort(moveaxis(a, axes, range(-len(axes), 0)).copy().reshape(*kept, -1))
    if method not in ("linear", "midpoint", *_ROUNDINGS):
        raise ValueError(f"method={method!r} is not supported")

    def at(share: float) -> Any:
        last = np.maximum((rows == rows).sum(-1, keepdims=True) - 1, 0) if skips_nan else rows.shape[-1] - 1
        place = share * last

        def row_at(k: Any) -> Any:
            return np.take_along_axis(rows, k.astype(int), -1) if skips_nan else rows[..., int(k), None]

        mixed = low = row_at(_ROUNDINGS.get(method, np.floor)(place))
        if method not in _ROUNDINGS:
            low, high = low.astype(own), row_at(np.minimum(np.floor(place) + 1, last)).astype(own)
            weight = np.ceil(place % 1) / 2 if method == "midpoint" else place % 1
            mixed = where(weight < 0.5, low + (high - low) * weight, high - (high - low) * (1 - weight))
        return (mixed if skips_nan else where(rows[..., -1:] != rows[..., -1:], rows[..., -1:], mixed)).astype(own)

    shape = [1 if k in axes else size for k, size in enumerate(a.shape)] if keepdims else kept
    return np.stack([*map(at, np.ravel(q).tolist())]).copy().reshape((*np.shape(q), *shape))[()]


def _percentile(quantile: Callable[..., Any], a: Any, q: Any, *args: Any, **keywords: Any) -> Any:
    return quantile(a, np.true_divide(known(q, "q"), 100) if np.ndim(q) else known(q, "q") / 100, *args, **keywords)


def _median(quantile: Callable[..., Any], a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    a = as_array(a)
    values = a if a.dtype.kind == "f" else a.astype(float)
    low, high = (quantile(values, 0.5, axis, method=x, keepdims=keepdims) for x in ("lower", "higher"))
    return (low + high) / 2


for _prefix, _own in {"": quantile, "nan": nanquantile}.items():
    IMPLEMENTATIONS[getattr(np, f"{_prefix}percentile")] = partial(_percentile, _own)
    IMPLEMENTATIONS[getattr(np, f"{_prefix}median")] = partial(_median, _own)


@implements(np.average)
def average(a: Any, axis: Any = None, weights: Any = None, *, keepdims: bool = False) -> Any:
    a = as_array(a)
    if weights is None:
        return np.mean(a, axis, keepdims=keepdims)
    weights = as_array(weights)
    if weights.ndim != a.ndim:
        weights = moveaxis(weights[(slice(None), *[None] * (a.ndim - 1))], 0, axis)
    own = np.result_type(a.dtype, weights.dtype, *[float] * (a.dtype.kind != "f"))
    total = np.sum(weights, axis, own, keepdims=keepdims)
    result = np.sum(np.multiply(a, weights, dtype=own), axis, keepdims=keepdims) / total
    return required(total != 0, result, "the weights sum to zero")


@implements(np.cov)
def cov(m: Any, y: Any = None, rowvar: bool = True, bias: bool = False, ddof: int | None = None) -> Any:
    parts = [as_array(x).astype(float) for x in (m, y) if x is not None]
    rows = [x[None] if x.ndim == 1 else x if rowvar else x.T for x in parts]
    data = np.concatenate(rows) if rows[1:] else rows[0]
    centred, freedom = data - data.mean(1, keepdims=True), max(data.shape[1] - (not bias if ddof is None else ddof), 0)
    return np.squeeze(centred @ centred.T * (1 / freedom if freedom else math.inf))


@implements(np.corrcoef)
def corrcoef(x: Any, y: Any = None, rowvar: bool = True) -> Any:
    c = cov(x, y, rowvar)
    if not c.ndim:
        return c / c
    spread = np.sqrt(np.diag(c))
    return np.clip(c / spread[:, None] / spread, -1, 1)


@implements(np.searchsorted)
def searchsorted(a: Any, v: Any, side: str = "left") -> Any:
    """A binary search with no branches. NaN is the greatest value, as it is for `sort`."""
    own = np.result_type(as_array(a).dtype, np.result_type(dtype_of(operand(v))))
    table, size = fixed(a).astype(own), len(as_array(a))

    def is_less(x: Value, y: Value) -> Any:
        return (x < y) | ((y != y) & (x == x))

    def found(value: Value) -> Value:
        count: Expr = index.of(0)
        for step in [1 << k for k in reversed(range(size.bit_length()))]:
            trial = apply("add", count, index.of(step))
            entry = Value(table.at([apply("subtract", apply("minimum", trial, index.of(size)), index.of(1))]))
            is_before = {"left": is_less(entry, value), "right": ~is_less(value, entry)}[side]
            count = select((is_before & (Value(trial) <= size)).node, trial, count)
        return Value(count)

    return map_elements("searchsorted", found, as_array(v).astype(own))


@implements(np.isin)
def isin(element: Any, test_elements: Any, assume_unique: bool = False, invert: bool = False) -> Any:
    x, table = as_array(element), sort(fixed(test_elements), None)
    found = table[np.minimum(searchsorted(table, x), len(table) - 1)] == x if len(table) else full(x.shape, False)
    return as_array(~found if invert else found)


@implements(np.digitize)
def digitize(x: Any, bins: Any, right: bool = False) -> Any:
    bins, side = fixed(bins), "left" if right else "right"
    return where(bins[0] > bins[-1], len(bins) - searchsorted(bins[::-1], x, side), searchsorted(bins, x, side))[()]


@implements(np.interp)
def interp(x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None) -> Any:
    x, xp, fp = (as_array(each).astype(float) for each in (x, xp, fp))
    k = np.clip(searchsorted(xp, x, "right") - 1, 0, max(len(xp) - 2, 0))
    after = np.minimum(k + 1, len(xp) - 1)
    inside = where(x == xp[k], fp[k], (fp[after] - fp[k]) / (xp[after] - xp[k]) * (x - xp[k]) + fp[k])
    inside = where(x == xp[-1], fp[-1], inside)
    return where(
        x < xp[0], fp[0] if left is None else left, where(x > xp[-1], fp[-1] if right is None else right, inside)
    )[()]


def _counted(places: Any, is_counted: Any, length: int, weights: Any, dtype: Any) -> Any:
    counts = full(length, 0, dtype)
    np.add.at(
        counts, where(is_counted, places, 0), where(is_counted, 1 if weights is None else weights, 0).astype(dtype)
    )
    return counts


@implements(np.bincount)
def bincount(x: Any, weights: Any = None, minlength: int = 0) -> Any:
    if not minlength:
        raise data_shaped("np.bincount needs a minlength that is more than the greatest value")
    places = required((x >= 0) & (x < minlength), x, "a value of np.bincount is negative, or is not under minlength")
    return _counted(places, True, int(minlength), weights, int if weights is None else float)


def _uniform_bins(a: Any, edges: Any, low: Any, high: Any) -> Any:
    count, work = len(edges) - 1, np.result_type(dtype_of(low), dtype_of(high), 1.0)
    step = np.subtract(high, low, dtype=work) / count
    guess = np.clip(np.floor((a.astype(work) - low) * (1 / step)), 0, count - 1)
    # Rounding can put a value one bin off. The edges are computed as `linspace` does, as a gather would be slow.
    left, right = ((k * step + low).astype(a.dtype) for k in (guess, guess + 1))
    return (guess - (a < left) + ((a >= right) & (guess != count - 1))).astype(np.int32 if count < 2**31 else int)


@implements(np.histogram)
def histogram(a: Any, bins: Any = 10, range: Any = None, density: bool = False, weights: Any = None) -> Any:
    a, weights = np.ravel(as_array(a)), None if weights is None else np.ravel(as_array(weights))
    if isinstance(bins, str):
        raise data_shaped(f"bins={bins!r} chooses their number from the data")
    if np.ndim(bins):
        edges = fixed(bins)
        count = len(edges) - 1
        places = np.minimum(searchsorted(edges, a, "right") - 1, count - 1)
    else:
        count, (low, high) = int(bins), (a.min(), a.max()) if range is None else range
        own = np.result_type(dtype_of(low), dtype_of(high), a.dtype)
        low = (
            required(np.isfinite(low) & np.isfinite(high), low, "the range of a histogram is not finite")
            if range is None
            else low
        )
        if range is None:
            low, high = where(low == high, low - 0.5, low)[()], where(low == high, high + 0.5, high)[()]
        elif low == high:
            low, high = low - 0.5, high + 0.5
        edges = linspace(low, high, count + 1, dtype=own if own.kind == "f" else float)
        places = _uniform_bins(a.astype(edges.dtype), edges, low, high)
    is_inside = (a >= edges[0]) & (a <= edges[-1])
    counts = _counted(places, is_inside, count, weights, int if weights is None else weights.dtype)
    return counts / np.diff(edges).astype(float) / counts.sum() if density else counts, edges


@implements(np.trapezoid)
def trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1) -> Any:
    y = moveaxis(y, axis, -1)
    widths = dx if x is None else np.diff(as_array(x) if np.ndim(x) == 1 else moveaxis(x, axis, -1))
    return np.sum(widths * (y[..., 1:] + y[..., :-1]) / 2.0, -1)


@implements(np.gradient)
def gradient(f: Any, *spacings: Any, axis: Any = None) -> Any:
    f = fixed(f) if f.dtype.kind == "f" else fixed(f).astype(float)
    axes = tuple(range(f.ndim)) if axis is None else normalize_axis_tuple(axis, f.ndim)
    if any(np.ndim(x) for x in spacings):
        raise ValueError("each spacing must be a scalar")

    def along(k: int, step: Any) -> Any:
        v = moveaxis(f, k, 0)
        parts = [(v[1:2] - v[:1]) / step, (v[2:] - v[:-2]) / (2.0 * step), (v[-1:] - v[-2:-1]) / step]
        return np.concatenate([moveaxis(x, 0, k) for x in parts], k, dtype=f.dtype)

    found = tuple(
        along(*pair) for pair in zip(axes, spacings if spacings[1:] else (spacings or (1.0,)) * len(axes), strict=True)
    )
    return found if found[1:] else found[0]


@implements(np.polyval)
def polyval(p: Any, x: Any) -> Any:
    x = as_array(x)
    result = full(x.shape, 0, x.dtype)
    for k in range(len(p)):
        result = result * x + as_array(p)[k]
    return result
