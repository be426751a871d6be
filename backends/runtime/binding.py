"""Matches a call's arguments to a signature, and refuses those that do not fit, before anything is written."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from cinnpy.backends.runtime.arrays import View, view_of
from cinnpy.ir.errors import ArgumentError
from cinnpy.ir.expr import Buffer, Number, Var
from cinnpy.ir.expr.dtypes import BOOL, DType
from cinnpy.ir.expr.evaluate import evaluate
from cinnpy.ir.expr.index import SIZE_LIMIT
from cinnpy.ir.nodes.signature import Argument, Requirement, Signature

Viewer = Callable[[str, object], View]


@dataclass(frozen=True, eq=False)
class Binding:
    """One checked call."""

    signature: Signature
    scalars: dict[Var, Number]  # the listed scalars, the sizes and the strides, which staging may change
    shapes: dict[Buffer, tuple[int, ...]]  # of every buffer
    passed: dict[Buffer, object]  # the user's objects, without the outputs that are to be allocated
    views: dict[Buffer, View]  # of those objects

    def result(self, allocated: Mapping[Buffer, object]) -> Any:
        """What the call returns: the output, or a tuple of them."""
        outputs = [self.passed[out] if out in self.passed else allocated[out] for out in self.signature.outputs]
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def set_strides(self, buffer: Buffer, view: View) -> None:
        """Sets the stride scalars of `buffer` from `view`, the memory that the code will use."""
        for var, extent, stride in zip(buffer.strides or (), view.shape, view.strides, strict=False):
            self.scalars[var] = stride // view.itemsize if extent > 1 else 0

    def pack_scalars(self) -> bytes:
        """An 8-byte slot for each of `signature.scalars`, with the value in its low bytes."""
        values = [np.array(self.scalars[var], var.dtype.numpy) for var in self.signature.scalars]
        return b"".join(value.tobytes().ljust(8, b"\0") for value in values)

    def require(self, requirements: Iterable[Requirement]) -> None:
        for requirement in requirements:
            if not evaluate(requirement.condition, self.scalars):
                raise self.failure(requirement.message, requirement.error)

    def failure(self, message: str, error: type[Exception] = ArgumentError) -> Exception:
        """The error to raise for `message`, which also shows the sizes."""
        strides = {var for buffer in self.signature.buffers for var in buffer.strides or ()}
        shown = [var for var in self.scalars if var.dtype.is_integer and var not in strides]
        values = ", ".join(f"{var.name} = {self.scalars[var]}" for var in shown)
        return error(f"{message.removesuffix('.')}. In this call, {values}." if values else message)


def host_view(name: str, value: object) -> View:
    view = view_of(name, value)
    if not view.on_host:
        raise ArgumentError(
            f"{name} is on a device (DLPack type {view.device[0]}, number {view.device[1]}), but this kernel takes "
            "arrays in the host's memory. Copy it to the CPU first."
        )
    return view


def is_required(param: Argument) -> bool:
    return param.io == "input" or param.in_place


def passed_params(signature: Signature, count: int) -> Sequence[Argument]:
    """The parameters that `count` arguments stand for."""
    required = [param for param in signature.params if is_required(param)]
    for params in (signature.params, required):
        if count == len(params):
            return params
    choices = [f"{len(signature.params)} ({', '.join(param.name for param in signature.params)})"]
    if len(required) < len(signature.params):
        choices.append(f"{len(required)} ({', '.join(param.name for param in required)}) to have its outputs allocated")
    raise ArgumentError(
        f"{signature.name} was given {count} argument{'s' * (count != 1)}, but takes {', or '.join(choices)}."
    )


def bind(signature: Signature, args: Sequence[object], viewer: Viewer = host_view) -> Binding:
    """Checks everything that `signature` says about `args`. `viewer` describes an array, or refuses its device."""
    binding = Binding(signature, {}, {}, {}, {})
    for param, value in zip(passed_params(signature, len(args)), args, strict=True):
        if isinstance(param.value, Var):
            binding.scalars[param.value] = _scalar(param.name, value, param.value.dtype)
        else:
            binding.passed[param.value] = value
            binding.views[param.value] = _checked_view(param.value, viewer(param.name, value), param.io == "output")
    for var, value in binding.scalars.items():
        if var in signature.sizes and not 0 <= value < SIZE_LIMIT:
            raise ArgumentError(f"{var.name} is a size, so it must be at least 0 and below 2**40, but is {value}.")
    _read_sizes(binding)
    for buffer in signature.buffers:
        binding.shapes[buffer] = tuple(evaluate(extent, binding.scalars) for extent in buffer.shape)
    _check_shapes(binding, [buffer for buffer in binding.views if buffer not in signature.outputs])
    for buffer, view in binding.views.items():
        binding.set_strides(buffer, view)
    binding.require(signature.requirements)
    _check_shapes(binding, signature.outputs)
    check_disjoint([(out.name, binding.views[out]) for out in signature.outputs if out in binding.views])
    return binding


def check_disjoint(outputs: Iterable[tuple[str, View]]) -> None:
    """Refuses named outputs that have memory in common."""
    open_spans: list[tuple[str, View]] = []
    for name, view in sorted(outputs, key=lambda output: output[1].span[0]):
        open_spans = [earlier for earlier in open_spans if earlier[1].span[1] > view.span[0]]
        for other_name, other in open_spans:
            if view.overlaps(other):
                raise ArgumentError(f"The outputs {other_name} and {name} overlap. Give each its own memory.")
        open_spans.append((name, view))


def _scalar(name: str, value: Any, dtype: DType) -> Number:
    number = value
    if isinstance(value, np.generic | np.ndarray) and value.ndim == 0 and value.dtype.kind not in "mMO":
        number = float(value) if value.dtype.kind == "f" else value.item()
    kinds = (int, float) if dtype.is_float else int
    if not isinstance(number, kinds) or isinstance(number, bool) != (dtype is BOOL):
        expected = "a number" if dtype.is_float else "an integer" if dtype.is_integer else "True or False"
        raise ArgumentError(f"{name} is a scalar of type {dtype} and must be {expected}, not {type(value).__name__}.")
    if dtype is BOOL:
        return bool(number)
    if dtype.is_integer:
        low, high = dtype.limits
        if not low <= number <= high:
            raise ArgumentError(f"{name} is out of range for {dtype}, which holds {low} to {high}.")
        return int(number)
    try:
        with np.errstate(all="ignore"):
            rounded = float(dtype.numpy.type(float(number)))
        if math.isfinite(rounded) or not math.isfinite(number):
            return rounded
    except OverflowError:
        pass
    raise ArgumentError(f"{name} is out of range for {dtype}: it would round to infinity.")


def _checked_view(buffer: Buffer, view: View, is_output: bool) -> View:
    name = buffer.name
    if view.type_name != buffer.dtype.name:
        raise ArgumentError(f"{name} must have elements of type {buffer.dtype}, not {view.type_name}.")
    if len(view.shape) != len(buffer.shape):
        raise ArgumentError(f"{name} must have rank {len(buffer.shape)}, but has shape {view.shape}.")
    if is_output and view.read_only:
        raise ArgumentError(f"{name} is an output, but cannot be written: {view.read_only}.")
    if is_output and view.overlaps_itself:
        raise ArgumentError(
            f"{name} is an output, but its elements overlap each other, as in a broadcast: its shape is {view.shape} "
            f"and its strides are {view.strides} bytes."
        )
    return view


def _read_sizes(binding: Binding) -> None:
    for rule in binding.signature.size_rules:
        extent, offset = binding.views[rule.buffer].shape[rule.axis], evaluate(rule.offset, binding.scalars)
        size, left_over = divmod(extent - offset, rule.scale)
        limit = min(SIZE_LIMIT, rule.var.dtype.limits[1] + 1)
        if left_over or not 0 <= size < limit:
            raise binding.failure(
                f"Axis {rule.axis} of {rule.buffer.name} must have {rule.buffer.shape[rule.axis]!r} elements for a "
                f"whole number {rule.var.name} from 0 to {limit - 1}, but has {extent}."
            )
        binding.scalars[rule.var] = size


def _check_shapes(binding: Binding, buffers: Iterable[Buffer]) -> None:
    for buffer in buffers:
        shape, view = binding.shapes[buffer], binding.views.get(buffer)
        if not all(0 <= extent < SIZE_LIMIT for extent in shape):
            raise binding.failure(f"{buffer.name} would have shape {shape}, but an extent must be from 0 to 2**40 - 1.")
        if view is not None and view.shape != shape:
            raise binding.failure(f"{buffer.name} must have shape {shape}, but has {view.shape}.")
