"""Builds the loop nest of a moved block, over just the tile that one iteration of an outer loop needs or produces."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise

from cinnpy.ir.analysis.region import Span, reach_of, span
from cinnpy.ir.analysis.space import Space
from cinnpy.ir.analysis.tree import Path, Site, Tree, common_depth
from cinnpy.ir.arith.simplify import simplify
from cinnpy.ir.expr import ONE, ZERO, Const, Expr, FusedIndex, IndexOp, Load, SplitIndex, Var, index
from cinnpy.ir.expr.operators import select
from cinnpy.ir.expr.walk import loads, plain, postorder, substitute, substituter
from cinnpy.ir.nodes.block import Axis, Block
from cinnpy.ir.nodes.stmt import For, Stmt
from cinnpy.schedule.editing import branch, nested

NewVar = Callable[[str], Var]


@dataclass(frozen=True)
class AxisLoops:
    """One axis's binding, and the new loops that it uses."""

    binding: Expr
    loops: Mapping[Var, Expr] = field(default_factory=dict)


class Tiler:
    def __init__(self, block: Block, neighbours: Sequence[Space], new_var: NewVar) -> None:
        self._block, self._neighbours, self._new_var = block, neighbours, new_var

    def nest(self, runs: Mapping[Var, AxisLoops]) -> Stmt:
        """The block inside its new loops. An axis that is not in `runs` covers its whole extent."""
        loops: dict[Var, Expr] = {}
        point: dict[Var, Expr] = {}
        for axis in self._block.axes:
            run = runs.get(axis.var) or self._whole(axis, substitute(axis.extent, point))
            loops |= run.loops
            point[axis.var] = run.binding
        block = replace(self._block, bindings=tuple(point.values()), idle=())
        return nested(loops, replace(block, idle=tuple(x for x in self._outer_splits() if x not in block.splits)))

    def _outer_splits(self) -> list[SplitIndex]:
        """The splits of the enclosing loops whose tail guards all the neighbours have, so the tile needs them too."""
        first, *others = self._neighbours
        shared = [split for split in first.block.splits if all(split in other.block.splits for other in others)]
        return [split for split in shared if split.free.isdisjoint(first.free)]

    def _whole(self, axis: Axis, extent: Expr) -> AxisLoops:
        if extent is ONE and axis.kind == "spatial":
            return AxisLoops(ZERO)
        var = self._new_var(axis.var.name)
        return AxisLoops(axis.at(var, extent), {var: extent})

    def over(self, axis: Axis, region: Span) -> AxisLoops:
        steps = [(self._new_var(axis.var.name), *step) for step in region.steps if step[1] is not ONE]
        binding = region.base + index.combine((axis.at(var, extent), stride) for var, stride, extent in steps)
        return AxisLoops(binding, {var: extent for var, _, extent in steps})

    def mirror(self, space: Space, wanted: Mapping[Axis, Expr]) -> dict[Var, AxisLoops] | None:
        """Loops over exactly the values that `wanted` takes in `space`, made by copying that space's loops."""
        mapping: dict[Var, Expr] = {}
        runs = {}
        for axis, value in wanted.items():
            loops = self._copy_loops(axis, space, value, mapping)
            if value.has_load or any(not extent.free.isdisjoint(space.free) for extent in loops.values()):
                return None
            runs[axis.var] = AxisLoops(substitute(value, mapping), loops)
        return runs

    def _copy_loops(self, axis: Axis, space: Space, value: Expr, mapping: dict[Var, Expr]) -> dict[Var, Expr]:
        weights = index.terms(plain(value))[0]
        used = sorted((x for x in space.free if x in value.free and x not in mapping), key=lambda x: -weights.get(x, 0))
        structured = [node for node in postorder([value]) if isinstance(node, SplitIndex | FusedIndex)]
        for var in used:
            if space.free[var] is ONE and not any(var in node.free for node in structured):
                mapping[var] = ZERO
        used = [var for var in used if var not in mapping]
        # Loops that step through consecutive values become one, so that a tile has one loop for each axis.
        groups = [[var] for var in used[:1]]
        for outer, inner in pairwise(used):
            count = index.as_int(space.free[inner])
            joins = (
                count and weights.get(outer) == weights.get(inner, 0) * count and isinstance(space.free[outer], Const)
            )
            groups[-1:] = [[*groups[-1], inner]] if joins else [groups[-1], [inner]]
        loops = {}
        for group in groups:
            var = self._new_var(axis.var.name)
            extents = list(map(substituter(mapping), [space.free[each] for each in group]))
            loops[var] = index.product(extents)
            mapping.update(zip(group, digits(var, extents), strict=True))
        return loops

    def for_readers(self) -> Iterator[Stmt]:
        """Candidate nests that compute at least what the neighbours read, the most regular first."""
        block = self._block
        reads = [(indices, space) for space in self._neighbours for indices, _ in space.reads(block.buffers)]
        positions = {axis: block.indices.index(axis.var) for axis in block.axes_of("spatial")}
        tried = []
        for even in (True, False):
            regions = {
                axis: span([(indices[k], space) for indices, space in reads], axis.extent, even)
                for axis, k in positions.items()
                if reads
            }
            if regions not in tried:
                tried.append(regions)
                yield self.nest({axis.var: self.over(axis, region) for axis, region in regions.items() if region})
        if len(set(reads)) == 1:
            wanted = {axis: reads[0][0][k] for axis, k in positions.items()}
            if runs := self.mirror(reads[0][1], wanted):
                yield self.nest(runs)
        if block.reads_itself:  # it needs its own earlier elements, whether or not the neighbours do
            yield self.nest(
                {x.var: self.over(x, r) for x, r in tried[0].items() if r and x not in block.recurrent_axes}
            )

    def after_writer(self, writer: Space) -> Iterator[Stmt]:
        """Candidate nests over the points of the block that read what `writer` has computed in this iteration."""
        reads = [load for load in loads(self._block.formula.exprs) if load.buffer in writer.block.buffers]
        for load in reads[:8]:
            if (runs := self._following(writer, load)) is not None:
                yield self.nest(runs)
        yield self.nest({})

    def behind_writer(self, writer: Space) -> Iterator[Stmt]:
        """Candidate nests over the points whose last input `writer` computes in this iteration: a stencil lags."""
        block = self._block
        reads = [load for load in loads(block.formula.exprs) if load.buffer in writer.block.buffers]
        lagging: list[tuple[Axis, Expr, Expr, Expr]] = []
        for k, axis in enumerate(() if writer.block.updates_in_place else writer.block.stored_axes):
            region = span([(writer.block.bind(axis.var), writer)], axis.extent)
            if region is None or region == Span.dense(ZERO, axis.extent):
                continue
            found = reach_of(block, [load.indices[k] for load in reads])
            if found is None or found[1] < 0 or region.steps[1:]:
                return
            own, weight, lag = found
            start, stop = (index.ceildiv(x - lag, weight) for x in (region.base, region.base + region.size))
            # Clamped or padded edges leave some points whose inputs end before the writer's tile would.
            rest = select(index.less_equal(axis.extent, region.base + region.size), index.of(max(lag, 0)), ZERO)
            lagging.append((own, start, simplify(stop - start, writer.outer), rest))
        for is_padded in (False, True) if lagging else ():
            yield self.nest({x.var: self.over(x, Span.dense(at, n + rest * is_padded)) for x, at, n, rest in lagging})

    def _following(self, writer: Space, load: Load) -> dict[Var, AxisLoops] | None:
        own = writer.block
        stored = {k: own.indices.index(x.var) for k, x in enumerate(own.axes) if x.var in own.indices}
        axes = [axis for axis in self._block.axes if axis.kind != "ordered" and not axis.reverse]
        variables = {axis.var for axis in self._block.axes}
        exact: dict[Axis, Expr] = {}
        scaled: dict[Var, AxisLoops] = {}
        for position, k in stored.items():
            binding, value = own.bindings[position], load.indices[k]
            axis = next((x for x in axes if x.var in value.free and x not in exact and x.var not in scaled), None)
            if axis is None or writer.spans_whole(position) or value.has_load:
                continue
            weight = index.terms(value)[0].get(axis.var, 0)
            rest = value - axis.var * weight
            if abs(weight) == 1 and rest.free.isdisjoint(variables):
                exact[axis] = (binding - rest) * weight
            elif region := _rescaled(span([(binding, writer)], None), value, axis.var, weight):
                scaled[axis.var] = self.over(axis, region)
        runs = self.mirror(writer, exact)
        return None if runs is None else runs | scaled


def _rescaled(region: Span | None, value: Expr, var: Var, weight: int) -> Span | None:
    """The range of `var` that maps to a dense region of `value`, as in pooling (2 * i + r) or upsampling (i // 2)."""
    if region is None or any(stride != 1 for stride, _ in region.steps):
        return None
    match value:
        case IndexOp("floordiv", (dividend, Const(factor))) if dividend is var:
            return Span.dense(region.base * factor, region.size * factor)
    return Span.dense(region.base // weight, region.size // weight) if weight > 1 else None


def tiles_for(
    tree: Tree, block: Block, path: Path, readers: Sequence[Site], new_var: NewVar, threads: Sequence[For] = ()
) -> Iterator[Stmt]:
    """Nests that compute what `readers` need in one iteration of `path`, for all iterations of `threads` together."""
    outer = tree.ranges([loop for loop in path if loop not in threads])
    spaces = [Space.of(reader.block, [*threads, *reader.loops[len(path) :]], outer) for reader in readers]
    return Tiler(block, spaces, new_var).for_readers()


def whole_nest(block: Block, new_var: NewVar, bound: Mapping[Var, Expr] | None = None) -> Stmt:
    """A nest with one loop for each axis that is not `bound` to an outer one."""
    point = dict(bound or {})
    own = {new_var(axis.var.name): axis for axis in block.axes if axis.var not in point}
    point |= {axis.var: axis.at(var, axis.extent) for var, axis in own.items()}
    bindings = tuple(point[axis.var] for axis in block.axes)
    return nested({var: axis.extent for var, axis in own.items()}, replace(block, bindings=bindings))


def right_after(tree: Tree, site: Site, follower: Block, new_var: NewVar) -> tuple[Stmt, Stmt]:
    """Places `follower`, an epilogue of `site`. Returns the statement to insert it after, and its nest."""
    depth = max((common_depth([site, reader]) for reader in tree.consumers(site)), default=0)
    if depth == 0:
        return site.nest, whole_nest(follower, new_var)
    space = Space.below(site, depth, tree.ranges(site.loops[:depth]))
    tiler = Tiler(follower, [space], new_var)
    runs = tiler.mirror(space, dict(zip(follower.axes, space.block.bindings_of("spatial", "ordered"), strict=False)))
    return branch(site, depth), tiler.nest(runs or {})


def digits(whole: Expr, extents: Sequence[Expr]) -> list[Expr]:
    """The original loop variables in terms of `whole`, after loops with these extents are fused into it."""
    found: list[Expr] = []
    for k in reversed(range(1, len(extents))):
        found.insert(0, FusedIndex(whole, extents[k], extents[k], is_high=False))
        whole = FusedIndex(whole, extents[k], index.product(extents[:k]), is_high=True)
    return [whole, *found]


def own_axes(shape: Iterable[Expr], names: Iterable[str] = ()) -> tuple[Axis, ...]:
    known = list(names)
    return tuple(Axis(Var(known[k] if k < len(known) else f"ax{k}"), extent) for k, extent in enumerate(shape))
