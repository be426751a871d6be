"""PyTorch and CuPy behind one interface, and stand-ins for both that run over the fake driver.

array(values)      a copy on the current GPU, complete when it returns
numpy(x)           a copy on the host, after the work on the current stream
assign(x, source)  queued on the current stream
stall()            keeps the current stream busy, so that a missing wait shows
stream(), on(stream), device(ordinal), from_dlpack(x), address(x), synchronize()
capture()          a context in which the current stream is captured; it gives a function that replays the graph
"""

import contextlib
import threading
from types import SimpleNamespace

import numpy as np
from support.fake_driver import GLOBAL, LEGACY

from cinnpy.backends.cuda.runtime import driver
from cinnpy.backends.runtime import dlpack
from cinnpy.backends.runtime.arrays import view_of
from cinnpy.ir.expr.dtypes import DType

_STALL_CYCLES = 200_000_000


class Torch:
    def __init__(self, torch):
        self._torch = torch
        self.stream, self.on, self.device = torch.cuda.Stream, torch.cuda.stream, torch.cuda.device
        self.from_dlpack, self.synchronize = torch.from_dlpack, torch.cuda.synchronize

    def array(self, values):
        x = self._torch.tensor(values, device="cuda")
        self.synchronize()
        return x

    def numpy(self, x):
        return x.cpu().numpy()

    def assign(self, x, source):
        x.copy_(source)

    def address(self, x):
        return x.data_ptr()

    def stall(self):
        self._torch.cuda._sleep(_STALL_CYCLES)

    @contextlib.contextmanager
    def capture(self):
        graph = self._torch.cuda.CUDAGraph()
        with self._torch.cuda.graph(graph):
            yield graph.replay


class CuPy:
    def __init__(self, cupy):
        self._cupy = cupy
        self.device, self.from_dlpack, self.numpy = cupy.cuda.Device, cupy.from_dlpack, cupy.asnumpy
        self.assign, self.synchronize = cupy.copyto, cupy.cuda.runtime.deviceSynchronize
        spin = f"const long long start = clock64(); while (clock64() - start < {_STALL_CYCLES});"
        self._spin = cupy.RawKernel(f'extern "C" __global__ void spin() {{ {spin} }}', "spin")

    def array(self, values):
        x = self._cupy.array(values)
        self.synchronize()
        return x

    def address(self, x):
        return x.data.ptr

    def stream(self):
        return self._cupy.cuda.Stream(non_blocking=True)

    def on(self, stream):
        return stream

    def stall(self):
        self._spin((1,), (1,), ())

    @contextlib.contextmanager
    def capture(self):
        graphs = []
        with self.stream() as stream:
            stream.begin_capture(self._cupy.cuda.runtime.streamCaptureModeGlobal)
            try:
                yield lambda: graphs[0].launch()
            finally:
                graphs.append(stream.end_capture())


class _Array:
    """Exports itself by the rules of PyTorch's `Tensor.__dlpack__`, which are stricter than CuPy's."""

    def __init__(self, library, memory, ordinal, owner=None):
        self.library, self.memory, self.ordinal, self.owner = library, memory, ordinal, owner
        self.shape, self.dtype = memory.shape, memory.dtype

    def __getitem__(self, key):
        return type(self)(self.library, self.memory[key], self.ordinal, self.owner)

    def __dlpack_device__(self):
        return dlpack.CUDA, self.ordinal

    def __dlpack__(self, *, stream=None, max_version=None):
        if self.library.name == "torch" and self.ordinal != self.library.ordinal:
            raise BufferError("Can't export tensors on a different CUDA device index.")
        if stream != -1 and (stream or LEGACY) != self.library.current:
            with driver.Device.of(self.ordinal).active():
                event = driver.call("cuEventCreate", 0)
                driver.call("cuEventRecord", event, self.library.current)
                driver.call("cuStreamWaitEvent", stream or LEGACY, event, 0)
        borrowed = dlpack.borrow(self.memory)
        borrowed.tensor.device_type, borrowed.tensor.device_id = self.__dlpack_device__()
        return borrowed.capsule


class _Tensor(_Array):
    requires_grad, is_cuda = False, True

    @property
    def device(self):
        return f"cuda:{self.ordinal}"

    def is_neg(self):
        return False

    def stride(self):
        return tuple(stride // self.memory.itemsize for stride in self.memory.strides)

    def data_ptr(self):
        return self.memory.ctypes.data


class _CuPyArray(_Array):
    @property
    def strides(self):
        return self.memory.strides

    @property
    def data(self):
        return SimpleNamespace(ptr=self.memory.ctypes.data, device_id=self.ordinal)


class StandIn(threading.local):
    """`module` has as much of the library `name` as cinnpy uses. Each thread has its own current stream and GPU."""

    def __init__(self, name, fake, blocking=False):
        self.name, self._fake, self._blocking = name, fake, blocking
        self.current, self.ordinal, self.synchronize = LEGACY, 0, fake.finish
        self._array = _Tensor if name == "torch" else _CuPyArray
        if name == "torch":
            self.module = SimpleNamespace(
                Tensor=_Tensor,
                nn=SimpleNamespace(Parameter=_Tensor),
                cuda=SimpleNamespace(device=self.device, is_initialized=lambda: True),
                _C=SimpleNamespace(_cuda_getCurrentRawStream=self._current),
                is_grad_enabled=lambda: True,
            )
        else:
            self.module = SimpleNamespace(ndarray=_CuPyArray, cuda=SimpleNamespace(get_current_stream=self._current))

    def _current(self, ordinal):
        return self.current

    @contextlib.contextmanager
    def _setting(self, name, value):
        before = getattr(self, name)
        setattr(self, name, value)
        try:
            yield
        finally:
            setattr(self, name, before)

    def on(self, stream):
        return self._setting("current", stream)

    def device(self, ordinal):
        return self._setting("ordinal", ordinal)

    def stream(self):
        return self._fake.new_stream(self._blocking)

    def array(self, values):
        memory = np.ndarray(values.shape, values.dtype, self._fake.new_memory(values.nbytes + 1, self.ordinal))
        memory[...] = values
        return self._array(self, memory, self.ordinal)

    def numpy(self, x):
        self._fake.queue_of(self.current, x.ordinal).run_until()
        return x.memory.copy()

    def assign(self, x, source):
        self._fake.queue_of(self.current).enqueue(lambda: np.copyto(x.memory, source.memory))

    def address(self, x):
        return x.memory.ctypes.data

    def from_dlpack(self, x):
        view = view_of("x", x, self.current)
        return self._array(self, view.as_numpy(DType[view.type_name]), view.device[1], view)

    def stall(self):
        """The fake driver puts off all work anyway."""

    @contextlib.contextmanager
    def capture(self):
        """In the driver's default mode, which is the strictest, and which `Device.active` would relax."""
        stream, graphs = self.stream(), []

        def replay():
            with driver.Device.of(self.ordinal).active():
                driver.call("cuGraphLaunch", graphs[0], self.current)

        driver.call("cuStreamBeginCapture", stream, driver.api().CUstreamCaptureMode(GLOBAL))
        try:
            with self.on(stream):
                yield replay
        finally:
            graphs.append(driver.call("cuGraphInstantiate", driver.call("cuStreamEndCapture", stream), 0))
