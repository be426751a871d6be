"""Writes the compiled graph: a Python function that calls sequences of kernels, and the operators left to eager."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import torch
from torch import fx

from cinnpy.auto.layouts import ArgumentLayout
from cinnpy.pytorch.freezing import Constants, Frozen, FrozenValues
from cinnpy.pytorch.kernels import GroupKernel
from cinnpy.pytorch.metadata import value_with
from cinnpy.pytorch.partition import Partition
from cinnpy.pytorch.report import Report
from cinnpy.pytorch.sequences import KernelSequence, Step
from cinnpy.pytorch.translation import Subgraph, value_of


@dataclass
class Call:
    """One use of a kernel. `homes` maps each output that is computed in place to the input whose memory it takes."""

    kernel: GroupKernel
    subgraph: Subgraph
    symbols: list[Any]
    homes: dict[fx.Node, fx.Node] = field(default_factory=dict)

    @property
    def is_on_cpu(self) -> bool:
        return bool(value_of(self.subgraph.outputs[0]).is_cpu)


class Emitter:
    """Builds the new graph. `symbols` maps each symbolic number, given by an input or computed, to its node."""

    def __init__(self, old: fx.Graph, constants: Constants, report: Report) -> None:
        self._graph, self._old, self._constants, self._report = fx.Graph(), old, constants, report
        self._nodes: dict[fx.Node, fx.Node] = {}
        self.symbols: dict[Any, fx.Node] = {}
        self.traced: dict[Any, int] = {}  # the value that each symbolic size of an input had
        inputs = [(self._copied(node), value_of(node)) for node in old.find_nodes(op="placeholder")]
        for node, value in inputs:
            if isinstance(value, torch.SymInt | torch.SymFloat):
                self.symbols.setdefault(value.node.expr, node)
            if isinstance(value, torch.SymInt) and value.node.expr.is_Symbol:
                self.traced[value.node.expr] = value.node.hint
        for node, value in inputs:
            for axis, size in enumerate(value.shape if isinstance(value, torch.Tensor) else ()):
                if isinstance(size, torch.SymInt) and size.node.expr not in self.symbols:
                    self.symbols[size.node.expr] = self._graph.call_method("size", (node, axis))
        self._frozen = FrozenValues(constants.sampled, report)
        self._frozen_node = self._graph.call_function(self._frozen)

    def function(
        self,
        attributes: fx.GraphModule,
        steps: Sequence[Call | list[fx.Node]],
        partition: Partition,
        longest: int | None,
    ) -> Callable[[list[Any]], Any]:
        """The graph as a function. A step is a kernel's call or some eager nodes.

        It frees each tensor after its last use, and clears its argument list to allow that.
        """
        for is_native, run in itertools.groupby(filter(None, steps), lambda x: isinstance(x, Call) and x.is_on_cpu):
            if is_native:
                calls = [x for x in run if isinstance(x, Call)]
                for start in range(0, len(calls), length := longest or len(calls)):
                    self._sequence(calls[start : start + length], partition)
            for step in () if is_native else run:
                if isinstance(step, Call):
                    arguments = (*map(self._number, step.symbols), *map(self._copied, step.subgraph.inputs))
                    self._define(step.subgraph.outputs, self._graph.call_function(step.kernel, arguments))
                for node in step if isinstance(step, list) else ():
                    self._copied(node)
        self._copied(self._old.output_node())
        self._frozen_node.args = tuple(self._nodes[x] for x in self._frozen.weights)
        if not self._frozen_node.users:
            self._graph.erase_node(self._frozen_node)
        self._graph.set_codegen(fx.graph._BoxedCodeGen())
        forward: Callable[[list[Any]], Any] = fx.GraphModule(attributes, self._graph).forward
        return forward

    def _sequence(self, calls: Sequence[Call], partition: Partition) -> None:
        """Tensors are numbered: the inputs, the outputs, the constants, and then those that live in the arena."""
        made = [node for call in calls for node in call.subgraph.outputs if node not in call.homes]
        homes = {new: self._nodes[old] for call in calls for new, old in call.homes.items()}
        self._nodes |= homes
        own, inside = set(made), {partition.segment_of(call.subgraph.outputs[0]) for call in calls}
        dense = {
            x for call in calls for x, flag in zip(call.subgraph.outputs, call.kernel.is_dense, strict=True) if flag
        }
        outputs = [
            x for x in made if x not in dense or not inside.issuperset(map(partition.segment_of, partition.readers(x)))
        ]
        arguments = [
            [x if x in own else self._operand(x, call.subgraph.layouts.get(x)) for x in call.subgraph.arguments]
            for call in calls
        ]
        given = dict.fromkeys(x for each in arguments for x in each if x not in own)
        inputs, constants = [x for x in given if isinstance(x, fx.Node)], [x for x in given if isinstance(x, int)]
        numbers = {x: k for k, x in enumerate(dict.fromkeys(x for call in calls for x in call.symbols))}
        tensors = {x: k for k, x in enumerate(dict.fromkeys([*inputs, *outputs, *constants, *made]))}
        steps = [
            Step(call.kernel, [numbers[x] for x in call.symbols], [tensors[x] for x in each], len(call.subgraph.inputs))
            for call, each in zip(calls, arguments, strict=True)
        ]
        sequence = KernelSequence(steps, len(numbers), len(inputs), len(outputs), constants, self._report)
        passed = self._frozen_node if constants else None, *map(self._number, numbers), *inputs
        self._define(outputs, self._graph.call_function(sequence, passed))

    def _operand(self, node: fx.Node, layout: ArgumentLayout | None) -> fx.Node | int:
        """The new node, or the position among the frozen values."""
        is_frozen = node in self._constants.folded or (layout and node in self._constants)
        return self._frozen.position(node, layout) if is_frozen else self._copied(node)

    def _number(self, expr: Any) -> fx.Node:
        """A node for one of PyTorch's symbolic numbers."""
        if expr not in self.symbols:
            given = sorted(expr.free_symbols, key=str)

            @lru_cache(64)
            def symbolic_number(*values: float) -> Any:
                return value_with(expr, dict(zip(given, values, strict=True)))

            self.symbols[expr] = self._graph.call_function(symbolic_number, tuple(self.symbols[x] for x in given))
        return self.symbols[expr]

    def _copied(self, node: fx.Node) -> fx.Node:
        """Copies the node into the new graph, once, after any views, numbers and attributes that it depends on."""
        pending = [node]
        while pending:
            if (last := pending[-1]) in self._nodes:
                pending.pop()
            elif last in self._constants.folded:  # an eager operator or the caller may write to it
                self._nodes[last] = self._graph.call_function(_copy_of, (self._frozen_node, self._operand(last, None)))
            elif missing := [x for x in last.all_input_nodes if x not in self._nodes]:
                pending += reversed(missing)
            else:
                self._nodes[last] = self._graph.node_copy(last, self._nodes.__getitem__)
        return self._nodes[node]

    def _define(self, nodes: Sequence[fx.Node], results: fx.Node) -> None:
        for position, node in enumerate(nodes):
            self._nodes[node] = self._graph.call_function(operator.getitem, (results, position))


def _copy_of(frozen: Frozen, position: int) -> torch.Tensor:
    return frozen.tensors[position].clone()
