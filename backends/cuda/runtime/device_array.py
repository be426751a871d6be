"""The arrays that a kernel allocates on a GPU."""

from __future__ import annotations

import functools
import math
from collections.abc import Hashable
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import numpy as np

from cinnpy.backends.cuda.runtime import foreign
from cinnpy.backends.cuda.runtime.driver import LEGACY_STREAM, Device, Event, call
from cinnpy.backends.runtime import dlpack
from cinnpy.backends.runtime.arrays import Array, View, dense_strides
from cinnpy.ir.expr.dtypes import DType

_UNKNOWN_STREAM = -1  # also DLPack's way of asking for no synchronisation


@dataclass
class _Allocation:
    device: Device
    address: int
    uses: dict[int, Event]  # for each stream, the event after cinnpy's last use
    lent_to: set[int] = field(default_factory=set)  # the streams of other libraries

    def make_stream_wait(self, stream: int) -> None:
        for event in list(self.uses.values()):
            event.make_stream_wait(stream)

    def free(self) -> None:
        # The garbage collector can run during a capture, which a wait for the whole GPU would invalidate.
        if self.lent_to and foreign.is_capturing(self.device.ordinal):
            self.device.defer(self.free)
            return
        if self.lent_to - {LEGACY_STREAM}:
            call("cuCtxSynchronize")  # those streams may be unknown, or gone by now
        stream = LEGACY_STREAM if self.lent_to else self.device.own_stream
        self.make_stream_wait(stream)
        call("cuMemFreeAsync", self.address, stream)


class DeviceArray:
    """A dense array in a GPU's memory, which may still be being computed.

    Pass it to a kernel, to `torch.from_dlpack`, `cupy.asarray` or the like, none of which copies it, or call `numpy()`.
    """

    def __init__(self, device: Device, shape: tuple[int, ...], dtype: DType, stream: int) -> None:
        self.shape = shape
        self._dtype = dtype
        address = device.allocate(math.prod(shape) * dtype.itemsize, stream)
        self._allocation = _Allocation(device, address, {stream: device.end_of(stream)})
        if address:
            device.when_dropped(self, self._allocation.free)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._dtype.numpy

    def __repr__(self) -> str:
        return f"<DeviceArray {self._dtype}{list(self.shape)} on GPU {self._allocation.device.ordinal}>"

    def __reduce__(self) -> Any:
        raise TypeError("A DeviceArray cannot be pickled or copied, since its memory is on a GPU. Call its numpy().")

    def numpy(self) -> Array:
        """A copy on the host, once the array has been computed."""
        array = np.empty(self.shape, self.dtype)
        if array.size:
            with self._allocation.device.active():
                if self in self._allocation.device.captured:  # a replay may be writing it, on any stream
                    call("cuCtxSynchronize")
                self._allocation.make_stream_wait(LEGACY_STREAM)
                download(self._allocation.address, array, LEGACY_STREAM)
        return array

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("An array on a GPU cannot be given to NumPy without a copy.")
        return np.asarray(self.numpy(), dtype)

    def _view(self) -> View:
        dtype, address = self._dtype, self._allocation.address
        strides = dense_strides(self.shape, dtype.itemsize)
        return View(address, self.shape, strides, dtype.name, dtype.itemsize, self, device=self.__dlpack_device__())

    def _layout(self) -> tuple[Hashable, int]:
        return (self.shape, self._dtype.name, self._allocation.device), self._allocation.address

    def _ready_on(self, stream: int) -> None:
        # Any other stream's number may since have been given to a new one.
        uses = self._allocation.uses
        if stream != LEGACY_STREAM or len(uses) > 1 or stream not in uses:
            self._allocation.make_stream_wait(stream)

    def _used_until(self, stream: int, event: Event) -> None:
        self._allocation.uses[stream] = event

    def _lend(self, stream: int) -> None:
        self._allocation.lent_to.add(stream)
        if stream != _UNKNOWN_STREAM:
            with self._allocation.device.active():
                self._allocation.make_stream_wait(stream)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        self._lend(LEGACY_STREAM)
        self._lend(_UNKNOWN_STREAM)
        data = self._allocation.address, False
        return {"version": 3, "shape": self.shape, "typestr": self.dtype.str, "data": data, "stream": LEGACY_STREAM}

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CUDA, self._allocation.device.ordinal

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        if dl_device is not None and tuple(dl_device) == (dlpack.CPU, 0) and copy is not False:
            return _capsule(self.numpy(), self._dtype, (dlpack.CPU, 0), max_version)
        if copy or (dl_device is not None and tuple(dl_device) != self.__dlpack_device__()):
            raise BufferError("A DeviceArray is exported as it is, or as a copy on the CPU.")
        if stream is not None and (not isinstance(stream, int) or stream < _UNKNOWN_STREAM):
            raise ValueError(f"stream must be None, -1 or the number of a CUDA stream, not {stream!r}.")
        self._lend(stream or LEGACY_STREAM)
        data = self._allocation.address, False
        interface = {"version": 3, "shape": self.shape, "typestr": f"<u{self._dtype.itemsize}", "data": data}
        # NumPy never reads this array's memory.
        disguised = np.asarray(SimpleNamespace(__array_interface__=interface, owner=self)) if data[0] else self.numpy()
        return _capsule(disguised, self._dtype, self.__dlpack_device__(), max_version)


def _capsule(array: Array, dtype: DType, device: tuple[int, int], max_version: tuple[int, int] | None) -> Any:
    """NumPy's capsule, with its type and device overwritten.

    Unlike a deleter written in Python, NumPy's is safe in any thread and at exit.
    """
    borrowed = dlpack.borrow(_Producer(array.view(f"u{dtype.itemsize}"), max_version))
    tensor = borrowed.tensor
    tensor.code, (tensor.device_type, tensor.device_id) = dlpack.type_code(dtype), device
    if not array.size:
        tensor.data = None
    return borrowed.capsule


class _Producer:
    """Exports `array` with the DLPack version that the consumer of the `DeviceArray` asked for."""

    def __init__(self, array: Array, max_version: tuple[int, int] | None) -> None:
        self._export = functools.partial(array.__dlpack__, max_version=max_version)

    def __dlpack__(self, **_: object) -> Any:
        return self._export()


def download(address: int, array: Array, stream: int) -> None:
    if array.size:
        call("cuMemcpyDtoHAsync", array.ctypes.data, address, array.nbytes, stream)
    call("cuStreamSynchronize", stream)
