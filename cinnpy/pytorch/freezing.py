"""Finds what a graph computes from frozen weights alone, and keeps those values until a weight changes."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import fx

from cinnpy.auto.layouts import ArgumentLayout
from cinnpy.backends.runtime.arrays import Array
from cinnpy.pytorch.layouts import laid_out
from cinnpy.pytorch.report import Report
from cinnpy.pytorch.snapshots import Snapshot
from cinnpy.pytorch.table import VIEWS
from cinnpy.pytorch.translation import Subgraph, value_of

_SMALL_BYTES = 1 << 20  # a larger value is kept only if it is no larger than its weights, unlike a broadcast of one


class Constants:
    """The nodes that depend only on the `weights`, which are the graph's parameters and buffers.

    `folded` are those that are computed once. Views are not: a kernel reads through them for nothing.
    """

    def __init__(self, graph: fx.Graph, positions: Collection[int]) -> None:
        given = [x for position, x in enumerate(graph.find_nodes(op="placeholder")) if position in positions]
        self.weights = {x for x in given if _is_plain(value_of(x)) and not any(map(_mutates, x.users))}
        self.folded: set[fx.Node] = set()
        self.sampled: int | None = None  # the most elements of a weight that a call compares
        self._sources = {weight: frozenset([weight]) for weight in self.weights}
        for node in graph.nodes if self.weights else ():
            self.add(node)

    def __contains__(self, node: object) -> bool:
        return isinstance(node, fx.Node) and bool(self._sources.get(node))

    def add(self, node: fx.Node) -> None:
        """Nodes are added in the graph's order."""
        if not all(x in self._sources for x in node.all_input_nodes) or not _is_pure(node):
            return
        sources = frozenset[fx.Node]().union(*[self._sources[x] for x in node.all_input_nodes])
        is_part = node.target is operator.getitem
        is_view = node.target in VIEWS or (is_part and node.args[0] not in self.folded)
        is_ours = isinstance(node.target, FunctionType)
        if is_view or is_part or is_ours or _bytes(node) <= max(sum(map(_bytes, sources)), _SMALL_BYTES):
            self._sources[node] = sources
            self.folded.update([node] * (bool(sources) and not is_view))


def _results(node: fx.Node) -> Sequence[Any]:
    value = value_of(node)
    return value if isinstance(value, list | tuple) else [value]


def _bytes(node: fx.Node) -> int:
    return sum(x.numel() * x.element_size() for x in _results(node))


def _is_plain(x: Any) -> bool:
    is_dense = isinstance(x, torch.Tensor) and x.is_cpu and x.layout is torch.strided and not x.is_nested
    return is_dense and all(type(size) is int for size in (*x.shape, *x.stride())) and not x.is_complex()


def _mutates(node: fx.Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable


def _is_pure(node: fx.Node) -> bool:
    op = node.target
    if isinstance(op, torch._ops.OpOverload):
        is_known = op.namespace in ("aten", "prims") and torch.Tag.nondeterministic_seeded not in op.tags
        # These may read memory outside their operand's own elements, or leave their result uninitialised.
        is_known &= not any(name in str(op) for name in ("as_strided", "empty", "_scatter")) and not _mutates(node)
    else:
        is_known = op is operator.getitem or getattr(op, "__module__", "").startswith(__package__)
    return is_known and all(map(_is_plain, _results(node)))


@dataclass(frozen=True, eq=False)
class _Value:
    tensors: list[torch.Tensor]
    snapshot: Snapshot


# By how it is computed and from which memory. A value lives while some graph holds it.
_values: weakref.WeakValueDictionary[object, _Value] = weakref.WeakValueDictionary()


class _Recipe:
    """Computes a node, in a layout, from the weights. A node with several results is computed once for them all."""

    def __init__(self, node: fx.Node, layout: ArgumentLayout | None) -> None:
        nodes, pending = set(), [node]
        while pending:
            if (each := pending.pop()).op != "placeholder" and each not in nodes:
                nodes.add(each)
                pending += each.all_input_nodes
        self._subgraph, self._layout, self._fakes = Subgraph(sorted(nodes), [node]), layout, _results(node)
        self._subgraph.inputs = self.weights = self._subgraph.inputs or [node]
        self._key = self._subgraph.key, layout

    def value(self, weights: list[torch.Tensor], sampled: int | None, report: Report) -> _Value:
        key = self._key, sampled, *[(id(x.untyped_storage()), x.data_ptr()) for x in weights]
        value = _values.get(key)
        if value is None or not value.snapshot.matches(weights):
            report.folds += 1
            snapshot = Snapshot(weights, sampled)
            with torch.no_grad(), torch._C._DisableAutocast(), torch.inference_mode(False):
                (result,) = self._subgraph.in_eager([x.detach() for x in weights], {})
                results = zip(result if isinstance(result, list | tuple) else [result], self._fakes, strict=True)
                tensors = [laid_out(x, self._layout, fake) for x, fake in results]
                storages = {id(x.untyped_storage()) for x in weights}
                # A value that shared a weight's memory would keep it alive.
                tensors = [x.clone() if id(x.untyped_storage()) in storages else x for x in tensors]
            value = _values[key] = _Value(tensors, snapshot)
        return value


class Frozen(NamedTuple):
    """A graph's constants. They are in just the layouts that its kernels expect, so a call need not look at each."""

    tensors: list[torch.Tensor]
    addresses: Array


class FrozenValues:
    """A step of the compiled graph: called with the `weights`, it returns the constants."""

    def __init__(self, sampled: int | None, report: Report) -> None:
        self.__name__, self._sampled, self._report = "frozen_values", sampled, report
        self.weights: dict[fx.Node, int] = {}
        self._recipes: dict[tuple[fx.Node, ArgumentLayout | None], tuple[_Recipe, int]] = {}
        self._count = 0
        # By the weights' addresses: one graph serves every model, or layer, of the same structure.
        self._known: dict[tuple[int, ...], tuple[Snapshot, list[_Value], Frozen]] = {}

    def position(self, node: fx.Node, layout: ArgumentLayout | None) -> int:
        """Adds the constant to the results if it is not among them."""
        part: Any = 0
        if node.target is operator.getitem and layout is None:
            node, part = node.all_input_nodes[0], node.args[1]
        if (node, layout) not in self._recipes:
            recipe = _Recipe(node, layout)
            self._recipes[node, layout], self._count = (recipe, self._count), self._count + len(_results(node))
            for weight in recipe.weights:
                self.weights.setdefault(weight, len(self.weights))
        return self._recipes[node, layout][1] + int(part)

    def __call__(self, *weights: torch.Tensor) -> Frozen:
        key = tuple(map(torch.Tensor.data_ptr, weights))
        known = self._known.get(key)
        if known is None or not known[0].matches(weights):
            forget = weakref.WeakMethod(self._forget)
            snapshot = Snapshot(weights, self._sampled, lambda: (method := forget()) and method(key))
            values = [
                recipe.value([weights[self.weights[x]] for x in recipe.weights], self._sampled, self._report)
                for recipe, _ in self._recipes.values()
            ]
            tensors = [x for value in values for x in value.tensors]
            known = self._known[key] = snapshot, values, Frozen(tensors, np.array([x.data_ptr() for x in tensors]))
        return known[2]

    def _forget(self, key: tuple[int, ...]) -> None:
        self._known.pop(key, None)
