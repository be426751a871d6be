"""Functions of elements, applied to whole tensors."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable
from typing import Any

from cinnpy.ir.errors import DefinitionError
from cinnpy.ir.expr.dtypes import FLOAT32, promote
from cinnpy.ir.expr.walk import free_vars
from cinnpy.language import functions
from cinnpy.language.random import rand
from cinnpy.language.steps import steps_in
from cinnpy.language.tensor import Tensor
from cinnpy.language.value import (
    Arithmetic,
    Operand,
    Value,
    as_node,
    cast,
    elementwise,
    python_number,
    scalar_vars,
    where,
    whole_tensor_error,
)
from cinnpy.ops.shapes import Definition, broadcast_indices, flat_index


def apply(name: str, function: Callable[..., Operand], *args: Any, **keywords: Any) -> Tensor:
    """`function` at each element of the tensors among its arguments, which are broadcast together."""
    given = [*args, *keywords.values()]
    for each in given:
        if isinstance(each, Arithmetic) and not isinstance(each, Tensor | Value):
            each._operate(name, args)  # an `_Incomparable`: this raises its deferred error
    tensors = [each for each in given if isinstance(each, Tensor)]
    nodes = [each.node for each in given if isinstance(each, Value)]
    if not all(var in scalar_vars for var in free_vars(nodes) - {step.var for step in steps_in(nodes)}):
        raise whole_tensor_error(tensors[0])  # it is inside the function of a `compute`
    op = Definition(name)
    shape = op.broadcast([tensor.buffer.shape for tensor in tensors])

    def element(*point: Value) -> Operand:
        def of(value: Any) -> Any:
            return value[broadcast_indices(value.buffer.shape, shape, point)] if isinstance(value, Tensor) else value

        return function(*map(of, args), **{key: of(value) for key, value in keywords.items()})

    return op.stage(shape, element)


@elementwise
def gelu(input: Operand, approximate: str = "none") -> Value:
    """`x` times the standard normal CDF of `x`, or with "tanh" the usual approximation."""
    if approximate not in ("none", "tanh"):
        raise DefinitionError(f'gelu: approximate must be "none" or "tanh", not {approximate!r}.')
    dtype = as_node(input).dtype
    x = cast(input, promote(dtype, FLOAT32))
    if approximate == "tanh":
        gate = functions.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * (x * x * x)))
    else:
        gate = functions.erf(x * math.sqrt(0.5))
    return cast(0.5 * x * (1 + gate), dtype if dtype.is_float else FLOAT32)


def dropout(input: Tensor, p: float = 0.5, training: bool = True, *, seed: Any = None) -> Tensor:
    """Zeroes each element with probability `p`, and divides the rest by `1 - p`.

    The element at row-major position `k` is kept if `rand(seed, k) >= p`, so one seed always gives one mask.
    """
    op = Definition("dropout", input)
    drop = dropping(p, seed, training)
    if drop is None:
        return input
    shape, work = input.buffer.shape, op.floating(input)
    return op.stage(shape, lambda *at: cast(drop(cast(input[at], work), flat_index(at, shape)), input.dtype))


def dropping(p: float, seed: Any, training: bool = True) -> Callable[[Value, Value], Value] | None:
    """`dropout` as a function of one value and its row-major position, or None if it drops nothing."""
    op, given = Definition("dropout"), python_number(p)
    if not isinstance(given, numbers.Real) or not 0 <= (p := float(given)) <= 1:
        raise op.error(f"p must be a Python number from 0 to 1, not {given!r}")
    if not training or p == 0:
        return None
    if seed is None:
        raise op.error("a kernel keeps no random state, so give seed=, an integer that is new at each step")
    key, factor = seed[()] if isinstance(seed, Tensor) else seed, 1 / (1 - p) if p < 1 else 0
    return lambda value, position: value * where(rand(key, position) >= p, cast(factor, value.dtype), 0)
