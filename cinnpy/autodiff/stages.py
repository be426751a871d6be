"""Makes the stages of a backward pass directly as blocks. Their loads are in range because the forward ones are."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from cinnpy.ir.arith.ranges import Ranges
from cinnpy.ir.expr import Buffer, Expr, Load, Var, index
from cinnpy.ir.expr.dtypes import DType
from cinnpy.ir.expr.operators import cast
from cinnpy.ir.expr.reducers import Reducer
from cinnpy.ir.expr.walk import loads
from cinnpy.ir.nodes.block import Axis, Block, block_of, point_of
from cinnpy.language.definition import accumulator_type, contributions
from cinnpy.language.steps import steps_in
from cinnpy.language.tensor import Tensor, sizes_in
from cinnpy.language.value import Value, scalar_vars


def axes_over(buffer: Buffer) -> list[Axis]:
    """New axes for the elements of a buffer, named as those of its definition are."""
    own = [x for x in buffer.tensor.blocks if buffer in x.buffers and x.has_known_writes]
    names = [axis.var.name for axis in own[0].stored_axes] if own else [f"i{k}" for k in range(len(buffer.shape))]
    return [Axis(Var(name), extent) for name, extent in zip(names, buffer.shape, strict=True)]


def is_size(extent: Expr) -> bool:
    """Whether a tensor can have that extent, which then depends on no index and no data."""
    return not extent.has_load and all(var in scalar_vars for var in extent.free)


def ranges_over(axes: Sequence[Axis], used: Sequence[Expr] = ()) -> Ranges:
    """What is known inside the axes, in a stage that evaluates `used`."""
    steps = steps_in([*used, *[axis.extent for axis in axes]])
    shapes = [extent for load in loads(used) for extent in load.buffer.shape]
    ranges = Ranges(sizes_in([*shapes, *[x.extent for x in (*steps, *axes) if x.kind == "spatial"]]))
    for axis in (*steps, *axes):
        ranges = ranges.within(axis.var, axis.extent)
    return ranges


def as_spatial(axis: Axis) -> Axis:
    """Unlike a tensor's extent, that of a reduction may be negative."""
    is_safe = axis.kind != "reduce" or isinstance(axis.extent, Var) or Ranges().proves(axis.extent)
    return Axis(axis.var, axis.extent if is_safe else index.maximum(axis.extent, 0))


def declared(name: str, axes: Sequence[Axis], dtype: DType) -> Tensor:
    return Tensor(name, [Value(axis.extent) for axis in axes], dtype)


def define(tensor: Tensor, axes: Sequence[Axis], value: Expr, summed: Sequence[Axis] = (), kind: str = "sum") -> Load:
    """Defines the tensor as `value`, reduced over `summed`. Returns its element."""
    point, dtype = point_of(axes), tensor.buffer.dtype
    if summed:
        every = [*axes, *[Axis(axis.var, axis.extent, "reduce") for axis in summed]]
        reducer = Reducer(kind, accumulator_type(dtype))
        block = block_of([tensor.buffer], "reduce", every, [*point, *contributions(reducer, [value], every)], reducer)
    else:
        block = block_of([tensor.buffer], "assign", axes, [*point, cast(value, dtype)])
    tensor.blocks = (block,)
    return Load(tensor.buffer, point)


def stage(name: str, axes: Sequence[Axis], value: Expr, summed: Sequence[Axis] = (), kind: str = "sum") -> Load:
    return define(declared(name, axes, value.dtype), axes, value, summed, kind)


def define_scatter(
    tensor: Tensor, fill: Block, axes: Sequence[Axis], place: Sequence[Expr], value: Expr, condition: Expr, adds: bool
) -> None:
    """Defines the tensor as what `fill` stores, with `value` then added or assigned at `place`."""
    kinds = [
        as_spatial(x)
        if x.var in place and is_size(x.extent)
        else Axis(x.var, x.extent, "reduce" if adds else "ordered")
        for x in axes
    ]
    reducer = Reducer("sum", value.dtype) if adds else None
    update = block_of([tensor.buffer], "scatter", kinds, [*place, value, condition], reducer)
    tensor.blocks = (replace(fill, name=f"{tensor.name}_base"), update)


def tensor_of(buffer: Buffer) -> Tensor:
    """The buffer's own tensor, or a copy if it is a stage inside a cycle and so has none."""
    if buffer.tensor.buffer is buffer:
        own: Tensor = buffer.tensor
        return own
    axes = axes_over(buffer)
    define(copy := declared(f"{buffer.name}_all", axes, buffer.dtype), axes, Load(buffer, point_of(axes)))
    return copy
