"""A stand-in for libcuda, beneath the real `cuda.bindings`, that runs launches in the emulator.

It is as unhelpful as NVIDIA's documentation allows. Queued work runs only when something waits for it, no stream waits
for another by itself, memory is freed as early as its stream permits, and new and freed memory is poisoned. It cannot
be unloaded, so only a process of its own may install it.

Stream capture follows the CUDA programming guide ("Prohibited and Unhandled Operations") and the documentation of
cuThreadExchangeStreamCaptureMode. A prohibited call fails, and invalidates the capture.
"""

import collections
import ctypes
import itertools
import subprocess
import threading
import traceback
from ctypes import POINTER, c_char_p, c_float, c_int, c_size_t, c_uint, c_uint64

import numpy as np

from cinnpy.backends.cuda import emulator, nvrtc
from cinnpy.backends.cuda.launches import Launch

_LOADER = """
extern "C" {
void* (*resolve)(const char*);
int cuGetProcAddress_v2(const char* name, void** function, int, unsigned long long, int*) {
  *function = resolve(name);
  return 0;
}
}
"""
INVALID_VALUE, OUT_OF_MEMORY, NO_DEVICE, INVALID_DEVICE, INVALID_CONTEXT = 1, 2, 100, 101, 201
INVALID_HANDLE, NOT_FOUND, NOT_READY, ILLEGAL_ADDRESS = 400, 500, 600, 700
CAPTURE_UNSUPPORTED, CAPTURE_INVALIDATED, CAPTURE_MERGE, CAPTURE_UNJOINED = 900, 901, 902, 904
CAPTURE_ISOLATION, CAPTURE_IMPLICIT, CAPTURED_EVENT = 905, 906, 907
GLOBAL, THREAD_LOCAL, RELAXED = range(3)
LEGACY = 1
_ARCHS = [(9, 0), (8, 0)]
_CONTEXTS = 0x1000
_Handle, _Out = c_uint64, POINTER(c_uint64)
_PROTOTYPES = {}


class DriverError(Exception):
    pass


def entry(*argtypes):
    def register(method):
        _PROTOTYPES[method.__name__] = ctypes.CFUNCTYPE(c_int, *argtypes)
        return method

    return register


def require(condition, code):
    if not condition:
        raise DriverError(code)


def forbid(captures, code):
    for capture in captures:
        capture.is_valid = False
    require(not captures, code)


class Capture:
    def __init__(self, number, origin, mode):
        self.number, self.origin, self.mode, self.thread = number, origin, mode, threading.get_ident()
        self.nodes, self.allocations, self.unjoined, self.is_valid = [], set(), set(), True


class Stream:
    def __init__(self, blocking=False):
        self.work, self.done, self.blocking, self.capture = [], 0, blocking, None

    def enqueue(self, work):
        require(not self.capture or self.capture.is_valid, CAPTURE_INVALIDATED)
        (self.capture.nodes if self.capture else self.work).append(work)

    def forbid_capture(self):
        forbid([self.capture] if self.capture else [], CAPTURE_UNSUPPORTED)

    def run_until(self, position=None):
        while self.done < (len(self.work) if position is None else position):
            self.done += 1
            self.work[self.done - 1]()
            self.work[self.done - 1] = None


class FakeDriver:
    def __init__(self, folder, capacity=1 << 30):
        self.capacity = capacity
        self.calls = collections.Counter()
        self.launches = []  # (kernel, extents, stream)
        self.failing = {}  # the code that each of these calls returns
        self.version = 13000
        self.memory, self.modules, self.events = {}, {}, {}
        self._freed, self._functions, self._sources = [], {}, {}
        self._captures, self._graphs = [], {}
        self._streams = collections.defaultdict(Stream)
        self._handles = itertools.count(0x10000, 16)
        self._local, self._lock = threading.local(), threading.RLock()
        self._clock = 0
        self._callbacks = {name: prototype(self._checked(name)) for name, prototype in _PROTOTYPES.items()}
        self._resolve = ctypes.CFUNCTYPE(ctypes.c_void_p, c_char_p)(self._address_of)
        path = folder / "libcuda.so.1"
        command = [*emulator.find_compiler(), "-x", "c++", "-", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o"]
        subprocess.run([*command, path], input=_LOADER.encode(), check=True)
        self._library = ctypes.CDLL(str(path))
        ctypes.c_void_p.in_dll(self._library, "resolve").value = ctypes.cast(self._resolve, ctypes.c_void_p).value
        self._compile, nvrtc._compile = nvrtc._compile, self._compile_and_remember

    def _address_of(self, name):
        return ctypes.cast(self._callbacks.get(name.decode()), ctypes.c_void_p).value

    def _compile_and_remember(self, source, arch, *options):
        made = self._compile(source, arch, *options)
        self._sources[made[0]] = source, arch
        return made

    def _checked(self, name):
        def call(*args):
            with self._lock:
                self.calls[name] += 1
                try:
                    return self.failing.get(name) or getattr(self, name)(*args) or 0
                except DriverError as error:
                    return error.args[0]
                except Exception:
                    traceback.print_exc()
                    return ILLEGAL_ADDRESS

        return call

    @property
    def contexts(self):
        return vars(self._local).setdefault("stack", [])

    @property
    def _ordinal(self):
        require(self.contexts, INVALID_CONTEXT)
        return self.contexts[-1] - _CONTEXTS

    def _stream(self, handle):
        if handle in (0, LEGACY):
            forbid([capture for capture in self._captures if capture.origin.blocking], CAPTURE_IMPLICIT)
            return self._streams[self._ordinal, LEGACY]
        require(handle in self._streams, INVALID_HANDLE)
        return self._streams[handle]

    def _unsafe_in_capture(self):
        mode, thread = getattr(self._local, "mode", GLOBAL), threading.get_ident()
        strict = [capture for capture in self._captures if RELAXED not in (mode, capture.mode)]
        forbid([x for x in strict if x.thread == thread or mode == x.mode == GLOBAL], CAPTURE_UNSUPPORTED)

    def _point_of(self, event):
        """For the host to query or wait for."""
        capture = self.events[event]["capture"]
        forbid([capture] if capture else [], CAPTURED_EVENT)
        self._unsafe_in_capture()
        return self.events[event]["point"]

    def _new(self, table, value, out):
        out[0] = next(self._handles)
        table[out[0]] = value

    def _block_at(self, address):
        found = [block for start, block in self.memory.items() if start <= address < start + block[0].size]
        require(found, INVALID_VALUE)
        return found[0]

    # What a test does in the part of another library.

    def new_stream(self, blocking=False):
        handle = next(self._handles)
        self._streams[handle] = Stream(blocking)
        return handle

    def queue_of(self, stream, ordinal=0):
        return self._streams[(ordinal, LEGACY) if stream == LEGACY else stream]

    def new_memory(self, size, ordinal=0):
        room = np.full(size + 256, 0xFF, np.uint8)
        block = room[-room.ctypes.data % 256 :][:size]
        self.memory[block.ctypes.data] = block, ordinal
        return block

    def finish(self):
        for stream in list(self._streams.values()):
            stream.run_until()

    # The driver's entry points.

    @entry(c_uint)
    def cuInit(self, flags):
        require(flags == 0, INVALID_VALUE)

    @entry(POINTER(c_int))
    def cuDriverGetVersion(self, out):
        out[0] = self.version

    @entry(POINTER(c_int), c_int)
    def cuDeviceGet(self, out, ordinal):
        require(0 <= ordinal < len(_ARCHS), INVALID_DEVICE)
        out[0] = ordinal

    @entry(POINTER(c_int), c_int, c_int)
    def cuDeviceGetAttribute(self, out, attribute, device):
        out[0] = _ARCHS[device][{75: 0, 76: 1}[attribute]]

    @entry(POINTER(c_int))
    def cuDeviceGetCount(self, out):
        out[0] = len(_ARCHS)

    @entry(_Out, c_int)
    def cuDeviceTotalMem(self, out, device):
        out[0] = self.capacity

    @entry(_Handle, c_int, c_int)
    def cuDeviceGetName(self, out, room, device):
        ctypes.memmove(out, b"fake\0", 5)

    @entry(_Out, c_int)
    def cuDevicePrimaryCtxRetain(self, out, device):
        out[0] = _CONTEXTS + device

    @entry(_Handle)
    def cuCtxPushCurrent(self, context):
        require(0 <= context - _CONTEXTS < len(_ARCHS), INVALID_CONTEXT)
        self.contexts.append(context)

    @entry(_Out)
    def cuCtxPopCurrent(self, out):
        out[0] = self.contexts.pop()

    @entry(_Out)
    def cuCtxGetCurrent(self, out):
        out[0] = self.contexts[-1] if self.contexts else 0

    @entry(POINTER(c_int))
    def cuCtxGetDevice(self, out):
        out[0] = self._ordinal

    @entry()
    def cuCtxSynchronize(self):
        require(self.contexts, INVALID_CONTEXT)
        forbid(self._captures, CAPTURE_UNSUPPORTED)
        self.finish()

    @entry(_Out, POINTER(c_int))
    def cuMemPoolCreate(self, out, properties):
        require(properties[:3] == [1, 0, 1], INVALID_VALUE)  # pinned, not exported, on a device
        self._unsafe_in_capture()
        out[0] = 0x2000 + properties[3]

    @entry(_Handle, c_int, _Out)
    def cuMemPoolSetAttribute(self, pool, attribute, value):
        require(attribute == 4 and value[0] > 0, INVALID_VALUE)

    @entry(_Out, c_size_t, _Handle, _Handle)
    def cuMemAllocFromPoolAsync(self, out, size, pool, stream):
        require(size and pool == 0x2000 + self._ordinal and self._stream(stream), INVALID_VALUE)
        require(size < self.capacity, OUT_OF_MEMORY)
        if not (capture := self._stream(stream).capture):
            self._unsafe_in_capture()
        out[0] = self.new_memory(size, self._ordinal).ctypes.data
        if capture:
            capture.allocations.add(out[0])

    @entry(_Handle, _Handle)
    def cuMemFreeAsync(self, address, stream):
        require(address in self.memory, INVALID_VALUE)
        queue, block = self._stream(stream), self.memory[address][0]
        if queue.capture:
            require(address in queue.capture.allocations, INVALID_VALUE)
            queue.enqueue(lambda: block.fill(0xFF))
        else:
            self._unsafe_in_capture()
            queue.run_until()
            block.fill(0xFF)
        self._freed.append(self.memory.pop(address)[0])

    @entry(_Handle, _Handle, c_size_t, _Handle)
    def cuMemcpyHtoDAsync(self, target, source, size, stream):
        require(self._block_at(target) is self._block_at(target + size - 1), INVALID_VALUE)
        self._stream(stream).forbid_capture()  # as the host's memory is pageable
        self._stream(stream).work.append(lambda: ctypes.memmove(target, source, size))

    @entry(_Handle, _Handle, c_size_t, _Handle)
    def cuMemcpyDtoHAsync(self, target, source, size, stream):
        require(self._block_at(source) is self._block_at(source + size - 1), INVALID_VALUE)
        self._stream(stream).forbid_capture()
        self._stream(stream).work.append(lambda: ctypes.memmove(target, source, size))

    @entry(POINTER(c_int), c_int, _Handle)
    def cuPointerGetAttribute(self, out, attribute, address):
        require(attribute == 9, INVALID_VALUE)
        out[0] = self._block_at(address)[1]

    @entry(_Out, c_uint)
    def cuStreamCreate(self, out, flags):
        require(self.contexts, INVALID_CONTEXT)
        out[0] = self.new_stream()

    @entry(_Handle)
    def cuStreamSynchronize(self, stream):
        self._stream(stream).forbid_capture()
        self._unsafe_in_capture()
        self._stream(stream).run_until()

    @entry(_Handle, _Handle, c_uint)
    def cuStreamWaitEvent(self, stream, event, flags):
        queue, capture = self._stream(stream), self.events[event]["capture"]
        recorded_on, position = self.events[event]["point"]
        if not capture:
            forbid([queue.capture] if queue.capture else [], CAPTURE_ISOLATION)
            queue.enqueue(lambda: recorded_on.run_until(position))
            return
        require(capture in self._captures, INVALID_VALUE)
        forbid([capture] if stream in (0, LEGACY) else [], CAPTURE_IMPLICIT)
        forbid([capture, queue.capture] if queue.capture not in (None, capture) else [], CAPTURE_MERGE)
        queue.capture = capture
        if queue is capture.origin:
            capture.unjoined.discard(recorded_on)
        else:
            capture.unjoined.add(queue)

    @entry(POINTER(c_int))
    def cuThreadExchangeStreamCaptureMode(self, mode):
        mode[0], self._local.mode = getattr(self._local, "mode", GLOBAL), mode[0]

    @entry(_Handle, c_int)
    def cuStreamBeginCapture(self, stream, mode):
        require(stream not in (0, LEGACY) and not self._stream(stream).capture, CAPTURE_UNSUPPORTED)
        self._captures.append(Capture(next(self._handles), self._stream(stream), mode))
        self._stream(stream).capture = self._captures[-1]

    @entry(_Handle, POINTER(c_int))
    def cuStreamIsCapturing(self, stream, status):
        require(stream not in (0, LEGACY) or not any(x.origin.blocking for x in self._captures), CAPTURE_IMPLICIT)
        capture = self._stream(stream).capture
        status[0] = 0 if not capture else 1 if capture.is_valid else 2

    @entry(_Handle, POINTER(c_int), *[_Out] * 5)
    def cuStreamGetCaptureInfo(self, stream, status, number, graph, dependencies, edges, count):
        self.cuStreamIsCapturing(stream, status)
        number[0], count[0] = status[0] and self._stream(stream).capture.number, 0

    @entry(_Handle, _Out)
    def cuStreamEndCapture(self, stream, out):
        capture = self._stream(stream).capture
        self._captures.remove(capture)
        for queue in self._streams.values():
            queue.capture = None if queue.capture is capture else queue.capture
        require(capture.is_valid, CAPTURE_INVALIDATED)
        require(not capture.unjoined, CAPTURE_UNJOINED)
        self._new(self._graphs, capture.nodes, out)

    @entry(_Out, _Handle, c_uint64)
    def cuGraphInstantiateWithFlags(self, out, graph, flags):
        self._new(self._graphs, self._graphs[graph], out)

    @entry(_Handle, _Handle)
    def cuGraphLaunch(self, graph, stream):
        for node in self._graphs[graph]:
            self._stream(stream).enqueue(node)

    @entry(_Out, c_uint)
    def cuEventCreate(self, out, flags):
        self._new(self.events, {"timed": not flags & 2, "ordinal": self._ordinal}, out)

    @entry(_Handle, _Handle)
    def cuEventRecord(self, event, stream):
        require(self.events[event]["ordinal"] == self._ordinal, INVALID_HANDLE)
        queue = self._stream(stream)
        self.events[event].update(point=(queue, len(queue.work)), time=self._clock, capture=queue.capture)

    @entry(_Handle)
    def cuEventQuery(self, event):
        stream, position = self._point_of(event)
        require(stream.done >= position, NOT_READY)

    @entry(_Handle)
    def cuEventSynchronize(self, event):
        Stream.run_until(*self._point_of(event))

    @entry(POINTER(c_float), _Handle, _Handle)
    def cuEventElapsedTime(self, out, start, end):
        for event in (start, end):
            require(self.events[event]["timed"], INVALID_HANDLE)
            self.cuEventQuery(event)
        out[0] = self.events[end]["time"] - self.events[start]["time"]

    @entry(_Handle)
    def cuEventDestroy(self, event):
        del self.events[event]

    @entry(_Out, _Handle)
    def cuModuleLoadData(self, out, image):
        self._unsafe_in_capture()
        # The ELF header says how long the file is, so no more than that is read.
        alike = [cubin for cubin in self._sources if cubin[:64] == ctypes.string_at(image, 64)]
        source, arch = next(self._sources[cubin] for cubin in alike if cubin == ctypes.string_at(image, len(cubin)))
        require(arch == "sm_{}{}".format(*_ARCHS[self._ordinal]), 209)
        self._new(self.modules, (emulator.EmulatedModule(source), source, self._ordinal), out)

    @entry(_Handle)
    def cuModuleUnload(self, module):
        self._unsafe_in_capture()
        del self.modules[module]

    @entry(_Out, _Handle, c_char_p)
    def cuModuleGetFunction(self, out, module, name):
        params = dict(emulator._KERNEL.findall(self.modules[module][1]))
        require(name.decode() in params, NOT_FOUND)
        arity = params[name.decode()].count(",") + 1
        self._new(self._functions, {"module": module, "name": name.decode(), "arity": arity, "shared": 48 << 10}, out)

    @entry(_Handle, c_int, c_int)
    def cuFuncSetAttribute(self, function, attribute, value):
        require(attribute == 8 and value <= (227, 163)[self._ordinal] << 10, INVALID_VALUE)
        self._functions[function]["shared"] = value

    @entry(_Handle, *[c_uint] * 7, _Handle, POINTER(_Out), _Handle)
    def cuLaunchKernel(self, handle, *rest):
        *extents, shared, stream, parameters, extra = rest
        function = self._functions[handle]
        require(self.modules[function["module"]][2] == self._ordinal, INVALID_HANDLE)
        require(all(extents) and shared <= function["shared"] and not extra, INVALID_VALUE)
        launch = Launch(function["name"], extents, shared, [parameters[i][0] for i in range(function["arity"])])
        self.launches.append((function["name"], tuple(extents), stream))
        self._clock += 2  # milliseconds
        queue = emulator.EmulatedQueue(backwards=False)
        self._stream(stream).enqueue(lambda: queue.launch(self.modules[function["module"]][0], launch))
