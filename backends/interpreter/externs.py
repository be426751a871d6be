"""Calls a user's C function on the interpreter's memory."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np

from cinnpy.backends.interpreter.expressions import held
from cinnpy.backends.interpreter.memory import Accessor, Memory
from cinnpy.ir.expr.dtypes import DType
from cinnpy.ir.nodes.stmt import Call


def call_extern(call: Call, inputs: Sequence[Any], output: Memory, accessor: Accessor) -> None:
    """Each of `inputs` is a buffer's memory, or a scalar's value."""
    result = np.zeros(output.shape, call.output.dtype.numpy)
    passed = [*[_argument(value, x.dtype, accessor) for value, x in zip(inputs, call.inputs, strict=True)], result]
    arguments = [ctypes.c_void_p(x.ctypes.data) if isinstance(x, np.ndarray) else x for x in passed]
    ctypes.cast(call.function.pointer, ctypes.CFUNCTYPE(None, *map(type, arguments)))(*arguments)
    for element in output.elements():
        output.write(element, held(result[element], call.output.dtype), accessor)


def _argument(value: Any, dtype: DType, accessor: Accessor) -> Any:
    if isinstance(value, Memory):
        return value.as_array([value.read(element, accessor) for element in value.elements()])
    return np.ctypeslib.as_ctypes_type(dtype.numpy)(np.asarray(value).item())
