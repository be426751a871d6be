"""NVIDIA's driver, through `cuda.bindings`. Every call goes through `call`, which checks its return code."""

from __future__ import annotations

import collections
import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from cinnpy.backends.cuda.nvrtc import INSTALL_HINT
from cinnpy.ir.errors import BackendError
from cinnpy.ir.support.locks import PerProcessLock, critical_section

LEGACY_STREAM = 1  # the default stream, as the driver, DLPack and the CUDA array interface all number it
_OLDEST_DRIVER = 13000
_WITHOUT_GPU = "To run the kernel on the CPU instead, build it with emulate=True."
_ADVICE = {
    "CUDA_ERROR_NO_DEVICE": f"No NVIDIA GPU is visible. Check nvidia-smi and CUDA_VISIBLE_DEVICES. {_WITHOUT_GPU}",
    "CUDA_ERROR_STUB_LIBRARY": f"The libcuda that was found is a stub. Install NVIDIA's driver. {_WITHOUT_GPU}",
    "CUDA_ERROR_NOT_INITIALIZED": 'CUDA does not survive a fork. Start processes by the "spawn" method.',
    "CUDA_ERROR_NO_BINARY_FOR_GPU": 'The kernel was built for another GPU. Lower it with target="cuda".',
    "CUDA_ERROR_STREAM_CAPTURE_IMPLICIT": "The default stream is unusable during this capture. Pass stream=.",
}
# The pool keeps freed memory, up to 1 / _POOL_SHARE of the GPU's. By default it would release all of it at each sync.
_POOL_SHARE = 8


@functools.cache
def api() -> Any:
    """The module `cuda.bindings.driver`, initialised."""
    try:
        with critical_section():
            from cuda.bindings import driver
    except ImportError as error:
        raise BackendError(f"Running on a GPU needs the cuda extra. {INSTALL_HINT}") from error
    try:
        initialised = driver.cuInit(0)
    except RuntimeError as error:
        raise BackendError(
            f"No NVIDIA driver was found (libcuda.so.1). Install one that supports CUDA 13. {_WITHOUT_GPU}"
        ) from error
    _checked("cuInit", initialised)
    version = _checked("cuDriverGetVersion", driver.cuDriverGetVersion())
    if version < _OLDEST_DRIVER:
        raise BackendError(
            f"This NVIDIA driver supports CUDA {version // 1000}.{version % 1000 // 10}, and cinnpy needs 13.0 or "
            f"later. Upgrade the driver. {_WITHOUT_GPU}"
        )
    return driver


def call(name: str, *args: object) -> Any:
    return _checked(name, getattr(api(), name)(*args))


def _checked(name: str, returned: tuple[Any, ...]) -> Any:
    status, *results = returned
    if not int(status):
        return results[0] if results else None
    if status.name == "CUDA_ERROR_OUT_OF_MEMORY":
        raise MemoryError(f"The GPU is out of memory ({name}).")
    raise BackendError(f"{name} failed with {status.name}. {_ADVICE.get(status.name, '')}".rstrip())


def current_ordinal() -> int:
    """The GPU whose context this thread is using, or else the first."""
    return int(call("cuCtxGetDevice")) if int(call("cuCtxGetCurrent")) else 0


def arch_of(ordinal: int) -> str:
    handle, names = call("cuDeviceGet", ordinal), api().CUdevice_attribute
    major = call("cuDeviceGetAttribute", names.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, handle)
    minor = call("cuDeviceGetAttribute", names.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, handle)
    if major < 8:
        raise BackendError(f"GPU {ordinal} is an sm_{major}{minor}, and cinnpy needs sm_80 or later. {_WITHOUT_GPU}")
    return f"sm_{major}{minor}"


def capture_of(stream: int) -> int | None:
    """The number of the CUDA graph capture that `stream` is part of, if any. Its device must be active."""
    if not int(call("cuStreamIsCapturing", stream)):
        return None
    returned = api().cuStreamGetCaptureInfo(stream)
    _checked("cuStreamGetCaptureInfo", returned)
    return int(returned[2])


_devices: dict[int, Device] = {}
_opening = PerProcessLock()


class Device:
    """A GPU and its primary context, which PyTorch, CuPy and JAX use too. Both are kept until the process ends."""

    @staticmethod
    def of(ordinal: int) -> Device:
        with _opening():
            if ordinal not in _devices:
                _devices[ordinal] = Device(ordinal)
            return _devices[ordinal]

    def __init__(self, ordinal: int) -> None:
        driver, handle = api(), call("cuDeviceGet", ordinal)
        self.ordinal, self.arch = ordinal, arch_of(ordinal)
        self._context = call("cuDevicePrimaryCtxRetain", handle)
        self._held: collections.deque[tuple[Event, object]] = collections.deque()
        self._holding = PerProcessLock()
        self.captured: set[object] = set()  # what CUDA graphs use; a graph can be replayed at any later time
        self._put_off: dict[int, list[Callable[[], object]]] = {}  # by thread
        self._default_end: Event | None = None
        with self.active():
            properties = driver.CUmemPoolProps()
            properties.allocType = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
            properties.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
            properties.location.id = ordinal
            self._pool = call("cuMemPoolCreate", properties)
            kept = driver.cuuint64_t(call("cuDeviceTotalMem", handle) // _POOL_SHARE)
            call(
                "cuMemPoolSetAttribute", self._pool, driver.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, kept
            )
            # For freeing arrays, which may outlive the streams that they were used on, and for work outside a capture.
            self.own_stream = int(call("cuStreamCreate", int(driver.CUstream_flags.CU_STREAM_NON_BLOCKING)))

    def is_current(self) -> bool:
        return int(call("cuCtxGetCurrent")) == int(self._context)

    def end_of(self, stream: int) -> Event:
        """An event at or after the end of the work so far on `stream`."""
        if stream != LEGACY_STREAM:  # it may be destroyed, and its number given to another
            return Event(self, stream)
        if self._default_end is None:
            self._default_end = Event(self, stream)
        else:
            call("cuEventRecord", self._default_end.handle, stream)
        return self._default_end

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Makes the context current in this thread, and afterwards puts back the one that was."""
        call("cuCtxPushCurrent", self._context)
        try:
            # In the default mode, loading a module or querying any event would invalidate a capture in any thread.
            mode = call("cuThreadExchangeStreamCaptureMode", api().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
            try:
                yield
            finally:
                call("cuThreadExchangeStreamCaptureMode", mode)
        finally:
            call("cuCtxPopCurrent")

    def allocate(self, size: int, stream: int) -> int:
        if size >= 1 << 63:
            raise MemoryError(f"{size} bytes are too many to allocate.")
        return int(call("cuMemAllocFromPoolAsync", size, self._pool, stream)) if size else 0

    def when_dropped(self, owner: object, release: Callable[[], object]) -> None:
        weakref.finalize(owner, self._release, release).atexit = False

    def _release(self, release: Callable[[], object]) -> None:
        # Nothing can be freed in a context that has failed, or that was inherited through a fork.
        with contextlib.suppress(BackendError), self.active():
            release()

    def hold(self, until: Event, owners: object) -> None:
        """Keeps `owners` alive until the GPU reaches `until` and a later call finds that it has."""
        self._held.append((until, owners))
        self.release_finished()

    def holds_anything(self) -> bool:
        return bool(self._held) or threading.get_ident() in self._put_off

    def release_finished(self) -> None:
        """Releases the owners whose events are done, and what this thread put off. Not for use in a capture."""
        with self._holding():
            while self._held and self._held[0][0].is_done():
                self._held.popleft()
        for release in self._put_off.pop(threading.get_ident(), ()):
            release()

    def defer(self, release: Callable[[], object]) -> None:
        """Defers `release` to this thread's next call outside a capture: no other thread can tell when that is."""
        self._put_off.setdefault(threading.get_ident(), []).append(release)


class Event:
    """An event recorded at the current end of `stream`. The device must be active."""

    def __init__(self, device: Device, stream: int, timed: bool = False) -> None:
        flags = api().CUevent_flags
        self._capture = capture_of(stream)
        self.handle = call("cuEventCreate", int(flags.CU_EVENT_DEFAULT if timed else flags.CU_EVENT_DISABLE_TIMING))
        device.when_dropped(self, functools.partial(call, "cuEventDestroy", self.handle))
        call("cuEventRecord", self.handle, stream)

    def make_stream_wait(self, stream: int) -> None:
        """Makes later work on `stream` wait for this point.

        A dependency may not cross the boundary of a graph capture. If only `stream` is being captured, the host waits
        for the event instead. If the event is in a capture that `stream` is not part of, whoever replays the graph must
        wait.
        """
        if self._capture == capture_of(stream):
            call("cuStreamWaitEvent", stream, self.handle, 0)
        elif self._capture is None:
            call("cuEventSynchronize", self.handle)

    def is_done(self) -> bool:
        returned = api().cuEventQuery(self.handle)
        if returned[0].name == "CUDA_ERROR_NOT_READY":
            return False
        _checked("cuEventQuery", returned)
        return True

    def seconds_since(self, start: Event) -> float:
        call("cuEventSynchronize", self.handle)
        return float(call("cuEventElapsedTime", start.handle, self.handle)) / 1000


class LoadedModule:
    """A cubin on a device, which must be active."""

    def __init__(self, device: Device, cubin: bytes) -> None:
        self._handle = call("cuModuleLoadData", cubin)
        device.when_dropped(self, functools.partial(call, "cuModuleUnload", self._handle))
        self._functions: dict[str, Any] = {}

    def function(self, symbol: str, max_shared: int) -> Any:
        """`max_shared` is the most dynamic shared memory that any launch may give the function, or 0 for none."""
        if symbol not in self._functions:
            function = call("cuModuleGetFunction", self._handle, symbol.encode())
            if max_shared:  # above 48 KB a kernel has to opt in
                limit = api().CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                call("cuFuncSetAttribute", function, limit, max_shared)
            self._functions[symbol] = function
        return self._functions[symbol]


def current_arch() -> str | None:
    """That of the current GPU, if there is one."""
    try:
        return arch_of(current_ordinal())
    except BackendError:
        return None
