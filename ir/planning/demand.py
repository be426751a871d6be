"""Skips the tiles of a temporary that nothing will use, because a `where` on the indices passes them over."""

from __future__ import annotations

from cinnpy.ir.analysis.space import Space
from cinnpy.ir.analysis.tree import Path, Site, Tree, sites_in
from cinnpy.ir.arith.simplify import simplify
from cinnpy.ir.expr import TRUE, Expr, NonNegative, index
from cinnpy.ir.expr.operators import all_of, any_of, conjuncts
from cinnpy.ir.expr.walk import plain
from cinnpy.ir.nodes.stmt import THREAD_AXES, Body, For, Stmt, walk


def demands(tree: Tree) -> dict[Stmt, Expr]:
    """For loops that only fill temporaries: a condition on the loops around, without which they need not run."""
    found: dict[Stmt, Expr] = {}

    def visit(body: Body, around: Path) -> None:
        for stmt in reversed(body):
            if isinstance(stmt, For):
                if around and stmt is not body[-1] and (needed := _demand(tree, stmt, around, found)) is not TRUE:
                    found[stmt] = needed
                if stmt.kind not in ("vectorize", THREAD_AXES[0]):
                    visit(stmt.body, (*around, stmt))

    if not any(storage.double for storage in tree.module.storage.values()):
        visit(tree.module.body, ())
    return found


def _demand(tree: Tree, nest: For, around: Path, later: dict[Stmt, Expr]) -> Expr:
    if not any(isinstance(stmt, For) and stmt.kind not in ("vectorize", "unroll") for stmt in walk((nest,))):
        return TRUE  # a branch would cost as much as it saves
    needs = []
    for site in [tree.sites[x.name] for x in sites_in((nest,))]:
        block, depth = site.block, len(tree.scope(site.block.buffer))
        if depth < len(around) or tree.module.storage_of(block.buffer).window is not None:
            return TRUE
        if len(tree.writers(block.buffer)) > 1:  # a scatter reads its fill, and may have to run for its checks
            return TRUE
        if any(value.has_fault for value in block.formula.exprs):  # the call has to raise the error all the same
            return TRUE
        for reader in [x for x in tree.consumers(site) if nest not in x.loops]:
            inner = reader.loops[len(around) :]
            own = all_of(later[x] for x in inner if x in later and later[x].free.isdisjoint(y.var for y in inner))
            paths = Space(reader.block, {}, tree.ranges()).reads(block.buffers)
            needs.append(all_of([own, any_of(_somewhere(tree, reader, around, path) for _, path in paths)]))
            if needs[-1] is TRUE or reader.block.extent_reads:
                return TRUE
    return any_of(needs) if needs else TRUE


def _somewhere(tree: Tree, reader: Site, around: Path, condition: Expr) -> Expr:
    """What must hold of the loops `around` for `condition` to hold in some iteration of the reader's other loops."""
    # All the threads of a block must agree, since there may be a barrier inside.
    inner = [loop.var for k, loop in enumerate(reader.loops) if k >= len(around) or loop.kind in THREAD_AXES]
    tests = [plain(x.value) for x in conjuncts(condition) if isinstance(x, NonNegative) and not x.has_load]
    ranges = tree.ranges(around)
    for loop in reader.loops[len(around) :] if tests else ():
        ranges = ranges.within(loop.var, plain(loop.stop))
    bounds = [ranges.extreme(value, inner, upper=True) for value in tests]
    known = [index.non_negative(bound) for bound in bounds if bound is not None and not bound.has_load]
    return simplify(all_of(known), tree.ranges(around).about(*known))
