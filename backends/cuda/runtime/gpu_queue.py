"""One call's work on a stream of a real GPU: launches, temporary memory and copies."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterator

import numpy as np

from cinnpy.backends.cuda import limits
from cinnpy.backends.cuda.launches import Launch
from cinnpy.backends.cuda.nvrtc import compile_source
from cinnpy.backends.cuda.runtime import foreign
from cinnpy.backends.cuda.runtime.device_array import DeviceArray, download
from cinnpy.backends.cuda.runtime.driver import Device, Event, LoadedModule, call, capture_of
from cinnpy.backends.runtime.arrays import Array, View, view_of
from cinnpy.ir.errors import ArgumentError, BackendError
from cinnpy.ir.expr.dtypes import DType
from cinnpy.ir.support import settings

_COPY_THREADS = 256
_COPY_BLOCKS = 1 << 16
_COPY_SOURCE = """
// `axes` has an extent and the two strides in bytes for each axis, innermost first.
extern "C" __global__ void copy_strided(char* to, const char* from, const long long* axes, int rank, int unit,
                                        long long count, long long threads) {
  for (long long i = blockIdx.x * %d + threadIdx.x; i < count; i += threads) {
    char* target = to;
    const char* source = from;
    for (long long rest = i, axis = 0; axis < rank; rest /= axes[3 * axis++]) {
      target += rest %% axes[3 * axis] * axes[3 * axis + 1];
      source += rest %% axes[3 * axis] * axes[3 * axis + 2];
    }
    if (unit == 8) *(long long*)target = *(const long long*)source;
    if (unit == 4) *(int*)target = *(const int*)source;
    if (unit == 2) *(short*)target = *(const short*)source;
    if (unit == 1) *target = *source;
  }
}
"""


@contextlib.contextmanager
def queue_for(values: list[object], stream: object) -> Iterator[GpuQueue]:
    """A queue on the GPU that `values` are on, whose context is current meanwhile."""
    with foreign.placement(values, stream) as (device, number):
        queue = GpuQueue(device, number)
        try:
            yield queue
        except BaseException:
            with contextlib.suppress(BackendError):  # after a fault on the GPU, every later call fails too
                queue.close()
            raise
        queue.close()


def view_anywhere(name: str, value: object) -> View:
    """An array of any library on any device, for its type and shape alone. No stream is made to wait for another."""
    if isinstance(value, DeviceArray):
        return value._view()
    if foreign.has_only_interface(value):
        return foreign.interface_view(name, value, 0)[0]
    if foreign.ordinal_of(value) is None:
        return view_of(name, value)
    with foreign.placement([value], None) as (_, stream):
        return view_of(name, value, stream)


class GpuQueue:
    """While `stream` is captured into a CUDA graph, launches and temporaries go into the graph.

    Outputs and tables of arguments have to outlast a replay, so they are made outside the graph and never freed.
    """

    def __init__(self, device: Device, stream: int) -> None:
        self.device, self.stream = device, stream
        self._is_captured = capture_of(stream) is not None
        self._scratch: list[int] = []
        self._arrays: list[DeviceArray] = []
        self._producers: set[int] = set()  # the streams that came with CUDA array interfaces
        self._held: list[object] = []

    def refuse_capture(self, cause: str) -> None:
        """Raises during a capture, for work that makes the host wait. Nothing is queued, so the capture stays valid."""
        if self._is_captured:
            raise BackendError(f"This call cannot be captured in a CUDA graph, because {cause}.")

    def view(self, name: str, value: object) -> View:
        """Describes an argument, and orders this stream after the work that is pending on it."""
        if isinstance(value, DeviceArray):
            self._arrays.append(value)
            value._ready_on(self.stream)
            view = value._view()
        elif foreign.has_only_interface(value):
            view, producer = foreign.interface_view(name, value, self.device.ordinal)
            if producer is not None and producer != self.stream:
                Event(self.device, producer).make_stream_wait(self.stream)
                self._producers.add(producer)
        else:
            view = view_of(name, value, self.stream)
        if view.on_host:
            self.refuse_capture(f"{name} is in the host's memory. Pass an array on the GPU")
            return view
        if view.device[0] not in foreign.ON_GPU:
            raise ArgumentError(f"{name} is on a device of DLPack type {view.device[0]}, which is not a CUDA GPU.")
        if view.device[1] != self.device.ordinal:
            raise ArgumentError(
                f"{name} is on GPU {view.device[1]}, but an earlier argument is on GPU {self.device.ordinal}. "
                "Move them to one GPU."
            )
        # If the library frees memory in the order of this same stream, it cannot reuse the memory too early.
        library = foreign.library_of(value)
        is_ordered = library is not None and foreign.current_stream(library, self.device.ordinal) == self.stream
        if not is_ordered and not isinstance(value, DeviceArray):
            self._held.append(view.owner)
        return view

    def new_array(self, shape: tuple[int, ...], dtype: DType) -> View:
        stream = self.device.own_stream if self._is_captured else self.stream
        return self.view("", DeviceArray(self.device, shape, dtype, stream))

    def scratch(self, size: int) -> int:
        self._scratch.append(self.device.allocate(size, self.stream))
        return self._scratch[-1]

    def upload(self, array: Array) -> int:
        if self._is_captured:
            outside = self.device.own_stream
            address = self.device.allocate(array.nbytes, outside)
            call("cuMemcpyHtoDAsync", address, array.ctypes.data, array.nbytes, outside)
            call("cuStreamSynchronize", outside)
            return address
        address = self.scratch(array.nbytes)
        if array.size:
            call("cuMemcpyHtoDAsync", address, array.ctypes.data, array.nbytes, self.stream)
            self._held.append(array)
        return address

    def download(self, address: int, array: Array) -> None:
        download(address, array, self.stream)

    def wait(self) -> None:
        call("cuStreamSynchronize", self.stream)
        self._held.clear()

    def copy(self, target: View, source: View) -> None:
        """Copies between views of one shape on the GPU, whatever their strides and alignment."""
        if target.is_empty:
            return
        axes = [axis for axis in zip(target.shape, target.strides, source.strides, strict=True) if axis[0] > 1]
        unit = math.gcd(target.itemsize, target.address, source.address, *[x for axis in axes for x in axis[1:]])
        table = np.array([(target.itemsize // unit, unit, unit), *reversed(axes)], np.int64)
        count = math.prod(table[:, 0].tolist())
        blocks = min(-(-count // _COPY_THREADS), _COPY_BLOCKS)
        values = [target.address, source.address, self.upload(table), len(table), unit, count, blocks * _COPY_THREADS]
        self.launch(_copier(self.device), Launch("copy_strided", (blocks, 1, 1, _COPY_THREADS, 1, 1), 0, values))

    def launch(self, module: LoadedModule, launch: Launch) -> None:
        function = module.function(launch.symbol, limits.max_shared(self.device.arch) if launch.shared else 0)
        (self.device.captured.add if self._is_captured else self._held.append)(module)
        try:
            call("cuLaunchKernel", function, *launch.extents, launch.shared, self.stream, launch.parameters, 0)
            if settings.switch("CINNPY_DEBUG_SYNC") and not self._is_captured:
                call("cuStreamSynchronize", self.stream)
        except BackendError as error:
            raise launch_failure(launch, error) from None

    def close(self) -> None:
        for address in filter(None, self._scratch):
            call("cuMemFreeAsync", address, self.stream)
        done = Event(self.device, self.stream)
        for array in self._arrays:
            array._used_until(self.stream, done)
        for producer in self._producers:
            done.make_stream_wait(producer)
        if self._is_captured:  # as with any graph, other libraries' arrays are for the caller to keep alive
            self.device.captured.update(self._arrays)
        else:
            self.device.hold(done, self._held)


def launch_failure(launch: Launch, error: BackendError) -> BackendError:
    grid, block = tuple(launch.extents[:3]), tuple(launch.extents[3:])
    return BackendError(f"The GPU kernel {launch.symbol}, on grid {grid} and block {block}: {error}")


@functools.cache
def _copier(device: Device) -> LoadedModule:
    return LoadedModule(device, compile_source(_COPY_SOURCE % _COPY_THREADS, device.arch).cubin)
