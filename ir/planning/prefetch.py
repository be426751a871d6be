"""Generates the prefetches, one per cache line, of what a later iteration of a loop will read."""

from __future__ import annotations

from collections.abc import Sequence

from cinnpy.ir.analysis.region import Span, span
from cinnpy.ir.analysis.space import Space
from cinnpy.ir.analysis.tree import Site, Tree
from cinnpy.ir.expr import ONE, Buffer, Const, Expr, Fault, Load, Var, index
from cinnpy.ir.expr.walk import Rewriter, free_vars, loads, plain, substituter
from cinnpy.ir.nodes.module import PrefetchHint
from cinnpy.ir.nodes.stmt import GPU_VARS, Body, For, Prefetch, Stmt
from cinnpy.ir.planning.hints import UnmetHint

_LINE_BYTES = 64


def prefetches_of(tree: Tree, hint: PrefetchHint) -> Body:
    """The statements for the top of the hint's loop. Raises UnmetHint if there is nothing to prefetch there."""
    site, buffer, name = tree.sites.get(hint.block), hint.buffer, hint.loop.name
    if site is None or not site.is_under(hint.loop) or buffer not in site.block.formula.reads:
        raise UnmetHint(f"{hint.block} does not read elements of {buffer.name} inside {name}", culprit=hint.loop)
    path = tree.paths[hint.loop]
    if any(writer.is_under(hint.loop) for writer in tree.writers(buffer)):
        problem = f"{buffer.name} is computed inside {name}, so a later iteration's part of it does not exist yet"
        raise UnmetHint(problem, f"Prefetch what {buffer.name} is computed from.", hint.loop)
    if tree.module.target.is_gpu:
        _check_gpu(tree, site, buffer, len(path))
    space = Space.below(site, len(path), tree.ranges(path))
    # A prefetch skips bounds checks: a bad index is reported by the iteration that really loads it.
    unchecked = Rewriter(lambda node: Const(0, node.dtype) if isinstance(node, Fault) else node)
    neighbours: dict[object, list[list[Expr]]] = {}
    for read, _ in space.reads([buffer]):
        indices = [plain(unchecked(value)) for value in read]
        _check_indirect_indices(tree, site, space, indices, hint)
        neighbours.setdefault(tuple(x - index.terms(x)[1] for x in indices), []).append(indices)
    fetches = tuple(_fetch(hint, space, reads) for reads in neighbours.values() if hint.loop in free_vars(reads[0]))
    if not fetches:
        problem = f"{site.name} reads the same part of {buffer.name} in every iteration of {name}"
        raise UnmetHint(problem, f"Choose a loop that moves through {buffer.name}.", hint.loop)
    return fetches


def _check_gpu(tree: Tree, site: Site, buffer: Buffer, depth: int) -> None:
    if tree.scope(buffer) or tree.module.storage_of(buffer).memory not in (None, "global"):
        raise UnmetHint(f"{buffer.name} is not in the GPU's global memory", "For a shared tile, use double_buffer.")
    for loop in site.loops[depth - 1 :]:
        if loop.kind in GPU_VARS:
            problem = f"{loop.var.name} is bound to {loop.kind}, and a thread fetches only for its own later iterations"
            raise UnmetHint(problem, "Choose a serial loop inside all the bound ones.", loop.var)


def _check_indirect_indices(tree: Tree, site: Site, space: Space, indices: Sequence[Expr], hint: PrefetchHint) -> None:
    """Checks that an indirect index is invariant within the iteration, and is computed before the loop nest starts."""
    for value in indices:
        is_late = any(writer.nest is site.nest for load in loads([value]) for writer in tree.writers(load.buffer))
        if value.has_load and (is_late or not value.free.isdisjoint(space.free)):
            problem = f"which elements of {hint.buffer.name} are read is not known at the top of {hint.loop.name}"
            raise UnmetHint(problem, "Choose the loop that steps through the tensor of indices.", hint.loop)


def _fetch(hint: PrefetchHint, space: Space, reads: Sequence[Sequence[Expr]]) -> Stmt:
    """The prefetch loops for a group of reads whose indices differ only by constants."""
    later = substituter({hint.loop: hint.loop + hint.distance})
    loops: dict[Var, Expr] = {}
    element = []
    for axis, (values, extent) in enumerate(zip(zip(*reads, strict=True), hint.buffer.shape, strict=True)):
        region = Span(values[0], ()) if values[0].has_load else span([(x, space) for x in values], extent)
        assert region is not None, "a span with an extent is bounded"
        is_dense = axis == len(reads[0]) - 1
        value = region.base
        for stride, count in region.steps:
            per_line = max(_LINE_BYTES // (hint.buffer.dtype.itemsize * stride), 1) if is_dense else 1
            if (lines := index.ceildiv(count, per_line)) is not ONE:
                var = Var("line" if is_dense else "row")
                loops[var] = lines
                value += var * (stride * per_line)
        element.append(later(value))
    fetch: Stmt = Prefetch(Load(hint.buffer, tuple(element)))
    for var, count in reversed(loops.items()):
        fetch = For(var, later(count), (fetch,))
    return fetch
