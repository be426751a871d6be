"""Subscripts: views through integers and slices, gathers through index arrays, and masks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from cinnpy.ir.arith.simplify import simplify
from cinnpy.ir.expr import FALSE, ONE, TRUE, ZERO, Const, Expr, index
from cinnpy.ir.expr.dtypes import UINT64
from cinnpy.ir.expr.operators import all_of, apply, cast, select
from cinnpy.ir.expr.paths import Path, guarded
from cinnpy.language.tensor import as_index
from cinnpy.language.value import Value
from cinnpy.numpy import arrays
from cinnpy.numpy.arrays import Array, Mask, Scalar, number
from cinnpy.numpy.operands import (
    as_array,
    broadcast,
    checked,
    common_mask,
    data_shaped,
    dense,
    extents_of,
    is_index,
    mismatch,
    new_array,
    operand,
    position,
    same_extent,
    spread,
)
from cinnpy.numpy.program import AXES, axes_of
from cinnpy.numpy.recording import Scope, current, refusal, users_line

_OUT_OF_RANGE = "an index is out of range"


@dataclass(frozen=True)
class Selection:
    """What a subscript picks. `view` may be read or written only where `checks` hold."""

    view: Array
    is_view: bool
    is_scalar: bool = False
    checks: Path = ()
    repeats: Sequence[int] = ()  # the axes along which it may pick an element again


@arrays.get_item.define
def get_item(array: Array, key: Any) -> Any:
    found = selected(array, key)
    view = found.view
    if found.is_scalar and (known := view.folded()) is not None:
        return known[()]
    value = guarded(found.checks, view.element)
    if found.is_scalar:
        return number(current().snapshot(f"{array.buffer.name}_item", value))
    if found.is_view:
        return view
    return new_array("take", view.extents, value, is_row_major=False).but(mask=view.mask)


@arrays.set_item.define
def set_item(array: Array, key: Any, value: Any) -> None:
    parts = key if type(key) is tuple else (key,)
    masks = [k for k, x in enumerate(parts) if isinstance(x, Array) and x.dtype == bool]
    if len(masks) == 1 and masks[0] and not np.ndim(value) and all(type(x) is slice for x in parts[: masks[0]]):
        # One value goes everywhere, so the mask's axes can be moved to the front.
        first, rank = masks[0], parts[masks[0]].ndim
        array = np.moveaxis(array[parts[:first]], range(first, first + rank), range(rank))
        key = (parts[first], *[slice(None)] * first, *parts[first + 1 :])
    assign(selected(array, key), value)


def assign(
    target: Selection,
    value: Any,
    where: Expr = TRUE,
    adds: bool = False,
    combine: Callable[[Expr, Expr], Expr] | None = None,
) -> None:
    """With `adds` or `combine`, each point changes its element in turn, even if the element is picked again."""
    view, value = target.view, operand(value)
    if not view.is_writeable:
        raise refusal("this array is read-only", "Change a .copy() of it.")
    if isinstance(value, Array) and not view.mask:
        value = dense(value)
        while len(value.extents) > len(view.extents) and value.extents[0] is ONE:
            value = value.viewed([ZERO, *AXES], value.extents[1:], None)
    common_mask([view, value])
    if not all(map(same_extent, broadcast(view.extents, extents_of(value)), view.extents)) or len(
        extents_of(value)
    ) > len(view.extents):
        raise refusal(
            f"the shape {extents_of(value)} does not broadcast to {view.extents}", "NumPy would raise an error."
        )
    if isinstance(value, Array) and value.is_same_view(view) and not (adds or combine):  # as after `a[i:j] += 1`
        return
    trace, element = current(), spread(value, view.extents, None if combine else view.element_type)
    if isinstance(value, Array) and value.buffer is view.buffer:  # NumPy reads all of it before it writes any
        element = new_array("copy", view.extents, element).element
    element = combine(view.element, element) if combine else element
    chosen = (view.mask.chosen.element,) if view.mask else ()
    axes = [
        replace(x, kind="reduce" if adds else "ordered") if k in target.repeats else x
        for k, x in enumerate(axes_of(view.extents))
    ]
    trace.update(view.element, axes, element, (*chosen, *[where] * (where is not TRUE), *target.checks), adds)


def selected(array: Array, key: Any) -> Selection:
    parts = [part for each in (key if type(key) is tuple else (key,)) for part in _parsed(each)]
    masks = [k for k, part in enumerate(parts) if isinstance(part, Array) and part.dtype == bool]
    used = sum(part.ndim if k in masks else part is not None and part is not ... for k, part in enumerate(parts))
    gaps = [k for k, part in enumerate(parts) if part is ...]
    if used > array.ndim or gaps[1:]:
        raise refusal(f"there are too many indices for an array of {array.ndim} axes", "NumPy would raise an error.")
    picks = [k for k, part in enumerate(parts) if not (part is None or part is ... or type(part) is slice)]
    gap = gaps[0] if gaps else len(parts)
    expanded = [*parts[:gap], *[slice(None)] * (array.ndim - used), *parts[gap + 1 :]]
    if masks or array.mask:
        return _masked(array, expanded)
    found = _picked(array, expanded, is_adjacent=not picks or picks[-1] - picks[0] < len(picks))
    return replace(found, is_scalar=not gaps and not found.view.extents)


def _parsed(part: Any) -> list[Any]:
    """One part of a key. A constant mask stands for the positions that it picks."""
    if part is None or part is ... or type(part) is slice:
        return [part]
    if isinstance(part, Scalar | int | np.generic | float):
        if np.result_type(part.dtype if isinstance(part, Scalar) else part).kind not in "iu":
            raise refusal("an index must be an integer", "Divide with //, or convert it with int().")
        return [position(part)]
    array = as_array(np.zeros(0, int) if type(part) is list and not part else part)
    if array.dtype.kind not in "iub":
        raise refusal("an array of indices must hold integers or bools", "Convert it with .astype(int).")
    return [array if array.ndim or array.dtype == bool else position(array)]


def _masked(array: Array, parts: list[Any]) -> Selection:
    def is_whole(part: Any) -> bool:
        return type(part) is slice and part.start is None and part.stop is None and part.step is None

    chosen = parts[0] if parts else None
    if array.mask and is_whole(chosen) and not any(isinstance(part, Array) for part in parts):
        inner = _picked(array.but(mask=None), [slice(None)] * (array.mask.chosen.ndim - 1) + parts, True)
        return replace(inner, view=inner.view.but(mask=array.mask))
    others = [part for part in parts if isinstance(part, Array) and part.dtype == bool]
    known = [part.folded() for part in others]
    if not array.mask and all(x is not None and x.ndim for x in known):
        tables = iter(known)
        parts = [
            y for x in parts for y in (map(as_array, next(tables).nonzero()) if any(x is z for z in others) else [x])
        ]
        picks = [k for k, part in enumerate(parts) if isinstance(part, Array | Expr)]
        return _picked(array, parts, picks[-1] - picks[0] < len(picks))
    rest = [part for part in parts if not any(part is x for x in others)]
    if array.mask or len(others) > 1 or not others[0].ndim or any(isinstance(part, Array) for part in rest):
        raise data_shaped("this subscript needs the positions of the elements that a mask selects")
    (chosen,) = map(dense, others)
    place = next(k for k, part in enumerate(parts) if part is chosen)
    inner = _picked(array, [*parts[:place], *[slice(None)] * chosen.ndim, *parts[place + 1 :]], True)
    first = sum(not isinstance(part, Expr) for part in parts[:place])
    for ours, theirs in zip(inner.view.extents[first:], chosen.extents, strict=False):
        if not same_extent(ours, theirs):
            raise mismatch("the mask does not have the shape of the array", ours - theirs)
    if first:
        raise data_shaped("a mask selects along an axis that is not the first")
    stretches = tuple(extent is ONE for extent in chosen.extents)  # other lengths must be equal to broadcast
    marks = frozenset((mark, stretches) for mark in current().fingerprints(chosen.element))
    mask = Mask(new_array("mask", chosen.extents, chosen.element), marks, users_line())
    return Selection(inner.view.but(mask=mask), False, checks=inner.checks)


def _picked(array: Array, parts: Sequence[Any], is_adjacent: bool) -> Selection:
    tables = [part for part in parts if isinstance(part, Array)]
    tables_shape, mask = broadcast(*[table.extents for table in tables]), common_mask(tables)
    kept = [k for k, part in enumerate(parts) if part is None or type(part) is slice]
    start = next((k for k in range(len(parts)) if k not in kept), 0) if is_adjacent and tables else 0
    extents, layout, point = list[Expr](), list[int](), list[Expr]()
    if mask and any(k < start for k in kept):
        raise data_shaped("indices that a mask selected are for an axis that is not the first")
    checks: list[Expr] = [mask.chosen.element] if mask else []
    has_layout = array.layout is not None
    for k, part in enumerate(parts):
        if k == start:
            extents, layout = [*extents, *tables_shape], layout + [0] * len(tables_shape)
        if part is None:
            extents, layout = [*extents, ONE], [*layout, 0]
            continue
        extent = array.extents[len(point)]
        if type(part) is slice:
            first, step, length = _range_of(part, extent)
            at, stride = first + AXES[len(extents)] * step, index.as_int(step)
            has_layout &= stride is not None
            layout.append(stride * array.layout[len(point)] if stride and array.layout else 0)
            point.append(at if stride else _clamped(at, extent - 1))  # a product cannot be proved in range
            extents.append(length)
        elif isinstance(part, Array):
            # The update of an array must not see its own changes in its indices.
            table = new_array("indices", part.extents, part.element) if part.buffer is array.buffer else part
            at = as_index(Value(spread(table, tables_shape, point=AXES[start:])), "An index")
            point.append(_wrapped(at, extent, checks))
        else:
            point.append(_checked_integer(part, extent))
    view = array.viewed(point, extents, layout if has_layout else None)
    view = view.but(mask=mask) if mask else view
    return Selection(view, not tables, False, tuple(checks), range(start, start + len(tables_shape)))


def _wrapped(at: Expr, extent: Expr, checks: list[Expr]) -> Expr:
    """It has the form of the language's own checks, which later passes know how to hoist."""
    place = select(apply("less", at, ZERO), apply("add", at, extent), at)
    checks.append(checked(apply("less", cast(place, UINT64), cast(extent, UINT64)), TRUE, _OUT_OF_RANGE))
    return place


def _checked_integer(at: Expr, extent: Expr) -> Expr:
    """An index that is always in range: where the user's is not, the call fails, and it is 0."""
    trace = current()
    _bound_loop(trace.scope, at, extent)
    if is_index(at):
        ranges = trace.scope.ranges
        place = simplify(select(index.non_negative(at), at, at + extent), ranges)
        inside = simplify(all_of([index.non_negative(at + extent), index.less(at, extent)]), ranges)
        if inside is TRUE:
            return place
    if extent is ZERO or (is_index(at) and inside is FALSE and not trace.scope.guard):
        raise refusal(f"the index {at} is out of range for an axis of {extent} elements", "NumPy would raise an error.")
    checks: list[Expr] = []
    place = _wrapped(at, extent, checks)
    safe = guarded(checks, place)
    return _clamped(trace.snapshot("index", safe, is_forced=True), extent - 1)


def _bound_loop(scope: Scope, at: Expr, extent: Expr) -> None:
    """If every step indexes an axis by the loop's counter, one of the first few beyond its length fails."""
    if scope.outer is not None and scope.guard == scope.outer.guard and isinstance(extent, Const):
        (counter,) = scope.counters - scope.outer.counters
        if (step := index.terms(at)[0].get(counter)) and counter not in (at - counter * step).free:
            scope.longest = min(scope.longest, 2 * int(extent.value) // abs(step) + 2)


def _clamped(value: Expr, last: Expr) -> Expr:
    """Index arithmetic may then use it, and can prove it in range."""
    return index.maximum(index.minimum(value, last), 0)


def bounded(value: Expr) -> Expr:
    """Any integer as an atom of index arithmetic, which must be far from overflowing."""
    if is_index(value):
        return value
    limit = Const(index.SIZE_LIMIT)
    return apply("minimum", apply("maximum", current().snapshot("bound", value, is_forced=True), -limit), limit)


def step_of(value: Any) -> tuple[Expr, int]:
    """The step of a slice or a range, and its sign. It may depend on counters, if its sign does not."""
    step, ranges = position(value), current().scope.ranges
    for sign in (1, -1):
        if is_index(step) and ranges.proves(step * sign - 1):
            return step, sign
    if value.__index__() == 0:
        raise refusal("the step of a slice or a range is 0", "NumPy would raise an error.")
    return step_of(value.__index__())


def count_of(first: Expr, stop: Expr, step: Expr, sign: int) -> Expr:
    span = (stop - first) * sign
    count = index.ceildiv(span, step * sign)
    count = count if isinstance(step, Const) else index.minimum(count, span)  # which gives it a bound
    return simplify(index.maximum(count, 0), current().scope.ranges)


def _range_of(part: slice, extent: Expr) -> tuple[Expr, Expr, Expr]:
    """The start, the step and the length of a slice."""
    ranges, (step, sign) = current().scope.ranges, step_of(1 if part.step is None else part.step)
    low, high = (ZERO, extent) if sign > 0 else (index.of(-1), extent - 1)

    def clamped(bound: Any, default: Expr) -> Expr:
        if bound is None:
            return default
        at = bounded(position(bound))
        wrapped = simplify(select(index.non_negative(at), at, at + extent), ranges)
        return simplify(index.maximum(index.minimum(wrapped, high), low), ranges)

    first, stop = clamped(part.start, low if sign > 0 else high), clamped(part.stop, high if sign > 0 else low)
    length = count_of(first, stop, step, sign)
    return first, ONE if length is ONE or length is ZERO else step, length
