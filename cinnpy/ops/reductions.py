"""Reductions over the axes of a tensor."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from cinnpy.ir.expr import ONE, ZERO, index
from cinnpy.ir.expr.dtypes import FLOAT32, FLOAT64, DType, as_dtype, promote
from cinnpy.ir.expr.operators import all_of
from cinnpy.language import functions, reducers, reductions
from cinnpy.language.tensor import Equivalent, Tensor
from cinnpy.language.traced_call import expected
from cinnpy.language.value import Operand, Value, cast, where
from cinnpy.ops.shapes import Axes, Definition, count, picked, running_over

Reducer = Callable[[Value, list[Value]], Value]

# From this many elements, a row is taken to have left the cache before a second pass could read it.
ONE_PASS_LENGTH = 1 << 19

_two_sums = reducers.reducer(lambda a, b: (a[0] + b[0], a[1] + b[1]), (0.0, 0.0), checked=False, name="sums")


class Rows(Definition):
    """A tensor seen as rows: the elements that differ only along the axes `axis`."""

    def __init__(self, name: str, tensor: Tensor, axis: Axes, keepdims: bool = False) -> None:
        super().__init__(name, tensor)
        self.shape = tensor.buffer.shape
        self.along = sorted(self.axes(axis, tensor.ndim))
        self._kept = [k for k in range(tensor.ndim) if keepdims or k not in self.along]
        self._reduced = [ONE if k in self.along else self.shape[k] for k in self._kept]

    def length(self, dtype: DType) -> Value:
        return count(picked(self.shape, self.along), dtype)

    def row(self, point: tuple[Value, ...]) -> tuple[Any, ...]:
        """The index of the row of `point`, in a stage made by `each`."""
        return tuple(0 if k in self.along else point[k] for k in self._kept)

    def each(self, fn: Callable[..., Operand], part: str = "") -> Tensor:
        """A stage with one element for each row."""
        return self.stage(self._reduced, fn, part)

    def reduce(self, reducer: Reducer, term: Callable[[tuple[Value, ...]], Value], part: str = "") -> Tensor:
        """A stage that reduces `term(point)` over each row."""
        return self.each(self._reduction(reducer, term), part)

    def _reduction(self, reducer: Callable[..., Any], term: Callable[[tuple[Value, ...]], Any]) -> Callable[..., Any]:
        over = running_over(picked(self.shape, self.along) or [ONE])

        def element(*row: Value) -> Any:
            at = dict(zip(self._kept, row, strict=True)) | dict(zip(self.along, over, strict=False))
            return reducer(term(tuple(at[k] for k in range(len(self.shape)))), over)

        return element

    def greatest(self, tensor: Tensor, work: DType) -> Tensor:
        """The maximum of each row as a float, or -inf if it is empty. It is for a shift that changes no result."""
        if ZERO in picked(self.shape, self.along):
            return self.each(lambda *row: cast(-math.inf, work), "max")
        stage = self.reduce(reductions.reduce_max, lambda point: cast(tensor[point], work), "max")
        filled = [index.less(0, self.shape[k]) for k in self.along]
        stage.requirements = tuple(each for each in stage.requirements if each.condition not in filled)
        return _held_constant(stage)

    def mean(self, tensor: Tensor, work: DType, result: DType, part: str = "") -> Tensor:
        total = self.reduce(partial(reductions.reduce_sum, dtype=work), tensor.__getitem__, "sum")
        return self.each(lambda *row: cast(total[row] / self.length(work), result), part)

    @property
    def is_long(self) -> bool:
        """Whether `moments` reads float32 and narrower rows only once."""
        return (expected(index.product(picked(self.shape, self.along))) or 0) >= ONE_PASS_LENGTH

    def moments(self, tensor: Tensor, work: DType) -> tuple[Tensor, Tensor]:
        """Each row's mean, and the sum of its squared deviations, in at least the precision of `work`."""
        if ZERO in picked(self.shape, self.along):
            centre = self.mean(tensor, work, work, "mean")
        elif work is FLOAT32 and self.is_long:
            return self._moments_in_one_pass(tensor)
        else:
            shift = self._shift(tensor, work)
            total = self.reduce(reductions.reduce_sum, lambda at: cast(tensor[at], work) - shift[self.row(at)], "sum")
            centre = self.each(lambda *row: shift[row] + total[row] / self.length(work), "mean")
        return centre, self.squares(lambda point: cast(tensor[point], work) - centre[self.row(point)])

    def _moments_in_one_pass(self, tensor: Tensor) -> tuple[Tensor, Tensor]:
        """The subtraction loses at most log2(length) of a float64's 29 spare bits, however far the mean is from 0.

        That is because the shift lies among the elements, and so within sqrt(length) deviations of the mean.
        """
        shift, length = self._shift(tensor, FLOAT32), self.length(FLOAT64)

        def powers(point: tuple[Value, ...]) -> tuple[Value, Value]:
            offset = cast(cast(tensor[point], FLOAT32), FLOAT64) - shift[self.row(point)]
            return offset, offset * offset

        first, second = self.stages(self._reduced, self._reduction(_two_sums, powers), "sums")
        return (
            self.each(lambda *row: cast(shift[row] + first[row] / length, FLOAT32), "mean"),
            self.each(lambda *row: functions.maximum(second[row] - first[row] * first[row] / length, 0), "squares"),
        )

    def _shift(self, tensor: Tensor, work: DType) -> Tensor:
        """What to subtract from each row before summing it, so that a constant row's mean is exact."""

        def nearest_to_zero(*row: Value) -> Any:
            """0 clamped between the row's first and last elements, so that one outlier costs no precision."""
            at = dict(zip(self._kept, row, strict=True))
            start = tuple(0 if k in self.along else at[k] for k in range(len(self.shape)))
            end = tuple(Value(extent - 1) if k in self.along else at[k] for k, extent in enumerate(self.shape))
            first, last = cast(tensor[start], work), cast(tensor[end], work)
            median = functions.clamp(0, functions.minimum(first, last), functions.maximum(first, last))
            return where(Value(all_of([index.less(0, self.shape[k]) for k in self.along])), median, 0)

        return _held_constant(self.each(nearest_to_zero, "shift"))

    def squares(self, term: Callable[[tuple[Value, ...]], Value]) -> Tensor:
        return self.reduce(reductions.reduce_sum, lambda point: term(point) * term(point), "squares")


def _held_constant(shift: Tensor) -> Tensor:
    """What flows back through a shift adds up to zero, so `gradients` can leave it out."""
    shift.derivatives[shift.buffer] = Equivalent()
    return shift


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


def logsumexp(a: Tensor, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """`log(sum(exp(a)))` without overflow, in the type that `mean` would have. For no elements it is -inf."""
    rows = Rows("logsumexp", a, axis, keepdims)
    work, result = _statistic_types(rows, a, None)
    top = rows.greatest(a, work)
    # An infinite maximum is the answer itself, and subtracting it would give NaN.
    shift = rows.each(lambda *row: where(functions.isfinite(top[row]), top[row], 0), "shift")
    total = rows.reduce(reductions.reduce_sum, lambda at: functions.exp(cast(a[at], work) - shift[rows.row(at)]), "sum")
    return rows.each(lambda *row: cast(functions.log(total[row]) + shift[row], result))


def var(a: Tensor, axis: Axes = None, dtype: object = None, *, ddof: float = 0, keepdims: bool = False) -> Tensor:
    """The variance: the sum of squared deviations from the mean, divided by the number of elements minus `ddof`."""
    return _variance(Rows("var", a, axis, keepdims), a, dtype, ddof, lambda variance: variance)


def std(a: Tensor, axis: Axes = None, dtype: object = None, *, ddof: float = 0, keepdims: bool = False) -> Tensor:
    """The square root of `var`."""
    return _variance(Rows("std", a, axis, keepdims), a, dtype, ddof, functions.sqrt)


def _variance(rows: Rows, a: Tensor, dtype: object, ddof: float, finish: Callable[[Value], Value]) -> Tensor:
    work, result = _statistic_types(rows, a, dtype)
    _, squares = rows.moments(a, work)
    freedom = functions.maximum(rows.length(squares.buffer.dtype) - ddof, 0)
    return rows.each(lambda *row: cast(finish(squares[row] / freedom), result))
