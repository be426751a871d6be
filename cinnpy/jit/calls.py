"""Tracing: runs a jit function with placeholders substituted for its array arguments."""

from __future__ import annotations

import contextlib
import contextvars
import inspect
import math
from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from cinnpy.ir import expr
from cinnpy.ir.errors import DefinitionError
from cinnpy.ir.nodes.module import Module
from cinnpy.ir.support.containers import children, leaves, mapped
from cinnpy.jit.arguments import Array, Scalar, bits_of, describe, structure
from cinnpy.language.lowering import lower
from cinnpy.language.stages import compute
from cinnpy.language.tensor import Tensor, fix_strides, placeholder
from cinnpy.language.traced_call import TracedCall, tracing
from cinnpy.language.value import PythonFloat, Value, Var

Place = tuple[int, int]  # (leaf, axis)


@dataclass(frozen=True, eq=False)
class Traced:
    params: dict[int, Tensor | Var]  # the placeholder or Var for each leaf passed to the kernel, by leaf position
    outputs: list[Tensor]
    form: Any  # the structure that the function returned, with each tensor replaced by its index in `outputs`
    specialised: frozenset[int]  # leaf positions of the NumPy scalars whose concrete values the function used


class Call:
    """A function and the arguments of one call. A leaf is an argument, or an item inside one that is a container."""

    def __init__(
        self, function: Callable[..., Any], args: tuple[Any, ...], keywords: dict[str, Any], in_place: bool = False
    ) -> None:
        """With `in_place`, the kernel is for these arguments' layouts alone."""
        self.function, self._args, self._keywords = function, args, keywords
        self.name = getattr(function, "__name__", "").strip("<>") or "function"
        self.leaves = leaves((args, keywords))
        self.is_flat = all(children(value) is None for value in (*args, *keywords.values()))
        self.kinds: list[Hashable] = []
        self.with_leaves(lambda name, leaf: self.kinds.append(describe(name, leaf)))
        if not in_place or any(isinstance(kind, Array) and kind.on_gpu for kind in self.kinds):
            self.kinds = [replace(x, layout=None) if isinstance(x, Array) else x for x in self.kinds]
        self.arrays = {k: kind for k, kind in enumerate(self.kinds) if isinstance(kind, Array)}
        self.target = "cuda" if any(array.on_gpu for array in self.arrays.values()) else "cpu"
        self.floats = frozenset(k for k, kind in enumerate(self.kinds) if kind == Scalar(None))
        self.extents = {(k, axis): size for k, array in self.arrays.items() for axis, size in enumerate(array.shape)}
        self.elements = sum(math.prod(array.shape) for array in self.arrays.values())

    def with_leaves(self, fn: Callable[[str, Any], Any]) -> tuple[list[Any], dict[str, Any]]:
        """The positional and the keyword arguments, with `fn(name, leaf)` in place of each leaf."""
        names = [f"arg{position}" for position in range(len(self._args))]
        with contextlib.suppress(ValueError):  # a built-in with no signature
            parameters = inspect.signature(self.function).parameters.values()
            known = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
            names[: len(known)] = known
        args = [mapped(fn, arg, name) for arg, name in zip(self._args, names, strict=False)]
        return args, {name: mapped(fn, arg, name) for name, arg in self._keywords.items()}

    def family(self, fixed: Collection[int]) -> Hashable:
        """The cache key of the kernel family: everything that the kernel depends on, except array extents."""
        kinds = [(x.dtype, len(x.shape), x.on_gpu, x.layout) if isinstance(x, Array) else x for x in self.kinds]
        values = [(k, bits_of(self.leaves[k])) for k in sorted(fixed)]
        return structure((self._args, self._keywords), lambda leaf: None), tuple(kinds), tuple(values)

    def trace(self, fixed: Collection[int], symbols: Mapping[Place, Var]) -> Traced:
        """Traces the function. The floats at `fixed` stay constants, and the extents in `symbols` become symbolic."""
        params: dict[int, Tensor | Var] = {}
        sizes = {symbol.node: self.extents[place] for place, symbol in symbols.items()}
        kinds, call = enumerate(self.kinds), TracedCall(sizes=sizes)

        def stand_in(name: str, leaf: Any) -> Any:
            k, kind = next(kinds)
            if isinstance(kind, Array):
                shape = [symbols.get((k, axis), size) for axis, size in enumerate(kind.shape)]
                params[k] = leaf = placeholder(shape, kind.dtype, name, strided=kind.layout is not None)
                if kind.layout is not None:
                    fix_strides(leaf, kind.layout.known_strides(leaf.buffer.shape, leaf.buffer.strides or ()))
            elif isinstance(kind, Scalar) and kind.dtype:
                params[k] = var = Var(name, kind.dtype)
                call.scalars[var.node] = leaf.item()
                return var
            elif isinstance(kind, Scalar) and k not in fixed:
                params[k] = var = Var(name, "float64")
                return PythonFloat(var.node)
            return leaf

        args, keywords = self.with_leaves(stand_in)
        returned = context_of(call).run(self.function, *args, **keywords)
        outputs: list[Tensor] = []

        def record(_: str, value: object) -> int:
            outputs.append(self._output(value, outputs))
            return len(outputs) - 1

        form = mapped(record, returned)
        specialised = [k for k, param in params.items() if isinstance(param, Var) and param.node in call.specialised]
        return Traced(params, outputs, form, frozenset(specialised))

    def _output(self, value: object, earlier: list[Tensor]) -> Tensor:
        if isinstance(value, Value | int | float | np.generic):
            return compute((), lambda: value, "result")
        if not isinstance(value, Tensor):
            raise DefinitionError(
                f"{self.name} must return tensors, alone or in tuples, lists and dicts, not {type(value).__name__}."
            )
        is_new = value.blocks and not any(value is each for each in earlier)
        return value if is_new else compute(value.shape, lambda *point: value[point], f"{value.name}_copy")

    def stride_hints(self, traced: Traced) -> dict[expr.Var, int]:
        """The strides that the kernel takes at run time, as they are in this call."""
        views = [(x, self.arrays[k]) for k, x in traced.params.items() if isinstance(x, Tensor) and x.buffer.strides]
        return {
            var: step for x, array in views for var, step in zip(x.buffer.strides or (), array.strides, strict=True)
        }

    def lower(self, traced: Traced) -> Module:
        # Clear the tracing state: another function that is being traced may have called this one on real arrays.
        return context_of(None).run(lower, self.name, [*traced.params.values(), *traced.outputs], self.target)


def context_of(call: TracedCall | None) -> contextvars.Context:
    """A copy of the current context with `tracing` set. With a copy, an interrupt leaves nothing to reset."""
    context = contextvars.copy_context()
    context.run(tracing.set, call)
    return context
