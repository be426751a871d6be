"""Edits of a module's loop tree and annotations. Legality is checked later, when an edit is committed."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from cinnpy.ir.analysis.tree import Site, Tree
from cinnpy.ir.expr import Buffer, Expr, Var
from cinnpy.ir.nodes.block import padded
from cinnpy.ir.nodes.module import Storage
from cinnpy.ir.nodes.stmt import Body, For, Stmt
from cinnpy.ir.support.locks import critical_section
from cinnpy.schedule.refusal import Refusal

Edit = Callable[[Body], Body]


def edited(tree: Tree, nests: Iterable[Stmt], edits: Sequence[tuple[Stmt, Edit]]) -> Body:
    """The module's body after applying `edits` inside `nests`, innermost first. Loops left empty are dropped."""

    def visit(stmt: Stmt) -> Body:
        result: Body = (stmt,)
        if isinstance(stmt, For):
            body = tuple(new for inner in stmt.body for new in visit(inner))
            result = result if body == stmt.body else (replace(stmt, body=body),) if body else ()
        for target, edit in edits:
            result = edit(result) if target is stmt else result
        return result

    body = tree.module.body
    for nest in dict.fromkeys(nests):
        position = body.index(nest)
        body = body[:position] + visit(nest) + body[position + 1 :]
    return body


def replaced_by(*new: Stmt) -> Edit:
    return lambda _: new


def preceded_by(*new: Stmt) -> Edit:
    return lambda old: new + old


def followed_by(*new: Stmt) -> Edit:
    return lambda old: old + new


def padded_to(extent: Expr) -> Edit:
    return lambda body: tuple(padded(loop, extent) for loop in body if isinstance(loop, For))


def branch(site: Site, depth: int) -> Stmt:
    """The statement that is or contains the block, directly inside its first `depth` loops."""
    return site.loops[depth] if depth < len(site.loops) else site.block


def nested(loops: Mapping[Var, Expr], inner: Stmt) -> Stmt:
    for var, extent in reversed(list(loops.items())):
        inner = For(var, extent, (inner,))
    return inner


def in_dependency_order(tree: Tree) -> Body:
    """The nests in topological order, as close as possible to their current order. Unchanged if there is a cycle."""
    with critical_section():
        import networkx as nx

    module = tree.module
    graph: nx.DiGraph[Stmt] = nx.DiGraph()
    graph.add_nodes_from(module.body)
    buffers = dict.fromkeys(buffer for site in tree.sites.values() for buffer in site.block.buffers)
    pairs = [pair for buffer in buffers for pair in _precedences(tree, buffer)]
    pairs += [(tree.writers(first)[-1], tree.writers(second)[0]) for first, second in module.orderings]
    pairs += [(x, tree.writers(new)[0]) for old, new in module.shares for x in tree.readers(old) + tree.writers(old)]
    graph.add_edges_from((a.nest, b.nest) for a, b in pairs if a.nest is not b.nest)
    if not nx.is_directed_acyclic_graph(graph):
        return module.body
    position = {nest: k for k, nest in enumerate(module.body)}
    return tuple(nx.lexicographical_topological_sort(graph, key=position.__getitem__))


def _precedences(tree: Tree, buffer: Buffer) -> list[tuple[Site, Site]]:
    """Readers follow writers. Those of a mutable buffer stay between the two updates that are round them."""
    writers, readers = tree.writers(buffer), tree.readers(buffer)
    if not tree.is_mutable(buffer):
        return [*itertools.product(writers, readers), (writers[0], writers[-1])]
    pairs = list(itertools.pairwise(writers))
    for reader in readers:
        k = bisect.bisect_left(writers, tree.position(reader), key=tree.position)
        pairs += [*[(x, reader) for x in writers[:k][-1:]], *[(reader, x) for x in writers[k : k + 1]]]
    return pairs


def with_storage(tree: Tree, site: Site, needs_own_layout: bool = False, **changes: Any) -> dict[Buffer, Storage]:
    """The module's storage annotations, with those of a block's buffers changed. Refused unless it is a temporary."""
    buffer, module = site.block.buffer, tree.module
    if tree.is_output(buffer) or tree.is_shared_storage(buffer):
        problem = f"{buffer.name} is {'an output' if tree.is_output(buffer) else 'named by share_buffer'}"
        raise Refusal(f"{problem}, so its storage is fixed", "Use cache_write to compute into a temporary first.")
    if needs_own_layout and any(user.block.is_call for user in (site, *tree.readers(buffer))):
        raise Refusal(f"a C function uses {buffer.name}, and expects it dense and row-major")
    return {**module.storage, **{each: replace(module.storage_of(each), **changes) for each in site.block.buffers}}
