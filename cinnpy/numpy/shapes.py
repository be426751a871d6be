"""NumPy's functions that rearrange, join, pad or pick elements. Those that give views in NumPy give views here."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple
from numpy.lib.stride_tricks import as_strided, sliding_window_view

from cinnpy import ops
from cinnpy.ir.arith.simplify import simplify
from cinnpy.ir.expr import ONE, ZERO, Expr, index
from cinnpy.ir.expr.operators import cast, select
from cinnpy.ir.support.containers import leaves, mapped
from cinnpy.numpy.arrays import Array, Scalar, row_major
from cinnpy.numpy.creation import arange, array, extents_for, full, is_contiguous
from cinnpy.numpy.dispatch import IMPLEMENTATIONS, implements
from cinnpy.numpy.indexing import bounded
from cinnpy.numpy.loops import Range
from cinnpy.numpy.operands import (
    as_array,
    broadcast,
    data_shaped,
    dense,
    element_type,
    fixed,
    flat_position,
    is_row_major,
    known,
    mismatch,
    new_array,
    position,
    required,
    same_extent,
    through_operator,
)
from cinnpy.numpy.program import AXES, axes_of, inside
from cinnpy.numpy.recording import current


def _strides(a: Array, axes: Sequence[int | None]) -> list[int] | None:
    return None if a.layout is None else [0 if k is None else a.layout[k] for k in axes]


@implements(np.transpose)
def transpose(a: Any, axes: Any = None) -> Any:
    if isinstance(a, Scalar):
        return a.astype(a.dtype)
    a = dense(a)
    order = range(a.ndim)[::-1] if axes is None else normalize_axis_tuple(tuple(axes), a.ndim)
    if len(order) != a.ndim:
        raise ValueError("axes don't match array")
    return a.viewed([AXES[order.index(k)] for k in range(a.ndim)], [a.extents[k] for k in order], _strides(a, order))


@implements(np.swapaxes)
def swapaxes(a: Any, axis1: int, axis2: int) -> Any:
    order = list(range(np.ndim(a)))
    order[axis1], order[axis2] = order[axis2], order[axis1]
    return transpose(a, order)


@implements(np.reshape)
def reshape(a: Any, shape: Any, order: str = "C") -> Any:
    if order not in "CF":
        raise ValueError(f"order={order!r} is not supported")
    sizes = list(shape) if isinstance(shape, list | tuple) or np.ndim(shape) else [shape]
    a = as_array(a)
    if a.ndim == 1 == len(sizes) and type(sizes[0]) is int and sizes[0] == -1:
        return a[...] if not a.mask else a
    a, sizes = fixed(a), [int(size) for size in sizes]
    if order == "F":
        return reshape(a.T, sizes[::-1]).T
    # An array with no memory tells what NumPy would do, and checks the shape.
    ghost = as_strided(np.empty(1, bool), a.shape, a.layout or row_major(a.extents))
    new = np.broadcast_to(False, a.shape).reshape(sizes).shape
    try:
        layout = np.reshape(ghost, new, copy=False).strides
    except ValueError:
        return reshape(a.copy(), new)
    if a.layout is None and [x for x in new if x != 1] != [x for x in a.shape if x != 1]:
        current().frozen[a.buffer] = "NumPy may or may not have copied it, to reshape it"
    extents = tuple(map(index.of, new))
    flat, ranges = flat_position(extents), inside(current().scope.ranges, axes_of(extents))
    point = [simplify(flat // math.prod(a.shape[k + 1 :]) % size, ranges) for k, size in enumerate(a.shape)]
    return a.viewed(point, extents, None if a.layout is None and len(new) > 1 else layout)


@implements(np.ravel)
def ravel(a: Any, order: str = "C") -> Any:
    if order not in "CF":
        raise ValueError(f"order={order!r} is not supported")
    a = as_array(a) if order == "C" else transpose(a)
    return reshape(a if a.layout is None or a.mask or is_contiguous(a) else a.copy(), -1)


@implements(np.expand_dims)
def expand_dims(a: Any, axis: Any) -> Any:
    rank = np.ndim(a) + np.size(axis)
    new = normalize_axis_tuple(axis, rank)
    return as_array(a)[(*[None if k in new else slice(None) for k in range(rank)], ...)]


@implements(np.squeeze)
def squeeze(a: Any, axis: Any = None) -> Any:
    if isinstance(a, Scalar) and not a.is_weak:
        return a
    a = fixed(a) if axis is None else dense(a)
    gone = [k for k in range(a.ndim) if a.extents[k] is ONE] if axis is None else normalize_axis_tuple(axis, a.ndim)
    if any(a.extents[k] is not ONE for k in gone):
        raise ValueError("cannot select an axis to squeeze out which has size not equal to one")
    return a[(*[0 if k in gone else slice(None) for k in range(a.ndim)], ...)]


@implements(np.broadcast_to)
def broadcast_to(array: Any, shape: Any) -> Any:
    a, extents = dense(array), extents_for(shape)
    if broadcast(extents, a.extents) != extents:
        raise ValueError(f"the shape {a.shape} does not broadcast to {extents}")
    new = len(extents) - a.ndim
    own = [None if extent is ONE else k for k, extent in enumerate(a.extents)]
    point = [ZERO if k is None else AXES[new + k] for k in own]
    return a.viewed(point, extents, _strides(a, [*[None] * new, *own])).but(is_writeable=False)


@implements(np.broadcast_arrays)
def broadcast_arrays(*args: Any) -> Any:
    given = [*map(dense, args)]
    extents = broadcast(*[x.extents for x in given])
    shape = new_array("shape", extents, ZERO).shape
    return tuple(x if x.extents == extents else broadcast_to(x, shape) for x in given)


@implements(np.flip)
def flip(m: Any, axis: Any = None) -> Any:
    axes = range(np.ndim(m)) if axis is None else normalize_axis_tuple(axis, np.ndim(m))
    return as_array(m)[tuple(slice(None, None, -1 if k in axes else None) for k in range(np.ndim(m)))]


@implements(np.rot90)
def rot90(m: Any, k: int = 1, axes: Any = (0, 1)) -> Any:
    for _ in range(k % 4):
        m = swapaxes(flip(m, axes[1]), *axes)
    return as_array(m)[...]


@implements(np.diagonal)
def diagonal(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Any:
    a, offset = moveaxis(a, (axis1, axis2), (-2, -1)), int(offset)
    *batch, rows, columns = a.extents
    first, along = (max(-offset, 0), max(offset, 0)), AXES[len(batch)]
    length = index.maximum(index.minimum(rows - first[0], columns - first[1]), 0)
    layout = a.layout and (*a.layout[:-2], sum(a.layout[-2:]))
    return a.viewed([*AXES[: len(batch)], along + first[0], along + first[1]], [*batch, length], layout).but(
        is_writeable=False
    )


@implements(np.diag)
def diag(v: Any, k: int = 0) -> Any:
    if np.ndim(v) != 1:
        return diagonal(v[:, :], k)
    result = full((len(v) + abs(k),) * 2, 0, as_array(v).dtype)
    diagonal(result, k).but(is_writeable=True)[...] = v
    return result


@implements(np.fill_diagonal)
def fill_diagonal(a: Any, val: Any) -> None:
    if a.ndim != 2:
        raise ValueError("the array must have two axes")
    diagonal(a).but(is_writeable=a.is_writeable)[...] = val


@implements(sliding_window_view)
def windows(x: Any, window_shape: Any, axis: Any = None) -> Any:
    x, sizes = fixed(x), np.atleast_1d(window_shape).tolist()
    shape = sliding_window_view(np.broadcast_to(False, x.shape), sizes, axis).shape
    axes = range(x.ndim) if axis is None else normalize_axis_tuple(axis, x.ndim, allow_duplicate=True)
    point = [
        index.combine([(AXES[x.ndim + j], own == k) for j, own in enumerate(axes)] + [(AXES[k], 1)])
        for k in range(x.ndim)
    ]
    return x.viewed(point, [*map(index.of, shape)], _strides(x, [*range(x.ndim), *axes])).but(is_writeable=False)


@implements(np.concatenate)
def concatenate(arrays: Any, axis: int | None = 0, *, dtype: Any = None) -> Any:
    parts = [ravel(x) if axis is None else dense(x) for x in list(arrays)]
    own, along = (
        element_type(dtype or np.result_type(*[x.dtype for x in parts])),
        normalize_axis_index(axis or 0, parts[0].ndim),
    )
    for part in parts:
        if part.ndim != parts[0].ndim:
            raise ValueError("all the input arrays must have the same number of dimensions")
        for k, (ours, theirs) in enumerate(zip(dense(part).extents, parts[0].extents, strict=True)):
            if k != along and not same_extent(ours, theirs):
                raise mismatch(f"the arrays to join differ along axis {k}", ours - theirs)
    starts = [ZERO, *itertools.accumulate(x.extents[along] for x in parts)]

    def among(low: int, high: int) -> Expr:
        if high - low > 1:
            middle = (low + high) // 2
            return select(index.less(AXES[along], starts[middle]), among(low, middle), among(middle, high))
        point = [*AXES[:along], AXES[along] - starts[low], *AXES[along + 1 :]]
        return cast(parts[low].at(point), own)

    extents = (*parts[0].extents[:along], starts[-1], *parts[0].extents[along + 1 :])
    return new_array("concatenate", extents, among(0, len(parts)), is_row_major(*parts))


@implements(np.stack)
def stack(arrays: Any, axis: int = 0, *, dtype: Any = None) -> Any:
    return concatenate([expand_dims(x, axis) for x in list(arrays)], axis, dtype=dtype)


def _at_least(rank: int, a: Any) -> Any:
    a = as_array(a)
    keys: list[Any] = [(None,) * rank, (None, ..., None) if rank == 3 else None, (..., None)]
    return a if a.ndim >= rank else a[keys[a.ndim]]


def _each_at_least(rank: int) -> Any:
    return lambda *arrays: _at_least(rank, *arrays) if len(arrays) == 1 else tuple(_at_least(rank, x) for x in arrays)


@implements(np.hstack)
def hstack(tup: Any) -> Any:
    parts = [_at_least(1, x) for x in list(tup)]
    return concatenate(parts, int(parts[0].ndim > 1))


@implements(np.roll)
def roll(a: Any, shift: Any, axis: Any = None) -> Any:
    a = fixed(a)
    if axis is None:
        return roll(ravel(a), shift, 0).reshape(a.shape)
    shifts, axes = (list(x) if isinstance(x, list | tuple) else [x] for x in (shift, axis))
    point: list[Expr] = list(AXES)
    for k in range(max(len(shifts), len(axes))):
        along = normalize_axis_index(axes[k if axes[1:] else 0], a.ndim)
        size = a.extents[along]
        # A test, where a remainder would do, lets the loop be cut into two plain ones.
        by = bounded(position(shifts[k if shifts[1:] else 0] % max(a.shape[along], 1)))
        moved = point[along] - (index.maximum(index.minimum(by, size), 0) if by.has_load else by)
        point[along] = select(index.non_negative(moved), moved, moved + size)
    return new_array("roll", a.extents, a.at(point), is_row_major(a))


@implements(np.tile)
def tile(A: Any, reps: Any) -> Any:
    counts = [int(x) for x in (reps if np.ndim(reps) else [reps])]
    a = fixed(array(as_array(A), copy=None, ndmin=len(counts)))
    extents = [x * count for x, count in zip(a.extents, [1] * (a.ndim - len(counts)) + counts, strict=True)]
    return new_array("tile", extents, a.at([at % x for at, x in zip(AXES, a.extents, strict=False)]), is_row_major(a))


@implements(np.repeat)
def repeat(a: Any, repeats: Any, axis: int | None = None) -> Any:
    a = dense(ravel(a) if axis is None else a)
    if np.ndim(repeats):
        return take(a, np.arange(a.shape[axis or 0]).repeat(known(repeats, "repeats")), axis or 0)
    k, count = normalize_axis_index(axis or 0, a.ndim), len(range(int(repeats)))
    if count != repeats:
        raise ValueError("negative dimensions are not allowed")
    extents = [*a.extents[:k], a.extents[k] * count, *a.extents[k + 1 :]]
    return new_array("repeat", extents, a.at([*AXES[:k], AXES[k] // count, *AXES[k + 1 :]]))


@implements(np.pad)
def pad(array: Any, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0) -> Any:
    widths, fills = (
        mapped(lambda _, x: np.asarray(known(x, "a value")).tolist(), x) for x in (pad_width, constant_values)
    )
    return through_operator(lambda x: ops.pad(x, widths, mode, constant_values=fills), array)


@implements(np.diff)
def diff(a: Any, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> Any:
    a = moveaxis(a, axis, -1)
    if n and (prepend is not None or append is not None):
        ends = [[] if x is None else [x] for x in (prepend, append)]
        parts = [*ends[0], moveaxis(a, -1, axis), *ends[1]]
        a = concatenate(
            [moveaxis(x, axis, -1) if np.ndim(x) else broadcast_to(x, (*a.shape[:-1], 1)) for x in parts], -1
        )
    for _ in range(n):
        a = (np.not_equal if a.dtype == bool else np.subtract)(a[..., 1:], a[..., :-1])
    return moveaxis(a, -1, axis)


@implements(np.take)
def take(a: Any, indices: Any, axis: int | None = None, *, mode: str = "raise") -> Any:
    a, indices = ravel(a) if axis is None else as_array(a), as_array(indices)
    k = normalize_axis_index(axis or 0, a.ndim)
    inside = {"raise": lambda x: x, "wrap": lambda x: x % a.shape[k], "clip": lambda x: np.clip(x, 0, a.shape[k] - 1)}
    result = a[(*[slice(None)] * k, inside[mode](indices.astype(int) if indices.dtype == bool else indices))]
    return result.copy()


@implements(np.delete)
def delete(arr: Any, obj: Any, axis: int | None = None) -> Any:
    a, gone = ravel(arr) if axis is None else fixed(arr), obj if type(obj) is slice else known(obj, "obj")
    return take(a, np.delete(np.arange(a.shape[axis or 0]), gone), axis or 0)


@implements(np.insert)
def insert(arr: Any, obj: Any, values: Any, axis: int | None = None) -> Any:
    a, place = moveaxis(ravel(arr) if axis is None else arr, axis or 0, 0), known(obj, "obj")
    if np.ndim(place) or not -len(a) <= place <= len(a):
        raise ValueError("obj must be one index, within the array")
    new = array(values, a.dtype, ndmin=a.ndim)
    return moveaxis(concatenate([a[:place], broadcast_to(new, (len(new), *a.shape[1:])), a[place:]]), 0, axis or 0)


@implements(np.block)
def block(arrays: Any) -> Any:
    def depth(value: Any) -> int:
        return 1 + depth(value[0]) if type(value) is list else 0

    def joined(value: Any) -> Any:
        return concatenate([*map(joined, value)], -depth(value)) if type(value) is list else array(value, ndmin=rank)

    rank = max(depth(arrays), *map(np.ndim, leaves(arrays)))
    return joined(arrays)


@implements(np.ix_)
def ix_(*args: Any) -> Any:
    lines = [as_array(list(x) if isinstance(x, range) else x) for x in args]
    if any(x.dtype == bool for x in lines):
        raise data_shaped("np.ix_ needs the positions that a mask selects")
    return tuple(x[(*[None] * k, slice(None), *[None] * (len(lines) - 1 - k))] for k, x in enumerate(lines))


@implements(np.unravel_index)
def unravel_index(indices: Any, shape: Any) -> Any:
    flat = required((indices >= 0) & (indices < math.prod(shape)), indices, "an index is out of range").astype(int)
    return tuple(flat // math.prod(shape[k + 1 :]) % size for k, size in enumerate(shape))


@implements(np.apply_along_axis)
def apply_along_axis(func1d: Any, axis: int, arr: Any, *args: Any, **keywords: Any) -> Any:
    rows = moveaxis(fixed(arr), axis, -1)
    lines, along = rows.copy().reshape(-1, rows.shape[-1]), normalize_axis_index(axis, rows.ndim)
    lines = lines.but(is_writeable=False)  # a change would be lost
    first = as_array(func1d(lines[0], *args, **keywords))
    result = full((len(lines), *first.shape), first)
    for k in Range(1, len(lines)):
        result[k] = func1d(lines[k], *args, **keywords)
    new = range(rows.ndim - 1, rows.ndim - 1 + first.ndim)
    return moveaxis(result.reshape(rows.shape[:-1] + first.shape), new, range(along, along + first.ndim))


def _along(a: Any, indices: Any, axis: int) -> tuple[Any, ...]:
    k = normalize_axis_index(axis, a.ndim)
    lines = [arange(size)[(slice(None), *[None] * (a.ndim - 1 - j))] for j, size in enumerate(a.shape)]
    return (*lines[:k], indices, *lines[k + 1 :])


@implements(np.take_along_axis)
def take_along_axis(arr: Any, indices: Any, axis: int | None = -1) -> Any:
    a = ravel(arr) if axis is None else as_array(arr)
    return a[_along(a, indices, axis or 0)]


@implements(np.put_along_axis)
def put_along_axis(arr: Any, indices: Any, values: Any, axis: int) -> None:
    arr[_along(arr, indices, axis)] = values


@implements(np.sort)
def sort(a: Any, axis: int | None = -1, kind: str | None = None, *, stable: bool | None = None) -> Any:
    return through_operator(lambda x: ops.sort(x, axis, kind, stable=stable), a)


@implements(np.argsort)
def argsort(a: Any, axis: int | None = -1, kind: str | None = None, *, stable: bool | None = None) -> Any:
    return through_operator(lambda x: ops.argsort(x, axis, kind, stable=stable), a)


def _in_numpy(function: Any, a: Any, *args: Any, **keywords: Any) -> Any:
    """NumPy's own code, for a function that uses only shapes, subscripts and the functions above."""
    return function._implementation(dense(a), *args, **keywords)


@implements(np.moveaxis)
def moveaxis(a: Any, source: Any, destination: Any) -> Any:
    return _in_numpy(np.moveaxis, a, source, destination)


for _function in (np.rollaxis, np.split, np.array_split, np.hsplit, np.vsplit, np.dsplit):
    IMPLEMENTATIONS[_function] = partial(_in_numpy, _function)

IMPLEMENTATIONS.update({
    np.atleast_1d: _each_at_least(1),
    np.atleast_2d: _each_at_least(2),
    np.atleast_3d: _each_at_least(3),
    np.fliplr: lambda m: flip(m, 1),
    np.flipud: lambda m: flip(m, 0),
    np.matrix_transpose: lambda x: swapaxes(x, -1, -2),
    np.vstack: lambda tup: concatenate([_at_least(2, x) for x in list(tup)]),
    np.dstack: lambda tup: concatenate([_at_least(3, x) for x in list(tup)], 2),
    np.column_stack: lambda tup: concatenate([x if np.ndim(x) > 1 else _at_least(2, x).T for x in list(tup)], 1),
    np.append: lambda arr, values, axis=None: concatenate([arr, values], axis),
})  # fmt: skip
