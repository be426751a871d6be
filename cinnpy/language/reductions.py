"""Reduction axes, and the reductions over them."""

from __future__ import annotations

from collections.abc import Sequence

from cinnpy.ir import expr
from cinnpy.ir.errors import DefinitionError
from cinnpy.ir.expr import Reduce
from cinnpy.ir.expr.dtypes import BOOL, INT64, UINT64, DType, as_dtype
from cinnpy.ir.expr.operators import cast
from cinnpy.language.tensor import as_index, name_or
from cinnpy.language.value import Operand, Value, as_node, checked_name


class ReduceAxis(Value):
    node: expr.Var

    def __init__(self, extent: expr.Expr, name: str) -> None:
        super().__init__(expr.Var(name))
        self.extent = extent


Axes = Value | Sequence[Value]


def reduce_axis(extent: Operand, name: str | None = None) -> Value:
    """A reduction index, which runs over `0 <= r < extent`.

    If it is made inside the function of a `compute`, its extent may depend on the indices or on loaded integers. A
    negative extent gives an empty reduction.
    """
    return ReduceAxis(as_index(extent, "The extent of a reduction axis"), name_or(name, "r"))


def total_type(dtype: DType, asked: object) -> DType:
    """The type of a sum or product of `dtype` values."""
    if asked is not None:
        return as_dtype(asked)
    return dtype if dtype.is_float else UINT64 if dtype.kind == "u" else INT64


def checked_axes(caller: str, axes: Axes) -> tuple[tuple[expr.Var, ...], tuple[expr.Expr, ...]]:
    """The variables and the extents of reduction axes."""
    given = list(axes) if isinstance(axes, Sequence) else [axes]
    over = [axis for axis in given if isinstance(axis, ReduceAxis)]
    if len(over) != len(given):
        raise DefinitionError(f"{caller} runs over axes made by cn.reduce_axis(extent), not over {axes!r}.")
    variables = tuple(axis.node for axis in over)
    for position, axis in enumerate(over):
        if axis.node in variables[:position]:
            raise DefinitionError(f"{caller} was given the axis {axis} twice.")
        if not axis.extent.free.isdisjoint(variables[position:]):
            raise DefinitionError(f"The extent of {axis} depends on an axis listed after it. List that one first.")
    return variables, tuple(axis.extent for axis in over)


def _reduce(kind: str, operand: Operand, axes: Axes, name: str | None, dtype: object = None) -> Value:
    variables, extents = checked_axes(f"reduce_{kind}", axes)
    value = as_node(operand)
    result = value.dtype
    if kind in ("sum", "prod"):
        result = total_type(value.dtype, dtype)
        if result is BOOL:
            kind = "any" if kind == "sum" else "all"
    if kind in ("any", "all"):
        value, result = cast(value, BOOL), BOOL
    result = INT64 if kind.startswith("arg") else result
    return Value(Reduce(kind, (value,), variables, extents, result, None if name is None else checked_name(name)))


def reduce_sum(expr: Operand, axes: Axes, name: str | None = None, dtype: object = None) -> Value:
    """The sum over one axis or a list. `dtype` is the type of the accumulator and of the result."""
    return _reduce("sum", expr, axes, name, dtype)


def reduce_prod(expr: Operand, axes: Axes, name: str | None = None, dtype: object = None) -> Value:
    """The product over one axis or a list. `dtype` is the type of the accumulator and of the result."""
    return _reduce("prod", expr, axes, name, dtype)


def reduce_max(expr: Operand, axes: Axes, name: str | None = None) -> Value:
    """The greatest value, or NaN if any value is NaN."""
    return _reduce("max", expr, axes, name)


def reduce_min(expr: Operand, axes: Axes, name: str | None = None) -> Value:
    """The least value, or NaN if any value is NaN."""
    return _reduce("min", expr, axes, name)


def reduce_any(expr: Operand, axes: Axes, name: str | None = None) -> Value:
    """Whether any value is nonzero."""
    return _reduce("any", expr, axes, name)


def reduce_all(expr: Operand, axes: Axes, name: str | None = None) -> Value:
    """Whether every value is nonzero."""
    return _reduce("all", expr, axes, name)


def reduce_argmax(expr: Operand, axes: Axes, name: str | None = None) -> Value:
    """The position of the first NaN, else of the first maximum, counted over the axes in the order given."""
    return _reduce("argmax", expr, axes, name)


def reduce_argmin(expr: Operand, axes: Axes, name: str | None = None) -> Value:
    """The position of the first NaN, else of the first minimum, counted over the axes in the order given."""
    return _reduce("argmin", expr, axes, name)
