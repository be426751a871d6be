"""Gives a GPU kernel arrays that it can use: in place if it can, and otherwise copied there and back."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from cinnpy.backends.cuda.launches import DeviceProblem
from cinnpy.backends.cuda.runtime import foreign
from cinnpy.backends.cuda.runtime.gpu_queue import GpuQueue, queue_for
from cinnpy.backends.runtime import dlpack
from cinnpy.backends.runtime.arrays import View, allocate, dense_strides, view_of
from cinnpy.backends.runtime.binding import Binding, bind
from cinnpy.backends.runtime.staging import Aliases, is_usable, overwritten_inputs
from cinnpy.ir.expr import Buffer
from cinnpy.ir.nodes.signature import Argument, Signature


class Transfers:
    """Outputs are allocated on the GPU if any array of the call is there, and else as NumPy arrays."""

    def __init__(self, queue: GpuQueue, bindings: Sequence[Binding], may_alias: Aliases) -> None:
        self._queue = queue
        views = [view for binding in bindings for view in binding.views.values()]
        self._from_host = any(view.on_host for view in views)
        self._outputs_on_gpu = not all(view.on_host for view in views)
        self._is_overwritten = overwritten_inputs(bindings, may_alias)
        self._uploaded: dict[int, View] = {}  # an input shared by the items of `map` is uploaded once
        self._copy_backs: list[tuple[Buffer, View, View]] = []  # where an output is wanted, and where it is computed
        self._results: list[Any] = []
        self.problems = [self._problem(binding) for binding in bindings]

    def _problem(self, binding: Binding) -> DeviceProblem:
        addresses, allocated = [], {}
        for param in binding.signature.params:
            if isinstance(buffer := param.value, Buffer):
                if buffer in binding.views:
                    view = self._usable(binding, param, buffer, binding.views[buffer])
                elif self._outputs_on_gpu:
                    view = self._queue.new_array(binding.shapes[buffer], buffer.dtype)
                    allocated[buffer] = view.owner
                else:
                    allocated[buffer] = allocate(binding.shapes[buffer], buffer.dtype)
                    view = self._temporary_output(buffer, view_of(buffer.name, allocated[buffer]), is_read=False)
                binding.set_strides(buffer, view)
                addresses.append(view.address)
        self._results.append(binding.result(allocated))
        return DeviceProblem(binding, addresses)

    def _usable(self, binding: Binding, param: Argument, buffer: Buffer, view: View) -> View:
        is_input = param.io == "input"
        if not view.on_host and is_usable(buffer, view) and not (is_input and self._is_overwritten(binding, buffer)):
            return view
        if not is_input:
            return self._temporary_output(buffer, view, param.in_place)
        key = id(binding.passed[buffer])
        if key not in self._uploaded:
            self._uploaded[key] = _dense(self._queue, buffer, view, is_read=True)
        return self._uploaded[key]

    def _temporary_output(self, buffer: Buffer, output: View, is_read: bool) -> View:
        dense = _dense(self._queue, buffer, output, is_read)
        self._copy_backs.append((buffer, output, dense))
        return dense

    def finish(self) -> list[Any]:
        """Copies results to where the user wanted them, and gives what each call returns."""
        for buffer, wanted, dense in self._copy_backs:
            if not wanted.on_host:
                self._queue.copy(wanted, dense)
            elif wanted.is_dense:
                self._queue.download(dense.address, wanted.as_numpy(buffer.dtype))
            else:
                array = allocate(wanted.shape, buffer.dtype)
                self._queue.download(dense.address, array)
                np.copyto(wanted.as_numpy(buffer.dtype), array)
        if self._from_host:  # the caller is free to change a host array as soon as the call returns
            self._queue.wait()
        return self._results


def _dense(queue: GpuQueue, buffer: Buffer, view: View, is_read: bool) -> View:
    """Temporary memory on the GPU in the shape of `view`, and with its values if they will be read."""
    if view.on_host and is_read:
        address = queue.upload(np.require(view.as_numpy(buffer.dtype), buffer.dtype.numpy, "C"))
    else:
        address = queue.scratch(math.prod(view.shape) * view.itemsize)
    strides, device = dense_strides(view.shape, view.itemsize), (dlpack.CUDA, queue.device.ordinal)
    dense = replace(view, address=address, strides=strides, owner=None, device=device, swapped=False)
    if is_read and not view.on_host:
        queue.copy(dense, view)
    return dense


def host_copies(signature: Signature, args: Sequence[Any]) -> list[Any]:
    """A kernel's arguments, with a NumPy array in place of each one that is on a GPU."""
    if all(foreign.ordinal_of(x) is None and not foreign.has_only_interface(x) for x in args):
        return list(args)  # this machine need not have a GPU
    copies = {}
    with queue_for(list(args), None) as queue:
        binding = bind(signature, args, queue.view)
        for buffer, view in binding.views.items():
            if not view.on_host:
                array = copies[id(binding.passed[buffer])] = allocate(view.shape, buffer.dtype)
                queue.download(_dense(queue, buffer, view, is_read=True).address, array)
        queue.wait()
    return [copies.get(id(value), value) for value in args]
