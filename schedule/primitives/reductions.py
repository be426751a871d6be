"""`rfactor`, which splits a reduction into independent partial results and a block that combines them."""

from __future__ import annotations

from typing import TypeVar

from cinnpy.ir.analysis.region import invariant_bound
from cinnpy.ir.analysis.tree import Site, Tree
from cinnpy.ir.arith.simplify import simplifier
from cinnpy.ir.expr import TRUE, ZERO, Buffer, Const, Expr, FusedIndex, Load, SplitIndex, Var, index
from cinnpy.ir.expr.formula import Formula
from cinnpy.ir.expr.operators import all_of, conjuncts
from cinnpy.ir.expr.walk import Rewriter, plain, split_guards, substituter
from cinnpy.ir.nodes.block import Axis, Block
from cinnpy.ir.nodes.stmt import For, Stmt
from cinnpy.schedule.base import primitive
from cinnpy.schedule.editing import Edit, edited, followed_by, padded_to, preceded_by, replaced_by
from cinnpy.schedule.handles import BlockHandle, Loop
from cinnpy.schedule.primitives.scans import ScanSteps, part_name
from cinnpy.schedule.refusal import Refusal, whole_number
from cinnpy.schedule.tiles import own_axes, right_after, whole_nest

_Item = TypeVar("_Item")


class ReductionSteps(ScanSteps):
    @primitive
    def rfactor(self, loop: Loop, axis: int = 0) -> BlockHandle:
        """Gives each iteration of a reduction loop a partial result of its own, stored as dimension `axis`.

        Returns the block of partial results, which keeps the loops, with `loop` now spatial. The original name goes to
        the new block that combines them. On a `scatter_add`, each iteration gets a private copy of the buffer.

        On a scan, `loop` is the outer part of a split. Its chunks become independent: the blocks `_totals` and `_carry`
        find what comes before each, `_rf` scans each alone, and the original block combines the two in its own loops.

        Before:

            for r_0 in range(4):
              for r_1 in range(8):
                B[()] += A[r_0 * 8 + r_1]

        After `rfactor(r_0)`:

            for r_0 in range(4):
              for r_1 in range(8):
                B_rf[r_0] += A[r_0 * 8 + r_1]
            for r_0 in range(4):
              B[()] += B_rf[r_0]
        """
        tree, path = self._tree, self._path(loop)
        sites = [site for site in tree.sites_under(path) if path[-1] in site.loops_feeding("reduce")]
        scans = [
            x for x in tree.sites_under(path) if x.block.stores_each_step and path[-1] in x.loops_feeding("ordered")
        ]
        if len(scans) == 1 and not sites:
            return self._factor_scan(scans[0], path[-1])
        if len(sites) != 1 or path[-1] in sites[0].loops_feeding("spatial"):
            problem = (
                f"{loop.name} is the reduction loop of {len(sites) if sites[1:] else 'no'} blocks, not exactly one"
            )
            raise Refusal(problem, "Factor a reduction before other blocks come to share its loops.", loop.var)
        (site,) = sites
        rank = len(site.block.buffer.shape)
        position = whole_number(axis, "the axis", -rank - 1, rank) % (rank + 1)
        if any(each in site.loops_feeding("spatial") for each in site.loops_feeding("reduce")):
            problem = f"a loop of {site.name} runs over both its elements and its reduction"
            raise Refusal(problem, "Factor before fusing.")
        if site.block.reducer and not site.block.reducer.commutes and path[-1] is not site.loops_feeding("reduce")[0]:
            problem = f"the reducer of {site.name} does not commute, so each partial result must be a run of terms"
            raise Refusal(problem, "Factor the outermost reduction loop. It can be vectorized afterwards.", loop.var)
        if padding := _padding(tree, site, path[-1]):
            self._commit(edited(tree, [site.nest], padding))
        tree, site = self._tree, self._tree.sites[site.name]
        old = site.block
        partial, part = _partial_block(tree, site, self._path(loop)[-1], position, self._new_name(f"{site.name}_rf"))

        own = own_axes(old.buffer.shape, [x.var.name for x in old.axes if x.kind == "spatial" and old.is_reduction])
        point = tuple(each.var for each in own)
        gathered = Axis(Var(part.var.name), part.extent, "reduce")
        partials = [Load(buffer, _inserted(point, position, gathered.var)) for buffer in partial.buffers]
        formula = Formula.of(*point, *partials, *([TRUE] if old.updates_in_place else []))
        combine = Block(old.name, old.kind, (*own, gathered), (*point, gathered.var), old.buffers, formula, old.reducer)

        edits: list[tuple[Stmt, Edit]] = [(old, replaced_by(partial))]
        anchor, nest = right_after(tree, site, combine, self._new_var)
        edits.append((anchor, followed_by(nest)))
        if old.updates_in_place:
            zeroing = _zero_fill_block(self._new_name(f"{partial.name}_base"), partial)
            if tree.own_depth(site):
                raise Refusal(f"{site.name} shares its loops with other blocks", "Call rfactor before compute_at.")
            edits.append((anchor, preceded_by(whole_nest(zeroing, self._new_var))))
        self._commit(edited(tree, [site.nest], edits), [partial.name, old.name])
        return BlockHandle(partial.name)


def _padding(tree: Tree, site: Site, factored: For) -> list[tuple[Stmt, Edit]]:
    """Edits that pad the reduction loops to loop-invariant extents, because those loops are about to become axes."""
    edits: list[tuple[Stmt, Edit]] = []
    for loop in site.loops_feeding("reduce"):
        bound = invariant_bound(loop.stop, tree.ranges(site.loops[: site.loops.index(loop)]))
        if bound is None and loop is factored:
            problem = f"the extent of {loop.var.name} depends on data, so its partial results cannot be stored"
            raise Refusal(problem, "Split it by a constant, and factor the inner part.", loop.var)
        if bound is not None and loop is factored and not tree.ranges().proves(bound):
            bound = index.maximum(bound, 0)
        if bound is not None and bound is not loop.stop:
            edits.append((loop, padded_to(bound)))
    return edits


def _axes_for_loops(site: Site) -> dict[Expr, Expr]:
    """A substitution from loop variables to the block's axes, for expressions that use the loops only through those."""
    block, loops = site.block, {loop.var for loop in site.loops}
    # A ragged loop's extent is its axis's extent with the bindings substituted, so map it back.
    given = {block.bind(axis.extent): axis.extent for axis in block.axes if axis.extent.has_load}
    for axis, binding in zip(block.axes, block.bindings, strict=True):
        weights = index.terms(binding)[0] if axis.kind == "spatial" else {}
        for atom in [x for x, weight in weights.items() if abs(weight) == 1 and x.free & loops][-1:]:
            given.setdefault(atom, atom + (axis.var - binding) * weights[atom])
    return given


def _partial_block(tree: Tree, site: Site, factored: For, position: int, name: str) -> tuple[Block, Axis]:
    """The block with each reduction loop as an axis, and the axis of the factored one."""
    old, reducing = site.block, site.loops_feeding("reduce")
    assert old.reducer is not None
    spatial = {axis: binding for axis, binding in zip(old.axes, old.bindings, strict=True) if axis.kind == "spatial"}
    variables = {loop.var: Var(loop.var.name) for loop in reducing}
    in_axes = Rewriter(given=dict([*_axes_for_loops(site).items(), *variables.items()]))
    axes = {x: Axis(variables[x.var], in_axes(x.stop), "spatial" if x is factored else "reduce") for x in reducing}

    # The old reduction axes become expressions of the new ones, and their guards a condition on them.
    restate = substituter(
        {x.var: plain(in_axes(value)) for x, value in zip(old.axes, old.bindings, strict=True) if x not in spatial}
    )
    implied = _implied_splits(old)
    inner = [x for x in old.splits if x.free & variables.keys() and x not in implied]
    limits = [in_axes(guard) for x in inner for guard in split_guards(x)]
    for axis in old.axes:
        if axis not in spatial:
            limits += [restate(index.non_negative(axis.var)), restate(index.less(axis.var, axis.extent))]
    part = axes[factored]
    stored = list(spatial) if old.updates_in_place else _inserted(tuple(spatial), position, part)
    new_axes = (*stored, *([part] if old.updates_in_place else []), *[x for x in axes.values() if x is not part])
    ranges = tree.ranges()
    for axis in new_axes:
        ranges = ranges.within(axis.var, axis.extent)
    tidy = simplifier(ranges)
    where = all_of(conjuncts(all_of(tidy(limit) for limit in [*limits, restate(old.where)])))
    exprs = [
        *_inserted(tuple(map(restate, old.indices)), position, part.var),
        *map(restate, old.formula.exprs[len(old.indices) :]),
    ]
    if any(loop.var in expr.free for loop in site.loops for expr in [*exprs, where, *[x.extent for x in new_axes]]):
        raise Refusal(f"the reduction of {site.name} depends on where the block is placed", "Call rfactor first.")

    bindings = spatial | {axis: loop.var for loop, axis in axes.items()}
    shape = _inserted(old.buffer.shape, position, part.extent)
    dtypes = old.reducer.accumulator_types
    buffers = tuple(Buffer(part_name(name, k, old.reducer), shape, dtype) for k, dtype in enumerate(dtypes))
    idle = tuple(split for split in old.idle if split.free.isdisjoint(variables))
    point = tuple(bindings[axis] for axis in new_axes)
    block = Block(name, old.kind, new_axes, point, buffers, Formula.of(*exprs), old.reducer, where=where, idle=idle)
    return block, part


def _implied_splits(block: Block) -> set[Expr]:
    """Splits whose guard is implied by that of an axis or of another split, and so need not be added to `where`."""
    bindings = zip(block.axes, block.bindings, strict=True)
    whole = {
        x for axis, x in bindings if isinstance(x, SplitIndex | FusedIndex) and x.extent is block.bind(axis.extent)
    }
    # The most significant part of an index cannot reach its padding unless the index passes its own extent.
    leading = [*whole, *[split.high for split in block.splits]]
    for part in leading:
        leading += [part.whole] if isinstance(part, FusedIndex) and part.is_high else []
    return whole | {x for x in leading if isinstance(x, SplitIndex) and x.high is ZERO}


def _inserted(items: tuple[_Item, ...], position: int, item: _Item) -> tuple[_Item, ...]:
    return (*items[:position], item, *items[position:])


def _zero_fill_block(name: str, partial: Block) -> Block:
    axes = own_axes(partial.buffer.shape)
    point = tuple(axis.var for axis in axes)
    nothing = Const(-0.0, partial.buffer.dtype)  # adding +0.0 would change a -0.0 of the base
    return Block(name, "assign", axes, point, partial.buffers, Formula.of(*point, nothing))
