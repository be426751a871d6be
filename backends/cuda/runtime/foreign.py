"""Finding out which GPU and stream a call is for, and reading the CUDA array interface."""

from __future__ import annotations

import operator
import sys
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np

from cinnpy.backends.cuda.runtime import driver
from cinnpy.backends.runtime import dlpack
from cinnpy.backends.runtime.arrays import View, dense_strides
from cinnpy.ir.errors import ArgumentError, BackendError

ON_GPU = (dlpack.CUDA, dlpack.CUDA_MANAGED)


def library_of(value: object) -> str | None:
    """The library that owns `value`, if it is PyTorch or CuPy, whose allocators follow a current stream."""
    for name, array_class in (("torch", "Tensor"), ("cupy", "ndarray")):
        if isinstance(value, getattr(sys.modules.get(name), array_class, ())):
            return name
    return None


def current_stream(library: str, ordinal: int) -> int:
    if library == "torch":  # as Inductor's and Triton's launchers ask, since the public way builds a Stream object
        return int(sys.modules["torch"]._C._cuda_getCurrentRawStream(ordinal)) or driver.LEGACY_STREAM
    return stream_number(sys.modules["cupy"].cuda.get_current_stream(ordinal))


def captured_stream(ordinal: int) -> int | None:
    """PyTorch's or CuPy's current stream on the GPU, which must be active, if it is being captured into a graph."""
    for library, is_used in (("torch", _torch_uses_cuda()), ("cupy", hasattr(sys.modules.get("cupy"), "ndarray"))):
        stream = current_stream(library, ordinal) if is_used else driver.LEGACY_STREAM
        if stream != driver.LEGACY_STREAM and driver.capture_of(stream) is not None:
            return stream
    return None


def is_capturing(ordinal: int) -> bool:
    """A best-effort test for a graph capture on the active GPU. The driver can only be asked about one stream."""
    try:
        driver.capture_of(driver.LEGACY_STREAM)  # which fails while a blocking stream is captured
        return captured_stream(ordinal) is not None
    except BackendError:
        return True


def _selected(ordinal: int) -> AbstractContextManager[object]:
    """Makes the GPU PyTorch's current one, as its `__dlpack__` demands. Making the context current is not enough."""
    return sys.modules["torch"].cuda.device(ordinal) if _torch_uses_cuda() else nullcontext()


def _torch_uses_cuda() -> bool:
    torch: Any = sys.modules.get("torch")
    return hasattr(torch, "cuda") and torch.cuda.is_initialized()


def stream_number(stream: Any) -> int:
    """The driver's handle for a stream of any library."""
    if hasattr(stream, "__cuda_stream__"):
        number = stream.__cuda_stream__()[1]
    elif isinstance(stream, driver.api().CUstream):
        number = int(stream)
    else:
        number = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
    if not isinstance(number, int) or isinstance(number, bool) or not 0 <= number < 1 << 64:
        raise ArgumentError(
            f"stream must be a CUDA stream, such as PyTorch's or CuPy's, or its handle, not {stream!r}."
        )
    return number or driver.LEGACY_STREAM


@contextmanager
def placement(values: Iterable[Any], stream: object) -> Iterator[tuple[driver.Device, int]]:
    """Yields the device and the stream for a call, with the device active.

    The device is that of the first array on a GPU. The stream is `stream`, or else the one that the arrays imply.
    """
    placed = [(value, ordinal) for value in values if (ordinal := ordinal_of(value)) is not None]
    device = driver.Device.of(placed[0][1] if placed else driver.current_ordinal())
    with _selected(device.ordinal), device.active():
        if stream is not None:
            yield device, stream_number(stream)
        elif library := next(filter(None, (library_of(value) for value, _ in placed)), None):
            yield device, current_stream(library, device.ordinal)
        else:  # on the default stream, a call on the results of captured calls would be left out of their graph
            yield device, (captured_stream(device.ordinal) if placed else None) or driver.LEGACY_STREAM


def ordinal_of(value: Any) -> int | None:
    """The GPU that `value` is on, if any."""
    try:
        if has_only_interface(value):
            view = interface_view("", value, 0)[0]
            return None if view.is_empty else view.device[1]
        kind, ordinal = value.__dlpack_device__()
    except Exception:  # a scalar, or something that binding will refuse by name
        return None
    return int(ordinal) if kind in ON_GPU else None


def has_only_interface(value: object) -> bool:
    return not hasattr(value, "__dlpack__") and hasattr(value, "__cuda_array_interface__")


def interface_view(name: str, value: Any, ordinal: int) -> tuple[View, int | None]:
    """Reads `__cuda_array_interface__`: a view, and the stream on which the producer may have work pending.

    An empty array counts as being on GPU `ordinal`.
    """
    try:
        interface = value.__cuda_array_interface__
        shape, dtype = tuple(map(operator.index, interface["shape"])), np.dtype(interface["typestr"])
        address, read_only = operator.index(interface["data"][0]), interface["data"][1]
        strides = tuple(map(operator.index, interface.get("strides") or dense_strides(shape, dtype.itemsize)))
        stream = interface.get("stream")
        if interface.get("mask") is not None:
            raise ValueError("it has a mask, which a kernel would ignore")
        if not dtype.isnative or len(strides) != len(shape) or min(shape, default=0) < 0:
            raise ValueError("it is byte-swapped, or its shape and strides do not agree")
        if stream is not None and operator.index(stream) <= 0:
            raise ValueError(f"the interface does not allow stream {stream}")
        if 0 not in shape:
            attribute = driver.api().CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
            ordinal = int(driver.call("cuPointerGetAttribute", attribute, address))
    except (LookupError, TypeError, ValueError, OverflowError, BackendError) as error:
        raise ArgumentError(f"{name} cannot be read through its __cuda_array_interface__: {error}") from error
    type_name = "bfloat16" if dtype == np.dtype("V2") else dtype.name  # as PyTorch writes it
    reason = "it is read-only" if read_only else None
    return View(address, shape, strides, type_name, dtype.itemsize, value, reason, (dlpack.CUDA, ordinal)), stream
