"""Primitives that merge a block into the expression of another."""

from __future__ import annotations

from dataclasses import replace

from cinnpy.ir.analysis.tree import Site, Tree
from cinnpy.ir.expr import ONE, ZERO, Expr, Load, Var, index
from cinnpy.ir.expr.walk import load_rewriter, loads, substitute
from cinnpy.ir.nodes.block import Block
from cinnpy.ir.nodes.stmt import Body, Stmt, transform
from cinnpy.schedule.base import ScheduleBase, primitive
from cinnpy.schedule.editing import Edit, edited, replaced_by
from cinnpy.schedule.handles import BlockLike
from cinnpy.schedule.refusal import Refusal


class InliningSteps(ScheduleBase):
    @primitive
    def compute_inline(self, block: BlockLike) -> None:
        """Replaces each read of an elementwise temporary by its expression. Every operation still rounds as it did.

        Before:

            for i in range(n):
              P[i] = A[i] * 2.0
            for i in range(n):
              B[i] = P[i] + 1.0

        After `compute_inline("P")`:

            for i in range(n):
              B[i] = A[i] * 2.0 + 1.0
        """
        tree, site = self._tree, self._site(block)
        _require_inlinable(tree, site)
        readers = tree.consumers(site)
        edits: list[tuple[Stmt, Edit]] = [(site.block, replaced_by())]
        edits += [(reader.block, replaced_by(_inlined(reader.block, site.block))) for reader in readers]
        ragged = [x.nest for x in readers if any(load.buffer is site.block.buffer for load in x.block.extent_reads)]
        edits += [(nest, _inlined_into_extents(site)) for nest in dict.fromkeys(ragged)]
        # If the block has its own nest, its inputs are complete before any reader starts, so coverage needs no proof.
        is_plain = not ragged and tree.own_depth(site) == 0
        body = edited(tree, [site.nest, *[reader.nest for reader in readers]], edits)
        self._commit(body, [] if is_plain else [reader.name for reader in readers])

    @primitive
    def reverse_compute_inline(self, block: BlockLike) -> None:
        """Folds an elementwise consumer into a producer that has no other reader. The producer's loops are kept.

        Before:

            for i_0 in range(4):
              for i_1 in range(8):
                P[i_0 * 8 + i_1] = A[i_0 * 8 + i_1] * 2.0
            for i in range(32):
              B[i] = P[i] + 1.0

        After `reverse_compute_inline("B")`:

            for i_0 in range(4):
              for i_1 in range(8):
                B[i_0 * 8 + i_1] = A[i_0 * 8 + i_1] * 2.0 + 1.0  # block P
        """
        tree, site = self._tree, self._site(block)
        if not site.block.is_elementwise or len(tree.writers(site.block.buffer)) > 1:
            raise Refusal(f"{site.name} is not elementwise", "Use reverse_compute_at instead.", site.name)
        refusals = []
        for producer in reversed([x for x in tree.producers(site) if x is not site]):
            try:
                merged = _merged(tree, producer, site)
                edits = [(site.block, replaced_by()), (producer.block, replaced_by(merged))]
                self._commit(edited(tree, [site.nest, producer.nest], edits), [producer.name], sort=True)
            except Refusal as refusal:
                refusals.append(refusal)
            else:
                self._state = replace(self._state, aliases={**self._state.aliases, site.name: producer.name})
                return
        raise refusals[0] if refusals else Refusal(f"{site.name} reads only inputs, so has no producer to join")


def _require_inlinable(tree: Tree, site: Site) -> None:
    buffer = site.block.buffer
    if not site.block.is_elementwise or len(tree.writers(buffer)) > 1:
        what = site.block.description if len(tree.writers(buffer)) == 1 else "part of a scatter"
        problem = f"{site.name} is {what}, and so cannot be part of an expression"
        raise Refusal(problem, "Use compute_at, or reverse_compute_at on its consumer.", site.name)
    if tree.is_carried(buffer) and tree.is_on_cycle(site):
        problem = f"{site.name} carries a value from one iteration to a later one, so it must be stored"
        raise Refusal(problem, "Its storage is already folded to the steps that are live.", site.name)
    if tree.is_output(buffer):
        raise Refusal(f"{buffer.name} is an output, so it must be stored", "Use compute_at instead.", site.name)
    if any(buffer in pair for pair in tree.module.orderings + tree.module.shares):
        raise Refusal(f"{buffer.name} must be stored, as ctrl_depend or share_buffer names it", culprit=site.name)
    for reader in tree.readers(buffer):
        if reader.block.call is not None:
            raise Refusal(f"{buffer.name} must be stored, as the C function of {reader.name} reads it")


def _inlined(reader: Block, producer: Block) -> Block:
    if producer.buffer not in reader.formula.reads:
        return reader
    axes = tuple(axis.var for axis in producer.axes)
    return replace(reader, formula=reader.formula.inline(producer.buffer, axes, producer.formula))


def _inlined_into_extents(site: Site) -> Edit:
    producer = site.block
    if producer.values[0].has_fault:
        raise Refusal(f"{site.name} gives the extent of a loop, and has an index to check, so it must be stored")

    def value_at(load: Load) -> Expr:
        point = {axis.var: value for axis, value in zip(producer.axes, load.indices, strict=False)}
        return substitute(producer.values[0], point) if load.buffer is producer.buffer else load

    inline = load_rewriter(value_at)

    def rule(stmt: Stmt) -> Body:
        if isinstance(stmt, Block):
            axes = tuple(replace(axis, extent=inline(axis.extent)) for axis in stmt.axes)
            stmt = replace(stmt, axes=axes, where=inline(stmt.where))
        return (stmt.with_exprs(inline),)

    return lambda body: transform(body, rule)


def _merged(tree: Tree, producer: Site, consumer: Site) -> Block:
    """The consumer with the producer inlined into it, bound to the producer's loops."""
    _require_inlinable(tree, producer)
    if others := [site.name for site in tree.consumers(producer) if site is not consumer]:
        raise Refusal(f"{others[0]} reads {producer.name} too", "Use reverse_compute_at instead.", producer.name)
    reads = [load for load in loads(consumer.block.values) if load.buffer is producer.block.buffer]
    own = {axis.var for axis in consumer.block.axes}
    point: dict[Var, Expr] = {axis.var: ZERO for axis in consumer.block.axes if axis.extent is ONE}
    for value, binding in zip(reads[0].indices, producer.block.bindings, strict=True) if len(reads) == 1 else ():
        for var in value.free & own:
            weight = index.terms(value)[0].get(var, 0)
            if abs(weight) == 1 and (rest := value - var * weight).free.isdisjoint(own):
                point[var] = (binding - rest) * weight
    if len(reads) != 1 or len(point) < len(own):
        problem = f"{consumer.name} does not read {producer.name} one element for one element"
        raise Refusal(problem, f"Use compute_inline on {producer.name} instead.", consumer.name)
    bindings = tuple(point[axis.var] for axis in consumer.block.axes)
    merged = replace(_inlined(consumer.block, producer.block), name=producer.name, bindings=bindings, idle=())
    return replace(merged, idle=tuple(split for split in producer.block.splits if split not in merged.splits))
