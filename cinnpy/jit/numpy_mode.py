"""`jit(numpy=True)`: the calls of a function that has NumPy's meaning, and may change its arguments."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from functools import partial
from operator import itemgetter
from typing import Any, NoReturn

import numpy as np

from cinnpy.ir import expr
from cinnpy.ir.errors import ArgumentError, DefinitionError
from cinnpy.ir.expr import Buffer, index
from cinnpy.ir.expr.dtypes import FLOAT64
from cinnpy.ir.nodes.module import Module
from cinnpy.ir.support.caching import cached_property
from cinnpy.ir.support.containers import children, leaves, mapped
from cinnpy.jit import arguments
from cinnpy.jit.calls import Call, context_of
from cinnpy.language.tensor import Tensor, fix_strides, placeholder
from cinnpy.language.traced_call import TracedCall
from cinnpy.numpy.arrays import Scalar, whole
from cinnpy.numpy.namespace import adopted
from cinnpy.numpy.tracing import Choice, Raised, Result, module_of, traced, view_of

_Maker = Callable[[Any, Any], Any]  # of a result, from the arguments and the kernel's outputs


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
        outputs, is_flat, form = [*written, *trace.outputs], self._call.is_flat, trace.returned
        pick = itemgetter(*positions) if positions[1:] else lambda flat: [flat[k] for k in positions]

        def maker(returned: Any) -> _Maker:
            """All that can be decided before the call is, since calls on small arrays are common."""
            if isinstance(returned, Choice):
                options, slot = [*map(maker, returned.options)], outputs.index(returned.buffer)
                return lambda flat, found: options[found[slot]](flat, found)
            if children(returned) is not None:
                parts = mapped(lambda _, leaf: maker(leaf), returned)
                return lambda flat, found: mapped(lambda _, make: make(flat, found), parts)
            if not isinstance(returned, Result):
                return partial(_raise, returned.error) if isinstance(returned, Raised) else lambda *_: returned
            is_given = returned.buffer in arrays
            k, finish = arrays[returned.buffer] if is_given else outputs.index(returned.buffer), _finisher(returned)
            return lambda flat, found: finish((flat if is_given else found)[k])

        make, is_single = maker(form), len(outputs) == 1

        def run(*values: Any) -> Any:
            flat = values if is_flat else leaves(values)
            for a, b in pairs:
                x, y = flat[a], flat[b]
                if (x is y or not (x.flags.owndata and y.flags.owndata)) and np.shares_memory(x, y):
                    raise ArgumentError(
                        f"{names[a]} and {names[b]} share memory, and the function changes one of them. Pass a copy, "
                        "or pass their base and slice it in the function."
                    )
            found = kernel(*pick(flat), *constants) if kernel else ()
            return make(flat, (found,) if is_single else found)

        return run


def _finisher(result: Result) -> Callable[[Any], Any]:
    if result.is_scalar:
        return np.ndarray.item if result.is_weak else itemgetter(())
    return (lambda base: base) if result.view is None else partial(view_of, view=result.view)


def _raise(error: Exception, *_: object) -> NoReturn:
    raise error.with_traceback(None)
