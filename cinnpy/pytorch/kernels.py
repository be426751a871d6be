"""Compiles a fusion group, and wraps its kernel as a function of PyTorch tensors."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from concurrent.futures import Executor
from functools import lru_cache
from typing import Any

import torch
from torch import fx

import cinnpy as cn
from cinnpy.ir.expr.evaluate import evaluate
from cinnpy.ir.support.locks import critical_section
from cinnpy.language.value import as_node
from cinnpy.pytorch.metadata import value_with
from cinnpy.pytorch.openmp import on_pytorchs_threads
from cinnpy.pytorch.report import Group, Report
from cinnpy.pytorch.table import INDEXED_BY_DATA
from cinnpy.pytorch.translation import Subgraph, Translation, is_number, operator_name, value_of

Scheduler = Callable[[cn.Module], Any]
_BAD_INDEX = "at an index that is out of range"  # in the message of every bounds check that runs inside a kernel


class KernelArgumentError(cn.ArgumentError, RuntimeError):
    """A kernel rejected its arguments. Also a RuntimeError, like PyTorch's own argument errors."""


class GroupKernel:
    """Called with the values of `symbols` and then the subgraph's inputs. Returns a list of its outputs."""

    def __init__(
        self, name: str, subgraph: Subgraph, scheduler: Scheduler | None, executor: Executor, report: Report
    ) -> None:
        self.__name__, self._report = name, report
        self._reads_indices = any(node.target in INDEXED_BY_DATA for node in subgraph.nodes)
        translation = Translation(subgraph)
        symbols, fakes = translation.symbols, [value_of(node) for node in subgraph.outputs]
        self._layouts = [(list(map(symbols.size, x.shape)), list(map(symbols.size, x.stride()))) for x in fakes]
        self._options = [{"dtype": fake.dtype, "device": fake.device} for fake in fakes]
        self._orders = [None if list(order) == sorted(order) else order for order in translation.orders]
        self.symbols, self._variables = list(symbols.variables), [var.node for var in symbols.variables.values()]
        self._sized_layouts = lru_cache(64)(self._layouts_for)
        self._eager = _in_eager(subgraph, self.symbols)

        module = cn.lower(name, [*symbols.variables.values(), *translation.arguments], fakes[0].device.type)
        schedule = scheduler(module) if scheduler else None
        if schedule is None:
            schedule = cn.auto_schedule(module, symbols.hints)
        elif getattr(getattr(schedule, "module", None), "signature", None) is not module.signature:
            raise cn.ScheduleError(f'options["schedule"] must return None or a Schedule of the module {name}.')
        self._building = executor.submit(cn.build, schedule)
        operators = [operator_name(node) for node in subgraph.nodes if operator_name(node) != "getitem"]
        inputs = [f"{x.dtype}{list(x.shape)}" for x in translation.arguments[: len(subgraph.inputs)]]
        self.group = Group(name, operators, inputs, schedule)

    def wait(self, sync_checks: bool) -> None:
        """Waits for the build to finish. Must be called before the kernel is."""
        kernel = self._building.result()
        if kernel.module.target.is_gpu and not sync_checks:
            with critical_section():
                from cinnpy.backends.cuda.kernel import without_waiting

            kernel = without_waiting(kernel)
        self._kernel = on_pytorchs_threads(kernel)

    def _layouts_for(self, sizes: tuple[int, ...]) -> list[list[list[int]]]:
        known = dict(zip(self._variables, sizes, strict=True))
        return [[[evaluate(as_node(x), known) for x in values] for values in layout] for layout in self._layouts]

    def __call__(self, *args: Any) -> Any:
        if torch.autograd.profiler._is_profiler_enabled:
            with torch.profiler.record_function(f"cinnpy::{self.__name__}"):
                return self._run(args)
        return self._run(args)

    def _run(self, args: tuple[Any, ...]) -> Any:
        sizes, inputs = args[: len(self.symbols)], args[len(self.symbols) :]
        layouts = zip(self._sized_layouts(sizes), self._options, strict=True)
        outputs = [torch.empty_strided(shape, strides, **options) for (shape, strides), options in layouts]
        arrays = [
            x if order is None else x.permute(order) for x, order in zip((*inputs, *outputs), self._orders, strict=True)
        ]
        try:
            self._kernel(*sizes, *arrays)
        except cn.ArgumentError as error:
            if any(x._is_zerotensor() for x in inputs):  # autograd's ZeroTensors have no storage
                return self._run((*sizes, *[x.clone() if x._is_zerotensor() else x for x in inputs]))
            if not (self._reads_indices and _BAD_INDEX in str(error)):
                raise KernelArgumentError(f"The kernel {self.__name__} refused its arguments. {error}") from error
            # Rerun in eager, so that the model gets PyTorch's own error for the bad index.
            self._report.reruns[self.__name__] += 1
            results = self._eager(sizes, inputs)
            message = f"cinnpy ran {self.__name__} again in eager, which accepted an index that the kernel refused."
            warnings.warn(f"{message} {error}", RuntimeWarning, stacklevel=1)
            return [output.copy_(result) for output, result in zip(outputs, results, strict=True)]
        return outputs


def _in_eager(subgraph: Subgraph, symbols: list[Any]) -> Callable[[tuple[int, ...], tuple[Any, ...]], list[Any]]:
    def run(sizes: tuple[int, ...], inputs: tuple[Any, ...]) -> list[Any]:
        values = dict(zip(subgraph.inputs, inputs, strict=True))
        known = dict(zip(symbols, sizes, strict=True))

        def given(node: fx.Node) -> Any:
            value = value_of(node)
            if not is_number(node):
                return values[node]
            return value_with(value.node.expr, known) if isinstance(value, torch.SymInt | torch.SymFloat) else value

        for node in subgraph.nodes:
            args, kwargs = fx.map_arg((node.args, node.kwargs), given)
            assert callable(node.target)
            values[node] = node.target(*args, **kwargs)
        return [values[node] for node in subgraph.outputs]

    return run
