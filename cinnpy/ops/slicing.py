"""Operators that pick some of a tensor's elements."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from cinnpy.ir.arith.ranges import Ranges
from cinnpy.ir.arith.simplify import simplify
from cinnpy.ir.expr import ONE, ZERO, Expr, index
from cinnpy.ir.expr.operators import in_range, select
from cinnpy.language.indexing import Indexer
from cinnpy.language.stages import checked_axis
from cinnpy.language.steps import steps_in
from cinnpy.language.tensor import Tensor, as_index, for_shape, sizes_in
from cinnpy.language.value import Value
from cinnpy.ops.layout import reshape
from cinnpy.ops.shapes import Definition, Size


def subscript(a: Tensor, key: tuple[Any, ...]) -> Tensor:
    """`a[key]`, for ints, slices, None, `...` and at most one tensor of integers."""
    op = Definition("take" if any(isinstance(each, Tensor) for each in key) else "slice")
    known = Ranges(sizes_in(a.buffer.shape))
    shape: list[Expr] = []
    sources: list[tuple[Expr | Tensor, int, int]] = []  # for each axis of `a`: (start, step, axis of the result)
    for each in _expanded_key(op, a, key):
        if each is None:
            shape.append(ONE)
            continue
        extent = a.buffer.shape[len(sources)]
        if isinstance(each, slice) and any(_uses_step(x) for x in (each.start, each.stop)):
            start, length = _window_of(op, each)
            sources.append((start, 1, len(shape)))
            shape.append(length)
        elif _uses_step(each):
            sources.append((as_index(each, "An index"), 0, 0))
        elif isinstance(each, slice):
            start, step, length = _range_of(op, each, extent, known)
            sources.append((start, step, len(shape)))
            shape.append(length)
        elif isinstance(each, Tensor):
            if not each.buffer.dtype.is_integer:
                raise op.error(f"indices must be integers, not {each.dtype}. To apply a mask, use cn.where")
            sources.append((each, 0, len(shape)))
            shape += each.buffer.shape
        else:
            at = op.position(each, "an index that is not a slice or a tensor")
            place = _by_sign(at, at, extent + at, known)
            op.require(in_range(place, extent), f"index {each} is out of range for an axis of {extent} elements")
            sources.append((place, 0, 0))

    def element(*point: Value) -> Any:
        def source(start: Expr | Tensor, step: int, axis: int) -> Any:
            if isinstance(start, Tensor):
                return start[point[axis : axis + start.ndim]]
            if steps_in([start]):  # the user's own arithmetic, which the stage checks like any index
                return Value(start) + point[axis] if step else Value(start)
            return Value(start + point[axis].node * step if step else start)

        return a[tuple(itertools.starmap(source, sources))]

    return op.stage(shape, element)


def _uses_step(value: object) -> bool:
    return isinstance(value, Value) and bool(steps_in([value.node]))


def _window_of(op: Definition, part: slice) -> tuple[Expr, Expr]:
    """The start and the length of a slice that moves with the counter of an `iterate`. It is never clamped."""
    if part.start is not None and part.stop is not None and part.step in (None, 1):
        start, stop = (as_index(bound, "A bound of a slice") for bound in (part.start, part.stop))
        indexer = Indexer(sizes_in([start, stop]))
        length = indexer.index(stop) - indexer.index(start)
        if not length.has_load and not steps_in([length]):
            return start, length
    raise op.error("a slice that moves with the step needs a fixed length, as in X[t * 8 : t * 8 + 8]")


def _expanded_key(op: Definition, a: Tensor, key: tuple[Any, ...]) -> list[Any]:
    """The key with `...` and missing axes expanded to full slices."""
    gaps = [position for position, each in enumerate(key) if each is Ellipsis]
    used = sum(each is not None and each is not Ellipsis for each in key)
    if len(gaps) > 1:
        raise op.error("`...` may be used only once")
    if used > a.ndim:
        raise op.error(f"{a.name} has {a.ndim} axes, but was given {used} indices")
    if tensors := sum(isinstance(each, Tensor) for each in key):
        # Reject an int that is separated from the array by a slice: NumPy would move the indexed axes to the front.
        picks = [k for k, each in enumerate(key) if not (each is None or each is Ellipsis or isinstance(each, slice))]
        if tensors > 1 or picks[-1] - picks[0] >= len(picks):
            raise op.error("one tensor may index at a time, with any ints next to it. For more, use cn.compute")
    gap = gaps[0] if gaps else len(key)
    return [*key[:gap], *[slice(None)] * (a.ndim - used), *key[gap + 1 :]]


def _by_sign(value: Expr, from_start: Expr, from_end: Expr, known: Ranges) -> Expr:
    return select(simplify(index.non_negative(value), known), from_start, from_end)


def _range_of(op: Definition, part: slice, extent: Expr, known: Ranges) -> tuple[Expr, int, Expr]:
    """The start, step and length of a slice. A bound is left unclamped where that can only make the slice empty."""
    step = 1 if part.step is None else op.integer(part.step, "the step of a slice")
    if step == 0:
        raise op.error("the step of a slice cannot be 0")
    step = max(-index.SIZE_LIMIT, min(step, index.SIZE_LIMIT))
    low, high = (ZERO, extent) if step > 0 else (index.of(-1), extent - 1)
    lower, upper = (part.start, part.stop) if step > 0 else (part.stop, part.start)
    if lower is not None:
        bound = op.position(for_shape(lower), "a bound of a slice")
        low = _by_sign(bound, bound, index.maximum(extent + bound, low), known)
    if upper is not None:
        bound = op.position(for_shape(upper), "a bound of a slice")
        high = _by_sign(bound, index.minimum(bound, high), extent + bound, known)
    whole = lower is None and upper is None and abs(step) == 1
    length = extent if whole else simplify(index.maximum(index.ceildiv(high - low, abs(step)), 0), known)
    # A one-element slice gets step 1, since a huge step times an index could overflow index arithmetic.
    return low if step > 0 else high, 1 if length is ONE else step, length


def take(a: Tensor, indices: Tensor | Size, axis: int | None = None) -> Tensor:
    """The elements at `indices` along `axis`, or of the flattened tensor. A negative index counts from the end."""
    Definition("take", a)
    if axis is None:
        a, axis = reshape(a, -1), 0
    return _along(a, checked_axis(axis, a.ndim), indices)


def split(ary: Tensor, indices_or_sections: int | Sequence[Size], axis: int = 0) -> list[Tensor]:
    """Splits along `axis` into a number of equal parts, or at the given positions."""
    op = Definition("split", ary)
    along = checked_axis(axis, ary.ndim)
    if isinstance(indices_or_sections, Sequence):
        bounds = itertools.pairwise([None, *indices_or_sections, None])
        return [_along(ary, along, slice(*pair)) for pair in bounds]
    sections, shape = op.integer(indices_or_sections, "the number of sections", 1), list(ary.buffer.shape)
    op.same(shape[along] % sections, ZERO, f"{shape[along]} elements do not make {sections} equal parts")
    shape[along] = length = shape[along] // sections

    def part(start: Expr) -> Tensor:
        return op.stage(shape, lambda *at: ary[*at[:along], Value(start + at[along].node), *at[along + 1 :]])

    return [part(length * number) for number in range(sections)]


def _along(a: Tensor, axis: int, key: object) -> Tensor:
    return subscript(a, (*[slice(None)] * axis, key))
