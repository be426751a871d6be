"""The layouts that the CPU's rules would like a module's arguments to have, when some of them are constants.

A constant can be laid out for free. So a sum of products with one has its lanes along the constant's own axis, the
features. Its results then want that axis innermost, and so does whatever is computed from them element by element.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import networkx as nx

from cinnpy.auto.choices import Choices
from cinnpy.auto.context import ScheduleContext, ceil_div, round_up
from cinnpy.auto.inlining import inline_cheap_stages
from cinnpy.auto.structure import as_contraction, main_load, reads
from cinnpy.cost.processor import Processor
from cinnpy.ir.expr import Buffer, Expr, Load, Var, index
from cinnpy.ir.nodes.block import Block
from cinnpy.ir.nodes.module import Module
from cinnpy.schedule import Schedule
from cinnpy.schedule.primitives.matmuls import factors

Dimension = tuple[Buffer, int]
_PANEL_COSTS = {4: 1.0, 3: 1.02, 2: 1.08, 1: 1.5}  # of a multiply-add, by the vectors in a row of the register tile


class ArgumentLayout(NamedTuple):
    """An array's axes, outermost first. With a `width`, the last of them is cut into panels, and padded to fill them.

    The panel's number is then one more axis, which follows the first `outer`.
    """

    order: tuple[int, ...]
    width: int = 0
    outer: int = 0

    def shape(self, extents: Sequence[Any]) -> tuple[Any, ...]:
        return self._stored(extents, lambda last: (ceil_div(last, self.width), self.width))

    def indices(self, point: Sequence[Any]) -> tuple[Any, ...]:
        return self._stored(point, lambda last: (last // self.width, last % self.width))

    def _stored(self, values: Sequence[Any], cut: Any) -> tuple[Any, ...]:
        ordered = tuple(values[axis] for axis in self.order)
        if not self.width:
            return ordered
        panel, lane = cut(ordered[-1])
        return *ordered[: self.outer], panel, *ordered[self.outer : -1], lane


class Wishes(NamedTuple):
    """Buffers are named by their position among the arrays of the signature, and dimensions as (buffer, axis)."""

    constants: dict[int, ArgumentLayout]
    linked: list[list[tuple[int, int]]]  # dimensions that should be innermost together, or else need a transpose
    innermost: list[tuple[int, int]]


def wishes_of(module: Module, constants: Collection[Buffer], sizes: Mapping[Var, int]) -> Wishes:
    ctx = ScheduleContext(Schedule(module), Choices(), sizes)
    inline_cheap_stages(ctx)
    links: nx.Graph[Dimension] = nx.Graph()
    layouts: dict[Buffer, ArgumentLayout] = {}
    innermost: list[Dimension] = []
    for block in (site.block for site in ctx.tree.all_sites()):
        product = _Product.of(ctx, block, constants)
        if product is None and not as_contraction(ctx, block):
            links.add_edges_from(_links(block))
        elif product is not None:
            innermost += product.innermost()
            if ctx.tree.reader_count(product.constant.buffer) == 1 and (layout := product.layout()):
                layouts[product.constant.buffer] = layout
    links.add_nodes_from(innermost)
    positions = {buffer: position for position, buffer in enumerate(module.signature.buffers)}
    wishes = Wishes({positions[buffer]: layout for buffer, layout in layouts.items()}, [], [])
    for component in nx.connected_components(links):
        passed = sorted((positions[x], axis) for x, axis in component if x in positions and x not in constants)
        wishes.linked.extend([passed] * (len(passed) > 1))
        wishes.innermost.extend(passed * (not component.isdisjoint(innermost)))
    return wishes


def _dimension(indices: Sequence[Expr], var: Var) -> int | None:
    """The dimension that `var` steps through one by one, if it moves no other."""
    found = [k for k, value in enumerate(indices) if var in value.free]
    return found[0] if len(found) == 1 and index.terms(indices[found[0]])[0].get(var) == 1 else None


def _links(block: Block) -> Iterator[tuple[Dimension, Dimension]]:
    """Each dimension of the result, with those of the operands that are walked beside it. Broadcasts are left out."""
    loads = [x for x in reads(block) if len(x.free) > 1]
    for (stored, var), load in itertools.product(enumerate(block.indices), loads):
        read = _dimension(load.indices, var) if isinstance(var, Var) else None
        if read is not None and len(load.indices[read].free) == 1:
            yield (block.buffer, stored), (load.buffer, read)


class _Product:
    """A sum of `constant * other`, with the constant's axis `feature`."""

    def __init__(self, ctx: ScheduleContext, block: Block, constant: Load, other: Load, feature: Var) -> None:
        self._ctx, self._block, self.constant, self._other, self._feature = ctx, block, constant, other, feature
        self._terms = {axis.var: ctx.size(axis.extent) for axis in block.axes_of("reduce")}

    @staticmethod
    def of(ctx: ScheduleContext, block: Block, constants: Collection[Buffer]) -> _Product | None:
        sides = [load for side in factors(block) or () if (load := main_load(side))]
        sides.sort(key=lambda load: load.buffer not in constants)
        if [load.buffer in constants for load in sides] != [True, False] or not sides[0].dtype.is_float:
            return None
        constant, other = sides
        own = [x for x in block.axes_of("spatial") if _dimension(constant.indices, x.var) is not None]
        own = [x for x in own if ctx.size(x.extent) > 1 and x.var in constant.indices]
        own.sort(key=lambda axis: (_dimension(other.indices, axis.var) is None, ctx.size(axis.extent)))
        return _Product(ctx, block, constant, other, own[-1].var) if own else None

    def _lanes(self) -> int:
        return Processor.of(self._ctx.s.module.target).lanes(max(self.constant.dtype.itemsize, 4))

    def _features(self) -> int:
        return self._ctx.size(self.constant.buffer.shape[self.constant.indices.index(self._feature)])

    def innermost(self) -> list[Dimension]:
        """The result's features, and the other operand's, or else the longest axis that it is summed along."""
        if self._features() < self._lanes():
            return []
        along = [self._feature, *sorted(self._terms, key=lambda var: -self._terms[var])[:1]]
        read = [k for var in along if (k := _dimension(self._other.indices, var)) is not None]
        found = [(self._other.buffer, k) for k in read[:1] if self._ctx.size(self._other.buffer.shape[k]) >= 8]
        return [(self._block.buffer, self._block.indices.index(self._feature)), *found]

    def layout(self) -> ArgumentLayout | None:
        """None if each of the constant's elements is read only once, and so might as well be read where it is."""
        ctx, indices = self._ctx, self.constant.indices
        if self._features() < self._lanes() or ctx.points(self._block) < 2 * ctx.count(self.constant.buffer.shape):
            return None
        last = indices.index(self._feature)
        lengths = [math.prod(self._terms.get(var, 0) for var in value.free) * bool(value.free) for value in indices]
        # As in the sum, the longest of its axes goes innermost.
        order = sorted(
            set(range(len(indices))) - {last}, key=lambda k: (lengths[k] > 0, lengths[k] > max(lengths) // 2)
        )
        contraction = as_contraction(ctx, self._block)
        periods = [period for axis, period in (contraction.periods if contraction else ()) if axis.var is self._feature]
        # Nothing here depends on the number of rows, so that one packed copy of a weight serves every kernel.
        most = Processor.of(ctx.s.module.target).panel_vectors
        costs = {count * self._lanes(): cost for count, cost in _PANEL_COSTS.items() if count <= most}
        widths = [x for x in costs if contraction and all(period % x == 0 for period in periods)]
        if not widths:
            return ArgumentLayout((*order, last))
        width = min(widths, key=lambda x: round_up(self._features(), x) * costs[x])
        return ArgumentLayout((*order, last), width, sum(not lengths[k] for k in order))
