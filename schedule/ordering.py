"""The part of the legality check that depends on the order of iterations: dependences, and the order of terms."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from cinnpy.ir.analysis.dependences import Breach, Order, breach, reorders_terms
from cinnpy.ir.analysis.tree import Site, Tree
from cinnpy.ir.nodes.stmt import THREAD_AXES
from cinnpy.schedule.refusal import Refusal


class BrokenDependence(Refusal):
    """A refusal that a skew may lift."""


def check_order(tree: Tree, before: Tree, site: Site, affected: Collection[Site]) -> None:
    if site.block.is_reduction and site.block.reducer is not None and not site.block.reducer.commutes:
        _check_terms(tree, site)
    for reader in tree.consumers(site) if tree.is_carried(site.block.buffer) else ():
        if reader.nest is site.nest and reader in affected and (found := _new_breach(tree, before, site, reader)):
            needs = f"{found.reader} {'needs' if found.is_certain else 'may need'} {found.read}{found.setting}"
            if found.loop is None or found.loop.kind in ("serial", "unroll"):
                problem, advice = f"{needs}, which would be computed after it", "Keep the order of the loops."
            else:
                problem = f"{needs}, which another iteration of {found.loop.var.name} would compute at the same time"
                advice = f"Leave {found.loop.var.name} serial."
            raise BrokenDependence(problem, advice, found.loop.var if found.loop else reader.name)


def _new_breach(tree: Tree, before: Tree, writer: Site, reader: Site) -> Breach | None:
    """The last step left no breach, so a pair that runs just as it did then needs no new proof."""
    old = [before.sites[x.name] for x in (writer, reader) if x.name in before.sites]
    is_same = [x.key for x in old] == [writer.key, reader.key] and before.is_carried(writer.block.buffer)
    if is_same and Order.of(before, *old).ties == Order.of(tree, writer, reader).ties:
        return None
    return breach(tree, writer, reader)


def _check_terms(tree: Tree, site: Site) -> None:
    order, reducing = Order.of(tree, site, site), site.loops_feeding("reduce")
    # Threads combine their results in order, so the outermost reduction loop may be bound to them.
    threads = {loop for loop in reducing[:1] if loop.kind in THREAD_AXES}
    if reducing and reorders_terms(tree, site, replace(order, concurrent=order.concurrent - threads)):
        raise Refusal(
            f"the reducer of {site.name} does not commute, and its terms would be combined out of order",
            "Keep its reduction loops in order. Only the outermost can be factored, or bound to threads.",
            site.name,
        )
