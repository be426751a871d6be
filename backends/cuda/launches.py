"""Turns validated calls into kernel launches, for both the driver and the emulator."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from cinnpy.backends.cache import cached
from cinnpy.backends.cuda import limits
from cinnpy.backends.cuda.codegen.plan import AXES, KernelLaunchPlan, LaunchPlan, LaunchSizes, Variant
from cinnpy.backends.kernel import naming_item
from cinnpy.backends.runtime.arrays import Array
from cinnpy.backends.runtime.binding import Binding
from cinnpy.ir.errors import ScheduleError
from cinnpy.ir.expr import Var, index
from cinnpy.ir.expr.dtypes import INT64
from cinnpy.ir.expr.walk import free_vars
from cinnpy.ir.nodes.module import Module
from cinnpy.ir.nodes.program import Program
from cinnpy.ir.support.caching import cached_property
from cinnpy.ir.support.dump import dump
from cinnpy.ir.support.locks import critical_section

_SIZE_CACHE_LIMIT = 4096
_WORKSPACE_ALIGNMENT = 256


class DeviceMemory(Protocol):
    """Memory that kernels can reach, and that lasts until the end of a call."""

    def scratch(self, size: int) -> int: ...

    def upload(self, array: Array) -> int: ...

    def download(self, address: int, array: Array) -> None:
        """Waits for the launches so far, and fills `array`."""


class Launch:
    def __init__(self, symbol: str, extents: Sequence[int], shared: int, values: Sequence[int]) -> None:
        self.symbol, self.extents, self.shared = symbol, extents, shared
        # The values, and then a pointer to each. A narrower parameter is the low bytes of its slot.
        self._slots = np.empty(2 * len(values), np.uint64)
        start = self._slots.ctypes.data
        self.parameters = start + 8 * len(values)
        self._slots[:] = [*values, *range(start, self.parameters, 8)]

    def read_from(self, position: int, address: int) -> None:
        """Has a parameter take the value that is at `address` when the kernel is launched."""
        self._slots[len(self._slots) // 2 + position] = address


class DeviceProblem:
    """One checked call, and where its buffers are."""

    def __init__(self, binding: Binding, addresses: Sequence[int]) -> None:
        self.binding = binding
        self.slots = [*np.frombuffer(binding.pack_scalars(), np.uint64).tolist(), *addresses]


@dataclass(frozen=True)
class LaunchSequence:
    """The launches that solve some problems, in order."""

    variant: Variant
    plan: LaunchPlan
    launches: list[Launch]
    problems: Sequence[DeviceProblem]
    statuses: int  # the address of an int32 for each problem
    workspace: Sequence[int]  # the bytes given to each temporary, in the order of their addresses

    def check(self, memory: DeviceMemory) -> None:
        """Raises the error for the first problem in which a kernel's run-time check failed."""
        if not self.plan.has_checks:
            return
        codes = np.empty(len(self.problems), np.int32)
        memory.download(self.statuses, codes)
        for item in np.flatnonzero(codes)[:1]:
            failure = self.plan.failures[codes[item] - 1]
            with _naming(int(item), self.variant):
                raise self.problems[item].binding.failure(failure.message, failure.error)


class Planner:
    """The variants of one module's code, and the choice among them."""

    def __init__(self, module: Module, asserting: bool = False) -> None:
        self._module, self.default = module, Variant(asserting=asserting)
        self._plans: dict[Variant, LaunchPlan] = {}
        self._sized: dict[tuple[object, ...], LaunchSizes] = {}
        self.default_plan = self.plan(self.default)

    @cached_property
    def program(self) -> Program:
        with critical_section():
            from cinnpy.ir.passes.pipeline import lower_to_program

        return lower_to_program(self._module)

    def plan(self, variant: Variant) -> LaunchPlan:
        def make() -> list[bytes]:
            with critical_section():
                from cinnpy.backends.cuda.codegen.emitter import emit

            plan = emit(self.program, variant)
            dump(self._module.name, "cuda", lambda: plan.source, "cu")
            return [plan.packed(self._module)]

        if variant not in self._plans:
            self._plans[variant] = LaunchPlan.unpacked(cached([self._module, repr(variant)], make)[0], self._module)
        return self._plans[variant]

    def check_static_limits(self, arch: str) -> None:
        for kernel in self.default_plan.kernels:
            extents = {axis: index.as_int(extent) for axis, extent in zip(AXES, kernel.extents, strict=True)}
            known = {axis: extent for axis, extent in extents.items() if extent is not None}
            shared = kernel.static_shared + (index.as_int(kernel.dynamic_shared) or 0)
            if excess := limits.excess(kernel.symbol, known, shared, kernel.local, arch):
                raise ScheduleError(excess)

    def prepare(
        self, problems: Sequence[DeviceProblem], mapped: bool, arch: str, memory: DeviceMemory
    ) -> LaunchSequence:
        """Chooses a variant, allocates the workspace and builds the launches.

        Raises every error known before launch.
        """
        variant, sizes = self._choose(problems, self.default._replace(mapped=mapped), arch)
        plan = self.plan(variant)
        aligned_sizes = [
            [-(-size // _WORKSPACE_ALIGNMENT) * _WORKSPACE_ALIGNMENT for size in x.workspace] for x in sizes
        ]
        address = memory.scratch(sum(map(sum, aligned_sizes))) if plan.workspace else 0
        statuses = memory.upload(np.zeros(len(problems), np.int32)) if plan.has_checks else 0
        rows = []
        for item, problem in enumerate(problems):
            rows.append(list(problem.slots))
            for aligned_size in aligned_sizes[item]:
                rows[-1].append(address)
                address += aligned_size
            rows[-1].append(statuses + 4 * item)
        launches: list[Launch] = []
        for phase in plan.phases:
            for step, number in itertools.product(range(max((x.steps[phase[0]] for x in sizes), default=0)), phase):
                kernel = plan.kernels[number]
                work = [
                    (sized.extents[number], sized.dynamic_shared[number], [slots[slot] for slot in kernel.params])
                    for sized, row in zip(sizes, rows, strict=True)
                    if step < sized.steps[number] and all(sized.extents[number])
                    for slots in [[*row, step]]
                    if len({slots[slot] for slot in kernel.skip_if_same}) != 1
                ]
                launches += _batches(kernel, work, memory) if mapped else [Launch(kernel.symbol, *x) for x in work]
        return LaunchSequence(variant, plan, launches, problems, statuses, [*itertools.chain(*aligned_sizes)])

    def _choose(
        self, problems: Sequence[DeviceProblem], variant: Variant, arch: str
    ) -> tuple[Variant, list[LaunchSizes]]:
        """The fastest variant whose assumptions hold for all `problems`."""
        while True:
            sizes = [self._size(variant, item, problem.binding, arch) for item, problem in enumerate(problems)]
            unaligned = {*variant.unaligned, *[slot for sized in sizes for slot in sized.ragged]}
            plan = self.plan(variant)
            for slot, width, _ in plan.alignments:
                if any(slot < len(problem.slots) and problem.slots[slot] % width for problem in problems):
                    unaligned.add(slot)
            wide = variant.wide or any(sized.overflows for sized in sizes)
            aliased = variant.aliased or any(x.slots[a] == x.slots[b] for a, b in plan.distinct for x in problems)
            safer = variant._replace(wide=wide, unaligned=tuple(sorted(unaligned)), aliased=aliased)
            if safer == variant:
                return variant, sizes
            variant = safer

    def _size(self, variant: Variant, item: int, binding: Binding, arch: str) -> LaunchSizes:
        key = (variant, arch, *[binding.scalars[var] for var in self._size_scalars])
        sized = self._sized.get(key)
        if sized is None:
            plan = self.plan(variant)
            with _naming(item, variant):
                binding.require(plan.requirements)
                sized = LaunchSizes.of(plan, binding.scalars)
                for kernel, extents, shared in zip(plan.kernels, sized.extents, sized.dynamic_shared, strict=True):
                    named = dict(zip(AXES, extents, strict=True))
                    if all(extents) and (excess := limits.excess(kernel.symbol, named, shared, 0, arch)):
                        raise binding.failure(excess)
            if len(self._sized) >= _SIZE_CACHE_LIMIT:
                self._sized.clear()
            self._sized[key] = sized
        return sized

    @cached_property
    def _size_scalars(self) -> list[Var]:
        """The key of the size cache: the scalars that launch sizes and checks can depend on, unlike a learning rate."""
        plan = self.default_plan
        exprs = [*plan.workspace, *[requirement.condition for requirement in plan.requirements]]
        exprs += [expr for kernel in plan.kernels for expr in (*kernel.extents, kernel.dynamic_shared, kernel.steps)]
        free = free_vars([*exprs, *[zero for _, _, zeros in plan.alignments for zero in zeros]])
        return [var for var in self._module.signature.scalars if var in free or var.dtype is INT64]


def _naming(item: int, variant: Variant) -> AbstractContextManager[None]:
    return naming_item(item) if variant.mapped else nullcontext()


def _batches(
    kernel: KernelLaunchPlan, work: list[tuple[tuple[int, ...], int, list[int]]], memory: DeviceMemory
) -> Iterator[Launch]:
    """One launch, unless the problems' blocks differ in shape or are too many for the grid."""
    for block in dict.fromkeys(extents[3:] for extents, _, _ in work):
        same_block = [problem for problem in work if problem[0][3:] == block]
        depth = max(extents[2] for extents, _, _ in same_block)
        max_batch = limits.EXTENTS["blockIdx.z"] // depth
        for start in range(0, len(same_block), max_batch):
            batch = same_block[start : start + max_batch]
            table = np.array([[*extents[:3], *values] for extents, _, values in batch], np.uint64)
            grid = (*table[:, :2].max(axis=0).tolist(), depth * len(batch))
            shared = max(shared for _, shared, _ in batch)
            yield Launch(kernel.symbol, grid + block, shared, [memory.upload(table), depth])
