"""Chooses the layouts of a graph's tensors, from what the scheduler wishes for in each group."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Collection, Container, Sequence

import networkx as nx
import torch
from torch import fx

import cinnpy as cn
from cinnpy.auto.layouts import ArgumentLayout, Wishes, wishes_of
from cinnpy.backends.cache import cached
from cinnpy.cost.processor import features_of
from cinnpy.pytorch.metadata import hint, memory_order
from cinnpy.pytorch.translation import Subgraph, Translation, value_of

Dimension = tuple[fx.Node, int]


def choose_layouts(subgraphs: Sequence[Subgraph], constants: Container[fx.Node], free: Collection[fx.Node]) -> None:
    """Sets each subgraph's `layouts`. The `free` tensors are those that only kernels see.

    Dimensions that are linked, through any number of groups, are innermost together if one of them is wished to be.
    So a transpose is left only where a tensor enters or leaves the kernels.
    """
    links: nx.Graph[Dimension] = nx.Graph()
    votes, known = Counter[Dimension](), dict[object, Wishes]()
    for subgraph in subgraphs:
        nodes, frozen = subgraph.arguments, tuple(k for k, x in enumerate(subgraph.inputs) if x in constants)
        if (key := (subgraph.key, frozen)) not in known:
            known[key] = _wishes(subgraph, frozen)
        wishes = known[key]
        subgraph.layouts |= {nodes[position]: layout for position, layout in wishes.constants.items()}
        for linked in wishes.linked:
            nx.add_path(links, [(nodes[position], axis) for position, axis in linked])
        votes.update((nodes[position], axis) for position, axis in wishes.innermost)
    links.add_nodes_from(votes)
    wanted: dict[fx.Node, dict[int, int]] = {}
    for component in nx.connected_components(links):
        for node, axis in component if (count := sum(votes[x] for x in component)) else ():
            wanted.setdefault(node, {})[axis] = count
    chosen = {node: _with_innermost(value_of(node), axes) for node, axes in wanted.items() if node in free}
    for subgraph in subgraphs:
        subgraph.layouts |= {node: layout for node in subgraph.arguments if (layout := chosen.get(node))}


def _with_innermost(fake: torch.Tensor, votes: dict[int, int]) -> ArgumentLayout | None:
    """None if the traced layout will do."""
    order = memory_order(fake) or tuple(range(fake.ndim))
    moving = [axis for axis in order if hint(fake.shape[axis]) > 1]
    if not moving or moving[-1] in votes or votes.keys().isdisjoint(moving):
        return None
    best = max(moving, key=lambda axis: votes.get(axis, 0))
    return ArgumentLayout((*[axis for axis in order if axis != best], best))


def _wishes(subgraph: Subgraph, frozen: tuple[int, ...]) -> Wishes:
    """With axes numbered as PyTorch does."""

    def found() -> list[bytes]:
        translation = Translation(subgraph)
        buffers, orders = [x.buffer for x in translation.arguments], [x.order for x in translation.layouts]
        sizes = {var.node: size for var, size in translation.symbols.hints.items()}
        own = wishes_of(translation.module("group", "cpu"), [buffers[k] for k in frozen], sizes)
        constants = [(k, [orders[k][axis] for axis in x.order], *x[1:]) for k, x in own.constants.items()]
        lists = [[(k, orders[k][axis]) for k, axis in each] for each in (own.innermost, *own.linked)]
        return [json.dumps([constants, *lists]).encode()]

    shapes = [list(map(hint, value_of(node).shape)) for node in subgraph.arguments]
    key = f"{subgraph.key} {frozen} {shapes} {torch.__version__} {features_of(cn.Target('cpu'))}"
    constants, innermost, *linked = json.loads(cached(["wishes", key], found)[0])
    return Wishes({k: ArgumentLayout(tuple(order), *rest) for k, order, *rest in constants}, linked, innermost)


def laid_out(x: torch.Tensor, layout: ArgumentLayout | None, fake: torch.Tensor) -> torch.Tensor:
    """`x` in the layout, or with none in the traced strides. One in panels has the shape that it is stored in."""
    if layout is None:
        layout = ArgumentLayout(memory_order(fake) or tuple(range(x.ndim)))
    ordered = x.permute(layout.order)
    if layout.width:
        padding = -ordered.shape[-1] % layout.width
        ordered = torch.nn.functional.pad(ordered, (0, padding)) if padding else ordered
        return torch.unflatten(ordered, -1, (-1, layout.width)).movedim(-2, layout.outer).contiguous()
    return ordered.contiguous().permute(_inverse(layout.order))


def as_traced(x: torch.Tensor, layout: ArgumentLayout, fake: torch.Tensor) -> torch.Tensor:
    """Undoes `laid_out`."""
    if layout.width:
        whole = x.movedim(layout.outer, -2).flatten(-2)[..., : fake.shape[layout.order[-1]]]
        x = whole.permute(_inverse(layout.order))
    return laid_out(x, None, fake)


def _inverse(order: Sequence[int]) -> list[int]:
    return [order.index(axis) for axis in range(len(order))]
