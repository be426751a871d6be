"""The tables that tell the native entry how to call one kernel.

A call fills in a frame of 8-byte words. The frame holds, in order: the core's argument slots, a status, a `Place` and
the extents for each buffer, and the constants and results of the steps that compute sizes.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Sequence
from enum import IntEnum
from typing import Any

import numpy as np

from cinnpy.backends.runtime import dlpack
from cinnpy.backends.runtime.staging import Aliases
from cinnpy.ir.expr import ONE, ZERO, Buffer, Cast, Const, Expr, IndexOp, Sum, Var
from cinnpy.ir.expr.dtypes import BOOL, FLOAT32, FLOAT64, INT64, UINT64
from cinnpy.ir.expr.index import SIZE_LIMIT
from cinnpy.ir.expr.walk import postorder
from cinnpy.ir.nodes.signature import Argument, Signature


def words(names: str) -> list[tuple[str, Any]]:
    return [(name, ctypes.c_int64) for name in names.split()]


class Place(IntEnum):
    """The words of a frame that describe one array. Its extents come after them."""

    LOW = 0  # the address of its first byte; 0 if it is empty or to be allocated
    HIGH = 1  # the address after its last byte
    IS_DENSE = 2
    EXTENTS = 3


class Action(IntEnum):
    """The opcode of a `SizeStep`, applied to the frame words `a` and `b`. On overflow the call falls back to Python."""

    EQUAL = 0  # falls back unless a == b
    SIZE = 1  # falls back unless 0 <= a < b; the result is a
    ADD = 2
    MULTIPLY = 3
    DIVIDE = 4  # floor division; falls back unless b > 0
    MIN = 5
    MAX = 6


class Kind(IntEnum):
    """Which Python numbers a scalar takes natively, besides NumPy scalars of its own type."""

    NONE = 0
    BOOL = 1
    INTEGER = 2
    FLOAT32 = 3
    FLOAT64 = 4


class SizeStep(ctypes.Structure):
    _fields_ = words("action result a b")


class ScalarParam(ctypes.Structure):
    _fields_ = words("position slot kind low high numpy_type itemsize")


class ArrayParam(ctypes.Structure):
    _fields_ = words(
        "position"  # among the arguments, or -1 if it is to be allocated
        " slot place rank"
        " strides"  # the slot of its first stride, or -1
        " is_output shift"  # an element has 1 << shift bytes
        " needs_alignment"
        " descr type_number dlpack_type"
        " aliases"  # for an output: a byte for each argument position, set if that argument may alias it
    )


class CallForm(ctypes.Structure):
    """One way to call a kernel: with its outputs, or without."""

    _fields_ = words(
        "host count template frame_size status"
        " scalars scalars_end arrays arrays_end steps steps_end outputs outputs_end"  # arrays: those passed in
    )


class _Unsupported(Exception):
    """A shape needs more than index arithmetic."""


class FormTable:
    """Builds a `CallForm` and owns the memory that it points to. `count` is -1 if only Python can bind the call."""

    def __init__(
        self, signature: Signature, passed: Sequence[Argument], may_alias: Aliases, externs: Sequence[int], host: int
    ) -> None:
        self._signature, self._has_externs = signature, bool(externs)
        self._positions = {param.value: position for position, param in enumerate(passed)}
        slotted: list[Expr | Buffer] = [*signature.scalars, *signature.buffers]
        self._slots = {value: slot for slot, value in enumerate(slotted)}
        self._frame = [0] * len(self._slots) + list(externs)
        self._steps: list[SizeStep] = []
        self._owned: list[object] = []
        self.status = self._reserve(1)
        self.places = {buffer: self._reserve(Place.EXTENTS + len(buffer.shape)) for buffer in signature.buffers}
        self.form = form = CallForm(host=host, count=len(passed), status=self.status)
        try:
            self._add_steps()
        except _Unsupported:
            form.count = -1
        arrays = {buffer: self._array(buffer, may_alias) for buffer in signature.buffers}
        self.passed = [buffer for buffer in arrays if buffer in self._positions]
        self.inputs = [(self._positions[x], x) for x in self.passed if x not in signature.outputs]
        self.template = np.array(self._frame, np.int64)
        form.template, form.frame_size = self.template.ctypes.data, self.template.size
        form.scalars, form.scalars_end = self._keep([self._scalar(x) for x in self._positions if isinstance(x, Var)])
        form.arrays, form.arrays_end = self._keep([arrays[buffer] for buffer in self.passed])
        form.steps, form.steps_end = self._keep(self._steps)
        form.outputs, form.outputs_end = self._keep([arrays[buffer] for buffer in signature.outputs])

    def _keep(self, items: Sequence[Any]) -> tuple[int, int]:
        memory = np.frombuffer(b"".join(map(bytes, items)), np.uint8).copy()
        self._owned.append(memory)
        return memory.ctypes.data, memory.ctypes.data + memory.size

    def _scalar(self, var: Var) -> ScalarParam:
        dtype = var.dtype
        kinds = {BOOL: Kind.BOOL, FLOAT32: Kind.FLOAT32, FLOAT64: Kind.FLOAT64}
        kind = Kind.INTEGER if dtype.is_integer else kinds.get(dtype, Kind.NONE)
        low, high = dtype.limits if dtype.is_integer else INT64.limits
        high = min(high, INT64.limits[1])
        return ScalarParam(
            self._positions[var], self._slots[var], kind, low, high, id(dtype.numpy.type), dtype.itemsize
        )

    def _array(self, buffer: Buffer, may_alias: Aliases) -> ArrayParam:
        dtype, descr, is_output = buffer.dtype, buffer.dtype.numpy, buffer in self._signature.outputs
        self._owned.append(descr)
        aliases = 0
        if is_output:
            partners = {x for x, output in may_alias if output is buffer and len(x.shape) == len(buffer.shape)}
            aliases, _ = self._keep([bytes(value in partners for value in self._positions)])
        return ArrayParam(
            position=self._positions.get(buffer, -1),
            slot=self._slots[buffer],
            place=self.places[buffer],
            rank=len(buffer.shape),
            strides=self._slots[buffer.strides[0]] if buffer.strides else -1,
            is_output=is_output,
            needs_alignment=is_output or self._has_externs,
            shift=dtype.itemsize.bit_length() - 1,
            descr=id(descr),
            type_number=descr.num,
            dlpack_type=dlpack.type_code(dtype) | dtype.bits << 8 | 1 << 16,
            aliases=aliases,
        )

    def _add_steps(self) -> None:
        signature = self._signature
        for var in self._positions:
            if isinstance(var, Var) and var in signature.sizes:
                self._step(Action.SIZE, self._slots[var], self._word(Const(SIZE_LIMIT)))
        checked_by_rule = set()
        for rule in signature.size_rules:
            size = self.places[rule.buffer] + Place.EXTENTS + rule.axis
            if rule.offset is not ZERO:
                size = self._step(Action.ADD, size, self._word(-rule.offset))
            if rule.scale < 0:
                size = self._step(Action.MULTIPLY, size, self._word(-ONE))
            if abs(rule.scale) != 1:
                size = self._step(Action.DIVIDE, size, self._word(Const(abs(rule.scale))))
            else:
                checked_by_rule.add((rule.buffer, rule.axis))
            limit = Const(min(SIZE_LIMIT, rule.var.dtype.limits[1] + 1))
            self._step(Action.SIZE, size, self._word(limit), self._slots[rule.var])
        for buffer in signature.buffers:
            if buffer.strides and buffer not in self._positions:
                raise _Unsupported
            for axis, extent in enumerate(buffer.shape):
                word = self.places[buffer] + Place.EXTENTS + axis
                if buffer not in self._positions:
                    self._step(Action.SIZE, self._word(extent), self._word(Const(SIZE_LIMIT)), word)
                elif (buffer, axis) not in checked_by_rule:
                    self._step(Action.EQUAL, word, self._word(extent), word)

    def _reserve(self, count: int, value: int = 0) -> int:
        self._frame += [value] * count
        return len(self._frame) - count

    def _step(self, action: Action, a: int, b: int, result: int | None = None) -> int:
        result = self._reserve(1) if result is None else result
        self._steps.append(SizeStep(action, result, a, b))
        return result

    def _word(self, root: Expr) -> int:
        """The word of the frame that will hold the value of `root`."""
        for node in postorder([root], lambda node: node in self._slots):
            self._slots[node] = self._compute(node, [self._slots[operand] for operand in node.operands])
        return self._slots[root]

    def _compute(self, node: Expr, operands: list[int]) -> int:
        def scaled(word: int, weight: int) -> int:
            return word if weight == 1 else self._step(Action.MULTIPLY, word, self._word(Const(weight)))

        def folded(action: Action, parts: list[int]) -> int:
            return functools.reduce(functools.partial(self._step, action), parts)

        match node:
            case Const(int(value)) if INT64.limits[0] <= value <= INT64.limits[1]:
                return self._reserve(1, value)
            case Cast(Var() as var) if node.dtype is INT64 and var.dtype.is_integer and var.dtype is not UINT64:
                return operands[0]
            case Sum():
                parts = [scaled(word, weight) for word, weight in zip(operands, node.coefficients, strict=True)]
                return folded(Action.ADD, [*parts, self._word(Const(node.offset))] if node.offset else parts)
            case IndexOp("mod" | "rem"):
                whole = self._step(Action.MULTIPLY, folded(Action.DIVIDE, operands), operands[1])
                return self._step(Action.ADD, operands[0], scaled(whole, -1))
            case IndexOp(name):
                actions = {"mul": Action.MULTIPLY, "min": Action.MIN, "max": Action.MAX}
                return folded(actions.get(name, Action.DIVIDE), operands)
        raise _Unsupported
