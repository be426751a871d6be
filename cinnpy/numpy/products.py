"""NumPy's sums of products, and norms."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from cinnpy import ops
from cinnpy.ir.expr import ZERO, Expr, index
from cinnpy.ir.expr.operators import cast
from cinnpy.language.value import Value
from cinnpy.numpy.creation import eye
from cinnpy.numpy.dispatch import IMPLEMENTATIONS, implements
from cinnpy.numpy.operands import (
    as_array,
    broadcast,
    dense,
    element_type,
    fixed,
    is_row_major,
    mismatch,
    same_extent,
    spread,
    through_operator,
)
from cinnpy.numpy.program import AXES
from cinnpy.numpy.recording import current
from cinnpy.numpy.reductions import reduction
from cinnpy.numpy.shapes import moveaxis

_MIN_GRAM = 320  # rows


def _require_same(a: Expr, b: Expr) -> None:
    if not same_extent(a, b):
        raise mismatch(f"a product sums over {a} elements of one array and {b} of the other", a - b)


def _product(x: Expr, y: Expr) -> Expr:
    own = element_type(np.result_type(x.dtype.numpy, y.dtype.numpy))
    return (Value(cast(x, own)) * Value(cast(y, own))).node


@implements(np.matmul)
def matmul(x1: Any, x2: Any) -> Any:
    a, b = as_array(x1), as_array(x2)
    if not (a.ndim and b.ndim):
        raise ValueError("a scalar is not a matrix. To scale by it, use *")
    if a.ndim == b.ndim == 1 and (a.mask or b.mask):
        return np.sum(product := a * b, dtype=product.dtype)  # type: ignore[operator]
    left, right = dense(a).extents, dense(b).extents
    rows, columns, batch = left[-2:-1], right[-1:] if b.ndim > 1 else (), broadcast(left[:-2], right[:-2])
    _require_same(left[-1], right[-2:][0])
    if _is_large_gram(a, b):
        return _gram(a)

    def term(point: Sequence[Expr], terms: Sequence[Expr]) -> Expr:
        outer, inner = point[: len(batch)], point[len(batch) :]
        x = spread(a, (*batch, *left[-2:]), point=(*outer, *inner[: len(rows)], *terms))
        return _product(x, spread(b, (*batch, *right[-2:]), point=(*outer, *terms, *inner[len(rows) :])))

    return reduction("matmul", "sum", (*batch, *rows, *columns), left[-1:], term, not batch or is_row_major(a, b))


def _is_large_gram(a: Any, b: Any) -> bool:
    is_mirrored = a.ndim == 2 == b.ndim and a.is_fixed and a.is_same_view(b.T)
    return is_mirrored and len(a) >= _MIN_GRAM and a.shape[1] >= _MIN_GRAM // 4


def _gram(a: Any) -> Any:
    """`a @ a.T`, of which only the blocks on and above the diagonal are computed, as in BLAS's syrk."""
    size = len(a) // 3 // 24 * 24
    bands = [(0, size), (size, 2 * size), (2 * size, len(a))]
    upper = [tensordot(a[start:stop], a[start:], (1, 1)) for start, stop in bands]
    rows = [
        [
            *[part[:, start - first : stop - first].T for part, (first, _) in zip(upper[:k], bands, strict=False)],
            upper[k],
        ]
        for k, (start, stop) in enumerate(bands)
    ]
    return np.concatenate([np.concatenate(row, 1) for row in rows]).copy()


@implements(np.tensordot)
def tensordot(a: Any, b: Any, axes: Any = 2) -> Any:
    a, b = dense(a), dense(b)
    pair = (tuple(range(-axes, 0)), tuple(range(axes))) if isinstance(axes, int) else axes
    ours, theirs = (normalize_axis_tuple(each, x.ndim) for each, x in zip(pair, (a, b), strict=True))
    for i, j in zip(ours, theirs, strict=True):
        _require_same(a.extents[i], b.extents[j])
    kept = [x.extents[k] for x, gone in ((a, ours), (b, theirs)) for k in range(x.ndim) if k not in gone]

    def term(point: Sequence[Expr], terms: Sequence[Expr]) -> Expr:
        free = iter(point)
        x, y = (
            each.at([terms[gone.index(k)] if k in gone else next(free) for k in range(each.ndim)])
            for each, gone in ((a, ours), (b, theirs))
        )
        return _product(x, y)

    return as_array(reduction("dot", "sum", kept, [a.extents[k] for k in ours], term))


def _contracted(a: Any, b: Any, theirs: int) -> Any:
    a, b = as_array(a), as_array(b)
    if not (a.ndim and b.ndim):
        return a * b
    if max(a.ndim, b.ndim) <= 2:
        return matmul(a, b.T if theirs == -1 and b.ndim == 2 else b)
    return tensordot(a, b, (-1, max(theirs, -b.ndim)))[()]


@implements(np.einsum)
def einsum(subscripts: str, *operands: Any, optimize: Any = False, dtype: Any = None) -> Any:
    given: list[Any] = [*map(fixed, operands)]
    own = np.result_type(*[x.dtype for x in given]) if dtype is None else dtype
    result = through_operator(lambda *x: ops.einsum(subscripts, *x), *[x.astype(own) for x in given])
    if len(given) == 1 and result.ndim == len(set(result_labels := subscripts.partition("->")[0]) - {" "}):
        current().frozen |= dict.fromkeys(
            [result.buffer, given[0].buffer], f"NumPy's einsum of {result_labels} is a view"
        )
    return result.but(layout=None)[()]


@implements(np.kron)
def kron(a: Any, b: Any) -> Any:
    rank = max(np.ndim(a), np.ndim(b))
    a, b = (as_array(x)[(*[None] * (rank - np.ndim(x)), ...)] for x in (a, b))
    product = a[(slice(None), None) * rank] * b[(None, slice(None)) * rank]
    return product.copy().reshape([x * y for x, y in zip(a.shape, b.shape, strict=True)])


@implements(np.cross)
def cross(a: Any, b: Any, *, axis: int = -1) -> Any:
    a, b = (moveaxis(x, axis, -1) for x in (a, b))
    if (a.shape[-1], b.shape[-1]) != (3, 3):
        raise ValueError("the vectors must have three components")
    return np.stack([a[..., i] * b[..., j] - a[..., j] * b[..., i] for i, j in ((1, 2), (2, 0), (0, 1))], axis)


@implements(np.correlate)
def correlate(a: Any, v: Any, mode: str = "valid") -> Any:
    a, v = fixed(a), fixed(v)
    if a.ndim != 1 or v.ndim != 1:
        raise ValueError("both arrays must have one axis")
    if len(v) > len(a):
        return correlate(v, a, mode)[::-1].copy()
    taps = len(v)
    left, right = {"valid": (0, 0), "same": (taps // 2, taps - 1 - taps // 2), "full": (taps - 1, taps - 1)}[mode]

    def edge(count: int, length: Expr, ours: Expr, theirs: Expr) -> Any:
        """Terms past an end are left out. Padding with zeros would turn an infinite tap into a NaN."""
        return reduction(
            "edge",
            "sum",
            [index.of(count)],
            [length],
            lambda _, r: _product(a.at([ours + r[0]]), v.at([theirs + r[0]])),
        )

    i, middle = AXES[0], matmul(np.lib.stride_tricks.sliding_window_view(a, taps, 0), v)
    if not left:
        return middle
    first, last = edge(left, i + (taps - left), ZERO, left - i), edge(right, taps - 1 - i, i + len(middle), ZERO)
    return np.concatenate([first, middle, last])


@implements(np.convolve)
def convolve(a: Any, v: Any, mode: str = "full") -> Any:
    a, v = sorted(map(fixed, (a, v)), key=len, reverse=True)
    return correlate(a, v[::-1], mode)


@implements(np.linalg.matrix_power)
def matrix_power(a: Any, n: int) -> Any:
    if n < 0:
        raise ValueError("a negative power needs an inverse, which is not supported")
    if n < 2:
        return a if n else np.broadcast_to(eye(a.shape[-1], dtype=a.dtype), a.shape).copy()
    half = matrix_power(matmul(a, a), n // 2)
    return matmul(half, a) if n % 2 else half


@implements(np.linalg.norm)
def norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    x = as_array(x)
    size = np.abs(x if x.dtype.kind == "f" else x.astype(float))
    axes = tuple(range(x.ndim)) if axis is None else normalize_axis_tuple(axis, x.ndim)
    if ord is None or (ord, len(axes)) in ((2, 1), ("fro", 2)):
        return np.sqrt(np.sum(size * size, axes, keepdims=keepdims))
    pick: Any = {np.inf: np.max, -np.inf: np.min}.get(ord)
    if len(axes) == 2 and (pick or ord in (1, -1)):
        sums = np.sum(size, axes[bool(pick)], keepdims=True)
        return (np.max if ord > 0 else np.min)(sums, axes, keepdims=keepdims)
    if len(axes) != 1 or isinstance(ord, str):
        raise ValueError(f"ord={ord!r} over {len(axes)} axes is not supported")
    if pick:
        return pick(size, axes, keepdims=keepdims)
    total = np.sum((size != 0).astype(size.dtype) if ord == 0 else size**ord, axes, keepdims=keepdims)
    return total if ord in (0, 1) else total ** (1 / ord)


IMPLEMENTATIONS.update({
    np.dot: lambda a, b: _contracted(a, b, -2),
    np.inner: lambda a, b: _contracted(a, b, -1),
    np.vdot: lambda a, b: matmul(*[np.ravel(as_array(x)) for x in (a, b)]),
    np.outer: lambda a, b: np.multiply.outer(*[np.ravel(as_array(x)) for x in (a, b)]),
    np.vecdot: lambda a, b: np.sum(product := as_array(a) * b, -1, product.dtype),
    np.linalg.multi_dot: lambda arrays: functools.reduce(matmul, arrays),
})  # fmt: skip
