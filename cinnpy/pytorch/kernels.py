"""Compiles a fusion group, and wraps its kernel as a function of PyTorch tensors."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import torch

import cinnpy as cn
from cinnpy.ir.expr.evaluate import evaluate
from cinnpy.ir.support.locks import critical_section
from cinnpy.language.value import as_node
from cinnpy.pytorch.builders import Builders
from cinnpy.pytorch.layouts import as_traced
from cinnpy.pytorch.metadata import memory_order
from cinnpy.pytorch.openmp import on_pytorchs_threads
from cinnpy.pytorch.report import Group, Report
from cinnpy.pytorch.table import INDEXED_BY_DATA
from cinnpy.pytorch.translation import Subgraph, Translation, operator_name, value_of

if TYPE_CHECKING:  # a model on a GPU needs no LLVM
    from cinnpy.backends.llvm.entry.calls import Caller
    from cinnpy.backends.llvm.kernel import CpuKernel

Scheduler = Callable[[cn.Module], Any]
_BAD_INDEX = "at an index that is out of range"  # in the message of every bounds check that runs inside a kernel


class KernelArgumentError(cn.ArgumentError, RuntimeError):
    """A kernel rejected its arguments. Also a RuntimeError, like PyTorch's own argument errors."""


def hand_schedule(scheduler: Scheduler | None, module: cn.Module, role: str) -> cn.Schedule | None:
    schedule: cn.Schedule | None = scheduler(module) if scheduler else None
    if schedule is not None and getattr(getattr(schedule, "module", None), "signature", None) is not module.signature:
        raise cn.ScheduleError(f"{role} must return None or a Schedule of the module {module.name}.")
    return schedule


class Form(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class GroupKernel:
    """A group's kernel. Its arguments are the values of `symbols`, and then the subgraph's inputs and outputs."""

    def __init__(
        self, name: str, subgraph: Subgraph, scheduler: Scheduler | None, builders: Builders, report: Report
    ) -> None:
        self.__name__, self._report, self._subgraph = name, report, subgraph
        self._reads_indices = any(node.target in INDEXED_BY_DATA for node in subgraph.nodes)
        translation = Translation(subgraph)
        symbols, fakes = translation.symbols, [value_of(node) for node in subgraph.outputs]
        self._layouts, self._device = translation.layouts, fakes[0].device
        self.dtypes = [value_of(node).dtype for node in subgraph.arguments]
        self.is_strided = [tensor.buffer.strides is not None for tensor in translation.arguments]
        self.orders = [None if x.width or list(x.order) == sorted(x.order) else x.order for x in self._layouts]
        self._shapes = [tensor.buffer.shape for tensor in translation.arguments]
        self.ranks = list(map(len, self._shapes))
        # An output that is not dense has PyTorch's strides, and is filled through a copy.
        self._strides = [
            [as_node(symbols.size(x)) for x in fake.stride()] if node not in subgraph.layouts else None
            for node, fake in zip(subgraph.outputs, fakes, strict=True)
        ]
        self.is_dense = [x in subgraph.layouts or memory_order(value_of(x)) is not None for x in subgraph.outputs]
        self.symbols, self._variables = list(symbols.variables), [var.node for var in symbols.variables.values()]
        self.forms = lru_cache(64)(self._forms_for)

        module = translation.module(name, self._device.type)
        if (schedule := hand_schedule(scheduler, module, 'options["schedule"]')) is None:
            self._building = builders.scheduled(module, {var.node: size for var, size in symbols.hints.items()})
        else:
            self._building = builders.built(schedule)
        operators = [operator_name(node) for node in subgraph.nodes if operator_name(node) != "getitem"]
        inputs = [f"{x.dtype}{list(x.shape)}" for x in translation.arguments[: len(subgraph.inputs)]]
        self.group = Group(name, operators, inputs, lambda: self._building.result().schedule())

    def wait(self, sync_checks: bool) -> None:
        """Waits for the build to finish. Must be called before the kernel is."""
        kernel = self._building.result().kernel
        if kernel.module.target.is_gpu and not sync_checks:
            with critical_section():
                from cinnpy.backends.cuda.kernel import without_waiting

            kernel = without_waiting(kernel)
        self._kernel = on_pytorchs_threads(kernel)

    @property
    def core(self) -> Caller:
        return cast("CpuKernel", self._building.result().kernel)._runnable()

    def may_overwrite(self, old: int, new: int) -> bool:
        """Whether the argument at position `new` may be the very tensor at position `old`."""
        buffers = self._building.result().kernel.module.signature.buffers
        return self._layouts[old] == self._layouts[new] and (buffers[old], buffers[new]) in self.core.may_alias

    def _forms_for(self, sizes: tuple[Any, ...]) -> list[Form]:
        known, forms = dict(zip(self._variables, sizes, strict=True)), []
        given = [None] * len(self._subgraph.inputs) + self._strides
        for extents, order, traced in zip(self._shapes, self.orders, given, strict=True):
            stored = [int(evaluate(x, known)) for x in extents]
            axes = range(len(stored)) if order is None else [order.index(axis) for axis in range(len(order))]
            strides = (
                [math.prod(stored[k + 1 :]) for k in axes] if traced is None else [evaluate(x, known) for x in traced]
            )
            forms.append(Form(tuple(stored[k] for k in axes), tuple(map(int, strides))))
        return forms

    def __call__(self, *args: Any) -> list[torch.Tensor]:
        """Takes the sizes and the inputs, and returns new outputs."""
        sizes, inputs = args[: len(self.symbols)], args[len(self.symbols) :]
        forms = zip(self.forms(sizes)[len(inputs) :], self.dtypes[len(inputs) :], strict=True)
        outputs = [torch.empty_strided(*form, dtype=dtype, device=self._device) for form, dtype in forms]
        self.run(sizes, inputs, outputs)
        return outputs

    def run(self, sizes: tuple[Any, ...], inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]) -> None:
        if torch.autograd.profiler._is_profiler_enabled:
            with torch.profiler.record_function(f"cinnpy::{self.__name__}"):
                self._run(sizes, inputs, outputs)
        else:
            self._run(sizes, inputs, outputs)

    def _run(self, sizes: tuple[Any, ...], inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]) -> None:
        arrays = [
            x if order is None else x.permute(order) for x, order in zip((*inputs, *outputs), self.orders, strict=True)
        ]
        try:
            self._kernel(*sizes, *arrays)
        except cn.ArgumentError as error:
            if any(x._is_zerotensor() for x in inputs):  # autograd's ZeroTensors have no storage
                self._run(sizes, [x.clone() if x._is_zerotensor() else x for x in inputs], outputs)
            elif self._reads_indices and _BAD_INDEX in str(error):
                self._rerun(sizes, inputs, outputs, error)
            else:
                raise KernelArgumentError(f"The kernel {self.__name__} refused its arguments. {error}") from error

    def _rerun(
        self, sizes: tuple[Any, ...], inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor], error: Exception
    ) -> None:
        """Runs the group in eager, so that the model gets PyTorch's own error for the bad index."""
        self._report.reruns[self.__name__] += 1
        subgraph = self._subgraph
        traced = [
            as_traced(x, subgraph.layouts[node], value_of(node)) if node in subgraph.layouts else x
            for x, node in zip(inputs, subgraph.inputs, strict=True)
        ]
        results = subgraph.in_eager(traced, dict(zip(self.symbols, sizes, strict=True)))
        message = f"cinnpy ran {self.__name__} again in eager, which accepted an index that the kernel refused."
        warnings.warn(f"{message} {error}", RuntimeWarning, stacklevel=1)
        for output, result in zip(outputs, results, strict=True):
            output.copy_(result)
