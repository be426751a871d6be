"""`grad` and `value_and_grad`: the gradient of a function of tensors."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cinnpy.autodiff.graph import gradients
from cinnpy.ir.errors import DefinitionError
from cinnpy.ir.support.containers import leaves, mapped
from cinnpy.jit import jit
from cinnpy.language.stages import compute_one
from cinnpy.language.tensor import Tensor
from cinnpy.language.traced_call import tracing
from cinnpy.language.value import Arithmetic, Value


def grad(fn: Callable[..., Any], argnums: int | Sequence[int] = 0) -> Callable[..., Any]:
    """The function that gives the gradient of `fn`, whose result is a scalar, with respect to the argument `argnums`.

    That may be a tensor, or a tuple, list or dict of them. With several `argnums` the result is a tuple. Called on
    arrays and not on tensors, the function is compiled as by `jit`.
    """
    return _differentiated(fn, argnums, "grad", lambda value, gradient: gradient)


def value_and_grad(fn: Callable[..., Any], argnums: int | Sequence[int] = 0) -> Callable[..., Any]:
    """Like `grad`, but the function gives the result of `fn` too: `(value, gradient)`."""
    return _differentiated(fn, argnums, "value_and_grad", lambda value, gradient: (value, gradient))


def _differentiated(
    fn: Callable[..., Any], argnums: int | Sequence[int], kind: str, pick: Callable[[Tensor, Any], Any]
) -> Callable[..., Any]:
    if not callable(fn):
        raise DefinitionError(f"{kind} takes a function of tensors, not {type(fn).__name__}.")
    numbers: list[Any] = list(argnums) if isinstance(argnums, list | tuple) else [argnums]
    if not numbers or any(isinstance(k, bool) or not isinstance(k, int | np.integer) for k in numbers):
        raise DefinitionError(f"argnums must be the position of an argument, or a tuple of them, not {argnums!r}.")
    name = getattr(fn, "__name__", "").strip("<>") or "the function"

    @functools.wraps(fn, updated=())
    def traced(*args: Any, **keywords: Any) -> Any:
        if any(not -len(args) <= k < len(args) for k in numbers):
            raise DefinitionError(f"argnums is {argnums}, but {name} was given {len(args)} positional arguments.")
        positions = [k % len(args) for k in numbers]
        own = {k: mapped(_variable, args[k], _parameter(fn, k)) for k in positions}
        value = _scalar(fn(*[own.get(k, arg) for k, arg in enumerate(args)], **keywords), name, kind)
        found = iter(gradients([value], leaves(own)))
        shaped = mapped(lambda _name, _leaf: next(found), own)
        return pick(
            value, tuple(shaped[k] for k in positions) if isinstance(argnums, list | tuple) else shaped[positions[0]]
        )

    compiled = jit(traced)

    @functools.wraps(fn, updated=())
    def either(*args: Any, **keywords: Any) -> Any:
        return (traced if tracing.get() and not any(map(_is_array, leaves((args, keywords)))) else compiled)(
            *args, **keywords
        )

    return either


def _is_array(leaf: object) -> bool:
    return hasattr(leaf, "__dlpack__") and not isinstance(leaf, Arithmetic)


def _parameter(fn: Callable[..., Any], position: int) -> str:
    try:
        parameters = [x for x in inspect.signature(fn).parameters.values() if x.kind <= x.POSITIONAL_OR_KEYWORD]
    except ValueError:  # a built-in with no signature
        parameters = []
    return parameters[position].name if position < len(parameters) else f"arg{position}"


def _variable(name: str, leaf: Any) -> Tensor:
    """A copy, so that only this use of a tensor is differentiated, even if the function has it in another way too."""
    if isinstance(leaf, Tensor):
        copy = compute_one(leaf.shape, lambda *point: leaf[point], name)
    elif isinstance(leaf, Value | int | float | np.generic):
        copy = compute_one((), lambda: leaf, name)
    else:
        raise DefinitionError(f"{name} is a {type(leaf).__name__}, so it has no gradient. Only floats have one.")
    if not copy.buffer.dtype.is_float:
        raise DefinitionError(f"{name} is {copy.dtype}, so it has no gradient. Only floats have one.")
    return copy


def _scalar(result: Any, name: str, kind: str) -> Tensor:
    tensor = compute_one((), lambda: result, "result") if isinstance(result, Value | float) else result
    if not isinstance(tensor, Tensor) or tensor.ndim or not tensor.buffer.dtype.is_float:
        what = repr(tensor) if isinstance(tensor, Tensor) else f"a {type(tensor).__name__}"
        raise DefinitionError(
            f"{kind} needs a floating-point scalar, but {name} returned {what}. Sum it, or use cn.gradients."
        )
    return tensor
