"""The ways to define a tensor from others."""

from __future__ import annotations

import ctypes
import inspect
from collections.abc import Callable, Sequence
from functools import partial
from operator import index as as_python_int
from typing import Any, overload

from cinnpy.ir.errors import DefinitionError
from cinnpy.ir.expr import Buffer, Expr, Load, Reduce, Var
from cinnpy.ir.expr.dtypes import BOOL, FLOAT32, as_dtype
from cinnpy.ir.expr.formula import Formula
from cinnpy.ir.expr.operators import cast
from cinnpy.ir.expr.reducers import Reducer
from cinnpy.ir.expr.walk import postorder
from cinnpy.ir.nodes.block import Axis, AxisKind, Block
from cinnpy.ir.nodes.stmt import Call, ExternFunction
from cinnpy.language.definition import BlockBuilder, Lifter, contributions, reducer_of, share_block
from cinnpy.language.reductions import ReduceAxis, reduce_sum
from cinnpy.language.tensor import Shape, Tensor, as_index, extents_of, name_or
from cinnpy.language.value import Operand, Value, as_node, common_type, converted, python_number, scalar_vars, unwrap


@overload
def compute(shape: Shape, fn: Callable[..., Operand], name: str | None = None) -> Tensor: ...
@overload
def compute(shape: Shape, fn: Callable[..., tuple[Operand, ...]], name: str | None = None) -> tuple[Tensor, ...]: ...
def compute(shape: Shape, fn: Callable[..., Any], name: str | None = None) -> Tensor | tuple[Tensor, ...]:
    """The tensor whose element at `(i, j, ...)` is `fn(i, j, ...)`.

    If `fn` returns a tuple, the result is a tuple of tensors. A reduction that they share is computed once.
    """
    name = name_or(name, "compute")
    axes = axes_for(fn, extents_of(shape, name)[0], name)
    result = returned(fn(*[Value(axis.var) for axis in axes]), name)
    bodies = [*map(as_node, result if isinstance(result, tuple) else [result])]
    lifter = Lifter(name, axes)
    lifter.check_variables(bodies)
    if isinstance(result, tuple):
        return tuple(lifter.outputs([f"{name}_{k}" for k in range(len(bodies))], shape, bodies))
    return lifter.outputs([name], shape, bodies)[0]


def compute_one(shape: Shape, fn: Callable[..., Operand], name: str | None = None) -> Tensor:
    """`compute`, for callers whose functions are untyped, which leaves the overloads undecided."""
    return compute(shape, fn, name)


def returned(result: Any, name: str) -> Any:
    if result is None or (isinstance(result, tuple) and not result):
        raise DefinitionError(f"The function of {name} returned {result}. Is a `return` missing?")
    return result


def axes_for(fn: Callable[..., object], extents: Sequence[Expr], name: str) -> list[Axis]:
    """One axis for each extent, named after the function's parameters."""
    if not callable(fn):
        raise DefinitionError(f"{name} needs a function of its indices, such as `lambda i: A[i] + 1`, not {fn!r}.")
    names = _axis_names(len(extents))
    try:
        signature = inspect.signature(fn)
    except ValueError:  # a built-in with no signature
        pass
    else:
        try:
            given = signature.bind(*names).arguments
        except TypeError:
            raise DefinitionError(
                f"The function of {name} must take one index for each axis, which is {len(extents)}, not {signature}."
            ) from None
        for position, (parameter, value) in enumerate(given.items()):
            if isinstance(value, str):
                names[position] = parameter
    return [Axis(Var(each), extent) for each, extent in zip(names, extents, strict=True)]


def _axis_names(rank: int) -> list[str]:
    return [f"i{position}" for position in range(rank)]


def checked_tensor(value: object, role: str) -> Tensor:
    if not isinstance(value, Tensor):
        raise DefinitionError(f"{role} must be a tensor, not {type(value).__name__}.")
    return value


def own_axes(tensor: Tensor) -> list[Axis]:
    return [Axis(Var(name), extent) for name, extent in zip(_axis_names(tensor.ndim), tensor.buffer.shape, strict=True)]


def scatter(base: Tensor, shape: Shape, fn: Callable[..., Any], name: str | None = None) -> Tensor:
    """A copy of `base` with scattered writes.

    At each point of `shape`, `fn` returns `(index tuple, value)`, and the value is stored at that index. If indices
    collide, the last write wins.
    """
    return _scatter(checked_tensor(base, "The base of a scatter"), shape, fn, name_or(name, "scatter"), adds=False)


def scatter_add(base: Tensor, shape: Shape, fn: Callable[..., Any], name: str | None = None) -> Tensor:
    """A copy of `base` with scattered additions.

    At each point of `shape`, `fn` returns `(index tuple, value)`, and the value is added at that index.
    """
    name = name_or(name, "scatter_add")
    dtype = checked_tensor(base, "The base of a scatter_add").buffer.dtype
    if dtype is BOOL:
        raise DefinitionError(f"{name} cannot add to {base.name}, which is bool. Count in an integer tensor.")
    if not dtype.is_half:
        return _scatter(base, shape, fn, name, adds=True)
    total = _scatter(base, shape, fn, f"{name}_total", adds=True)
    return compute_one(total.shape, lambda *point: total[point].astype(dtype), name)


def _scatter(base: Tensor, shape: Shape, fn: Callable[..., Any], name: str, adds: bool) -> Tensor:
    dtype = FLOAT32 if adds and base.buffer.dtype.is_half else base.buffer.dtype
    tensor = Tensor(name, base.shape, dtype)
    extents, requirements = extents_of(shape, name)
    axes = axes_for(fn, extents, name)
    roots = _scattered(fn(*[Value(axis.var) for axis in axes]), tensor)
    lifter = Lifter(name, axes)
    lifter.check_variables(roots)
    roots = lifter.lift(roots)

    stage = BlockBuilder(tensor, roots, extents)
    colliding: AxisKind = "reduce" if adds else "ordered"
    for axis in axes:
        stage.add_axis(Axis(axis.var, axis.extent, "spatial" if axis.var in roots[:-1] else colliding))
    place, value = stage.indexer.body([Load(tensor.buffer, tuple(roots[:-1])), roots[-1]])
    checker = stage.checker()
    indices, condition = checker.written(tensor.buffer, place.operands)
    formula = Formula.of(*indices, *checker.checked([value]), condition)
    stage.require(*requirements, *checker.requirements)

    whole = own_axes(tensor)
    point = tuple(axis.var for axis in whole)
    copied = Formula.of(*point, cast(Load(base.buffer, point), dtype))
    reducer = Reducer("sum", dtype) if adds else None
    tensor.blocks = (
        Block(f"{name}_base", "assign", tuple(whole), point, (tensor.buffer,), copied),
        Block(name, "scatter", tuple(stage.axes), stage.point, (tensor.buffer,), formula, reducer),
    )
    return tensor


def _scattered(result: object, tensor: Tensor) -> list[Expr]:
    """The indices, then the value, that a scatter's function returned."""
    if not (isinstance(result, tuple | list) and len(result) == 2):
        raise DefinitionError(f"The function of {tensor.name} must return (index tuple, value), as in ((rows[i],), 1).")
    indices = result[0] if isinstance(result[0], tuple | list) else (result[0],)
    if len(indices) != tensor.ndim:
        raise DefinitionError(f"{tensor.name} has {tensor.ndim} axes, but its function gave {len(indices)} indices.")
    value, dtype = unwrap(result[1]), tensor.buffer.dtype
    if common_type([value]).is_float and not dtype.is_float:
        raise DefinitionError(f"{tensor.name} is {dtype}, but its function gave a float. Convert it with cn.cast.")
    return [*[as_index(each, f"An index of {tensor.name}") for each in indices], converted(value, dtype)]


def scan(reducer: Callable[..., Any], tensors: Any, axis: int, reverse: bool = False, name: str | None = None) -> Any:
    """The running reduction of a tensor, or of a tuple of them, along `axis`. Each element includes itself.

    `reducer` is one that `cn.reducer` made, or a built-in one such as `cn.reduce_max`. With `reverse` the scan starts
    at the end, and the earlier operand of the combiner is the one nearer to the end.
    """
    is_tuple, name = isinstance(tensors, tuple | list), name_or(name, "scan")
    sources = [checked_tensor(each, f"What {name} runs over") for each in (tensors if is_tuple else [tensors])]
    if not sources or any(each.buffer.shape != sources[0].buffer.shape for each in sources):
        raise DefinitionError(f"{name} needs one or more tensors of one shape, not {tensors!r}.")
    axes, along = own_axes(sources[0]), checked_axis(axis, sources[0].ndim)
    running = ReduceAxis(axes[along].extent, axes[along].var.name)
    axes[along] = Axis(running.node, running.extent, "ordered", bool(reverse))
    point = tuple(each.var for each in axes)
    terms = tuple(Value(Load(each.buffer, point)) for each in sources)
    result = reducer(terms if is_tuple else terms[0], running) if callable(reducer) else None
    parts: list[Any] = [getattr(each, "node", None) for each in (result if isinstance(result, tuple) else [result])]
    if not isinstance(node := parts[0], Reduce) or any(isinstance(x, Reduce) for x in postorder(node.operands)):
        raise DefinitionError(f"{name} needs a reducer, such as cn.reduce_sum or one from cn.reducer, not {reducer!r}.")
    own, shape = reducer_of(node), sources[0].shape
    made = [Tensor(f"{name}_{k}" if parts[1:] else name, shape, x.dtype) for k, x in enumerate(parts)]
    formula = Formula.of(*point, *contributions(own, node.values, axes))
    share_block(made, Block(name, "scan", tuple(axes), point, tuple(x.buffer for x in made), formula, own))
    return tuple(made) if isinstance(result, tuple) else made[0]


def cumsum(tensor: Tensor, axis: int, name: str | None = None, dtype: object = None) -> Tensor:
    """The running sum along `axis`, in linear time. Its type is that of `reduce_sum`."""
    source = checked_tensor(tensor, "The first argument of cumsum")
    result: Tensor = scan(partial(reduce_sum, dtype=dtype), source, axis, name=name_or(name, "cumsum"))
    return result


def checked_axis(axis: Any, rank: int) -> int:
    """The position that `axis` names, counting from the end if it is negative."""
    axis = python_number(axis)
    if isinstance(axis, bool | Value) or not hasattr(axis, "__index__") or not -rank <= axis < rank:
        raise DefinitionError(f"axis={axis!r} does not name one of {rank} axes.")
    return as_python_int(axis) % rank


def extern(
    shape: Shape, dtype: object, inputs: Sequence[Tensor | Value], function: object, name: str | None = None
) -> Tensor:
    """A tensor that a C function fills: `void function(inputs..., output)`, given as a ctypes function pointer.

    Tensors are passed as pointers to dense, row-major memory. `inputs` may also hold sizes and scalar arguments, which
    are passed by value. The stage runs on the CPU, and cannot be scheduled.
    """
    tensor = Tensor(name_or(name, "extern"), shape, as_dtype(dtype))
    if not isinstance(function, ctypes._CFuncPtr) or not function:  # type: ignore[attr-defined]
        raise DefinitionError(f"{tensor.name} needs a ctypes function pointer that is not null, not {function!r}.")
    if not isinstance(inputs, Sequence):
        raise DefinitionError(f"The inputs of {tensor.name} must be a list.")
    passed = tuple(_extern_input(each, tensor.name) for each in inputs)
    declared = getattr(function, "argtypes", None)
    if declared is not None and len(declared) != len(passed) + 1:
        raise DefinitionError(
            f"The function of {tensor.name} takes {len(declared)} arguments, but would be given {len(passed) + 1}: "
            "each of the inputs, then the output."
        )
    call = Call(ExternFunction(tensor.name, function), passed, tensor.buffer)
    tensor.blocks = (Block(tensor.name, "extern", (), (), (tensor.buffer,), Formula.of(), call=call),)
    return tensor


def _extern_input(value: object, name: str) -> Buffer | Expr:
    if isinstance(value, Tensor):
        if value.buffer.strides is not None:
            return compute_one(value.shape, lambda *point: value[point], f"{value.name}_dense").buffer
        return value.buffer
    node = as_node(value)
    if node.has_load or node.dtype.is_half or not all(var in scalar_vars for var in node.free):
        raise DefinitionError(f"An input of {name} must be a tensor, or a size or scalar of no half type: `{node}`.")
    return node
