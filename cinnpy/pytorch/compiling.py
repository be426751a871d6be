"""Rewrites the graph that TorchDynamo captured into one that calls cinnpy kernels."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._guards import TracingContext

import cinnpy as cn
from cinnpy.pytorch.builders import Builders, building, tuned_interpreter
from cinnpy.pytorch.decompositions import decompositions
from cinnpy.pytorch.emitting import Call, Emitter
from cinnpy.pytorch.freezing import Constants
from cinnpy.pytorch.kernels import GroupKernel, Scheduler
from cinnpy.pytorch.layouts import choose_layouts
from cinnpy.pytorch.mutation import mark_scatters_in_place, overwrite_inputs
from cinnpy.pytorch.openmp import following_thread_count
from cinnpy.pytorch.partition import Partition
from cinnpy.pytorch.report import Fallback, Report
from cinnpy.pytorch.rewriting import Rewriter
from cinnpy.pytorch.translation import Subgraph, operator_name, value_of

aten = torch.ops.aten
_BACKWARD_SEQUENCE = 8  # kernels, after which the activations that they have used up are freed
_OPTIONS: dict[str, tuple[Any, str]] = {
    "freeze": (bool, "True or False"),
    "quantize": (int, "8 or 4"),
    "winograd": (bool, "True or False"),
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
        if not isinstance(value, _OPTIONS[name][0]) or (name == "quantize" and value not in (4, 8)):
            raise cn.ArgumentError(f"options[{name!r}] must be {_OPTIONS[name][1]}, not {value!r}.")
    report, frozen = given.get("report") or Report(), given.get("freeze", "quantize" in given)
    if "quantize" in given and not (frozen and given.get("contractions", True)):
        raise cn.ArgumentError(
            'options["quantize"] rounds frozen weights, so "freeze" and "contractions" cannot be False.'
        )
    if frozen and any(isinstance(x, torch.nn.Parameter) and x.is_inference() for x in example_inputs):
        report.fallbacks.append(Fallback("freeze", "weights made in inference mode keep no record of their changes"))
        frozen = False
    compiler = GraphCompiler(report, given.get("schedule"), given.get("contractions"), given.get("sync_checks", False))
    return aot_autograd(
        fw_compiler=partial(compiler.compile, bits=given.get("quantize")),
        bw_compiler=partial(compiler.compile, longest=_BACKWARD_SEQUENCE),
        inference_compiler=partial(
            compiler.compile, frozen=frozen, bits=given.get("quantize"), uses_winograd=given.get("winograd", True)
        ),
        decompositions=decompositions(),
        keep_inference_input_mutations=True,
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

    @tuned_interpreter()
    def compile(
        self,
        module: fx.GraphModule,
        example_inputs: Sequence[Any],
        frozen: bool = False,
        bits: int | None = None,
        uses_winograd: bool = True,
        longest: int | None = None,
    ) -> Any:
        """`longest` limits the kernels in one native call, whose inputs can be freed only when it returns."""
        graph = module.graph
        for node in graph.find_nodes(op="call_function", target=aten._assert_tensor_metadata.default):
            graph.erase_node(node)
        graph.eliminate_dead_code()
        constants = self._frozen(graph, frozen and self._contractions is not False, bits, uses_winograd)
        mark_scatters_in_place(graph)
        emitter = Emitter(graph, constants, self._report)
        partition = Partition(graph, set(emitter.symbols), self._contractions, constants.folded)
        self._report.fallbacks += partition.fallbacks
        subgraphs = {x: partition.subgraph(x) for x in partition.segments if x.is_fused}
        subgraphs = {segment: subgraph for segment, subgraph in subgraphs.items() if subgraph.outputs}
        if constants.weights:
            on_cpu = [x for x in subgraphs.values() if value_of(x.outputs[0]).is_cpu]
            free = {node for subgraph in on_cpu for node in subgraph.outputs if partition.is_private(node)}
            choose_layouts(on_cpu, constants, free)
        with building(len({x.key for x in subgraphs.values()})) as builders:
            calls = {x: self._call(emitter, x.nodes, subgraph, builders) for x, subgraph in subgraphs.items()}
        for kernel, _ in self._kernels.values():
            kernel.wait(self._sync_checks)
        done = overwrite_inputs(graph, partition, calls)
        steps = [
            calls.get(x) or [node for node in x.nodes if node not in done]
            for x in partition.segments
            if x in calls or not x.is_fused
        ]
        return following_thread_count(emitter.function(module, steps, partition, longest))

    def _frozen(self, graph: fx.Graph, frozen: bool, bits: int | None, uses_winograd: bool) -> Constants:
        metadata = TracingContext.get().fw_metadata if frozen else None
        constants = Constants(graph, set(metadata.static_input_indices if metadata else ()))
        if constants.weights:
            rewriter = Rewriter(graph, constants)
            rewriter.rewrite(bits, uses_winograd)
            self._report.fallbacks += rewriter.fallbacks
            graph.eliminate_dead_code()
        elif bits:
            self._report.fallbacks.append(Fallback("quantize", "the graph has no frozen weights on the CPU"))
        return constants

    def _call(self, emitter: Emitter, nodes: Sequence[fx.Node], subgraph: Subgraph, builders: Builders) -> Call:
        # Ignore symbol names in the key: each layer of a decoder has its own symbol for its cache length. Include the
        # traced sizes, because the schedule is made for them.
        text, symbols = subgraph.unnamed_key({str(symbol): symbol for symbol in emitter.traced})
        if (key := (text, *[emitter.traced[symbol] for symbol in symbols])) not in self._kernels:
            names = list(dict.fromkeys(operator_name(x) for x in nodes if x.target is not operator.getitem))
            name = "_".join([*[each.rpartition("flash_")[2] for each in names[:4]], str(len(self._report.groups))])
            self._kernels[key] = GroupKernel(name, subgraph, self._scheduler, builders, self._report), symbols
            self._report.groups.append(self._kernels[key][0].group)
        kernel, first_symbols = self._kernels[key]
        kernel.group.uses += 1
        renaming = dict(zip(first_symbols, symbols, strict=True))
        return Call(kernel, subgraph, [x.xreplace(renaming) for x in kernel.symbols])
