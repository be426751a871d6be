"""What the operators share: checks on their arguments, and arithmetic on extents that may be symbolic."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np

from cinnpy.ir.errors import DefinitionError
from cinnpy.ir.expr import FALSE, ONE, TRUE, ZERO, Const, Expr, index
from cinnpy.ir.expr.dtypes import FLOAT32, DType, promote
from cinnpy.ir.expr.operators import all_of
from cinnpy.ir.nodes.signature import Requirement
from cinnpy.language.indexing import Indexer
from cinnpy.language.reductions import reduce_axis
from cinnpy.language.stages import checked_axis, compute
from cinnpy.language.tensor import Tensor, as_index, for_shape, sizes_in
from cinnpy.language.value import Operand, Value, cast, common_type, python_number, scalar_vars

Extents: TypeAlias = tuple[Expr, ...]
Size: TypeAlias = int | Value
Axes: TypeAlias = int | Sequence[int] | None


class Definition:
    """One call of an operator. It collects the requirements on the sizes, and makes the stages."""

    def __init__(self, name: str, *tensors: object) -> None:
        self.name = name
        self._requirements: list[Requirement] = []
        for tensor in tensors:
            self.tensor(tensor)

    def tensor(self, value: object) -> Tensor:
        if not isinstance(value, Tensor):
            hint = " Pass an array as an argument of a cn.jit function, or through a placeholder."
            raise self.error(f"expected a tensor, not {type(value).__name__}.{hint * hasattr(value, '__dlpack__')}")
        return value

    def error(self, problem: str) -> DefinitionError:
        return DefinitionError(f"{self.name}: {problem.removesuffix('.')}.")

    def require(self, condition: Expr, problem: str) -> None:
        """Raises now if `condition` is false. If it depends on the sizes, it is checked at each kernel call."""
        if condition is FALSE:
            raise self.error(problem)
        if condition is not TRUE:
            self._requirements.append(Requirement(condition, f"{self.name}: {problem}"))

    def same(self, a: Expr, b: Expr, problem: str) -> Expr:
        """Requires two extents to be equal, and returns one of them, preferring a constant."""
        self.require(all_of([index.less_equal(a, b), index.less_equal(b, a)]), problem)
        return a if b.free else b

    def broadcast(self, shapes: Sequence[Extents]) -> Extents:
        """The broadcast of `shapes`. Only a constant extent of 1 is broadcast, never a symbolic one."""
        result: list[Expr] = [ONE] * max(map(len, shapes))
        for shape in shapes:
            for axis, extent in enumerate(shape, len(result) - len(shape)):
                if result[axis] is ONE:
                    result[axis] = extent
                elif extent is not ONE and extent is not result[axis]:
                    problem = f"the shapes {' and '.join(map(str, shapes))} do not broadcast"
                    result[axis] = self.same(result[axis], extent, problem)
        return tuple(result)

    def fit(self, shape: Extents, wanted: Extents, role: str) -> None:
        """Requires that `shape` broadcasts to `wanted`."""
        problem = f"{role} has shape {shape}, which does not broadcast to {wanted}"
        self.require(TRUE if len(shape) <= len(wanted) else FALSE, problem)
        for extent, due in zip(shape[::-1], wanted[::-1], strict=False):
            if extent is not ONE:
                self.same(extent, due, problem)

    def match(self, tensor: object, wanted: Extents, role: str) -> None:
        """Requires that `tensor` has exactly the shape `wanted`."""
        shape = self.tensor(tensor).buffer.shape
        problem = f"{role} must have shape {wanted}, not {shape}"
        self.require(TRUE if len(shape) == len(wanted) else FALSE, problem)
        for extent, due in zip(shape, wanted, strict=True):
            self.same(extent, due, problem)

    def integer(self, value: Any, role: str, least: int | None = None) -> int:
        value = python_number(value)
        if isinstance(value, bool | Value) or not hasattr(value, "__index__") or np.ndim(value):
            raise self.error(f"{role} must be a Python int, not {value!r}")
        if least is not None and value < least:
            raise self.error(f"{role} must be at least {least}, not {value}")
        return operator.index(value)

    def size(self, value: object, role: str) -> Expr:
        """An int, or an expression of sizes, as index arithmetic. It may be negative."""
        value = for_shape(value)
        if not isinstance(value, Value) and abs(self.integer(value, role)) >= index.SIZE_LIMIT:
            raise self.error(f"{role} must be under 2**40 in magnitude, not {value}")
        return self.position(value, role)

    def position(self, value: object, role: str) -> Expr:
        """Like `size`, but an int past the size limit is clamped rather than rejected."""
        if not isinstance(value, Value):
            return index.of(max(-index.SIZE_LIMIT, min(self.integer(value, role), index.SIZE_LIMIT)))
        node = as_index(value, f"{self.name}: {role}")
        if node.has_load or not all(var in scalar_vars for var in node.free):
            raise self.error(f"{role} may depend on Vars only, not on indices or data: `{node}`")
        indexer = Indexer(sizes_in([node]))
        converted = indexer.index(node)
        self._requirements += indexer.requirements
        return converted

    def sizes(self, shape: object, role: str) -> Extents:
        return tuple(self.size(each, role) for each in listed(shape))

    def axes(self, axis: Axes, rank: int) -> list[int]:
        """The positions that `axis` names. None names them all."""
        found = list(range(rank)) if axis is None else [checked_axis(each, rank) for each in listed(axis)]
        if len(set(found)) < len(found):
            raise self.error(f"{axis} names an axis twice")
        return found

    def floating(self, tensor: Tensor) -> DType:
        """Requires a floating-point tensor, and returns the type to compute in: at least float32."""
        if not tensor.buffer.dtype.is_float:
            raise self.error(f"{tensor.name} is {tensor.dtype}, not a floating-point type. Convert it with astype")
        return promote(tensor.buffer.dtype, FLOAT32)

    def stage(self, shape: Iterable[Expr], fn: Callable[..., Operand], part: str = "") -> Tensor:
        return self._checked(compute([*map(Value, shape)], fn, f"{self.name}_{part}" if part else self.name))

    def stages(self, shape: Iterable[Expr], fn: Callable[..., tuple[Operand, ...]], part: str) -> tuple[Tensor, ...]:
        """A stage for each of the values that `fn` returns."""
        return tuple(map(self._checked, compute([*map(Value, shape)], fn, f"{self.name}_{part}")))

    def _checked(self, tensor: Tensor) -> Tensor:
        # The operator's requirements go first: their messages are clearer than those of the bounds checks.
        tensor.requirements = (*self._requirements, *tensor.requirements)
        return tensor


def listed(value: object) -> list[Any]:
    return list(value) if isinstance(value, list | tuple | range) else [value]


def picked(values: Sequence[Any], axes: Iterable[int]) -> tuple[Any, ...]:
    return tuple(values[axis] for axis in axes)


def broadcast_indices(shape: Extents, to: Extents, point: Sequence[Size]) -> tuple[Size, ...]:
    """The indices into a tensor of `shape` for the element `point` of its broadcast to the shape `to`."""
    pairs = zip(shape, to[len(to) - len(shape) :], point[len(to) - len(shape) :], strict=True)
    return tuple(0 if extent is ONE and due is not ONE else at for extent, due, at in pairs)


def running_over(extents: Iterable[Expr]) -> list[Value]:
    return [reduce_axis(Value(extent), f"r{position}") for position, extent in enumerate(extents)]


def count(extents: Iterable[Expr], dtype: DType) -> Value:
    return cast(Value(index.product(extents)), dtype)


def clamped(position: Value, extent: Expr) -> Value:
    """A position that is in range already, in a form that shows it, so that a load there needs no check."""
    return Value(index.maximum(index.minimum(position.node, extent - 1), 0))


def flat_index(point: Sequence[Value], shape: Extents) -> Value:
    flat: Expr = ZERO
    for at, extent in zip(point, shape, strict=True):
        flat = flat * extent + at.node
    return Value(flat)


def promoted(tensors: Iterable[Tensor]) -> DType:
    return common_type([Const(0, tensor.buffer.dtype) for tensor in tensors])
