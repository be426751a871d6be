"""Rewrites the graph that TorchDynamo captured into one that calls cinnpy kernels."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from functools import lru_cache, partial
from typing import Any

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._guards import TracingContext

import cinnpy as cn
from cinnpy.pytorch.builders import builders
from cinnpy.pytorch.decompositions import decompositions
from cinnpy.pytorch.freezing import freeze
from cinnpy.pytorch.kernels import GroupKernel, Scheduler
from cinnpy.pytorch.metadata import value_with
from cinnpy.pytorch.openmp import following_thread_count
from cinnpy.pytorch.partition import Partition, Segment
from cinnpy.pytorch.report import Fallback, Report
from cinnpy.pytorch.translation import operator_name, value_of

aten = torch.ops.aten
_OPTIONS: dict[str, tuple[Any, str]] = {
    "freeze": (bool, "True or False"),
    "contractions": (bool, "True or False"),
    "sync_checks": (bool, "True or False"),
    "schedule": (Callable, "a function from a Module to a Schedule or None"),
    "report": (Report, "a cinnpy.pytorch.Report"),
}


def backend(
    graph: fx.GraphModule, example_inputs: Sequence[Any], options: Mapping[str, Any] | None = None, mode: Any = None
) -> Any:
    """What `torch.compile(model, backend="cinnpy", options=...)` calls. docs/pytorch.md lists the options."""
    given = {name: value for name, value in (options or {}).items() if value is not None}
    if mode not in (None, "default"):
        raise cn.ArgumentError(f"The cinnpy back end has no mode {mode!r}. Use options.")
    for name, value in given.items():
        if name not in _OPTIONS:
            raise cn.ArgumentError(f"The cinnpy back end has no option {name!r}. It has {', '.join(_OPTIONS)}.")
        if not isinstance(value, _OPTIONS[name][0]):
            raise cn.ArgumentError(f"options[{name!r}] must be {_OPTIONS[name][1]}, not {value!r}.")
    report, frozen = given.get("report") or Report(), given.get("freeze", False)
    if frozen and any(isinstance(x, torch.nn.Parameter) and x.is_inference() for x in example_inputs):
        report.fallbacks.append(Fallback("freeze", "weights made in inference mode keep no record of their changes"))
        frozen = False
    compiler = GraphCompiler(report, given.get("schedule"), given.get("contractions"), given.get("sync_checks", False))
    return aot_autograd(
        fw_compiler=compiler.compile,
        inference_compiler=partial(compiler.compile, frozen=frozen),
        decompositions=decompositions(),
    )(graph, example_inputs)


class GraphCompiler:
    """Compiles graphs of ATen operators. Identical fusion groups share one kernel."""

    def __init__(
        self,
        report: Report,
        scheduler: Scheduler | None = None,
        contractions: bool | None = None,
        sync_checks: bool = False,
    ) -> None:
        self._sync_checks = sync_checks
        self._report, self._scheduler, self._contractions = report, scheduler, contractions
        self._kernels: dict[object, tuple[GroupKernel, list[Any]]] = {}  # each with the symbols of its first use

    def compile(self, module: fx.GraphModule, example_inputs: Sequence[Any], frozen: bool = False) -> Any:
        graph = module.graph
        if frozen and self._contractions is not False:  # only our own kernels read packed weights
            metadata = TracingContext.get().fw_metadata
            freeze(graph, metadata.static_input_indices if metadata else ())
        for node in graph.find_nodes(op="call_function", target=aten._assert_tensor_metadata.default):
            graph.erase_node(node)
        graph.eliminate_dead_code()
        builder = _Builder(graph)
        partition = Partition(graph, set(builder.symbols), self._contractions)
        self._report.fallbacks += partition.fallbacks
        with builders() as executor:
            for segment in partition.segments:
                if segment.is_fused:
                    self._call_group(builder, partition, segment, executor)
                else:
                    for node in segment.nodes:
                        builder.copied(node)
        for kernel, _ in self._kernels.values():
            kernel.wait(self._sync_checks)
        builder.copied(graph.output_node())
        return following_thread_count(builder.function(module))

    def _call_group(self, builder: _Builder, partition: Partition, segment: Segment, executor: Executor) -> None:
        subgraph = partition.subgraph(segment)
        if not subgraph.outputs:
            return
        # Ignore symbol names in the key: each layer of a decoder has its own symbol for its cache length. Include the
        # traced sizes, because the schedule is made for them.
        text, symbols = subgraph.unnamed_key({str(symbol): symbol for symbol in builder.traced})
        if (key := (text, *[builder.traced[symbol] for symbol in symbols])) not in self._kernels:
            names = list(dict.fromkeys(operator_name(x) for x in segment.nodes if x.target is not operator.getitem))
            name = "_".join([*[each.rpartition("flash_")[2] for each in names[:4]], str(len(self._report.groups))])
            self._kernels[key] = GroupKernel(name, subgraph, self._scheduler, executor, self._report), symbols
            self._report.groups.append(self._kernels[key][0].group)
        kernel, first_symbols = self._kernels[key]
        kernel.group.uses += 1
        renaming = dict(zip(first_symbols, symbols, strict=True))
        arguments = (
            *[builder.number(x.xreplace(renaming)) for x in kernel.symbols],
            *map(builder.copied, subgraph.inputs),
        )
        builder.define(subgraph.outputs, builder.graph.call_function(kernel, arguments))


class _Builder:
    """Builds the new graph. `symbols` maps each symbolic number, given by an input or computed, to its node."""

    def __init__(self, old: fx.Graph) -> None:
        self.graph = fx.Graph()
        self._nodes: dict[fx.Node, fx.Node] = {}
        self.symbols: dict[Any, fx.Node] = {}
        self.traced: dict[Any, int] = {}  # the value that each symbolic size of an input had
        inputs = [(self.copied(node), value_of(node)) for node in old.find_nodes(op="placeholder")]
        for node, value in inputs:
            if isinstance(value, torch.SymInt | torch.SymFloat):
                self.symbols.setdefault(value.node.expr, node)
            if isinstance(value, torch.SymInt) and value.node.expr.is_Symbol:
                self.traced[value.node.expr] = value.node.hint
        for node, value in inputs:
            for axis, size in enumerate(value.shape if isinstance(value, torch.Tensor) else ()):
                if isinstance(size, torch.SymInt) and size.node.expr not in self.symbols:
                    self.symbols[size.node.expr] = self.graph.call_method("size", (node, axis))

    def number(self, expr: Any) -> fx.Node:
        """A node for one of PyTorch's symbolic numbers."""
        if expr not in self.symbols:
            given = sorted(expr.free_symbols, key=str)

            @lru_cache(64)
            def symbolic_number(*values: float) -> Any:
                return value_with(expr, dict(zip(given, values, strict=True)))

            self.symbols[expr] = self.graph.call_function(symbolic_number, tuple(self.symbols[x] for x in given))
        return self.symbols[expr]

    def copied(self, node: fx.Node) -> fx.Node:
        """Copies the node into the new graph, once, after any views and constants that it depends on."""
        pending = [node]
        while pending:
            if pending[-1] in self._nodes:
                pending.pop()
            elif missing := [x for x in pending[-1].all_input_nodes if x not in self._nodes]:
                pending += reversed(missing)
            else:
                self._nodes[pending[-1]] = self.graph.node_copy(pending[-1], self._nodes.__getitem__)
        return self._nodes[node]

    def define(self, nodes: Sequence[fx.Node], results: fx.Node) -> None:
        for position, node in enumerate(nodes):
            self._nodes[node] = self.graph.call_function(operator.getitem, (results, position))

    def function(self, constants: fx.GraphModule) -> Callable[[list[Any]], Any]:
        """The graph as a function.

        It frees each tensor after its last use, and clears its argument list to allow that.
        """
        self.graph.set_codegen(fx.graph._BoxedCodeGen())
        forward: Callable[[list[Any]], Any] = fx.GraphModule(constants, self.graph).forward
        return forward
