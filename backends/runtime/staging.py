"""Prepares host arrays for compiled code, copying only those that it cannot use in place."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from cinnpy.backends.runtime.arrays import LARGE_COPY, Array, View, allocate, view_of
from cinnpy.backends.runtime.binding import Binding
from cinnpy.ir.expr import Buffer
from cinnpy.ir.support.hooks import Hook

Aliases = Collection[tuple[Buffer, Buffer]]
_SHORT_ROW = 16

compiled_copy: Hook[[Array], Array] = Hook()  # makes an array row-major with a kernel, which needs LLVM


@dataclass(frozen=True, eq=False)
class Staged:
    """A call that is ready to run.

    `arrays` has every buffer of the signature, in order: aligned to its element, in the machine's byte order, and
    row-major unless the buffer has strides, which are then among `binding.scalars`. No output overlaps another array,
    except one that it is allowed to coincide with.
    """

    binding: Binding
    arrays: dict[Buffer, Array]
    copied_outputs: list[Buffer]  # passed outputs that are computed in a temporary and copied back
    may_compile: bool  # a kernel for a large copy

    def finish(self) -> Any:
        """Copies results to where the user wanted them, and gives what the call returns."""
        for buffer in self.copied_outputs:
            destination = self.binding.views[buffer].as_numpy(buffer.dtype)
            order = np.argsort(-np.abs(destination.strides), kind="stable") if destination.ndim else ()
            source = self.arrays[buffer].transpose(order)
            np.copyto(destination.transpose(order), compiled_copy(source) if self.needs_kernel(source) else source)
        return self.binding.result(self.arrays)

    def needs_kernel(self, source: Array) -> bool:
        """NumPy copies along the last axis, which is many times too slow if that axis is short or not contiguous."""
        if not self.may_compile or source.size < LARGE_COPY or not (source.flags.aligned and source.dtype.isnative):
            return False
        rows = source.squeeze()
        return not source.flags.c_contiguous and (rows.strides[-1] != source.itemsize or rows.shape[-1] < _SHORT_ROW)


def stage(binding: Binding, may_alias: Aliases = (), may_compile: bool = False) -> Staged:
    return stage_all([binding], may_alias, may_compile)[0]


def stage_all(bindings: Sequence[Binding], may_alias: Aliases = (), may_compile: bool = False) -> list[Staged]:
    """Stages concurrent calls, so that they behave as if all inputs were read before any output was written."""
    is_overwritten = overwritten_inputs(bindings, may_alias)
    return [_stage(binding, is_overwritten, may_compile) for binding in bindings]


def overwritten_inputs(bindings: Sequence[Binding], may_alias: Aliases) -> Callable[[Binding, Buffer], bool]:
    """A test of whether an input must be copied, because one of these calls writes an output in place over it."""
    written = [
        (view, binding, buffer)
        for binding in bindings
        for buffer, view in binding.views.items()
        if buffer in binding.signature.outputs and is_usable(buffer, view)
    ]
    written.sort(key=lambda output: output[0].span)
    starts = [view.span[0] for view, _, _ in written]
    max_ends = list(itertools.accumulate((view.span[1] for view, _, _ in written), max))

    def is_overwritten(binding: Binding, buffer: Buffer) -> bool:
        view = binding.views[buffer]
        near = written[bisect.bisect_right(max_ends, view.span[0]) : bisect.bisect_left(starts, view.span[1])]
        return any(
            view.may_overlap(other) and not (owner is binding and (buffer, out) in may_alias and view.coincides(other))
            for other, owner, out in near
        )

    return is_overwritten


def is_usable(buffer: Buffer, view: View) -> bool:
    """Whether code compiled for `buffer` can work on `view` in place."""
    if buffer.known_strides:  # only the CPU has these, and it can read unaligned elements
        return not view.swapped
    return view.is_dense if buffer.strides is None else view.is_addressable


def _stage(binding: Binding, is_overwritten: Callable[[Binding, Buffer], bool], may_compile: bool) -> Staged:
    staged = Staged(binding, {}, [], may_compile)
    for param in binding.signature.params:
        buffer, is_input = param.value, param.io == "input"
        if not isinstance(buffer, Buffer):
            continue
        view = binding.views.get(buffer)
        if view is not None and is_usable(buffer, view) and not (is_input and is_overwritten(binding, buffer)):
            array = view.as_numpy(buffer.dtype)
        elif view is not None and is_input and staged.needs_kernel(source := view.as_numpy(buffer.dtype)):
            array = compiled_copy(source)
        else:
            array = allocate(binding.shapes[buffer], buffer.dtype)
            if view is not None and (is_input or param.in_place):
                np.copyto(array, view.as_numpy(buffer.dtype))
            if view is not None and not is_input:
                staged.copied_outputs.append(buffer)
        staged.arrays[buffer] = array
        if buffer.strides:
            binding.set_strides(buffer, view_of(buffer.name, array))
    return staged
