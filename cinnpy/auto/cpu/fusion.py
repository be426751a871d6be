"""Candidate tilings of a fusion group: its tile sizes, and whether the stages of a stencil slide down the tile."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from cinnpy.auto.context import ScheduleContext, balanced_tile
from cinnpy.auto.cpu.candidates import RUNS, even_span, extend_runs, grow, ranked_plans
from cinnpy.auto.cpu.describing import LoopNest, describe
from cinnpy.auto.groups import Follows, Group, Member
from cinnpy.cost import model
from cinnpy.cost.caches import level_of
from cinnpy.cost.nests import Nest
from cinnpy.cost.points import point_cost
from cinnpy.cost.processor import Processor
from cinnpy.ir.expr import FusedIndex
from cinnpy.ir.expr.walk import postorder

_TILE_TO_HALO = (8, 16)
_BLOCK_ENTRY = 30  # cycles to start each member's loops
_NEGLIGIBLE = 64
_HELD_ROWS = 96  # in a tile with a contraction inside: enough to pay for packing its other operand


@dataclass(frozen=True)
class Tiling:
    sizes: tuple[int | None, ...]  # along each of the root's axes. None is the whole axis
    serial: float  # cycles
    tasks: tuple[int, float]
    slides: int | None = None  # the axis along which members are computed a row at a time, in circular buffers

    def __str__(self) -> str:
        sliding = "" if self.slides is None else f", sliding along {self.slides}"
        return " x ".join(str(size or "all") for size in self.sizes) + sliding


class Tilings:
    def __init__(self, ctx: ScheduleContext, processor: Processor, group: Group) -> None:
        self._ctx, self._processor, self._group = ctx, processor, group
        self._sizes = [ctx.size(axis.extent) for axis in group.axes]
        # Stages with one value for each long row hardly count.
        most = max(ctx.points(ctx.block(x.name)) for x in group.members)
        priced = [x for x in reversed(group.members) if _NEGLIGIBLE * ctx.points(ctx.block(x.name)) >= most]
        self._members = [(x, describe(ctx, x.name, 0, processor)) for x in priced]
        self._halos = [
            max(dim.halo for member in group.members for dim in (*member.dims, Follows(k)) if dim and dim.axis == k)
            for k in range(len(group.axes))
        ]

    def apart(self) -> float:
        """The cycles with each member in a nest of its own."""
        return sum(ranked_plans(x.coalesced().nest, self._processor, True, 1)[0][0] for _, x in self._members)

    def ranked(self) -> list[tuple[float, Tiling]]:
        tilings = [self._priced(spans, slides) for spans, slides in dict.fromkeys(self._shapes())]
        priced = [(model.on_threads(x.serial, x.tasks, self._processor), x) for x in tilings]
        return sorted(priced, key=lambda each: each[0])

    def round_contractions(self) -> Tiling:
        """The tiling of a group whose contractions' results exist one tile at a time, such as attention."""
        group, sizes = self._group, self._sizes
        spans = [1 if k in group.tiled else size for k, size in enumerate(sizes)]
        rows = math.prod(sizes[k] for k in group.tiled)
        held = sum(self._ctx.bytes(self._ctx.block(x.name).buffer) for x in group.members[1:]) / rows
        count = max(min(_HELD_ROWS, 2 * self._processor.caches[1] / held), _HELD_ROWS // 2)
        grow(spans, sizes, group.tiled[::-1], self._ctx.choices.scaled(f"{group.root}.rows", int(count), 12) / rows)
        spans = [balanced_tile(size, span, 12 if span > 12 else 1) for size, span in zip(sizes, spans, strict=True)]
        serial = sum(math.prod(x.nest.sizes) * (x.nest.instructions + 1) for _, x in self._members)
        return self._tiling(spans, serial / self._processor.lanes(4) / 2, None)

    def _follows(self, member: Member, described: LoopNest) -> dict[int, Follows]:
        """The member's dimensions that are tiled, and the root's axis that each follows."""
        dims = dict(zip(self._ctx.block(member.name).stored_axes, member.dims, strict=True))
        found = [(d, dims.get(loop.axis)) for d, (loop,) in enumerate(described.loops)]
        return {d: dim for d, dim in found if dim and dim.axis in self._group.tiled}

    def _shapes(self) -> Iterator[tuple[tuple[int, ...], int | None]]:
        group, sizes, halos = self._group, self._sizes, self._halos
        member, largest = max(self._members, key=lambda each: math.prod(each[1].nest.sizes))
        follows = self._follows(member, largest)
        order = [follows[d].axis for d in largest.nest.large_accesses()[0].order if d in follows]
        order = list(dict.fromkeys([*order, *group.tiled[::-1]]))
        blocks = [self._ctx.block(x.name) for x in group.members]
        uses = Counter(buffer for block in blocks for buffer in (*block.reads, block.buffer))
        reused = sum(self._ctx.bytes(buffer) for buffer, count in uses.items() if count > 1)
        work = sum(ranked_plans(x.coalesced().nest, self._processor, True, 1)[0][0] for _, x in self._members)
        share = min(model.TASK_CYCLES / work, self._processor.caches[0] / 2 / max(reused, 1))
        for run in RUNS:
            least = [1 if k in group.tiled else size for k, size in enumerate(sizes)]
            for member, described in self._members:
                follows, own = self._follows(member, described), [1] * len(described.loops)
                extend_runs(described.nest, own, run, [d for d in range(len(own)) if d not in follows])
                for d, dim in follows.items():
                    least[dim.axis] = max(least[dim.axis], min(own[d], sizes[dim.axis]))
            for ratio in _TILE_TO_HALO:
                spans = [min(max(x, halo * ratio), size) for x, halo, size in zip(least, halos, sizes, strict=True)]
                grow(spans, sizes, order, share)
                spans = [even_span(size, span, 8 if span > 8 else 1) for size, span in zip(sizes, spans, strict=True)]
                yield tuple(spans), None
                sliding = [k for k in order[1:] if halos[k] and spans[k] < sizes[k]]
                if sliding and ratio == _TILE_TO_HALO[-1] and run >= RUNS[2]:
                    yield tuple(spans), sliding[-1]

    def _priced(self, spans: tuple[int, ...], slides: int | None) -> Tiling:
        """Within a tile, a buffer that an earlier member has touched comes from the cache that holds the whole tile."""
        tiles = math.prod(size / min(span, size) for size, span in zip(self._sizes, spans, strict=True))
        parts: list[tuple[Nest, int]] = []
        footprints: dict[str, float] = {}
        for member, described in self._members:
            nest, sizes, live = described.nest, {}, list(described.nest.sizes)
            entries = 1
            for d, dim in self._follows(member, described).items():
                size, span = self._sizes[dim.axis], spans[dim.axis]
                if span < size:
                    live[d] = sizes[d] = max(round(span * live[d] / size), span + dim.halo if dim.halo else 1)
                if dim.axis == slides:  # only the rows of a circular buffer are live
                    entries, live[d] = live[d], dim.halo + 1
            parts.append((nest.resized(sizes), entries))
            for access in nest.accesses:
                footprints[access.buffer] = max(
                    footprints.get(access.buffer, 0), access.elements(live) * access.itemsize
                )
        held, serial = int(sum(footprints.values())), 0.0
        tree = self._ctx.tree
        blocks = [self._ctx.block(x.name) for x in self._group.members[1:] if not x.is_sibling]
        cached = {block.buffer.name for block in blocks if not tree.is_output(block.buffer)}
        for nest, entries in parts:
            accesses = tuple(x._replace(held=min(held, x.held)) if x.buffer in cached else x for x in nest.accesses)
            cached |= {x.buffer for x in accesses}
            nest = nest._replace(accesses=accesses).fused(nest.coalescing())
            plan = ranked_plans(nest, self._processor, False, 1)[0][1]
            serial += (model.run_cycles(nest, plan, self._processor) + _BLOCK_ENTRY * entries) * tiles
        return self._tiling(list(spans), serial, slides)

    def _tiling(self, spans: list[int], serial: float, slides: int | None) -> Tiling:
        sizes, group = self._sizes, self._group
        tiles: list[int | None] = [span if span < size else None for span, size in zip(spans, sizes, strict=True)]
        unknown = [k for k in group.tiled if group.axes[k].extent.free]
        if unknown and not any(tiles):  # a size that is only an estimate may turn out large
            tiles[unknown[0]] = max(spans[unknown[0]], 16)
        shares = [size / min(span, size) for size, span in zip(sizes, spans, strict=True)]
        return Tiling(tuple(tiles), serial, (math.prod(map(math.ceil, shares)), math.prod(shares)), slides)


def prefetch_next_tile(ctx: ScheduleContext, processor: Processor, names: Sequence[str]) -> None:
    """Memory is idle while later members work on a tile in the cache. So the dearest of them fetches the next tile."""
    tree = ctx.tree
    sites = tree.sites_under(tree.sites[names[0]].loops[:1])
    for buffer in dict.fromkeys(x for site in sites for x in site.block.reads):
        readers = [site for site in sites if buffer in site.block.reads and site.loops[-1].kind == "vectorize"]
        if len(readers) < 2 or tree.scope(buffer) or level_of(ctx.bytes(buffer) / processor.threads, processor) < 2:
            continue
        site = max(readers[:0:-1], key=lambda each: point_cost(each.block))
        nest = describe(ctx, site.name, 1, processor).nest
        access = next((x for x in nest.accesses if x.buffer == buffer.name), None)
        *_, step, vector = ctx.loops(site.name, 0)
        if access is None or step.axis != vector.axis:
            continue
        points = math.prod(nest.sizes)
        is_contiguous = access.strides[-2:] == (vector.size, 1) and access.elements(nest.sizes) >= points
        last = sum(stride * (size - 1) for stride, size in zip(access.strides, nest.sizes, strict=True))
        is_fused = any(isinstance(x, FusedIndex) and vector.loop.var in x.free for x in postorder(site.block.bindings))
        is_small = last < 2 * points and points * access.itemsize <= processor.caches[1] / 4
        if is_contiguous and is_small and not is_fused and ctx.choices.pick(f"{site.name}.prefetch", True, [False]):
            ctx.s.prefetch(site.name, buffer.name, step.loop, max(points // vector.size, 1))
