"""A uniform description of users' arrays, whichever library they come from."""

from __future__ import annotations

import math
import sys
from dataclasses import dataclass, replace
from functools import lru_cache
from types import SimpleNamespace
from typing import Any

import numpy as np

from cinnpy.backends.runtime import dlpack
from cinnpy.ir.errors import ArgumentError
from cinnpy.ir.expr.dtypes import DType

Array = np.ndarray[Any, np.dtype[Any]]

ALIGNMENT = 64
ALIGNED_FROM = 1 << 14  # bytes; aligning needs a second array object, which is not worth it for small arrays
_IMMUTABLE_LIBRARIES = ("jax", "jaxlib", "tensorflow")  # their DLPack capsules are not marked read-only
LARGE_COPY = 1 << 18  # elements: enough to be worth a kernel, and for the shortcut in `tidied` to save little
_MAX_OVERLAP_WORK = 1 << 22


@dataclass(frozen=True, eq=False)
class View:
    """The address and layout of an array's elements. `owner` keeps the memory alive."""

    address: int  # of the element whose indices are all 0
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes
    type_name: str
    itemsize: int
    owner: object
    read_only: str | None = None  # why it may not be written
    device: tuple[int, int] = (dlpack.CPU, 0)  # DLPack's type and number
    swapped: bool = False  # its bytes are not in this machine's order

    @property
    def on_host(self) -> bool:
        return self.device[0] in (dlpack.CPU, dlpack.CUDA_HOST)

    @property
    def is_empty(self) -> bool:
        return 0 in self.shape

    @property
    def is_addressable(self) -> bool:
        """Whether its elements are aligned and in native byte order, so that strided code can access them."""
        bits = self.address
        for extent, stride in zip(self.shape, self.strides, strict=True):
            bits |= stride if extent > 1 else 0
        return not self.swapped and bits % self.itemsize == 0

    @property
    def is_dense(self) -> bool:
        """Whether it is addressable and row-major, with no gaps."""
        if self.swapped or self.address % self.itemsize:
            return False
        expected = self.itemsize
        for extent, stride in zip(self.shape[::-1], self.strides[::-1], strict=True):
            if extent > 1 and stride != expected:
                return self.is_empty
            expected *= extent
        return True

    @property
    def span(self) -> tuple[int, int]:
        """The address of its first byte, and the one after its last."""
        if self.is_empty:
            return 0, 0
        ends = [self.address, self.address + self.itemsize]
        for extent, stride in zip(self.shape, self.strides, strict=True):
            ends[stride > 0] += (extent - 1) * stride
        return ends[0], ends[1]

    @property
    def element_strides(self) -> tuple[int, ...]:
        """As a kernel gets them: 0 along an axis of one element."""
        return tuple(step // self.itemsize * (n > 1) for n, step in zip(self.shape, self.strides, strict=True))

    def as_numpy(self, dtype: DType) -> Array:
        """A NumPy view of the same memory, which must be on the host."""
        if isinstance(self.owner, np.ndarray):
            return self.owner
        return np.empty(self.shape, dtype.numpy) if self.is_empty else self._opaque().view(dtype.numpy)

    def _opaque(self) -> Array:
        interface = {
            "version": 3,
            "data": (self.address, self.read_only is not None),
            "shape": self.shape,
            "strides": self.strides,
            "typestr": f"|V{self.itemsize}",
            "descr": [("", f"|V{self.itemsize}")],  # optional, but NumPy 2.1.0 crashes without it
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface, owner=self.owner))

    def may_overlap(self, other: View) -> bool:
        (low, high), (other_low, other_high) = self.span, other.span
        return low < other_high and other_low < high and self.on_host == other.on_host

    def overlaps(self, other: View) -> bool:
        """Whether the views share a byte. Also true if that is too costly to decide. No element is read."""
        try:
            limit: Any = _MAX_OVERLAP_WORK
            return self.may_overlap(other) and np.shares_memory(self._opaque(), other._opaque(), max_work=limit)
        except (np.exceptions.TooHardError, OverflowError):
            return True

    def coincides(self, other: View) -> bool:
        """Whether both are the very same dense elements."""
        same = (self.address, self.shape, self.itemsize) == (other.address, other.shape, other.itemsize)
        return same and self.is_dense and other.is_dense

    @property
    def overlaps_itself(self) -> bool:
        """Whether two of its elements share a byte. Also true if that is too costly to decide."""
        if self.is_dense:
            return False
        axes = sorted((abs(stride), size) for size, stride in zip(self.shape, self.strides, strict=True) if size > 1)
        reach, nested = self.itemsize, True
        for stride, size in axes:
            nested = nested and stride >= reach
            reach += stride * (size - 1)
        if nested or self.is_empty:
            return False
        if math.prod(self.shape) > _MAX_OVERLAP_WORK:
            return True
        offsets = sum(np.ix_(*[np.arange(size) * stride for stride, size in axes]))
        return bool((np.diff(np.sort(offsets, axis=None)) < self.itemsize).any())


def dense_strides(shape: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) * itemsize for axis in range(len(shape)))


def allocate(shape: tuple[int, ...], dtype: DType) -> Array:
    """An uninitialised array, which starts on a cache line unless it is small."""
    size = math.prod(shape) * dtype.itemsize
    try:
        if size < ALIGNED_FROM:
            return np.empty(shape, dtype.numpy)
        memory = np.empty(size + ALIGNMENT, np.uint8)
    except ValueError:
        raise MemoryError(f"An array of shape {shape} and type {dtype} is too large to allocate.") from None
    return np.ndarray(shape, dtype.numpy, memory, -memory.ctypes.data % ALIGNMENT)


def tidied(value: Any, needs_dense: bool) -> Any:
    """Converts a small input to a plain NumPy or PyTorch array, row-major if `needs_dense`.

    This is a shortcut to the native entry, and validates nothing: in any doubtful case it returns `value` itself.
    """
    try:
        if math.prod(value.shape) >= LARGE_COPY:
            return value
        if type(value) in (np.ndarray, np.memmap):
            return np.asarray(value, order="C" if needs_dense else "K")
        library = type(value).__module__.partition(".")[0]
        if library == "torch":
            return value.contiguous() if needs_dense and not value.is_contiguous() else value
        return tidied(np.from_dlpack(value), needs_dense) if library == "jaxlib" else value
    except Exception:  # `view_of` will say what is wrong
        return value


def view_of(name: str, value: object, stream: int | None = None) -> View:
    """Describes `value`, the argument `name`. One that is on a device is made ready for use on DLPack's `stream`."""
    if isinstance(value, np.ndarray | np.generic):
        return _numpy_view(name, value)
    if isinstance(value, type) or not hasattr(value, "__dlpack__"):
        raise ArgumentError(
            f"{name} must be a NumPy array or support DLPack, but is of type {type(value).__name__}. "
            "Convert it with numpy.asarray()."
        )
    try:
        producer, read_only = _exportable(value)
        if stream is not None and producer.__dlpack_device__()[0] in (dlpack.CPU, dlpack.CUDA_HOST):
            stream = None
        view = _dlpack_view(dlpack.borrow(producer, stream))
    except MemoryError:
        raise
    except Exception as error:  # each library has its own exception types
        raise ArgumentError(f"{name}, of type {type(value).__name__}, cannot be read by DLPack: {error}") from error
    return replace(view, read_only=read_only) if read_only else view


def _numpy_view(name: str, value: Array | np.generic) -> View:
    if isinstance(value, getattr(sys.modules.get("numpy.ma"), "MaskedArray", ())):  # `np.ma` would import it
        raise ArgumentError(f"{name} is a masked array, and a kernel would ignore the mask. Pass {name}.filled().")
    array = np.asarray(value)
    read_only = None if array.flags.writeable and isinstance(value, np.ndarray) else "it is read-only"
    dtype = array.dtype
    address, swapped = array.ctypes.data, not dtype.isnative
    return View(
        address, array.shape, array.strides, _type_name(dtype), dtype.itemsize, array, read_only, swapped=swapped
    )


@lru_cache(64)
def _type_name(dtype: np.dtype[Any]) -> str:
    return dtype.name  # NumPy recomputes this on every access


def _exportable(value: Any) -> tuple[Any, str | None]:
    """The object to export by DLPack, and any reason that it is read-only which its capsule would not show."""
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(value, torch.Tensor):
        if value.is_neg():  # its memory holds the opposite sign
            return value.detach().resolve_neg(), "it is a lazily negated view; pass its resolve_neg()"
        if value.requires_grad:
            tracked = "it requires grad; call the kernel under torch.no_grad()"
            return value.detach(), tracked if torch.is_grad_enabled() else None
    library = type(value).__module__.partition(".")[0]
    return value, "its library's arrays are immutable" if library in _IMMUTABLE_LIBRARIES else None


def _dlpack_view(borrowed: dlpack.Borrowed) -> View:
    tensor = borrowed.tensor
    shape, itemsize = tuple(tensor.shape[: tensor.ndim]), max(tensor.bits // 8, 1)
    if min(shape, default=1) < 0 or (not tensor.data and 0 not in shape):
        raise BufferError("it has no memory")
    strides = dense_strides(shape, itemsize)
    if tensor.strides:
        strides = tuple(stride * itemsize for stride in tensor.strides[: tensor.ndim])
    address = (tensor.data or 0) + tensor.byte_offset
    read_only = None if borrowed.writable else "it is read-only"
    device = tensor.device_type, tensor.device_id
    return View(address, shape, strides, borrowed.type_name, itemsize, borrowed, read_only, device)
