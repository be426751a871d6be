"""`pad`, which lengthens a temporary so that its tiles need no guards."""

from __future__ import annotations

from dataclasses import replace

from cinnpy.ir.analysis.accesses import copied
from cinnpy.ir.analysis.tree import Tree
from cinnpy.ir.arith.ranges import Ranges
from cinnpy.ir.arith.simplify import simplify
from cinnpy.ir.expr import FALSE, TRUE, Buffer, Const, Expr, Load, Select, index
from cinnpy.ir.expr.formula import Formula
from cinnpy.ir.expr.operators import all_of, in_range, select
from cinnpy.ir.expr.paths import reach
from cinnpy.ir.expr.walk import Rewriter, load_rewriter
from cinnpy.ir.nodes.block import Block
from cinnpy.ir.nodes.stmt import For, Stmt
from cinnpy.schedule.base import ScheduleBase, primitive
from cinnpy.schedule.editing import Edit, edited, replaced_by, with_storage
from cinnpy.schedule.handles import BlockLike
from cinnpy.schedule.refusal import Refusal, whole_number

MAX_MULTIPLE = 1 << 16


class PaddingSteps(ScheduleBase):
    @primitive
    def pad(self, block: BlockLike, axis: int, multiple: int) -> None:
        """Lengthens an axis of a temporary, and its loop, to a multiple. Tiles of that size then need no guards.

        The new elements do not change any result. To compute them, the block reads zeros past the end of a tensor, or
        the new elements of one that is padded too. So pad a chain of stages from its first.

        Before:

            for i in range(30):
              P[i] = A[i] * 2.0

        After `pad("P", 0, 8)`:

            for i in range(32):
              P[i] = where(i < 30, A[i], 0.0) * 2.0
        """
        tree, site = self._tree, self._site(block)
        old, rank, module = site.block, len(site.block.buffer.shape), self.module
        with_storage(tree, site, needs_own_layout=True)
        if not (old.is_elementwise or old.is_reduction) or len(tree.writers(old.buffer)) > 1 or not rank:
            raise Refusal(f"{site.name} is not an elementwise stage or a reduction with an axis to pad")
        position = whole_number(axis, "the axis", -rank, rank - 1) % rank
        unit, short = whole_number(multiple, "the multiple", 1, MAX_MULTIPLE), old.stored_axes[position]
        binding = old.bindings[old.axes.index(short)]
        own = [x for x in site.loops[tree.own_depth(site) :] if x.var is binding and x.stop is short.extent]
        if not own or own[0].kind != "serial":
            raise Refusal(f"{short.var.name} is no longer one plain loop of {site.name} alone", "Call pad first.")
        is_ragged = old.where is not TRUE or any(x.extent.has_load or short.var in x.extent.free for x in old.axes)
        if is_ragged or any(x.has_fault for x in old.formula.exprs):
            raise Refusal(f"{site.name} has ragged axes or checks indices, so it cannot compute other elements")
        users = [x for x in tree.consumers(site) if x is not site]
        is_named = any(x in old.buffers for pair in module.orderings for x in pair)
        if is_named or any(x.buffer in old.buffers for user in users for x in user.block.extent_reads):
            raise Refusal(f"{site.name} is named by ctrl_depend, or gives the extent of a loop")
        if any(x.buffer in old.buffers for x in module.prefetches):
            raise Refusal(f"{site.name} is prefetched", "Call pad first.")

        long = replace(short, extent=index.maximum(index.ceildiv(short.extent, unit), 1) * unit)
        shape = (*old.buffer.shape[:position], long.extent, *old.buffer.shape[position + 1 :])
        buffers = {buffer: replace(buffer, shape=shape) for buffer in old.buffers}
        inside = index.less(short.var, short.extent)
        new = replace(old, axes=tuple(long if x is short else x for x in old.axes), buffers=(*buffers.values(),))
        new = _in_range(tree, _reading(tree, new, buffers, None), inside)
        source = copied(new.values[0]) if new.is_elementwise else None
        is_zero = source and simplify(source[1], _ranges(tree, new).assuming(index.less_equal(short.extent, short.var)))
        zeros = (position, short.extent) if is_zero is FALSE else None
        edits: list[tuple[Stmt, Edit]] = [
            (x.block, replaced_by(_reading(tree, x.block, buffers, zeros))) for x in users
        ]
        edits += [
            (old, replaced_by(new)),
            (own[0], lambda body: tuple(replace(x, stop=long.extent) for x in body if isinstance(x, For))),
        ]
        storage = {buffers.get(buffer, buffer): how for buffer, how in module.storage.items()}
        self._commit(edited(tree, [site.nest, *[x.nest for x in users]], edits), [site.name], storage=storage)


def _ranges(tree: Tree, block: Block) -> Ranges:
    ranges = tree.ranges()
    for axis in block.axes:
        ranges = ranges if axis.extent.has_load else ranges.within(axis.var, axis.extent)
    return ranges


def _is_in_range(load: Load, ranges: Ranges) -> bool:
    return simplify(all_of(map(in_range, load.indices, load.buffer.shape)), ranges) is TRUE


def _reading(tree: Tree, block: Block, buffers: dict[Buffer, Buffer], zeros: tuple[int, Expr] | None) -> Block:
    """The block on the padded buffers. Where those have `zeros` past an axis's old end, it need not supply its own."""

    def rule(node: Expr) -> Expr:
        match node:
            case Load(buffer, indices) if buffer in buffers:
                return Load(buffers[buffer], indices)
            case Select(condition, Load(buffer, indices) as load, other) if zeros and buffer in buffers.values():
                is_same = condition is index.less(indices[zeros[0]], zeros[1]) and other is Const(0, load.dtype)
                return load if is_same and _is_in_range(load, _ranges(tree, block)) else node
        return node

    rewrite = Rewriter(rule, keep=lambda node: not node.has_load)
    return replace(block, formula=Formula.of(*map(rewrite, block.formula.exprs)))


def _in_range(tree: Tree, block: Block, inside: Expr) -> Block:
    """Makes each load that the new elements might take out of range depend on `inside`."""
    ranges, paths = _ranges(tree, block), reach(block.formula.exprs)

    def rule(load: Load) -> Expr:
        is_safe = load in paths and _is_in_range(load, ranges.assuming(paths[load].condition))
        return load if is_safe else select(inside, load, Const(0, load.dtype))

    return replace(block, formula=Formula.of(*map(load_rewriter(rule), block.formula.exprs)))
