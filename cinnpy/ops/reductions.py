"""Reductions over the axes of a tensor."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from cinnpy.ir.expr import ONE, ZERO, index
from cinnpy.ir.expr.dtypes import FLOAT32, FLOAT64, DType, as_dtype, promote
from cinnpy.ir.expr.operators import all_of
from cinnpy.language import functions, reductions
from cinnpy.language.tensor import Tensor
from cinnpy.language.value import Operand, Value, cast, where
from cinnpy.ops.shapes import Axes, Definition, count, picked, running_over

Reducer = Callable[[Value, list[Value]], Value]


class Rows(Definition):
    """A tensor seen as rows: the elements that differ only along the axes `axis`."""

    def __init__(self, name: str, tensor: Tensor, axis: Axes, keepdims: bool = False) -> None:
        super().__init__(name, tensor)
        self.shape = tensor.buffer.shape
        self.along = sorted(self.axes(axis, tensor.ndim))
        self._kept = [k for k in range(tensor.ndim) if keepdims or k not in self.along]

    def length(self, dtype: DType) -> Value:
        return count(picked(self.shape, self.along), dtype)

    def row(self, point: tuple[Value, ...]) -> tuple[Any, ...]:
        """The index of the row of `point`, in a stage made by `each`."""
        return tuple(0 if k in self.along else point[k] for k in self._kept)

    def each(self, fn: Callable[..., Operand], part: str = "") -> Tensor:
        """A stage with one element for each row."""
        return self.stage([ONE if k in self.along else self.shape[k] for k in self._kept], fn, part)

    def reduce(self, reducer: Reducer, term: Callable[[tuple[Value, ...]], Value], part: str = "") -> Tensor:
        """A stage that reduces `term(point)` over each row."""
        over = running_over(picked(self.shape, self.along) or [ONE])

        def element(*row: Value) -> Value:
            at = dict(zip(self._kept, row, strict=True)) | dict(zip(self.along, over, strict=False))
            return reducer(term(tuple(at[k] for k in range(len(self.shape)))), over)

        return self.each(element, part)

    def greatest(self, term: Callable[[tuple[Value, ...]], Value]) -> Tensor:
        """The maximum of each row. Empty rows are allowed, so the caller must not use their maximum."""
        stage = self.reduce(reductions.reduce_max, term, "max")
        filled = [index.less(0, self.shape[k]) for k in self.along]
        stage.requirements = tuple(each for each in stage.requirements if each.condition not in filled)
        return stage

    def mean(self, tensor: Tensor, work: DType, result: DType, part: str = "") -> Tensor:
        total = self.reduce(partial(reductions.reduce_sum, dtype=work), tensor.__getitem__, "sum")
        return self.each(lambda *row: cast(total[row] / self.length(work), result), part)

    def centre(self, tensor: Tensor, work: DType) -> Tensor:
        """The mean to subtract from each row. The sum is shifted, so that a constant row's mean is exact."""
        if ZERO in picked(self.shape, self.along):
            return self.mean(tensor, work, work, "mean")

        def nearest_to_zero(*row: Value) -> Any:
            """0 clamped between the row's first and last elements, so that one outlier costs no precision."""
            at = dict(zip(self._kept, row, strict=True))
            start = tuple(0 if k in self.along else at[k] for k in range(len(self.shape)))
            end = tuple(Value(extent - 1) if k in self.along else at[k] for k, extent in enumerate(self.shape))
            first, last = cast(tensor[start], work), cast(tensor[end], work)
            median = functions.clamp(0, functions.minimum(first, last), functions.maximum(first, last))
            return where(Value(all_of([index.less(0, self.shape[k]) for k in self.along])), median, 0)

        shift = self.each(nearest_to_zero, "shift")
        total = self.reduce(reductions.reduce_sum, lambda at: cast(tensor[at], work) - shift[self.row(at)], "sum")
        return self.each(lambda *row: shift[row] + total[row] / self.length(work), "mean")

    def squares(self, term: Callable[[tuple[Value, ...]], Value]) -> Tensor:
        return self.reduce(reductions.reduce_sum, lambda point: term(point) * term(point), "squares")


def _reduce(name: str, a: Tensor, axis: Axes, keepdims: bool, **options: object) -> Tensor:
    rows = Rows(name, a, axis, keepdims)
    if name.startswith("arg") and isinstance(axis, list | tuple):
        raise rows.error(f"axis must be one int or None, not {axis}")
    return rows.reduce(partial(getattr(reductions, f"reduce_{name}"), **options), a.__getitem__)


def sum(a: Tensor, axis: Axes = None, dtype: object = None, *, keepdims: bool = False) -> Tensor:
    """The sum. For bools or integers it is an int64 (uint64 if they are unsigned), unless `dtype` says otherwise."""
    return _reduce("sum", a, axis, keepdims, dtype=dtype)


def prod(a: Tensor, axis: Axes = None, dtype: object = None, *, keepdims: bool = False) -> Tensor:
    """The product, in the type that `sum` would have."""
    return _reduce("prod", a, axis, keepdims, dtype=dtype)


def max(a: Tensor, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The greatest element, or NaN if any element is NaN."""
    return _reduce("max", a, axis, keepdims)


def min(a: Tensor, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The least element, or NaN if any element is NaN."""
    return _reduce("min", a, axis, keepdims)


def argmax(a: Tensor, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """The position of the first NaN, else of the first maximum. With no axis, it is in the flattened tensor."""
    return _reduce("argmax", a, axis, keepdims)


def argmin(a: Tensor, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """The position of the first NaN, else of the first minimum. With no axis, it is in the flattened tensor."""
    return _reduce("argmin", a, axis, keepdims)


def any(a: Tensor, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Whether any element is nonzero."""
    return _reduce("any", a, axis, keepdims)


def all(a: Tensor, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Whether every element is nonzero."""
    return _reduce("all", a, axis, keepdims)


def _statistic_types(rows: Rows, a: Tensor, dtype: object) -> tuple[DType, DType]:
    """The type to compute in, and that of the result."""
    result = as_dtype(dtype) if dtype is not None else a.buffer.dtype if a.buffer.dtype.is_float else FLOAT64
    if not result.is_float:
        raise rows.error(f"dtype must be a floating-point type, not {result}")
    return promote(result, FLOAT32), result


def mean(a: Tensor, axis: Axes = None, dtype: object = None, *, keepdims: bool = False) -> Tensor:
    """The mean. For bools or integers it is a float64. The mean of no elements is NaN."""
    rows = Rows("mean", a, axis, keepdims)
    return rows.mean(a, *_statistic_types(rows, a, dtype))


def var(a: Tensor, axis: Axes = None, dtype: object = None, *, ddof: float = 0, keepdims: bool = False) -> Tensor:
    """The variance: the sum of squared deviations from the mean, divided by the number of elements minus `ddof`."""
    return _variance(Rows("var", a, axis, keepdims), a, dtype, ddof, lambda variance: variance)


def std(a: Tensor, axis: Axes = None, dtype: object = None, *, ddof: float = 0, keepdims: bool = False) -> Tensor:
    """The square root of `var`."""
    return _variance(Rows("std", a, axis, keepdims), a, dtype, ddof, functions.sqrt)


def _variance(rows: Rows, a: Tensor, dtype: object, ddof: float, finish: Callable[[Value], Value]) -> Tensor:
    work, result = _statistic_types(rows, a, dtype)
    centre = rows.centre(a, work)
    squares = rows.squares(lambda point: cast(a[point], work) - centre[rows.row(point)])
    freedom = functions.maximum(rows.length(work) - ddof, 0)
    return rows.each(lambda *row: cast(finish(squares[row] / freedom), result))
