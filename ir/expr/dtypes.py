"""The element types."""

from __future__ import annotations

from enum import Enum
from typing import Any

import numpy as np

from cinnpy.ir.errors import DefinitionError
from cinnpy.ir.support.locks import critical_section


class DType(Enum):
    """An element type. `kind` is "b" (bool), "i" (signed), "u" (unsigned) or "f" (floating point)."""

    bool = ("b", 8, "bool")
    int8 = ("i", 8, "int8")
    int16 = ("i", 16, "int16")
    int32 = ("i", 32, "int32")
    int64 = ("i", 64, "int64")
    uint8 = ("u", 8, "uint8")
    uint16 = ("u", 16, "uint16")
    uint32 = ("u", 32, "uint32")
    uint64 = ("u", 64, "uint64")
    float16 = ("f", 16, "float16")
    bfloat16 = ("f", 16, "bfloat16")
    float32 = ("f", 32, "float32")
    float64 = ("f", 64, "float64")

    def __init__(self, kind: str, bits: int, _name: str) -> None:
        self.kind = kind
        self.bits = bits
        self.itemsize = bits // 8
        self.is_float = kind == "f"
        self.is_integer = kind in "iu"
        self.is_half = kind == "f" and bits == 16

    __hash__ = object.__hash__  # faster than Enum's Python-level hash, and every node's key has a type

    def __str__(self) -> str:
        return self.name

    @property
    def numpy(self) -> np.dtype[Any]:
        if self is DType.bfloat16:
            with critical_section():
                import ml_dtypes

            found: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
            return found
        dtype: np.dtype[Any] = np.dtype(self.name)
        return dtype

    @property
    def limits(self) -> tuple[int, int]:
        """The least and greatest value of an integer type or bool."""
        if self.kind == "i":
            return -(1 << self.bits - 1), (1 << self.bits - 1) - 1
        return 0, 1 if self.kind == "b" else (1 << self.bits) - 1


BOOL, INT32, INT64, UINT64 = DType.bool, DType.int32, DType.int64, DType.uint64
FLOAT32, FLOAT64 = DType.float32, DType.float64


def as_dtype(spec: object) -> DType:
    """The type that a string, a NumPy dtype or a scalar class names."""
    if isinstance(spec, DType):
        return spec
    name = spec if isinstance(spec, str) else None
    if isinstance(spec, np.dtype | type):
        name = np.dtype(spec).name
    if name is None or name not in DType.__members__:
        raise DefinitionError(f"{spec!r} is not an element type. Use one of: {', '.join(DType.__members__)}.")
    return DType[name]


def promote(a: DType, b: DType) -> DType:
    """The type in which an operation on `a` and `b` is done."""
    if a is b or b is BOOL:
        return a
    if a is BOOL:
        return b
    if a.is_float != b.is_float:
        return a if a.is_float else b
    if a.kind == b.kind:
        return FLOAT32 if a.bits == b.bits else max(a, b, key=lambda dtype: dtype.bits)
    signed, unsigned = (a, b) if a.kind == "i" else (b, a)
    if unsigned is UINT64:
        raise DefinitionError(f"No integer type holds both uint64 and {signed}. Convert one side with cast().")
    return DType[f"int{max(signed.bits, 2 * unsigned.bits)}"]
