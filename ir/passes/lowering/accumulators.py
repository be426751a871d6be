"""Lowers a reduction or a scan: its accumulators, their initial value, their update and the final store."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Final

from cinnpy.ir.analysis.accesses import constant_stride
from cinnpy.ir.analysis.region import invariant_bound
from cinnpy.ir.analysis.space import guards
from cinnpy.ir.analysis.tree import Site, Tree
from cinnpy.ir.arith.ranges import Ranges
from cinnpy.ir.arith.simplify import simplify, unfused
from cinnpy.ir.errors import ScheduleError
from cinnpy.ir.expr import TRUE, ZERO, Buffer, Const, Expr, Load, NonNegative, Var, index
from cinnpy.ir.expr.dtypes import INT64, DType
from cinnpy.ir.expr.operators import all_of, any_of, apply, cast, conjuncts, select
from cinnpy.ir.expr.walk import loads, substitute, substituter
from cinnpy.ir.nodes.block import Block
from cinnpy.ir.nodes.stmt import GPU_VARS, Allocate, Body, For, Store, ThreadReduce, guarded, map_exprs
from cinnpy.ir.planning import gpu
from cinnpy.ir.planning.storage import StoragePlan
from cinnpy.ir.planning.tensorizing import Match

_MAX_REGISTER_TILE = 512  # the most elements for which separate accumulators beat updating the output in place


@dataclass(frozen=True)
class LoweredReduction:
    """`before` and `after` surround the block's outermost reduction loop, and `update` replaces the block.

    If the block is tensorized, its instruction counts as one reduction loop.
    """

    before: Body
    update: Body
    after: Body
    accumulators: tuple[Buffer, ...]
    running: Load  # where the first part of the result is accumulated

    def around(self, body: Body) -> Body:
        whole = self.before + body + self.after
        private = tuple(buffer for buffer in self.accumulators if buffer.memory == "local")
        return (Allocate(private, whole),) if private else whole


def predicated_block(plan: StoragePlan, site: Site) -> tuple[Block, dict[str, Expr]]:
    """The block as it is executed and, on the GPU, the predicate per axis for a thread to run it."""
    if not plan.module.target.is_gpu:
        return site.block, {}
    owners, kernel = plan.owners(site.block.buffer), plan.kernel_of[site.name]
    return gpu.without_borrowed_guards(site, owners).block, gpu.thread_conditions(site, owners, kernel)


def first_reduction_loop(site: Site, match: Match | None) -> For | None:
    return min(
        [*site.loops_feeding("reduce", "ordered"), *(match.nest if match else ())], key=site.loops.index, default=None
    )


def lower_reduction(plan: StoragePlan, site: Site, match: Match | None) -> LoweredReduction:
    block, threads = predicated_block(plan, site)
    reducer, places = match.intrinsic.reducer if match else block.reducer, written_places(block)
    assert reducer is not None
    reducing, outermost = site.loops_feeding("reduce", "ordered"), first_reduction_loop(site, match)
    start = site.loops.index(outermost) if outermost else len(site.loops)
    tile = [loop for loop in site.loops[start:] if loop not in reducing]
    values = match.values if match else tuple(map(block.bind, block.values))
    runs = all_of([*threads.values(), *guards(block)])
    origin = _first_position(plan.tree, values[0], runs, site, reducing) if reducer.is_arg else None
    is_later = origin is not None
    identity = reducer.identity if origin is None else (origin, reducer.identity[1])
    across = gpu.reducing_axes(site)
    for axis in across:
        threads[axis] = TRUE if axis in plan.owners(block.buffer) else index.less(GPU_VARS[axis], 1)
    exists = all_of([*threads.values(), *guards(block, element_only=True)])

    dtypes, positions = reducer.accumulator_types, None
    if origin is not None and not plan.module.target.is_gpu and all(isinstance(x.stop, Const) for x in tile):
        positions = _positions_by_step(plan.tree.ranges(site.loops), values[0], reducing, reducer.dtype)
    if positions is not None:
        loop, counter, _ = positions
        dtypes, identity = (counter, dtypes[1]), (Const(0, counter), identity[1])
        values = (cast(loop.var, counter), values[1])
    cells = _accumulators(plan, site, tile, dtypes, required=bool(across), match=match)
    if match is not None and not match.intrinsic.cuda:
        # The results are set and stored in vectors, as the instruction holds them.
        rows: Final = "serial" if match.intrinsic.is_on_tiles else "unroll"
        tile = [replace(x, kind="vectorize" if x is tile[-1] else rows) if x in match.nest else x for x in tile]
    if cells is None:
        before = _cloned(tile, guarded(exists, _stores(places, identity)))
        held: tuple[Expr, ...] = places
        is_blocked = tile and not match and any(len(loop.body) > 1 for loop in site.loops[start:])
        if is_blocked and not plan.module.target.is_gpu and _starts_at_zero(plan.tree, site, reducing):
            # Initialise in the first iteration: a separate sweep over the buffer would cancel the gain from blocking.
            first = all_of(apply("equal", loop.var, ZERO) for loop in reducing)
            before = guarded(any_of(index.less(loop.stop, 1) for loop in reducing), before)
            held = tuple(select(first, *pair) for pair in zip(identity, places, strict=True))
        update = _update(places, reducer.combine(held, values, is_later))
        return LoweredReduction(before, guarded(runs, update), (), (), places[0])

    # Initialisation is unguarded and also runs in a split's padding, so clamp its loops to the accumulators' size.
    sizes = dict(zip(cells[0].indices, cells[0].buffer.shape, strict=True))
    tile = [replace(x, stop=index.minimum(x.stop, sizes[x.var])) if x.var in sizes else x for x in tile]
    before = _cloned(tile, _stores(cells, identity))
    update = _update(cells, reducer.combine(cells, values, is_later))
    finished: tuple[Expr, ...] = cells
    if positions is not None and origin is not None:
        finished = (origin + cast(cells[0], INT64) * positions[2], cells[1])
    result = _stores(places, reducer.final(finished, tuple(place.dtype for place in places)))
    buffers = tuple(cell.buffer for cell in cells)
    if block.stores_each_step:
        return LoweredReduction(before, guarded(runs, update + result), (), buffers, cells[0])
    after = guarded(exists, result)
    if across:
        ours, theirs = (tuple(Var(name, cell.dtype) for cell in cells) for name in ("ours", "theirs"))
        in_order = reducer.combiner is not None  # even one that commutes may round the two orders differently
        after = (ThreadReduce(cells, tuple(across), ours, theirs, reducer.combine(ours, theirs), in_order), *after)
    return LoweredReduction(before, guarded(runs, update), _cloned(tile, after), buffers, cells[0])


def _first_position(tree: Tree, position: Expr, runs: Expr, site: Site, reducing: Sequence[For]) -> Expr | None:
    """The first position that an argmax visits, or -1 if it is empty. None unless the positions are increasing.

    With that as the initial index, the loop needs no index comparison to break ties.
    """
    ranges, reach = tree.ranges(site.loops), index.of(0)
    position, variables = simplify(unfused(position), ranges), {loop.var for loop in reducing}
    limits = [x for x in conjuncts(simplify(runs, ranges)) if not variables.isdisjoint(x.free)]
    for loop in reversed(reducing):
        step = constant_stride(position, loop.var)
        slopes = [constant_stride(x.value, loop.var) if isinstance(x, NonNegative) else None for x in limits]
        if loop.kind in GPU_VARS or not variables.isdisjoint(loop.stop.free) or any(x is None or x > 0 for x in slopes):
            return None
        if not step or not ranges.proves(step - reach - 1):
            return None
        reach += (loop.stop - 1) * step
    # The simplification above assumed that the loops are non-empty, so test for that first.
    starts = all_of([*[index.less(0, loop.stop) for loop in reducing], *limits])
    first = substitute(select(starts, position, index.of(-1)), dict.fromkeys(variables, ZERO))
    return None if first.has_load else first


def _positions_by_step(
    ranges: Ranges, position: Expr, reducing: Sequence[For], dtype: DType
) -> tuple[For, DType, int] | None:
    """The one loop of an argmax, a narrow type for its counter, and the stride of the position. None if there is none.

    The accumulator then holds the step at which the best value was seen, in as few registers as the value takes.
    """
    if len(reducing) != 1:
        return None
    (loop,) = reducing
    stride, steps = constant_stride(simplify(unfused(position), ranges), loop.var), index.as_int(loop.stop)
    bits = next((bits for bits in (8, 16, 32) if bits >= dtype.bits and steps and steps <= 1 << bits), None)
    return (loop, DType[f"uint{bits}"], stride) if bits and stride else None


def _starts_at_zero(tree: Tree, site: Site, reducing: Sequence[For]) -> bool:
    """Whether the block runs in the first iteration of its reduction loops, unless one of them is empty."""
    variables = {loop.var for loop in site.loops}
    if site.block.where is not TRUE or any(not variables.isdisjoint(loop.stop.free) for loop in reducing):
        return False
    ranges = tree.ranges(site.loops).assuming(all_of(guards(site.block, element_only=True)))
    spatial = set(guards(site.block, element_only=True))
    first = all_of(guard for guard in guards(site.block) if guard not in spatial)
    return simplify(substitute(first, {loop.var: ZERO for loop in reducing}), ranges) is TRUE


def _accumulators(
    plan: StoragePlan, site: Site, tile: Sequence[For], dtypes: tuple[DType, ...], required: bool, match: Match | None
) -> tuple[Load, ...] | None:
    """Accumulators with one element per iteration of `tile`, or None to accumulate in the block's own buffer."""
    block = site.block
    required = required or block.stores_each_step or dtypes != tuple(buffer.dtype for buffer in block.buffers)
    loops = [loop for loop in tile if loop.kind not in GPU_VARS]
    bounds = [invariant_bound(x.stop, plan.tree.ranges(site.loops[: site.loops.index(x)])) for x in loops]
    if None in bounds:
        if required:
            raise ScheduleError(f"build: {site.name} reduces outside a loop of unbounded extent. Reorder them.")
        return None
    shape = [index.maximum(bound, 0) for bound in bounds if bound is not None]
    size = index.as_int(index.product(shape))
    is_small = size is not None and size <= _MAX_REGISTER_TILE * (4 if match and match.intrinsic.is_on_tiles else 1)
    placement = plan.placements.get(block.buffer)
    is_tile = placement and placement.buffer.memory == "local" and index.as_int(placement.buffer.size) == size
    if not required and (not is_small or (is_tile and not match)):
        return None
    indices: list[Expr] = [loop.var for loop in loops]
    in_workspace = plan.module.target.is_gpu and not is_small
    if in_workspace:
        launch = plan.kernel_of[site.name].launch
        shape += launch.values()
        indices += [GPU_VARS[axis] for axis in launch]
    return tuple(
        Load(Buffer(f"{site.name}_acc", tuple(shape), x, memory="global" if in_workspace else "local"), (*indices,))
        for x in dtypes
    )


def written_places(block: Block) -> tuple[Load, ...]:
    return tuple(Load(buffer, tuple(map(block.bind, block.indices))) for buffer in block.buffers)


def _stores(places: Sequence[Load], values: Sequence[Expr]) -> Body:
    return tuple(Store(place, value) for place, value in zip(places, values, strict=True))


def _update(places: Sequence[Load], values: Sequence[Expr]) -> Body:
    """Stores the values as if all at once: through temporaries, if one reads a place that is stored before it."""
    if not any(load in places[:k] for k, value in enumerate(values) if k for load in loads([value])):
        return _stores(places, values)
    spares = [Load(Buffer(f"{x.buffer.name}_next", (), x.dtype, memory="local"), ()) for x in places]
    return (Allocate(tuple(x.buffer for x in spares), _stores(spares, values) + _stores(places, spares)),)


def _cloned(loops: Sequence[For], body: Body) -> Body:
    """`body` inside copies of `loops`."""
    fresh = {loop.var: Var(loop.var.name) for loop in loops}
    for loop in reversed(loops):
        body = (For(fresh[loop.var], loop.stop, body, loop.kind),)
    return map_exprs(body, substituter(fresh))
