"""Runs consecutive CPU kernels in one native call."""

from __future__ import annotations

import ctypes
import itertools
import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch._C._dynamo.guards import TensorGuards

from cinnpy.backends.runtime.arrays import Array
from cinnpy.ir.expr.index import SIZE_LIMIT
from cinnpy.ir.support.locks import critical_section
from cinnpy.pytorch import arena
from cinnpy.pytorch.freezing import Frozen
from cinnpy.pytorch.kernels import Form, GroupKernel
from cinnpy.pytorch.openmp import guest_runtime
from cinnpy.pytorch.report import Report


class Step(NamedTuple):
    """A kernel, with the positions of its arguments among the sequence's numbers and tensors."""

    kernel: GroupKernel
    numbers: list[int]
    tensors: list[int]
    input_count: int


class _Admitted(NamedTuple):
    """A quick test for inputs like some that were checked, and the values for those, but for their addresses."""

    guards: Any
    values: Array


@dataclass
class _Plan:
    """For one setting of the numbers: each tensor's form, the offsets of those in the arena, and its size."""

    forms: list[Form]
    offsets: list[int]
    size: int
    admitted: _Admitted | None = None


class KernelSequence:
    """Called with the graph's constants, of which it uses those at `frozen`, and then its numbers and its inputs.

    The native code checks no argument. So if an input is not just as the kernels expect, or after a kernel has failed,
    or under the profiler, they are called one by one from Python instead.
    """

    def __init__(
        self, steps: Sequence[Step], numbers: int, inputs: int, outputs: int, frozen: list[int], report: Report
    ) -> None:
        with critical_section():
            from cinnpy.backends.llvm.runtime.pool import native_function

        self.__name__, self._report = "kernels", report
        self._steps, self._numbers, self._inputs, self._passed = steps, numbers, inputs, inputs + outputs
        self._frozen, self._outside = np.array(frozen, np.intp), self._passed + len(frozen)
        self._native, self._runtime = native_function("sequence"), ctypes.addressof(guest_runtime())
        self._uses: dict[int, list[tuple[int, int]]] = {}  # each tensor's steps, and its positions in them
        for number, step in enumerate(steps):
            for position, tensor in enumerate(step.tensors):
                self._uses.setdefault(tensor, []).append((number, position))
        firsts = [self._uses[tensor][0] for tensor in range(len(self._uses))]
        self._dtypes = [steps[number].kernel.dtypes[position] for number, position in firsts]
        self._is_native = all(all(step.kernel.is_dense) for step in steps)
        self._plan = lru_cache(16)(self._plan_for)
        self._link()
        report.sequences.append(len(steps))

    def _link(self) -> None:
        """The table of calls is `values[self._table]`: the values are the addresses, numbers, strides and constants."""
        ranks = {
            step.tensors[k]: step.kernel.ranks[k]
            for step in self._steps
            for k, is_strided in enumerate(step.kernel.is_strided)
            if is_strided
        }
        self._strided = list(ranks)
        *starts, count = itertools.accumulate(ranks.values(), initial=len(self._uses) + self._numbers)
        strides = {tensor: range(start, start + ranks[tensor]) for tensor, start in zip(ranks, starts, strict=True)}
        self._constants: list[int] = []
        table: list[int] = []
        for step in self._steps:
            own = [x for k, tensor in enumerate(step.tensors) if step.kernel.is_strided[k] for x in strides[tensor]]
            slots = [*[len(self._uses) + k for k in step.numbers], *own, *step.tensors]
            table += [count + len(self._constants), count + len(self._constants) + 1, *slots]
            self._constants += [step.kernel.core.core_address, len(slots)]
        self._table = np.array(table, np.intp)

    def _plan_for(self, numbers: tuple[Any, ...]) -> _Plan:
        """Tensors in the arena are numbered in the order of their first use."""
        each = [step.kernel.forms(tuple([numbers[k] for k in step.numbers])) for step in self._steps]
        uses = [self._uses[tensor] for tensor in range(len(self._uses))]
        forms = [each[number][position] for (number, position), *_ in uses]
        lives = [
            (uses[k][0][0], uses[k][-1][0], math.prod(forms[k].shape) * self._dtypes[k].itemsize)
            for k in range(self._outside, len(uses))
        ]
        return _Plan(forms, *arena.offsets_for(lives))

    def __call__(self, frozen: Frozen | None, *args: Any) -> list[torch.Tensor]:
        numbers, inputs = args[: self._numbers], args[self._numbers :]
        plan = self._plan(numbers)
        outputs = [
            torch.empty_strided(*plan.forms[k], dtype=self._dtypes[k], device="cpu")
            for k in range(self._inputs, self._passed)
        ]
        block, done = arena.acquire(plan.size), 0
        if (admitted := plan.admitted) is None or not admitted.guards.check(*inputs):
            admitted = plan.admitted = self._admit(plan, numbers, inputs)
        if admitted is None:
            self._report.slow_calls += 1
        elif not torch.autograd.profiler._is_profiler_enabled:
            values = admitted.values.copy()
            values[: self._passed] = list(map(torch.Tensor.data_ptr, (*inputs, *outputs)))
            values[self._passed : self._outside] = frozen.addresses.take(self._frozen) if frozen else 0
            values[self._outside : len(self._dtypes)] += block.ctypes.data
            calls = values.take(self._table)
            done = self._native(calls.ctypes.data, len(self._steps), self._runtime)
        if done < len(self._steps):
            constants = [frozen.tensors[k] for k in self._frozen] if frozen else []
            self._run_each(plan, numbers, [*inputs, *outputs, *constants], block, done)
        arena.release(block)
        return outputs

    def _admit(self, plan: _Plan, numbers: tuple[Any, ...], inputs: Sequence[torch.Tensor]) -> _Admitted | None:
        """None unless the kernels can take these inputs as they are."""
        if not self._is_native or not all(isinstance(x, float) or 0 <= x < SIZE_LIMIT for x in numbers):
            return None
        for k, x in enumerate(inputs):
            if type(x) not in (torch.Tensor, torch.nn.Parameter) or x.is_neg() or x._is_zerotensor() or not x.is_cpu:
                return None
            shape, strides = plan.forms[k]
            if x.dtype != self._dtypes[k] or x.shape != shape:
                return None
            steps = () if k in self._strided or not x.numel() else zip(shape, x.stride(), strides, strict=True)
            if any(extent > 1 and given != wanted for extent, given, wanted in steps):
                return None
        bits = [struct.unpack("q", struct.pack("d", x))[0] if isinstance(x, float) else x for x in numbers]
        passed = [x * (n > 1) for k in self._strided for n, x in zip(inputs[k].shape, inputs[k].stride(), strict=True)]
        values = np.array([*[0] * self._outside, *plan.offsets, *bits, *passed, *self._constants], np.int64)
        return _Admitted(TensorGuards(*inputs, dynamic_dims_sizes=None, dynamic_dims_strides=None), values)

    def _run_each(
        self, plan: _Plan, numbers: tuple[Any, ...], tensors: list[torch.Tensor], block: Array, first: int
    ) -> None:
        memory = torch.from_numpy(block)
        for k, offset in enumerate(plan.offsets, self._outside):
            size = math.prod(plan.forms[k].shape) * self._dtypes[k].itemsize
            tensors.append(memory[offset : offset + size].view(self._dtypes[k]).as_strided(*plan.forms[k]))
        for step in self._steps[first:]:
            own = [tensors[k] for k in step.tensors]
            step.kernel.run(tuple(numbers[k] for k in step.numbers), own[: step.input_count], own[step.input_count :])
