"""`jit(numpy=True)`: the calls of a function that has NumPy's meaning, and may change its arguments."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from cinnpy.ir import expr
from cinnpy.ir.errors import ArgumentError, DefinitionError
from cinnpy.ir.expr import Buffer, index
from cinnpy.ir.expr.dtypes import FLOAT64
from cinnpy.ir.nodes.module import Module
from cinnpy.ir.support.caching import cached_property
from cinnpy.ir.support.containers import leaves, mapped
from cinnpy.jit import arguments
from cinnpy.jit.calls import Call, context_of
from cinnpy.language.tensor import Tensor, fix_strides, placeholder
from cinnpy.language.traced_call import TracedCall
from cinnpy.numpy.arrays import Scalar, whole
from cinnpy.numpy.namespace import adopted
from cinnpy.numpy.tracing import Choice, Raised, Result, module_of, traced, view_of


class NumpyCall:
    """One trace of a function, for the shapes, types and strides of a call's arrays."""

    def __init__(self, call: Call) -> None:
        self._call, self._state = call, TracedCall()
        self._params: dict[int, Buffer | expr.Var] = {}
        self._stand_ins: dict[int, Any] = {}
        kinds = enumerate(call.kinds)
        call.with_leaves(lambda name, leaf: self._declare(name, leaf, *next(kinds)))
        given = [x for x in self._params.values() if isinstance(x, Buffer)]
        self._trace = context_of(self._state).run(traced, call.function, self._arguments, given)
        self.specialised = frozenset(k for k, x in self._params.items() if x in self._state.specialised)

    def _declare(self, name: str, leaf: Any, position: int, kind: object) -> None:
        if isinstance(kind, arguments.Array):
            if type(leaf) not in (np.ndarray, np.memmap):
                raise ArgumentError(f"{name} is a {type(leaf).__name__}, but numpy=True takes NumPy's plain arrays.")
            self._params[position] = buffer = Buffer(name, tuple(map(index.of, kind.shape)), kind.dtype)
            self._stand_ins[position] = whole(buffer).but(layout=tuple(x // leaf.itemsize for x in leaf.strides))
        elif isinstance(kind, arguments.Scalar):
            self._params[position] = var = expr.Var(name, kind.dtype or FLOAT64)
            self._state.scalars[var] = leaf.item() if kind.dtype else leaf
            self._stand_ins[position] = Scalar(var, is_weak=kind.dtype is None)

    def _arguments(self) -> tuple[Any, Any]:
        positions = itertools.count()

        def stand_in(_: str, leaf: Any) -> Any:
            if (position := next(positions)) in self._stand_ins:
                return self._stand_ins[position]
            return leaf if isinstance(leaf, type) else adopted(leaf)

        return self._call.with_leaves(stand_in)

    @property
    def constants(self) -> list[Any]:
        return list(self._trace.constants.values())

    @property
    def inputs(self) -> list[Any]:
        """What the module takes for this call."""
        return [*[self._call.leaves[k] for k in self._params], *self.constants]

    @cached_property
    def _placeholders(self) -> dict[int, Tensor]:
        """An array that is only read is read in place, whatever its strides."""
        found = {}
        for k, kind in self._call.arrays.items():
            layout = None if self._params[k] in self._trace.changed else kind.layout
            found[k] = tensor = placeholder(kind.shape, kind.dtype, self._params[k].name, strided=layout is not None)
            if layout is not None:
                fix_strides(tensor, layout.known_strides(tensor.buffer.shape, tensor.buffer.strides or ()))
        return found

    @property
    def stride_hints(self) -> dict[expr.Var, int]:
        pairs = [
            zip(x.buffer.strides or (), self._call.arrays[k].strides, strict=False)
            for k, x in self._placeholders.items()
        ]
        return dict(itertools.chain(*pairs))

    @cached_property
    def module(self) -> Module:
        if not self.has_effects:
            raise DefinitionError(f"{self._call.name} changes no array and computes none, so it has no module.")
        return module_of(
            self._call.name, self._trace, [(x, self._placeholders.get(k)) for k, x in self._params.items()]
        )

    @property
    def has_effects(self) -> bool:
        return bool(self._trace.changed or self._trace.outputs)

    def runner(self, kernel: Callable[..., Any] | None) -> Callable[..., Any]:
        """Calls the kernel with a call's argument values, and gives what the function returns."""
        trace, constants, positions = self._trace, self.constants, list(self._params)
        arrays = {x: k for k, x in self._params.items() if isinstance(x, Buffer)}
        written, names = [x for x in arrays if x in trace.changed], {k: x.name for x, k in arrays.items()}
        pairs = {tuple(sorted((arrays[x], k))) for x in written for k in arrays.values() if k != arrays[x]}
        outputs, is_flat = [*written, *trace.outputs], self._call.is_flat

        def run(*values: Any) -> Any:
            flat = values if is_flat else leaves(values)
            for a, b in pairs:
                if np.may_share_memory(flat[a], flat[b]) and np.shares_memory(flat[a], flat[b]):
                    raise ArgumentError(
                        f"{names[a]} and {names[b]} share memory, and the function changes one of them. Pass a copy, "
                        "or pass their base and slice it in the function."
                    )
            found: Any = kernel(*[flat[k] for k in positions], *constants) if kernel else ()
            bases = dict(zip(outputs, found if len(outputs) != 1 else [found], strict=True))

            def result(_: str, leaf: Any) -> Any:
                if isinstance(leaf, Raised):
                    raise leaf.error.with_traceback(None)
                if not isinstance(leaf, Result):
                    return leaf
                base = flat[arrays[leaf.buffer]] if leaf.buffer in arrays else bases[leaf.buffer]
                if leaf.is_scalar:
                    return base.item() if leaf.is_weak else base[()]
                return base if leaf.view is None else view_of(base, leaf.view)

            form = trace.returned
            return mapped(result, form.options[bases[form.buffer]] if isinstance(form, Choice) else form)

        return run
