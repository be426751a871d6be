"""The part of the legality check for mutable buffers, which blocks update in place between the reads of others.

No element of such a buffer has one value, so dependences cannot be found from who writes it. Instead, every access
keeps its place among the updates: on the same side of each, under the same shared loops.
"""

from __future__ import annotations

from collections.abc import Sequence

from cinnpy.ir.analysis.tree import Site, Tree, common_depth
from cinnpy.ir.expr import Buffer, Expr, Load
from cinnpy.ir.expr.walk import loads
from cinnpy.schedule.refusal import Refusal


def check_updates(tree: Tree, before: Tree) -> None:
    for buffer in [buffer for buffer, storage in before.module.storage.items() if storage.mutable]:
        old, new = ({x.name: x for x in each.writers(buffer) + each.readers(buffer)} for each in (before, tree))
        if any(old.get(name) is not new.get(name) for name in old.keys() | new.keys()) or _is_reordered(tree, before):
            _check_buffer(tree, before, buffer, old, new)


def _is_reordered(tree: Tree, before: Tree) -> bool:
    kept = set(before.module.body).intersection(tree.module.body)
    return [x for x in tree.module.body if x in kept] != [x for x in before.module.body if x in kept]


def _check_buffer(tree: Tree, before: Tree, buffer: Buffer, old: dict[str, Site], new: dict[str, Site]) -> None:
    writers = [site.name for site in before.writers(buffer)]
    if sorted(writers) != sorted(site.name for site in tree.writers(buffer)):
        raise Refusal(f"{buffer.name} is updated in place, so the blocks that write it must stay as they are")
    # A step that hands a read from one block to another, as inlining and rfactor do, must do so within one place.
    handed: list[tuple[str, list[object]]] = []
    kept = {x for x in old.keys() & new.keys() if old[x] is new[x] or _exprs(old[x]) == _exprs(new[x])}
    # A block that takes a read may have had the same one already, so equal loads count only if no read was handed.
    if old.keys() == new.keys() and all(_loads(old[x], buffer) == _loads(new[x], buffer) for x in old.keys() - kept):
        kept = set(old)
    changed = writers if _is_reordered(tree, before) else [x for x in writers if old[x] is not new[x]]
    for name in old | new:
        # Two blocks that the step left alone are placed as they were.
        if not (others := changed if old.get(name) is new.get(name) else writers):
            continue
        places = [
            (name, _place(each, sites[name], [sites[x] for x in others]))
            for each, sites in ((before, old), (tree, new))
            if name in sites
        ]
        if name in kept:
            _require_same(buffer, others, places)
        else:
            handed += places
    _require_same(buffer, writers, handed)


def _exprs(site: Site) -> list[Expr]:
    return [*site.block.formula.exprs, *site.block.extent_reads]


def _loads(site: Site, buffer: Buffer) -> list[Load]:
    return [x for x in loads(_exprs(site)) if x.buffer is buffer]


def _place(tree: Tree, site: Site, writers: Sequence[Site]) -> list[object]:
    """For each writer: which of the two comes first, and the loops that take them in turns."""
    found: list[object] = []
    for writer in writers:
        ordered = [writer.loops.index(loop) + 1 for loop in writer.loops_feeding("ordered")]
        depth = max(ordered, default=0) if site is writer else common_depth([site, writer])
        steps = [(loop.var, loop.stop, loop.kind in ("serial", "unroll")) for loop in writer.loops[:depth]]
        found.append((site is writer, tree.position(site) < tree.position(writer), steps))
    return found


def _require_same(buffer: Buffer, writers: Sequence[str], places: Sequence[tuple[str, list[object]]]) -> None:
    for name, place in places[1:]:
        for writer, ours, theirs in zip(writers, places[0][1], place, strict=True):
            if ours != theirs:
                raise Refusal(
                    f"{writer} changes {buffer.name} in place, and {places[0][0]} would access it at another time",
                    "Schedule only the loops that a block has to itself. Shared ones can be split or unrolled.",
                    name if name in writers else writer,
                )
