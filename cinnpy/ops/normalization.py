"""Operators that rescale each row by its own statistics."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from cinnpy.ir.expr.dtypes import DType
from cinnpy.language.functions import exp, log, rsqrt
from cinnpy.language.reductions import reduce_sum
from cinnpy.language.tensor import Shape, Tensor
from cinnpy.language.value import Value, cast
from cinnpy.ops.reductions import Rows
from cinnpy.ops.shapes import Definition, listed, picked

Term = Callable[[tuple[Value, ...]], Value]


def _minus_row_max(rows: Rows, tensor: Tensor) -> Term:
    """Each element minus its row's maximum, in at least float32."""
    work = rows.floating(tensor)
    top = rows.greatest(tensor, work)
    return lambda point: cast(tensor[point], work) - top[rows.row(point)]


def _softmax_rows(name: str, input: Tensor, dim: int, axis: int | None, dtype: object) -> tuple[Rows, Tensor]:
    op = Definition(name, input)
    along = op.integer(dim if axis is None else axis, "dim")
    rows = Rows(name, input, along if input.ndim or along not in (0, -1) else ())
    return rows, input if dtype is None else input.astype(dtype)


def softmax(input: Tensor, dim: int = -1, dtype: object = None, *, axis: int | None = None) -> Tensor:
    """`exp(x)` divided by its sum along `dim`, which may also be given as `axis`. `dtype` converts the input first."""
    rows, x = _softmax_rows("softmax", input, dim, axis, dtype)
    shifted = _minus_row_max(rows, x)
    weights = rows.stage(rows.shape, lambda *point: exp(shifted(point)), "exp")
    total = rows.reduce(reduce_sum, weights.__getitem__, "sum")
    scale = rows.each(lambda *row: 1 / total[row], "scale")
    return rows.stage(rows.shape, lambda *point: cast(weights[point] * scale[rows.row(point)], x.dtype))


def log_softmax(input: Tensor, dim: int = -1, dtype: object = None, *, axis: int | None = None) -> Tensor:
    """The logarithm of `softmax`, computed so that it stays accurate for tiny probabilities."""
    rows, x = _softmax_rows("log_softmax", input, dim, axis, dtype)
    shifted = _minus_row_max(rows, x)
    total = rows.reduce(reduce_sum, lambda point: exp(shifted(point)), "sum")
    offset = rows.each(lambda *row: log(total[row]), "log")
    return rows.stage(rows.shape, lambda *point: cast(shifted(point) - offset[rows.row(point)], x.dtype))


def layer_norm(
    input: Tensor, normalized_shape: Shape, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    """`(x - mean) / sqrt(var + eps) * weight + bias` over the last axes, whose shape is `normalized_shape`."""
    rows, work = _last_axes("layer_norm", input, normalized_shape, weight=weight, bias=bias)
    centre, squares = rows.moments(input, work)
    return _normalized(rows, input, lambda at: cast(input[at], work) - centre[rows.row(at)], squares, weight, bias, eps)


def rms_norm(input: Tensor, normalized_shape: Shape, weight: Tensor | None = None, eps: float | None = None) -> Tensor:
    """`x / sqrt(mean(x * x) + eps) * weight` over the last axes.

    `eps` defaults to the machine epsilon of the type that it is computed in.
    """
    rows, work = _last_axes("rms_norm", input, normalized_shape, weight=weight)
    eps = float(np.finfo(work.numpy).eps) if eps is None else eps

    def term(point: tuple[Value, ...]) -> Value:
        element: Value = input[point]
        return cast(element, work)

    return _normalized(rows, input, term, rows.squares(term), weight, None, eps)


def _last_axes(name: str, input: Tensor, normalized_shape: Shape, **parameters: Tensor | None) -> tuple[Rows, DType]:
    op, rank = Definition(name, input), len(listed(normalized_shape))
    problem = f"normalized_shape is {normalized_shape}, which is not how the shape {input.shape} ends"
    if not 0 < rank <= input.ndim:
        raise op.error(problem)
    rows = Rows(name, input, range(-rank, 0))
    for extent, given in zip(rows.shape[-rank:], rows.sizes(normalized_shape, "normalized_shape"), strict=True):
        rows.same(extent, given, problem)
    for role, parameter in parameters.items():
        if parameter is not None:
            rows.match(parameter, rows.shape[-rank:], role)
    return rows, rows.floating(input)


def _normalized(
    rows: Rows, input: Tensor, term: Term, squares: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
) -> Tensor:
    length, work = rows.length(squares.buffer.dtype), rows.floating(input)
    scale = rows.each(lambda *row: cast(rsqrt(squares[row] / length + eps), work), "scale")

    def element(*point: Value) -> Any:
        value = term(point) * scale[rows.row(point)]
        value = value if weight is None else value * weight[picked(point, rows.along)]
        return cast(value if bias is None else value + bias[picked(point, rows.along)], input.dtype)

    return rows.stage(rows.shape, element)
