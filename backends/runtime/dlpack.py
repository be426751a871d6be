"""DLPack's structures, and reading them out of a producer's capsule.

NumPy's own importer takes neither bfloat16 nor memory on a device.
"""

from __future__ import annotations

import ctypes
from dataclasses import dataclass
from typing import Any

from cinnpy.ir.expr.dtypes import DType

CPU, CUDA, CUDA_HOST, CUDA_MANAGED = 1, 2, 3, 13
MAJOR_VERSION = 1
_READ_ONLY, _IS_COPIED = 1, 2
_FAMILIES = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex", 6: "bool"}


class DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),  # in elements; null means row-major
        ("byte_offset", ctypes.c_uint64),
    )


class ManagedTensor(ctypes.Structure):
    _fields_ = (("tensor", DLTensor), ("context", ctypes.c_void_p), ("deleter", ctypes.c_void_p))


class VersionedTensor(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("context", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", DLTensor),
    )


# Private prototypes, because `argtypes` and `restype` on `ctypes.pythonapi` are shared with every other library.
_is_capsule = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_IsValid", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def capsule_address(capsule: object, name: bytes | None) -> int | None:
    """What `capsule` points to, if it is a capsule of that name."""
    return int(_capsule_pointer(capsule, name)) if _is_capsule(capsule, name) else None


@dataclass(frozen=True)
class Borrowed:
    """A producer's tensor. The capsule is never marked as consumed, so dropping it releases the memory."""

    capsule: object
    tensor: DLTensor
    writable: bool

    @property
    def type_name(self) -> str:
        tensor = self.tensor
        if tensor.code not in _FAMILIES or tensor.lanes != 1:
            return f"DLPack type {tensor.code} of {tensor.lanes} x {tensor.bits} bits"
        return f"{_FAMILIES[tensor.code]}{tensor.bits}".replace("bool8", "bool")


def type_code(dtype: DType) -> int:
    return next(code for code, family in _FAMILIES.items() if dtype.name.startswith(family))


def borrow(producer: Any, stream: int | None = None) -> Borrowed:
    """Asks `producer` for its tensor, ready for use on `stream` (numbered as DLPack does) if it is on a device."""
    options = {} if stream is None else {"stream": stream}
    try:
        capsule = producer.__dlpack__(max_version=(MAJOR_VERSION, 0), **options)
    except TypeError:  # written before DLPack 1.0
        capsule = producer.__dlpack__(**options)
    if address := capsule_address(capsule, b"dltensor"):
        return Borrowed(capsule, ManagedTensor.from_address(address).tensor, writable=True)
    if address := capsule_address(capsule, b"dltensor_versioned"):
        managed = VersionedTensor.from_address(address)
        if managed.major != MAJOR_VERSION:
            raise BufferError(f"it uses DLPack {managed.major}.{managed.minor}, and only 1.x is understood")
        return Borrowed(capsule, managed.tensor, writable=not managed.flags & (_READ_ONLY | _IS_COPIED))
    raise BufferError("its __dlpack__ did not return an unused DLPack capsule")
