"""Generates the prefetches, one per cache line, of what a later iteration of a loop will read."""

from __future__ import annotations

from collections.abc import Sequence

from cinnpy.ir.analysis.accesses import row_major
from cinnpy.ir.analysis.region import Span, span
from cinnpy.ir.analysis.space import Space
from cinnpy.ir.analysis.tree import Site, Tree
from cinnpy.ir.expr import ONE, ZERO, Buffer, Const, Expr, Fault, Load, Var, index
from cinnpy.ir.expr.walk import Rewriter, free_vars, loads, plain, substituter
from cinnpy.ir.nodes.module import PrefetchHint
from cinnpy.ir.nodes.stmt import GPU_VARS, Body, For, Prefetch, Stmt
from cinnpy.ir.planning.hints import UnmetHint

_LINE_BYTES = 64


def prefetches_of(tree: Tree, hint: PrefetchHint) -> tuple[Var, Body]:
    """A loop, and the statements for its top. Raises UnmetHint if there is nothing to prefetch there."""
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
    regions = [_region(hint, space, reads) for reads in neighbours.values() if hint.loop in free_vars(reads[0])]
    if not regions:
        problem = f"{site.name} reads the same part of {buffer.name} in every iteration of {name}"
        raise UnmetHint(problem, f"Choose a loop that moves through {buffer.name}.", hint.loop)
    if not hint.spread:
        return hint.loop, tuple(_at_once(hint, region) for region in regions)
    loops = site.loops[len(path) :][: hint.spread]
    if len(loops) < hint.spread or not all(x.kind == "serial" and isinstance(x.stop, Const) for x in loops):
        problem = f"{site.name} does not have {hint.spread} serial loops of constant extent just inside {name}"
        raise UnmetHint(problem, "Choose a smaller spread.", hint.loop)
    return loops[-1].var, tuple(_dealt_out(hint, region, loops) for region in regions)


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


def _region(hint: PrefetchHint, space: Space, reads: Sequence[Sequence[Expr]]) -> list[Span]:
    """What a group of reads, whose indices differ only by constants, will touch along each axis."""
    later, region = substituter({hint.loop: hint.loop + hint.distance}), []
    for values, extent in zip(zip(*reads, strict=True), hint.buffer.shape, strict=True):
        found = Span(values[0], ()) if values[0].has_load else span([(x, space) for x in values], extent)
        assert found is not None, "a span with an extent is bounded"
        region.append(Span(later(found.base), tuple((stride, later(count)) for stride, count in found.steps)))
    return region


def _at_once(hint: PrefetchHint, region: Sequence[Span]) -> Stmt:
    loops: dict[Var, Expr] = {}
    element = []
    for axis, each in enumerate(region):
        is_dense, value = axis == len(region) - 1, each.base
        for stride, count in each.steps:
            per_line = max(_LINE_BYTES // (hint.buffer.dtype.itemsize * stride), 1) if is_dense else 1
            if (lines := index.ceildiv(count, per_line)) is not ONE:
                var = Var("line" if is_dense else "row")
                loops[var] = lines
                value += var * (stride * per_line)
        element.append(value)
    fetch: Stmt = Prefetch(Load(hint.buffer, tuple(element)))
    for var, count in reversed(loops.items()):
        fetch = For(var, count, (fetch,))
    return fetch


def _dealt_out(hint: PrefetchHint, region: Sequence[Span], loops: Sequence[For]) -> Stmt:
    """One iteration's share. Its last index runs on into the next rows, which takes no division."""
    buffer = hint.buffer
    ends = [index.combine((count - 1, stride) for stride, count in each.steps) for each in region]
    last, count = (index.as_int(x) for x in (row_major(ends, buffer.shape), index.product(x.size for x in region)))
    if buffer.strides is not None or last is None or count is None or last >= 2 * count:
        problem = f"an iteration of {hint.loop.name} does not read one run of {buffer.name} of a constant length"
        raise UnmetHint(problem, "Leave spread out.", hint.loop)
    extents, per_line = [x.stop for x in loops], _LINE_BYTES // buffer.dtype.itemsize
    share = last // (index.as_int(index.product(extents)) or 1) + 1
    *outer, first = (each.base for each in region)
    first += row_major([x.var for x in loops], extents) * share
    line = Var("line") if share > per_line else ZERO
    fetch = Prefetch(Load(buffer, (*outer, first + line * per_line)), is_far=True)
    return For(line, index.of(-(-share // per_line)), (fetch,)) if isinstance(line, Var) else fetch
