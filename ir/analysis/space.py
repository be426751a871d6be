"""The iteration space of one block, with some of its loops held fixed."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from cinnpy.ir.analysis.tree import Site
from cinnpy.ir.arith.ranges import Ranges
from cinnpy.ir.arith.simplify import rejoined, simplify
from cinnpy.ir.expr import ZERO, Buffer, Expr, FusedIndex, IndexOp, Load, SkewIndex, SplitIndex, Var, index
from cinnpy.ir.expr.paths import ALWAYS, Reach, reach
from cinnpy.ir.expr.walk import Rewriter, free_vars, postorder, split_guards, stepping_vars, substituter
from cinnpy.ir.nodes.block import Block
from cinnpy.ir.nodes.stmt import For
from cinnpy.ir.support.caching import cached_property

_GUARDED_SPLITS = 3


def guards(block: Block, element_only: bool = False) -> list[Expr]:
    """The conditions, on the loop variables, under which an iteration runs. All guards are derived here.

    With `element_only`, just the conditions for the output element to exist, ignoring the reduce and ordered axes.
    """
    ignored = block.stepping["reduce"] | block.stepping["ordered"] if element_only else frozenset()
    splits = [split for split in block.splits if ignored.isdisjoint(stepping_vars([split]))]
    conditions = [guard for split in _without_implied(splits) for guard in split_guards(split)]
    for axis, binding in zip(block.axes, block.bindings, strict=True):
        extent = block.bind(axis.extent)
        is_implied = isinstance(binding, SplitIndex | FusedIndex) and binding.extent is extent
        if not is_implied and (axis.kind == "spatial" or not element_only):
            conditions += [index.non_negative(binding), index.less(binding, extent)]
    return conditions if element_only else [*conditions, block.bind(block.where)]


def _without_implied(splits: Sequence[SplitIndex]) -> Sequence[SplitIndex]:
    """A split of the outer part of an earlier split is in range whenever that is.

    Its guard lets a pass skip whole tiles, but in a long chain of them the proofs cost more than that saves.
    """
    depths = dict.fromkeys(splits, 0)
    for split in reversed(splits) if len(splits) > _GUARDED_SPLITS else ():
        high, size = split.high, index.as_int(split.stride)
        is_chain = type(split) is SplitIndex and type(high) is SplitIndex and high in depths
        if is_chain and isinstance(high, SplitIndex) and size and high.extent is index.tiles(split.extent, size):
            depths[high] = depths[split] + 1
    return [split for split in splits if depths[split] < _GUARDED_SPLITS]


def _digit_of_split(node: Expr) -> Expr:
    """Dividing a split index by its stride gives back its parts, which are affine even if the stride is symbolic."""
    match node:
        case IndexOp("floordiv" | "mod" as name, (SplitIndex() as split, stride)) if type(split) is SplitIndex:
            return node if stride is not split.stride else split.high if name == "floordiv" else split.low
    return node


@dataclass(frozen=True, eq=False)
class Space:
    """The iterations of `block` over the `free` loops, with the variables that `outer` bounds held fixed.

    Splits, skews and fuses that lie wholly among the free loops are undone. That changes the order of the
    iterations, not the set of them, and leaves affine arithmetic for isl.
    """

    block: Block
    free: Mapping[Var, Expr]
    outer: Ranges
    conditions: tuple[Expr, ...] = ()  # beyond the block's own guards

    @staticmethod
    def of(block: Block, loops: Sequence[For], outer: Ranges, conditions: Sequence[Expr] = ()) -> Space:
        raw = Space(block, {loop.var: loop.stop for loop in loops}, outer, tuple(conditions))
        return raw._with_original_loops() or raw

    @staticmethod
    def below(site: Site, depth: int, outer: Ranges) -> Space:
        return Space.of(site.block, site.loops[depth:], outer)

    def _with_original_loops(self) -> Space | None:
        """Replaces split and fused free loops by the loops that they came from. None if that is not possible."""
        structured = [node for node in postorder(self.block.exprs) if isinstance(node, SplitIndex | FusedIndex)]
        if not structured:
            return self
        free = list(self.free.items())
        undone: dict[Expr, Expr] = {}
        consumed: set[Var] = set()

        def exchange(old: Sequence[Expr], new: list[tuple[Var, Expr]]) -> None:
            positions = [position for position, (var, _) in enumerate(free) if var in old]
            consumed.update(free[position][0] for position in positions)
            free[positions[0] : positions[0] + 1] = new
            free[:] = [entry for entry in free if entry[0] not in old]

        for node in structured:
            live = dict(free)
            if isinstance(node, SplitIndex):
                own = (node.low,) if isinstance(node, SkewIndex) else (node.high, node.low)
                parts = [undone.get(part, part) for part in own if part is not ZERO]
                if parts and all(part in live for part in parts):
                    undone[node] = var = Var("ax")
                    exchange(parts, [(var, node.extent)])
            elif (whole := undone.get(node.whole, node.whole)) in live:
                pair = [x for x in structured if isinstance(x, FusedIndex) and x.operands[:2] == node.operands[:2]]
                extents = {True: live[whole] // node.stride, False: node.stride} | {x.is_high: x.extent for x in pair}
                halves = {is_high: Var("ax") for is_high in extents}
                undone.update({x: halves[x.is_high] for x in pair})
                exchange([whole], [(halves[is_high], extent) for is_high, extent in extents.items()])
        rewrite = Rewriter(given=undone)
        extents_now = {var: rewrite(extent) for var, extent in free}
        space = Space(self.block.with_exprs(rewrite), extents_now, self.outer, tuple(map(rewrite, self.conditions)))
        left = free_vars([*space.block.exprs, *extents_now.values(), *space.conditions])
        return space if consumed.isdisjoint(left) and space._is_well_ordered() else None

    def _is_well_ordered(self) -> bool:
        """Whether the extent of each free loop depends only on the loops before it."""
        later = set(self.free)
        for var, extent in self.free.items():
            if not later.isdisjoint(extent.free):
                return False
            later.remove(var)
        return True

    def about(self, value: Expr) -> Space:
        """Drops the free loops that `value` does not depend on, so that no proof assumes that they are non-empty."""
        needed = self.ranges.about(value).bounds
        return replace(self, free={var: extent for var, extent in self.free.items() if var in needed})

    def renamed(self, mapping: Mapping[Var, Expr]) -> Space:
        rename = substituter(mapping)
        free = {var: rename(extent) for var, extent in self.free.items()}
        conditions = tuple(map(rename, self.conditions))
        return replace(self, block=self.block.with_exprs(rename), free=free, conditions=conditions)

    @cached_property
    def ranges(self) -> Ranges:
        ranges = self.outer
        for var, extent in self.free.items():
            ranges = ranges.within(var, extent)
        return ranges

    @cached_property
    def guards(self) -> list[Expr]:
        return [*guards(self.block), *self.conditions]

    def reads(self, buffers: Collection[Buffer]) -> list[tuple[tuple[Expr, ...], Expr]]:
        """The indices at which the block reads any of `buffers`, each with the condition under which it does."""
        block = self.block
        found: dict[Load, Reach] = {
            node: when for node, when in reach(block.formula.exprs).items() if isinstance(node, Load)
        }
        found |= dict.fromkeys(block.extent_reads, ALWAYS)
        if block.updates_in_place:
            found[Load(block.buffer, block.indices)] = ALWAYS
        digits = Rewriter(_digit_of_split)

        def bound(value: Expr) -> Expr:
            return rejoined(digits(block.bind(self._without_idle_clamps(value))))

        return [
            (tuple(map(bound, load.indices)), block.bind(when.condition))
            for load, when in found.items()
            if load.buffer in buffers
        ]

    def _without_idle_clamps(self, value: Expr) -> Expr:
        """Each clamp doubles isl's cases, and most in a stencil never bind within the block's axes."""
        if value.has_load or not any(isinstance(x, IndexOp) and x.name in ("min", "max") for x in postorder([value])):
            return value
        ranges = Ranges(self.outer.sizes)
        for axis in self.block.axes:
            ranges = ranges if axis.extent.has_load else ranges.within(axis.var, axis.extent)
        return simplify(value, ranges)

    def spans_whole(self, position: int) -> bool:
        """Whether an axis is simply a free variable of the same extent."""
        axis, binding = self.block.axes[position], self.block.bindings[position]
        others = self.block.bindings[:position] + self.block.bindings[position + 1 :]
        return (
            isinstance(binding, Var)
            and self.free.get(binding) is self.block.bind(axis.extent)
            and binding not in free_vars(others)
        )
