"""The storage of a carried buffer: the loops that it can be private to, and the ring that holds its live steps."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from cinnpy.ir.analysis.dependences import Instance, Order, Pairs, equal, flows, reads
from cinnpy.ir.analysis.tree import Path, Site, Tree, common_depth
from cinnpy.ir.expr import Buffer, Expr, index
from cinnpy.ir.expr.walk import substituter
from cinnpy.ir.nodes.module import Layout
from cinnpy.ir.nodes.stmt import BLOCK_AXES
from cinnpy.ir.planning import gpu
from cinnpy.ir.planning.gpu import KernelPlan


class Lifetimes:
    """When the elements of a carried buffer are live."""

    def __init__(self, tree: Tree, buffer: Buffer, kernels: Mapping[str, KernelPlan]) -> None:
        self._tree, self._kernels = tree, kernels
        self._writer = writer = tree.writers(buffer)[-1]
        self._readers = tree.consumers(writer)
        # A C function reads anything, and an extent is loaded even where its block has no points.
        self._is_whole = tree.is_shared_storage(buffer) or any(
            x.block.is_call or any(load.buffer in writer.block.buffers for load in x.block.extent_reads)
            for x in self._readers
        )
        self.scope = () if self._is_whole else self._private_loops()

    def _private_loops(self) -> Path:
        """The outer loops from one iteration of which no value passes to another."""
        tree, writer = self._tree, self._writer
        depth = common_depth([writer, *self._readers])
        for loop in writer.loops_feeding("reduce", "ordered")[:1]:
            depth = min(depth, writer.loops.index(loop))
        for reader in self._readers:
            for pairs in flows(tree, writer, reader, Order.of(tree, writer, reader)) if depth else ():
                depth = min(depth, pairs.shared_depth())
        inside = [loop for site in (writer, *self._readers) for loop in site.loops[depth:]]
        return () if any(loop.kind in BLOCK_AXES for loop in inside) else writer.loops[:depth]

    def ring(self, layout: Layout, sizes: Sequence[Expr]) -> tuple[int, int] | None:
        """An axis of the layout, and a power of two below its size, such that elements that far apart can share."""
        for axis, size in enumerate(sizes) if not self._is_whole else ():
            limit = index.as_int(size) or math.inf
            for direction in (1, -1) if limit > 1 else ():
                reach = 0.0
                for pairs in self._overwrites(layout, axis, direction):
                    if 2 * (reach := max(reach, pairs.greatest_misordered())) >= limit:
                        break
                else:
                    return axis, 1 << int(reach).bit_length()
        return None

    def _overwrites(self, layout: Layout, axis: int, direction: int) -> Iterator[Pairs]:
        """Pairs of an access to an element and the write of one further along `axis`. They show how much further."""
        tree, writer = self._tree, self._writer
        later, earlier = (Instance(tree, writer, element_only=True) for _ in range(2))
        uses: list[tuple[Instance, Sequence[Expr], list[Expr]]] = [(earlier, earlier.element, [])]
        uses += [
            (x, element, [condition]) for site in self._readers for x, element, condition in reads(tree, site, writer)
        ]
        for instance, element, conditions in uses:
            ours, theirs = (
                [*map(substituter(dict(zip(layout.axes, x, strict=True))), layout.indices)]
                for x in (element, later.element)
            )
            distance = (theirs.pop(axis) - ours.pop(axis)) * direction
            ours += [instance(loop.var) for loop in self.scope]
            theirs += [later(loop.var) for loop in self.scope]
            conditions = [*equal(ours, theirs), index.less(0, distance), *conditions]
            yield Pairs(tree, instance, later, self._order(instance.site), conditions, [distance])

    def _order(self, site: Site) -> Order:
        writer = self._writer
        is_gpu = self._tree.module.target.is_gpu
        order = gpu.execution_order(site, writer, self._kernels) if is_gpu else Order.of(self._tree, site, writer)
        if site is not writer:
            return order
        if writer.block.is_elementwise:  # an instance reads before it writes
            return replace(order, ties=True)
        # A reduction keeps all the elements inside its loops live at once.
        starts = [writer.loops.index(loop) for loop in writer.loops_feeding("reduce", "ordered")]
        return replace(order, concurrent=order.concurrent.union(writer.loops[min(starts, default=len(writer.loops)) :]))
