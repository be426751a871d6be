"""The short path of a call: the launches that were planned for an earlier call, repeated on new addresses.

Binding and planning depend on the arguments' layouts, and on their addresses only through alignment, equality and
overlap. A call that agrees with an earlier one in all of those would get the same launches.
"""

from __future__ import annotations

import ctypes
import itertools
import operator
import sys
import threading
from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache
from typing import Any

from cinnpy.backends.cuda.launches import LaunchSequence
from cinnpy.backends.cuda.runtime import foreign
from cinnpy.backends.cuda.runtime.device_array import DeviceArray
from cinnpy.backends.cuda.runtime.driver import LEGACY_STREAM, Device, LoadedModule, call, capture_of
from cinnpy.backends.cuda.runtime.gpu_queue import launch_failure
from cinnpy.backends.runtime.arrays import View
from cinnpy.ir.errors import BackendError

_MAX_LAYOUTS = 256
_VECTOR_BYTES = 16  # no variant assumes more alignment than this
Reader = Callable[[Any], tuple[Hashable, int | None]]  # an argument's layout, and its address if it is an array


def _tensor(x: Any) -> tuple[Hashable, int]:
    is_tracked = x.requires_grad and sys.modules["torch"].is_grad_enabled()
    return (x.shape, x.stride(), x.dtype, x.device, x.is_neg(), is_tracked), x.data_ptr()


def _cupy_array(x: Any) -> tuple[Hashable, int]:
    return (x.shape, x.strides, x.dtype, x.data.device_id), x.data.ptr


def _scalar(x: Any) -> tuple[Hashable, None]:
    return repr(x), None  # since 0.0 == -0.0 and 1 == True


@lru_cache(256)
def _reader(kind: Any) -> Reader:
    """Raises for any other type. A subclass may give its attributes another meaning."""
    readers: dict[object, Reader] = {DeviceArray: DeviceArray._layout, int: _scalar, float: _scalar, bool: _scalar}
    if torch := sys.modules.get("torch"):
        readers |= {torch.Tensor: _tensor, torch.nn.Parameter: _tensor}
    if cupy := sys.modules.get("cupy"):
        readers[cupy.ndarray] = _cupy_array
    return readers[kind]


def _described(args: Sequence[Any]) -> tuple[Hashable, list[int]]:
    """What a call's launches depend on, apart from overlap, or else None; and the arrays' addresses."""
    key, addresses = [], []
    try:
        for value in args:
            kind: Any = type(value)
            layout, address = _reader(kind)(value)
            if address is not None:
                addresses.append(address)
                layout = layout, address % _VECTOR_BYTES if address else None, addresses.index(address)
            key.append(layout)
    except Exception:  # binding will say if anything is wrong with the argument
        return None, []
    return tuple(key), addresses


class Replays:
    """The calls of one kernel that can be repeated, and how many have been."""

    def __init__(self) -> None:
        self._known: dict[Hashable, _Replay] = {}
        self.count = 0

    def run(self, args: Sequence[Any], stream: object) -> Any:
        """What the call returns, or None if it needs to be planned."""
        key, addresses = _described(args)
        replay = self._known.get(key)
        result = None if replay is None else replay.run(list(args), addresses, stream)
        self.count += result is not None
        return result

    def record(self, args: Sequence[Any], run: LaunchSequence, device: Device, module: LoadedModule) -> None:
        """Keeps a call that has succeeded, if it used all its arrays in place and had nothing to wait for."""
        (key, addresses), (problem,) = _described(args), run.problems
        signature, views = problem.binding.signature, problem.binding.views
        if key is None or run.plan.has_checks or not views or any(view.on_host for view in views.values()):
            return
        used = dict(zip(signature.buffers, problem.slots[len(signature.scalars) :], strict=True))
        if addresses == [used[buffer] for buffer in views] == [view.address for view in views.values()]:
            if len(self._known) >= _MAX_LAYOUTS:
                self._known.clear()
            self._known[key] = _Replay(run, device, module)


class _Replay:
    def __init__(self, run: LaunchSequence, device: Device, module: LoadedModule) -> None:
        binding = run.problems[0].binding
        signature, passed = binding.signature, binding.passed
        position = {param.value: k for k, param in enumerate(signature.params)}
        self._device, self._module = device, module
        self._libraries = list(dict.fromkeys(filter(None, map(foreign.library_of, passed.values()))))
        self._result = operator.itemgetter(*[position[x] for x in signature.outputs])
        self._allocated = [
            (position[x], k, binding.shapes[x], x.dtype) for k, x in enumerate(signature.buffers) if x not in passed
        ]
        self._own = [position[x] for x in signature.buffers if x not in passed or isinstance(passed[x], DeviceArray)]
        self._overlaps = [
            (i, j, *_overlapping_distances(a, b))
            for (i, (x, a)), (j, (y, b)) in itertools.combinations(enumerate(binding.views.items()), 2)
            if (x in signature.outputs or y in signature.outputs) and a.address != b.address
        ]
        *self._offsets, self._workspace = itertools.accumulate(run.workspace, initial=0)
        first, count = len(signature.scalars), len(signature.buffers) + len(self._offsets)
        self._addresses: Any = (ctypes.c_uint64 * count)()
        self._writing = threading.Lock()  # the driver reads the addresses after it has released the GIL
        slots = {kernel.symbol: kernel.params for kernel in run.plan.kernels}
        for launch in run.launches:
            for number, slot in enumerate(slots[launch.symbol]):
                if first <= slot < first + count:
                    launch.read_from(number, ctypes.addressof(self._addresses) + 8 * (slot - first))
        self._launches = [(x, (module.function(x.symbol, 0), *x.extents, x.shared)) for x in run.launches]

    def run(self, args: list[Any], addresses: list[int], named: object) -> Any:
        for i, j, low, high in self._overlaps:
            if low < addresses[i] - addresses[j] < high:
                return None
        device = self._device
        if not (self._workspace or self._allocated or device.holds_anything()) and device.is_current():
            return self._launch(args, addresses, self._stream(named))
        with device.active():
            result = self._launch(args, addresses, stream := self._stream(named))
            if stream is not None and device.holds_anything() and capture_of(stream) is None:
                device.release_finished()
            return result

    def _stream(self, named: object) -> int | None:
        """The call's stream, unless an array would have to be held for it."""
        # A library frees memory in the order of its current stream, and a graph needs our own arrays for ever.
        streams = {foreign.current_stream(library, self._device.ordinal) for library in self._libraries}
        if named is not None:
            streams.add(foreign.stream_number(named))
        stream = streams.pop() if streams else foreign.captured_stream(self._device.ordinal) or LEGACY_STREAM
        return None if streams or (self._own and stream != LEGACY_STREAM and capture_of(stream) is not None) else stream

    def _launch(self, args: list[Any], addresses: list[int], stream: int | None) -> Any:
        if stream is None:
            return None
        device = self._device
        for position, number, shape, dtype in self._allocated:
            args.insert(position, DeviceArray(device, shape, dtype, stream))
            addresses.insert(number, args[position]._layout()[1])
        for position in self._own:
            args[position]._ready_on(stream)
        if not self._writing.acquire(blocking=False):
            return None
        base = 0
        try:
            device.captured.add(self._module)  # a graph may capture it, and no event says when it has run
            if self._offsets:
                base = device.allocate(self._workspace, stream)
                addresses += [base + offset for offset in self._offsets]
            self._addresses[:] = addresses
            for launch, configuration in self._launches:
                try:
                    call("cuLaunchKernel", *configuration, stream, launch.parameters, 0)
                except BackendError as error:
                    raise launch_failure(launch, error) from None
        finally:
            self._writing.release()
            if base:
                call("cuMemFreeAsync", base, stream)
            if self._own:
                done = device.end_of(stream)
                for position in self._own:
                    args[position]._used_until(stream, done)
        return self._result(args)


def _overlapping_distances(a: View, b: View) -> tuple[int, int]:
    """The open range of `a.address - b.address` over which arrays with these layouts may overlap."""
    distance = a.address - b.address
    return distance + b.span[0] - a.span[1], distance + b.span[1] - a.span[0]
