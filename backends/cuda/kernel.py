"""Built CUDA kernels: for a GPU, or emulated on the CPU."""

from __future__ import annotations

import itertools
import os
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from cinnpy.backends.cuda import limits
from cinnpy.backends.cuda.codegen.plan import Variant
from cinnpy.backends.cuda.emulator import EmulatedModule, EmulatedQueue, find_compiler
from cinnpy.backends.cuda.launches import DeviceProblem, Launch, LaunchSequence, Planner
from cinnpy.backends.cuda.nvrtc import Binary, Resources, compile_source
from cinnpy.backends.cuda.runtime import driver
from cinnpy.backends.cuda.runtime.gpu_queue import GpuQueue, queue_for
from cinnpy.backends.cuda.runtime.replay import Replays
from cinnpy.backends.cuda.runtime.transfers import Transfers
from cinnpy.backends.kernel import Kernel, Timing, bind_items
from cinnpy.backends.runtime.binding import Binding, Viewer, bind, host_view
from cinnpy.backends.runtime.staging import stage_all
from cinnpy.ir.errors import BackendError, ScheduleError
from cinnpy.ir.expr import index
from cinnpy.ir.nodes.module import Module
from cinnpy.ir.support import settings
from cinnpy.ir.support.caching import cached_property
from cinnpy.ir.support.dump import dump
from cinnpy.ir.support.locks import critical_section

_ROUNDS = 7
_ROUND_SECONDS = 0.01
_MAX_REPEATS = 256


def build_cuda(module: Module, emulate: bool) -> Kernel:
    return EmulatedKernel(module) if emulate else GpuKernel(module)


def without_waiting(kernel: Kernel) -> Kernel:
    """The kernel with its checks of indices as device-side assertions, if it has any on a GPU."""
    waits = isinstance(kernel, GpuKernel) and kernel._planner.default_plan.has_checks
    return GpuKernel(kernel.module, asserting=True) if waits else kernel


class CudaKernel(Kernel):
    """`source`, `asm` and `resources` describe the default variant: 32-bit indices, and aligned, distinct arrays."""

    def __init__(self, module: Module, arch: str, asserting: bool = False, **options: object) -> None:
        super().__init__(module, **options)
        self.arch = arch
        self._require_instructions(arch, ScheduleError)
        self._planner = Planner(module, asserting)
        self._planner.check_static_limits(arch)

    def _require_instructions(self, arch: str, error: type[Exception]) -> None:
        for intrinsic in [hint.intrinsic for hint in self.module.tensorized]:
            if missing := limits.lacks(arch, intrinsic.features):
                raise error(
                    f"{self.module.name} uses {intrinsic.name}, which needs {missing[0]}, but the GPU is {arch}."
                )

    @property
    def source(self) -> str:
        return self._planner.default_plan.source

    @cached_property
    def _binary(self) -> Binary:
        return compile_source(self.source, self.arch)

    @property
    def asm(self) -> str:
        return self._binary.ptx

    @property
    def resources(self) -> dict[str, Resources]:
        """The registers, spills and shared memory of each GPU kernel, by its name in `source`."""
        return {
            kernel.symbol: self._binary.resources(
                kernel.symbol, index.as_int(kernel.dynamic_shared + kernel.static_shared)
            )
            for kernel in self._planner.default_plan.kernels
        }

    def export(self, path: str | os.PathLike[str]) -> list[Path]:
        """Writes the source, the cubin and the launch sizes to `path` with .cu, .cubin and .json added."""
        with critical_section():
            from cinnpy.backends.cuda.export import export

        return export(self._planner, self.module.signature, self.arch, path)

    def _bind(self, args: Sequence[Any], mapped: bool, viewer: Viewer) -> list[Binding]:
        signature = self.module.signature
        return bind_items(signature, args, viewer) if mapped else [bind(signature, args, viewer)]


class GpuKernel(CudaKernel):
    """A call returns once its work is queued, unless it has arrays on the host or checks indices."""

    def __init__(self, module: Module, asserting: bool = False) -> None:
        super().__init__(module, module.target.arch or driver.current_arch() or limits.DEFAULT_ARCH, asserting)
        self._loaded: dict[tuple[Variant, int], driver.LoadedModule] = {}
        self._replays, self._planned = Replays(), 0
        ptx = self.asm  # compiled now, so that a failure comes from build
        dump(module.name, "ptx", lambda: ptx, "ptx")

    def __call__(self, *args: Any, stream: object = None) -> Any:
        if not settings.switch("CINNPY_DEBUG_SYNC") and (result := self._replays.run(args, stream)) is not None:
            return result
        self._planned += 1
        return self._run_call(args, stream, mapped=False)[0]

    def __repr__(self) -> str:
        short, calls = self._replays.count, self._replays.count + self._planned
        return super().__repr__()[:-1] + (f"; {short} of {calls} calls took the short path>" if calls else ">")

    def map(self, *args: Any, stream: object = None) -> list[Any]:
        return self._run_call(args, stream, mapped=True)

    def benchmark(self, *args: Any, stream: object = None) -> float:
        """The median time of the launches on the GPU, in seconds. Copies to and from the host are not counted."""
        seconds: list[float] = []
        self._run_call(args, stream, False, lambda queue, run: seconds.append(self._time(queue, run)))
        return seconds[0]

    def _time_stages(self, args: Sequence[Any]) -> Timing:
        with critical_section():
            from cinnpy.ir.planning.origins import Origins

        origins, timings = Origins(self.module), []

        def time(queue: GpuQueue, run: LaunchSequence) -> None:
            nests = zip(run.plan.kernels, self._planner.program.nests, strict=True)
            blocks = {kernel.symbol: origins.of_nest(nest) for kernel, nest in nests}
            rounds = []
            for _ in range(_ROUNDS):
                # The kernels run in order, so that each finds its inputs as a call leaves them.
                self._start(queue, run, run.launches)  # keeps the GPU busy while the rest is queued
                events = [driver.Event(queue.device, queue.stream, timed=True)]
                for launch in run.launches:
                    self._start(queue, run, [launch])
                    events.append(driver.Event(queue.device, queue.stream, timed=True))
                rounds.append([after.seconds_since(before) for before, after in itertools.pairwise(events)])
            medians = map(statistics.median, zip(*rounds, strict=True))
            stages = dict.fromkeys([blocks[launch.symbol] for launch in run.launches], 0.0)
            for launch, seconds in zip(run.launches, medians, strict=True):
                stages[blocks[launch.symbol]] += seconds
            timings.append(Timing(sum(stages.values()), stages, run.problems[0].binding.scalars))

        self._run_call(args, None, False, time)
        return timings[0]

    def _time(self, queue: GpuQueue, run: LaunchSequence) -> float:
        seconds: list[float] = []
        repeats = 1
        while len(seconds) < _ROUNDS:
            self._start(queue, run, run.launches)  # keeps the GPU busy while the rest is queued
            before = driver.Event(queue.device, queue.stream, timed=True)
            self._start(queue, run, run.launches * repeats)
            elapsed = driver.Event(queue.device, queue.stream, timed=True).seconds_since(before)
            if elapsed < _ROUND_SECONDS and repeats < _MAX_REPEATS:
                repeats *= 4
            else:
                seconds.append(elapsed / repeats)
        return statistics.median(seconds)

    def _start(self, queue: GpuQueue, run: LaunchSequence, launches: Sequence[Launch]) -> None:
        for launch in launches:
            queue.launch(self._module_on(queue.device, run), launch)

    def _run_call(
        self,
        args: Sequence[Any],
        stream: object,
        mapped: bool,
        perform: Callable[[GpuQueue, LaunchSequence], None] | None = None,
    ) -> list[Any]:
        values = [item for value in args for item in (value if mapped and isinstance(value, list | tuple) else [value])]
        with queue_for(values, stream) as queue:
            if perform is not None:
                queue.refuse_capture("it times the kernel")
            if self._planner.default_plan.has_checks:
                queue.refuse_capture(f"{self.module.name} waits for the GPU to check indices that come from data")
            transfers = Transfers(queue, self._bind(args, mapped, queue.view), self._planner.default_plan.may_alias)
            run = self._planner.prepare(transfers.problems, mapped, queue.device.arch, queue)
            if perform is None:
                self._start(queue, run, run.launches)
            else:
                perform(queue, run)
            run.check(queue)
            if perform is None and not mapped and run.launches:
                self._replays.record(args, run, queue.device, self._module_on(queue.device, run))
            return transfers.finish()

    def _module_on(self, device: driver.Device, run: LaunchSequence) -> driver.LoadedModule:
        key = run.variant, device.ordinal
        if key not in self._loaded:
            arch = self.module.target.arch or device.arch
            self._require_instructions(arch, BackendError)
            is_built = run.variant == self._planner.default and arch == self.arch
            binary = self._binary if is_built else compile_source(run.plan.source, arch)
            self._loaded[key] = driver.LoadedModule(device, binary.cubin)
        return self._loaded[key]


class EmulatedKernel(CudaKernel):
    """With `reverse`, a call runs blocks and threads from the last to the first. No result may depend on that."""

    def __init__(self, module: Module) -> None:
        find_compiler()
        super().__init__(module, module.target.arch or limits.DEFAULT_ARCH, emulate=True)
        self._built: dict[str, EmulatedModule] = {}

    def __call__(self, *args: Any, reverse: bool = False) -> Any:
        return self._run_call(args, reverse, mapped=False)[0]

    def map(self, *args: Any, reverse: bool = False) -> list[Any]:
        return self._run_call(args, reverse, mapped=True)

    def _run_call(self, args: Sequence[Any], reverse: bool, mapped: bool) -> list[Any]:
        staged = stage_all(self._bind(args, mapped, host_view), self._planner.default_plan.may_alias)
        problems = [
            DeviceProblem(call.binding, [array.ctypes.data for array in call.arrays.values()]) for call in staged
        ]
        queue = EmulatedQueue(bool(reverse))
        run = self._planner.prepare(problems, mapped, self.arch, queue)
        for launch in run.launches:
            if run.plan.source not in self._built:
                local = max(kernel.local for kernel in run.plan.kernels)
                self._built[run.plan.source] = EmulatedModule(run.plan.source, local)
            queue.launch(self._built[run.plan.source], launch)
        run.check(queue)
        return [call.finish() for call in staged]
