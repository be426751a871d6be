"""Operators that rearrange, repeat, join or pad elements without computing on them."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cinnpy.ir.expr import ONE, ZERO, Const, Expr, index
from cinnpy.ir.expr.operators import all_of, any_of, in_range, select
from cinnpy.language.stages import checked_axis
from cinnpy.language.tensor import Shape, Tensor
from cinnpy.language.value import Value, cast, python_number, where
from cinnpy.ops.shapes import Axes, Definition, Extents, Size, broadcast_indices, flat_index, listed, picked, promoted


def transpose(a: Tensor, axes: Sequence[int] | None = None) -> Tensor:
    """The tensor with its axes permuted into the order `axes`, or by default reversed."""
    op = Definition("transpose", a)
    order = list(range(a.ndim))[::-1] if axes is None else op.axes(axes, a.ndim)
    if len(order) != a.ndim:
        raise op.error(f"{axes} does not list all {a.ndim} axes of {a.name}")
    return op.stage(picked(a.buffer.shape, order), lambda *point: a[picked(point, map(order.index, range(a.ndim)))])


def swapaxes(a: Tensor, axis1: int, axis2: int) -> Tensor:
    """The tensor with two axes swapped."""
    order = list(range(Definition("swapaxes").tensor(a).ndim))
    first, second = checked_axis(axis1, a.ndim), checked_axis(axis2, a.ndim)
    order[first], order[second] = second, first
    return transpose(a, order)


def broadcast_to(array: Tensor, shape: Shape) -> Tensor:
    """The tensor repeated along new leading axes, and along those of extent 1."""
    op = Definition("broadcast_to", array)
    wanted = op.sizes(shape, "an extent")
    op.fit(array.buffer.shape, wanted, array.name)
    return op.stage(wanted, lambda *point: array[broadcast_indices(array.buffer.shape, wanted, point)])


def expand_dims(a: Tensor, axis: int | Sequence[int]) -> Tensor:
    """The tensor with new axes of extent 1, at the positions `axis` of the result."""
    op = Definition("expand_dims", a)
    rank = a.ndim + len(listed(axis))
    new, old = op.axes(listed(axis), rank), iter(a.buffer.shape)
    shape = [ONE if position in new else next(old) for position in range(rank)]
    return op.stage(shape, lambda *point: a[tuple(at for k, at in enumerate(point) if k not in new)])


def squeeze(a: Tensor, axis: Axes = None) -> Tensor:
    """The tensor without the given axes of extent 1, or by default without all such axes."""
    op, shape = Definition("squeeze", a), a.buffer.shape
    gone = [k for k in op.axes(axis, a.ndim) if axis is not None or shape[k] is ONE]
    for k, extent in enumerate(shape):
        if k in gone:
            op.same(extent, ONE, f"axis {k} of {a.name} has {extent} elements, not 1")
        elif axis is None and extent.free:
            raise op.error(f"whether {extent} is 1 is not known yet, so name the axes with axis=")
    kept = [k for k in range(a.ndim) if k not in gone]
    return op.stage(
        picked(shape, kept), lambda *at: a[tuple(0 if k in gone else at[kept.index(k)] for k in range(a.ndim))]
    )


def reshape(a: Tensor, shape: Shape) -> Tensor:
    """The same elements, in row-major order, in a new shape. One extent may be -1."""
    op = Definition("reshape", a)
    old, new = a.buffer.shape, op.sizes(shape, "an extent")
    problem = f"the elements of shape {old} do not fill shape {new}"
    if unknown := [axis for axis, extent in enumerate(new) if extent is Const(-1)]:
        if len(unknown) > 1:
            raise op.error("only one extent may be -1")
        before, after = new[: unknown[0]], new[unknown[0] + 1 :]
        for extent in (*before, *after):
            op.require(index.less(0, extent), problem)
        new = (*before, _quotient(old, (*before, *after)), *after)
    op.same(index.product(old), index.product(new), problem)

    def element(*point: Value) -> Any:
        if ZERO in new or ZERO in old:
            return cast(0, a.dtype)
        source: list[Expr] = []
        for old_run, new_run in _matching_runs(old, new):
            flat, extents = flat_index(point[new_run], new[new_run]).node, old[old_run]
            for axis, extent in enumerate(extents):
                above = flat // index.product(extents[axis + 1 :])
                source.append(above % extent if any(each is not ONE for each in extents[:axis]) else above)
        return a[tuple(map(Value, source))]

    return op.stage(new, element)


def _quotient(dividends: Extents, divisors: Extents) -> Expr:
    """The product of `dividends` divided by that of `divisors`, with common symbolic factors cancelled."""

    def factored(extents: Extents) -> tuple[Counter[Expr], int]:
        found, weights = Counter[Expr](), []
        for extent in extents:
            coefficients, offset = index.terms(extent)
            if len(coefficients) + bool(offset) > 1:
                found[extent] += 1
            else:
                found.update(factor for atom in coefficients for factor in index.factors(atom))
                weights.append(offset + sum(coefficients.values()))
        return found, math.prod(weights)

    (above, high), (below, low) = factored(dividends), factored(divisors)
    return index.product((above - below).elements()) * high // (index.product((below - above).elements()) * low)


def _matching_runs(old: Extents, new: Extents) -> list[tuple[slice, slice]]:
    """Splits both shapes into matching groups of axes with equal element counts, so most indices need no division."""
    cuts = [(len(old), len(new))]
    for here in range(len(old) - 1, 0, -1):
        size = index.product(old[here:])
        there = next((k for k in range(cuts[-1][1] - 1, 0, -1) if index.product(new[k:]) is size), None)
        if there is not None:
            cuts.append((here, there))
    return [(slice(a, c), slice(b, d)) for (a, b), (c, d) in itertools.pairwise([(0, 0), *cuts[::-1]])]


def concatenate(arrays: Sequence[Tensor], axis: int | None = 0) -> Tensor:
    """The tensors joined along `axis`. With `axis=None`, they are flattened first."""
    op = Definition("concatenate")
    parts = _tensors(op, arrays)
    if axis is None:
        parts, axis = [reshape(part, -1) for part in parts], 0
    along, first = checked_axis(axis, parts[0].ndim), parts[0].buffer.shape
    starts: list[Expr] = [ZERO]
    for part in parts:
        length = part.buffer.shape[along] if part.ndim > along else first[along]
        op.match(part, (*first[:along], length, *first[along + 1 :]), part.name)
        starts.append(starts[-1] + length)
    dtype = promoted(parts)

    def among(low: int, high: int, point: tuple[Value, ...]) -> Any:
        at, middle = point[along].node, (low + high) // 2
        if high - low > 1:
            return where(Value(index.less(at, starts[middle])), among(low, middle, point), among(middle, high, point))
        return cast(parts[low][*point[:along], Value(at - starts[low]), *point[along + 1 :]], dtype)

    return op.stage((*first[:along], starts[-1], *first[along + 1 :]), lambda *point: among(0, len(parts), point))


def stack(arrays: Sequence[Tensor], axis: int = 0) -> Tensor:
    """Tensors of one shape, joined along a new axis."""
    return concatenate([expand_dims(part, [axis]) for part in _tensors(Definition("stack"), arrays)], axis)


def _tensors(op: Definition, arrays: object) -> list[Tensor]:
    if not isinstance(arrays, list | tuple) or not arrays:
        raise op.error("expected a list of one or more tensors")
    return [op.tensor(each) for each in arrays]


def _reflected(at: Expr, period: Expr, turn: Expr) -> Expr:
    return index.minimum(at % period, turn - at % period)


def _padded_index(mode: str, at: Expr, extent: Expr) -> Expr:
    # The test lets the inside of the padded region run with no division.
    outside = _PAD_SOURCES[mode](at, extent)
    return outside if mode == "edge" else select(in_range(at, extent), at, outside)


_PAD_SOURCES: dict[str, Callable[[Expr, Expr], Expr]] = {
    "edge": lambda at, n: index.minimum(index.maximum(at, 0), n - 1),
    "wrap": lambda at, n: at % n,
    "reflect": lambda at, n: _reflected(at, 2 * n - 2, 2 * n - 2),
    "symmetric": lambda at, n: _reflected(at, 2 * n, 2 * n - 1),
}


def pad(array: Tensor, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0) -> Tensor:
    """Pads each axis. `pad_width` is one width, one (before, after) pair, or one such pair for each axis.

    `mode` is "constant", "edge", "reflect", "symmetric" or "wrap". `constant_values` takes `pad_width`'s forms.
    """
    op, old = Definition("pad", array), array.buffer.shape
    if mode not in ("constant", *_PAD_SOURCES):
        raise op.error(f"mode must be constant, {', '.join(_PAD_SOURCES)}, not {mode!r}")
    widths = [op.sizes(pair, "a width") for pair in _pairs(op, pad_width, array.ndim, "pad_width")]
    fills = _pairs(op, constant_values, array.ndim, "constant_values")
    if mode != "constant" and not (isinstance(python_number(constant_values), int) and constant_values == 0):
        raise op.error(f"constant_values does not apply to the mode {mode}")
    for (before, after), extent in zip(widths, old, strict=True):
        op.require(all_of(map(index.non_negative, (before, after))), "a width cannot be negative")
        if mode != "constant":
            op.require(any_of([index.less(0, extent), index.less(before + after, 1)]), "an empty axis has no edge")
    padded = [axis for axis, pair in enumerate(widths) if pair != (ZERO, ZERO)]

    def element(*point: Value) -> Any:
        at = [each.node - before for each, (before, _) in zip(point, widths, strict=True)]
        if mode != "constant":
            return array[tuple(Value(_padded_index(mode, x, old[k]) if k in padded else x) for k, x in enumerate(at))]
        value = array[tuple(map(Value, at))]
        values = [[cast(fill, array.dtype) for fill in pair] for pair in fills]
        if len({fill.node for pair in values for fill in pair}) == 1:
            return where(Value(all_of(in_range(at[k], old[k]) for k in padded)), value, values[0][0])
        for k in padded:
            value = where(Value(in_range(at[k], old[k])), value, where(Value(index.less(at[k], 0)), *values[k]))
        return value

    return op.stage([before + extent + after for (before, after), extent in zip(widths, old, strict=True)], element)


def _pairs(op: Definition, given: Any, rank: int, role: str) -> list[list[Size]]:
    try:
        pairs: list[list[Size]] = np.broadcast_to(np.array(given, object), (rank, 2)).tolist()
    except ValueError:
        raise op.error(f"{role} must be one value, one pair, or {rank} pairs, not {given!r}") from None
    return pairs
