"""NumPy's reductions and running reductions, and the methods of its ufuncs."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from cinnpy.ir.expr import ONE, ZERO, Expr, Var, index
from cinnpy.ir.expr.dtypes import BOOL, INT64, DType
from cinnpy.ir.expr.operators import all_of, cast, select
from cinnpy.ir.expr.reducers import Reducer
from cinnpy.ir.nodes.block import Axis
from cinnpy.language import reductions
from cinnpy.language.stages import scan
from cinnpy.numpy.arrays import Array, Scalar, number, whole
from cinnpy.numpy.creation import full, where
from cinnpy.numpy.dispatch import IMPLEMENTATIONS, UFUNC_METHODS, implements
from cinnpy.numpy.indexing import assign, selected
from cinnpy.numpy.loops import Range
from cinnpy.numpy.operands import (
    as_array,
    checked,
    converted,
    data_shaped,
    dense,
    element_type,
    is_row_major,
    new_array,
    operand,
    required,
    spread,
    through_operator,
)
from cinnpy.numpy.program import AXES
from cinnpy.numpy.recording import current
from cinnpy.numpy.shapes import moveaxis, ravel
from cinnpy.numpy.ufuncs import element_of, loop_types, stored

_KINDS = {
    np.add: "sum",
    np.multiply: "prod",
    np.maximum: "max",
    np.minimum: "min",
    np.logical_or: "any",
    np.logical_and: "all",
}
_AS_LOGICAL: dict[np.ufunc, np.ufunc] = {np.bitwise_or: np.logical_or, np.bitwise_and: np.logical_and}
_ON_BOOLS = {"sum": "any", "prod": "all", "max": "any", "min": "all"}
_TERMS = tuple(Var(f"r{k}") for k in range(len(AXES)))


def reduction(
    name: str,
    kind: str,
    kept: Sequence[Expr],
    over: Sequence[Expr],
    term: Callable[..., Expr],
    is_row_major: bool = True,
) -> Any:
    """The array over `kept` of the reduction of `term(point, terms)`. With no axes, it is a scalar."""
    axes = [Axis(var, extent, "reduce") for var, extent in zip(_TERMS, over or [ONE], strict=False)]
    value = term(AXES[: len(kept)], _TERMS[: len(over)])
    own = _ON_BOOLS.get(kind, kind) if value.dtype is BOOL else kind
    result = whole(current().stage(name, kept, value, axes, own, INT64 if "arg" in kind else None), is_row_major)
    return result if kept else Scalar(result.element)


def _axes(a: Array, axis: Any) -> tuple[int, ...]:
    """The axes of `a.extents`. Those that a mask spans count as one."""
    axes = (
        range(a.ndim) if axis is None else normalize_axis_tuple(axis, a.ndim) if a.ndim or axis not in (0, -1) else ()
    )
    hidden = len(a.extents) - a.ndim
    return tuple(sorted(j for k in axes for j in (range(hidden + 1) if k == 0 else [k + hidden])))


def reduced(
    kind: str, a: Any, axis: Any, dtype: DType, keepdims: bool = False, where: Any = True, may_be_empty: bool = False
) -> Any:
    a, chosen = as_array(a), operand(where)
    along = _axes(a, axis)
    kept = [k for k in range(len(a.extents)) if k not in along]
    mask = a.mask if a.mask and 0 in along else None
    if a.mask and (chosen is not True or (mask and ("arg" in kind or keepdims))):
        raise data_shaped("this needs the positions of the elements that a mask selected")
    reducer = Reducer(kind, dtype)

    def term(point: Sequence[Expr], terms: Sequence[Expr]) -> Expr:
        at = [terms[along.index(k)] if k in along else point[kept.index(k)] for k in range(len(a.extents))]
        test = mask.chosen.at(at) if mask else spread(chosen, a.extents, BOOL, at)
        return select(test, cast(a.at(at), dtype), cast(reducer.identity[-1], dtype))

    result = reduction(kind, kind, [a.extents[k] for k in kept], [a.extents[k] for k in along], term, is_row_major(a))
    if reducer.needs_a_value and not may_be_empty:
        has_terms = spread(mask.chosen.any(), ()) if mask else all_of(index.less(0, a.extents[k]) for k in along)
        if any(a.extents[k] is ZERO for k in along):
            raise ValueError(f"there are no elements to take the {kind} of")
        if mask or not all(current().scope.ranges.proves(a.extents[k] - 1) for k in along):
            value = checked(has_terms, spread(result, getattr(result, "extents", ())), f"the {kind} of no elements")
            result = new_array(kind, getattr(result, "extents", ()), value)[()]
    if a.mask and not mask:
        result = result.but(mask=a.mask)
    rank = range(a.ndim) if keepdims and a.ndim else ()
    hidden = len(a.extents) - a.ndim
    return result[tuple(None if k + hidden in along else slice(None) for k in rank)] if rank else result


def _reduce(
    ufunc: np.ufunc,
    array: Any,
    axis: Any = 0,
    dtype: Any = None,
    out: Any = None,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> Any:
    a = as_array(array)
    ufunc = _AS_LOGICAL.get(ufunc, ufunc) if a.dtype == bool else ufunc
    target = out[0] if type(out) is tuple else out
    own = ufunc.reduce(
        np.zeros(1, a.dtype), dtype=dtype, out=None if target is None else np.zeros((), target.dtype)
    ).dtype
    if where is not True and initial is None and ufunc.identity is None:
        raise ValueError("to use a where mask one has to specify 'initial'")
    if ufunc not in _KINDS:
        if where is not True or keepdims or initial is not None or isinstance(axis, tuple):
            raise ValueError("where, keepdims, initial and several axes are not supported for this ufunc")
        rows = ravel(a) if axis is None else moveaxis(a, axis, 0)
        result = _accumulate(ufunc, rows, 0, own)[-1] if len(rows) else full(rows.shape[1:], ufunc.identity, own)[()]
        return result if out is None else stored(result, out, "unsafe")
    work = BOOL if ufunc in (np.logical_or, np.logical_and) else element_type(own)
    result = reduced(_KINDS[ufunc], a, axis, work, keepdims, where, initial is not None)
    result = result if initial is None else ufunc(result, full((), initial, own))
    return result if out is None else stored(result, out, "unsafe")


def _function_of(ufunc: np.ufunc, has_dtype: bool) -> Callable[..., Any]:
    if has_dtype:
        return lambda a, axis=None, *args, **keywords: _reduce(ufunc, a, axis, *args, **keywords)
    return lambda a, axis=None, *args, **keywords: _reduce(ufunc, a, axis, None, *args, **keywords)


def _arg(kind: str, a: Any, axis: int | None = None, *, keepdims: bool = False) -> Any:
    a = as_array(a)
    return reduced(kind, a, axis if axis is None else int(axis), a.element_type, keepdims)


def count_of(a: Any, axis: Any, keepdims: bool = False, where: Any = True) -> Any:
    """How many elements each result of a reduction has."""
    along = _axes(a, axis)
    if where is not True:
        return np.sum(np.broadcast_to(as_array(where), a.shape), axis, keepdims=keepdims)
    hidden = a.mask.chosen.ndim if a.mask and 0 in along else 0
    count = number(index.product(a.extents[k] for k in along if k >= hidden), is_weak=True)
    return np.multiply(a.shape[0], count) if hidden else count


@implements(np.mean)
def mean(
    a: Any, axis: Any = None, dtype: Any = None, out: Any = None, keepdims: bool = False, *, where: Any = True
) -> Any:
    a = as_array(a)
    own = np.dtype(dtype or (a.dtype if a.dtype.kind == "f" else float))
    total = np.sum(a, axis, np.float32 if own == np.float16 else own, keepdims=keepdims, where=where)
    result = _divided(total, count_of(a, axis, keepdims, where)).astype(own)
    return result if out is None else stored(result, out, "unsafe")


def _divided(total: Any, count: Any) -> Any:
    """NumPy divides by a count in float64. For a float32 that is the same as dividing in float32."""
    return np.divide(total, count, dtype=total.dtype if total.dtype.kind == "f" else float)


@implements(np.var)
def var(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    ddof: Any = 0,
    keepdims: bool = False,
    *,
    where: Any = True,
) -> Any:
    a = as_array(a)
    own = np.dtype(dtype or (a.dtype if a.dtype.kind == "f" else float))
    centre = mean(a, axis, own, keepdims=not (a.mask and 0 in _axes(a, axis)), where=where)
    total = np.sum(np.square(a - centre), axis, own, keepdims=keepdims, where=where)
    result = _divided(total, np.maximum(count_of(a, axis, keepdims, where) - ddof, 0)).astype(own)
    return result if out is None else stored(result, out, "unsafe")


@implements(np.std)
def std(a: Any, axis: Any = None, dtype: Any = None, out: Any = None, *args: Any, **keywords: Any) -> Any:
    result = np.sqrt(var(a, axis, dtype, None, *args, **keywords))
    return result if out is None else stored(result, out, "unsafe")


def _accumulate(ufunc: np.ufunc, array: Any, axis: int = 0, dtype: Any = None) -> Any:
    a = as_array(array)
    own = ufunc.accumulate(np.zeros(1, a.dtype), dtype=dtype).dtype
    if ufunc not in _KINDS:
        rows = moveaxis(result := a.astype(own), axis, 0)
        for k in Range(1, rows.shape[0]):
            rows[k] = ufunc(rows[k - 1], rows[k])
        return result
    kind = _ON_BOOLS.get(_KINDS[ufunc], _KINDS[ufunc]) if own.kind == "b" else _KINDS[ufunc]
    reducer = partial(getattr(reductions, f"reduce_{kind}"), **{"dtype": own} if kind in ("sum", "prod") else {})
    return through_operator(
        lambda x: scan(reducer, x, normalize_axis_index(axis, a.ndim), name=f"cum{kind}"), a.astype(own)
    )


def _running(ufunc: np.ufunc, a: Any, axis: int | None = None, dtype: Any = None) -> Any:
    return _accumulate(ufunc, np.ravel(as_array(a)) if axis is None or not np.ndim(a) else a, axis or 0, dtype)


def _outer(ufunc: np.ufunc, A: Any, B: Any, **keywords: Any) -> Any:
    a, b = dense(A), dense(B)
    return ufunc(a[(..., *[None] * b.ndim)], b, **keywords)


def _at(ufunc: np.ufunc, a: Any, indices: Any, b: Any = None) -> None:
    """Each index counts, however often it occurs."""
    if not isinstance(a, Array):
        stored(b, a)  # which refuses it
    target, b = selected(a, indices), None if b is None else as_array(b)  # here a Python number has its full type
    own = np.result_type(a.dtype, 0 if b is None else b.dtype)
    if ufunc in (np.add, np.subtract) and own.kind == a.dtype.kind != "b" and not a.element_type.is_half:
        term = full(target.view.shape, b, a.dtype) if not target.view.mask else b
        assign(target, term if ufunc is np.add else -term, adds=True)
    else:
        assign(
            target, 0 if b is None else b, combine=lambda old, new: _combined(ufunc, old, None if b is None else new)
        )


def _combined(ufunc: np.ufunc, old: Expr, new: Expr | None) -> Expr:
    given = [old] if new is None else [old, new]
    types = loop_types(ufunc, [*map(Scalar, given)], None, "unsafe")
    return converted(element_of(ufunc, types, [*map(cast, given, types)]), old.dtype)


def _skipping_nan(function: Callable[..., Any], a: Any, axis: Any = None, **keywords: Any) -> Any:
    a = as_array(a)
    if a.dtype.kind != "f":
        return function(a, axis, **keywords)
    if function in (np.max, np.min):
        best = function(where(a == a, a, -math.inf if function is np.max else math.inf), axis, **keywords)
        return where(np.any(a == a, axis, keepdims=keywords.get("keepdims", False)), best, math.nan)[()]
    if function in (np.argmax, np.argmin):
        best = function(where(a == a, a, -math.inf if function is np.argmax else math.inf), axis, **keywords)
        return required(np.any(a == a, axis, **keywords), best, "all the values are NaN")
    if function in (np.sum, np.prod, np.cumsum):
        return function(where(a == a, a, int(function is np.prod)), axis, **keywords)
    return function(a, axis, where=a == a, **keywords)


UFUNC_METHODS.update(reduce=_reduce, accumulate=_accumulate, outer=_outer, at=_at)
IMPLEMENTATIONS.update({
    np.sum: _function_of(np.add, True),
    np.prod: _function_of(np.multiply, True),
    **dict.fromkeys([np.max, np.amax], _function_of(np.maximum, False)),
    **dict.fromkeys([np.min, np.amin], _function_of(np.minimum, False)),
    np.any: _function_of(np.logical_or, False),
    np.all: _function_of(np.logical_and, False),
    np.argmax: partial(_arg, "argmax"),
    np.argmin: partial(_arg, "argmin"),
    np.cumsum: partial(_running, np.add),
    np.cumprod: partial(_running, np.multiply),
    np.ptp: lambda a, axis=None, **keywords: np.max(a, axis, **keywords) - np.min(a, axis, **keywords),
    np.count_nonzero: lambda a, axis=None, *, keepdims=False: np.sum(np.not_equal(a, 0), axis, keepdims=keepdims),
    np.trace: lambda a, offset=0, axis1=0, axis2=1, dtype=None: np.diagonal(a, offset, axis1, axis2).sum(-1, dtype),
    **{
        getattr(np, f"nan{x}"): partial(_skipping_nan, getattr(np, x))
        for x in ("sum", "prod", "cumsum", "mean", "var", "std", "max", "min", "argmax", "argmin")
    },
})  # fmt: skip
