"""The candidate plans for any loop nest: register tiles, the extents of parallel tasks, and orders of loops."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterator, Sequence
from functools import lru_cache

from cinnpy.auto.context import balanced_tile, ceil_div
from cinnpy.cost import model
from cinnpy.cost.caches import LINE
from cinnpy.cost.instructions import fits, registers_of
from cinnpy.cost.nests import Access, Factors, Nest, Plan, RegisterTile
from cinnpy.cost.processor import Processor
from cinnpy.schedule.legality import MAX_LANES

RUNS = (256, 1024, 4096, 8192, 16384)  # a task reads and writes runs of about this many adjacent bytes
_MAX_UNROLLED, _MAX_UNROLLED_PIECES = 32, 256
_SHORT_ROW = 32  # elements: a longer row has vectors of its own
_LONG_ROW = 8  # vectors
_MAX_CODE = 1500  # vector instructions in one step
_PASS_STEPS = (8, 32)  # terms that are summed in registers, in each pass over a row of results
# Rounding error grows with the length of a chain of additions, so a long sum of floats is cascaded.
_LONG_CHAIN, _MIN_CASCADE = 64, 16


@lru_cache(maxsize=512)
def ranked_plans(nest: Nest, processor: Processor, has_tasks: bool, tiles: int = 3) -> list[tuple[float, Plan]]:
    """Plans with their cycles, the fastest first. Only the best few register `tiles` get loops round them."""
    ranked = _ranked_tiles(nest, processor)
    orders = dict.fromkeys(tuple(_memory_order(nest, access)) for access in nest.large_accesses()[:3])
    tiles *= min(len(orders), 2)  # a transpose depends more on memory, which the tiles' ranking leaves out
    plans: dict[Plan, None] = {}
    for tile, order in itertools.product(ranked[:tiles], orders):
        for tasks in dict.fromkeys(_tasks(nest, tile, order, run, processor) for run in RUNS) if has_tasks else [()]:
            spans = Plan(tile, (), tasks).task_extents(nest)
            for loops, passes in _loop_orders(nest, tile, order, spans, dict(tasks)):
                plans[Plan(tile, loops, tasks, passes)] = None
    price = model.cycles if has_tasks else model.serial_cycles
    return sorted(((price(nest, plan, processor), plan) for plan in plans), key=lambda each: each[0])


@lru_cache(maxsize=64)
def _ranked_tiles(nest: Nest, processor: Processor) -> list[RegisterTile]:
    if nest.is_memcpy:
        return [RegisterTile()]
    large = nest.large_accesses()
    tiles = dict.fromkeys(
        RegisterTile(lanes, unrolled)
        for lanes in dict.fromkeys(_vectors(nest, large, processor))
        for unrolled in _unrollings(nest, large, lanes)
    )

    def is_small(tile: RegisterTile) -> bool:
        vectors = registers_of(nest, tile, processor) * math.prod(n for _, n in tile.unrolled)
        return vectors * nest.instructions <= _MAX_CODE or vectors == 1

    usable = [tile for tile in tiles if tile == RegisterTile() or (is_small(tile) and fits(nest, tile, processor))]
    return sorted(usable, key=lambda tile: model.tile_cycles(nest, tile, processor))


def _vectors(nest: Nest, large: Sequence[Access], processor: Processor) -> Iterator[Factors]:
    """The lanes run along one dimension, or over the short innermost dimensions of an access and a part of the next."""
    dims, lanes = nest.dims, processor.lanes(nest.itemsize)
    kinds = ("spatial", "reduce") if nest.is_reduction else ("spatial",)
    eligible = {d for d, dim in enumerate(dims) if dim.kind in kinds and not dim.is_pinned}
    terms = math.prod(dims[d].size if dims[d].is_fixed else math.inf for d in nest.of_kind("reduce"))

    def is_useful(box: Factors) -> bool:
        """One rfactor can make one reduction loop spatial, and it has to leave less to reduce."""
        counts = [count for d, count in box if dims[d].kind == "reduce"]
        return len(counts) <= 1 and all(count < terms for count in counts) and all(count > 1 for _, count in box)

    def part(d: int, count: int) -> tuple[int, int]:
        return d, min(count, dims[d].size) if dims[d].is_fixed else count

    boxes: list[Factors] = []
    for d in sorted(eligible.intersection(d for access in large for d in _inner_dims(nest, access, eligible, lanes))):
        is_strided = any(access.strides[d] > 1 for access in large)
        boxes += [(part(d, lanes * count // 2),) for count in ((1, 2, 4) if is_strided else (2, 4, 8))]
    for access in large:
        inner: Factors = ()
        for d, outer in itertools.pairwise(access.order):
            inner = ((d, dims[d].size), *inner)
            length = math.prod(count for _, count in inner)
            if not {d, outer} <= eligible or not dims[d].is_fixed or length > max(2 * lanes, _SHORT_ROW):
                break
            whole = lanes // math.gcd(length, lanes)  # with this many rows, the box is whole registers
            counts = {whole // 2, whole, whole * ceil_div(4 * lanes, whole * length), 2}
            boxes += [(part(outer, count), *inner) for count in sorted(counts) if count * length <= MAX_LANES]
    yield ()
    yield from filter(is_useful, boxes)


def _inner_dims(nest: Nest, access: Access, eligible: Collection[int], lanes: int) -> Iterator[int]:
    """The access's dimensions from the innermost, up to one that is long enough for vectors to waste little."""
    for d in access.order[:3]:
        yield d
        dim = nest.dims[d]
        if d in eligible and dim.size >= _LONG_ROW * lanes * dim.pieces and d not in access.gathered:
            return


def _unrollings(nest: Nest, large: Sequence[Access], lanes: Factors) -> Iterator[Factors]:
    dims, taken = nest.dims, {d for d, _ in lanes}
    free = [d for d, dim in enumerate(dims) if d not in taken and not (dim.is_pinned or dim.is_ragged)]
    free = free if nest.latency else [d for d in free if dims[d].kind == "spatial"]
    bases: list[Factors] = [()]
    for access in large if lanes else ():
        # The columns of a tile that is transposed in registers. They may fill a cache line.
        if access.order and access.order[0] not in taken and any(access.strides[d] for d in taken):
            for count in (16 // access.itemsize, min(LINE // access.itemsize, 16)):
                bases.append(_leading(nest, list(itertools.takewhile(free.__contains__, access.order)), count))
    bases += [
        ((d, dims[d].size),) for d in free if _is_whole_unrollable(nest, d, _MAX_UNROLLED_PIECES) and dims[d].pieces > 1
    ]
    short = [
        (d, dims[d].size) for d in free if dims[d].kind == "reduce" and _is_whole_unrollable(nest, d, _MAX_UNROLLED)
    ]
    sums = [(), tuple(short), *[(each,) for each in short[-2:]]]
    # Several rows at once hide the latency of an update, and share the loads that do not depend on the row.
    spatial = [d for d in free if dims[d].kind == "spatial"] if nest.latency else []
    if nest.is_reduction and math.prod(count for _, count in lanes) * nest.itemsize > LINE:
        spatial = [d for d in spatial if any(_is_reused(nest, access, d) for access in nest.accesses[:-1])]
    nearest = list(dict.fromkeys(d for x in nest.accesses for d in [d for d in x.order if d in spatial][:1]))
    is_window = any(dims[d].kind == "reduce" for d, _ in sums[1]) and len(sums[1]) > 1
    rows = [dict.fromkeys((d, min(n, dims[d].size)) for n in ((2, 3, 4, 6) if is_window else (2, 4))) for d in nearest]
    together: list[Factors] = [(), *[(x,) for each in rows for x in each]]
    if len(nearest) > 1 and any(dims[d].kind == "reduce" for d in taken):  # the dot-product form of a contraction
        pairs = ((2, 2), (4, 2), (2, 4), (4, 3), (3, 4))
        together += [tuple((d, min(n, dims[d].size)) for d, n in zip(nearest, pair, strict=False)) for pair in pairs]
    for base, terms in itertools.product(dict.fromkeys(bases), dict.fromkeys(sums)):
        for others in [()] if any(dims[d].kind == "spatial" for d, _ in base) else together:
            factors = dict(sorted(others, key=lambda x: -x[1])) | dict(terms) | dict(base)
            if math.prod(factors.values()) <= max([_MAX_UNROLLED, *[n for _, n in base]]):
                # The accumulators are then all in one scope, where the code generator can transpose among them.
                yield tuple(
                    sorted((x for x in factors.items() if x[1] > 1), key=lambda x: dims[x[0]].kind == "spatial")
                )


def _is_reused(nest: Nest, access: Access, d: int) -> bool:
    """Whether neighbours along `d` read the same elements, as with a vector's in a product, or a window's."""
    steps = [access.strides[r] for r in nest.of_kind("reduce")]
    return any(steps) and (not access.strides[d] or access.strides[d] in steps)


def _is_whole_unrollable(nest: Nest, d: int, limit: int) -> bool:
    return nest.dims[d].is_fixed and nest.dims[d].size <= limit


def _leading(nest: Nest, order: Sequence[int], count: int) -> Factors:
    """Whole dimensions from the start of `order`, and a part of the next, that make about `count` elements."""
    box: Factors = ()
    for d in order:
        if count <= 1:
            break
        size = nest.dims[d].size if _is_whole_unrollable(nest, d, count + count // 2) else count
        box, count = ((d, size), *box), ceil_div(count, size)
    return box


def _memory_order(nest: Nest, access: Access) -> list[int]:
    """All the dimensions, innermost first. Those along which a reduction's `access` is reused go inside."""
    others = [d for d in reversed(range(len(nest.dims))) if not access.strides[d]]
    order = [*access.order[:1], *others, *access.order[1:]] if nest.latency else [*access.order, *others]
    # A loop whose order matters keeps its place among its like.
    kept = [d for d in order if nest.dims[d].is_pinned or nest.dims[d].is_ragged or nest.dims[d].kind == "ordered"]
    in_order = iter(sorted(kept, reverse=True))
    return [next(in_order) if d in kept else d for d in order]


def extend_runs(nest: Nest, spans: list[int], run: int, whole: Collection[int]) -> None:
    """Grows `spans` until each large access is in runs of `run` bytes. The dimensions in `whole` are not tiled."""
    for access in nest.large_accesses():
        for d in access.order:
            needed, size = ceil_div(run, access.strides[d] * access.itemsize), nest.dims[d].size
            spans[d] = size if d in whole else max(spans[d], min(needed, size))
            if needed <= size:
                break


def grow(spans: list[int], sizes: Sequence[int], order: Sequence[int], share: float) -> None:
    """Grows `spans` along the dimensions of `order` in turn, until they cover this `share` of `sizes`."""
    for d in order:
        factor = share * math.prod(sizes) / math.prod(spans)
        spans[d] = min(max(int(spans[d] * factor), spans[d]), sizes[d])


def even_span(size: int, span: int, factor: int) -> int:
    """About `span`, in whole register tiles, such that the tasks are even and, if long, start on a cache line."""
    unit = math.lcm(factor, 16) if span >= 16 * factor or span >= 256 else factor
    # One that divides the size needs no code for a last, shorter task.
    fewest = max(ceil_div(size, span + span // 2), size // span - 1024)
    counts = range(fewest, min(ceil_div(size, span - span // 3), size // span + 64) + 1)
    exact = [size // count for count in counts if size % (count * factor) == 0 and (count > 1 or span >= size)]
    return min(exact, key=lambda each: (each % unit > 0, abs(each - span)), default=balanced_tile(size, span, unit))


def _tasks(nest: Nest, tile: RegisterTile, order: Sequence[int], run: int, processor: Processor) -> Factors:
    sizes, factors = nest.sizes, tile.extents(len(nest.dims))
    whole = nest.of_kind("reduce", "ordered")
    # Where a concatenation's axis is whole, its pieces have constant bounds.
    outside = {d: math.prod(sizes[x] for x in order[k + 1 :] if x not in whole) for k, d in enumerate(order)}
    whole += [d for d in order if nest.dims[d].pieces > 1 and outside[d] >= 8 * processor.threads]
    spans = [size if d in whole else min(factors[d], size) for d, size in enumerate(sizes)]
    extend_runs(nest, spans, run, whole)
    grow(spans, sizes, order, model.TASK_CYCLES / model.tile_cycles(nest, tile, processor))
    spans = [even_span(*each) for each in zip(sizes, spans, factors, strict=True)]
    tasks = tuple((d, spans[d]) for d in order[::-1] if d not in whole and spans[d] < sizes[d])
    # A size that is only an estimate may turn out large.
    unknown = [d for d in order[::-1] if d not in whole and not nest.dims[d].is_fixed]
    if unknown and not tasks:
        most = model.TASK_CYCLES / model.tile_cycles(nest, tile, processor) * sizes[unknown[0]]
        return ((unknown[0], factors[unknown[0]] * ceil_div(max(int(most), spans[unknown[0]]), factors[unknown[0]])),)
    return tasks


def _loop_orders(
    nest: Nest, tile: RegisterTile, order: Sequence[int], spans: Sequence[int], tiled: Collection[int]
) -> Iterator[tuple[Factors, tuple[int, ...]]]:
    """Each order of the loops within a task, with the positions of its passes."""
    dims, factors = nest.dims, tile.extents(len(nest.dims))
    loops = tuple((d, spans[d]) for d in order[::-1] if spans[d] > factors[d] or not (dims[d].is_fixed or d in tiled))
    spatial = tuple(x for x in loops if dims[x[0]].kind == "spatial")
    carried = tuple(x for x in loops if dims[x[0]].kind != "spatial")
    if any(dim.is_ragged for dim in dims):
        yield spatial + carried, ()
        return
    if not nest.is_reduction:
        yield loops, ()
        yield from [(spatial + carried, ())] if nest.latency else []
        return
    chain = math.prod(ceil_div(span, factors[d]) for d, span in carried)
    updates = math.prod(count for d, count in tile.unrolled if dims[d].kind == "reduce")
    is_long = chain * updates >= _LONG_CHAIN or not all(dims[d].is_fixed for d, _ in carried)
    cascade = max(math.isqrt(chain // updates), _MIN_CASCADE // updates, 1)
    for steps in (cascade, *_PASS_STEPS):
        outer, inner = split_sum(nest, factors, carried, steps)
        if steps != cascade and not outer:
            continue  # one pass would be the whole chain
        inside = tuple(x for x in spatial if outer and order.index(x[0]) < order.index(outer[-1][0]))
        if steps not in _PASS_STEPS or not inside:
            inside = ()
            if not (nest.is_float_sum and is_long):
                outer, inner = (), carried
        before = spatial[: len(spatial) - len(inside)]
        yield (*before, *outer, *inside, *inner), tuple(range(len(before), len(before) + len(outer)))


def split_sum(nest: Nest, factors: Sequence[int], loops: Factors, steps: int) -> tuple[Factors, Factors]:
    """Divides reduction loops into outer ones, and inner ones that take about this many steps."""
    for position, (d, span) in reversed(list(enumerate(loops))):
        trips = ceil_div(span, factors[d])
        if trips > steps + steps // 2 or not nest.dims[d].is_fixed:
            count = balanced_tile(trips, steps) if nest.dims[d].is_fixed else steps
            return loops[: position + 1], ((d, count * factors[d]),) * (count > 1) + loops[position + 1 :]
        steps = max(steps // trips, 1)
    return (), loops
