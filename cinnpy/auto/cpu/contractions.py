"""Candidates for a contraction, as in BLAS: a register tile of results, fed from panels that stay in cache.

Either operand may give the vectors, and either, both or neither may be packed. The dot-product form, with its vectors
along the sum, is one of the plans that any reduction has.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from cinnpy.auto.context import ScheduleContext, balanced_tile, ceil_div, round_up
from cinnpy.auto.cpu import packing
from cinnpy.auto.cpu.candidates import split_sum
from cinnpy.auto.cpu.describing import LoopNest
from cinnpy.auto.cpu.low_precision import is_decoded, oriented
from cinnpy.auto.cpu.packing import Operand
from cinnpy.auto.structure import Contraction, as_contraction, main_load
from cinnpy.cost import model
from cinnpy.cost.caches import LINE
from cinnpy.cost.instructions import fits
from cinnpy.cost.nests import Access, Factors, Nest, Plan, RegisterTile
from cinnpy.cost.processor import Processor
from cinnpy.ir.nodes.block import Axis
from cinnpy.ir.nodes.intrinsic import TILE_ROWS

_DEPTHS = (512, 256, 1024)  # terms that are summed in each pass over the results: BLAS's KC
_UNSPLIT_DEPTHS = 16  # a sum up to so many depths long is left whole if its tile is no rectangle
_STREAMED_DEPTHS = (16, 8)
_NARROW = 16
_HOPELESS = 1.5  # an orientation whose best register tile is this much slower than another's is not searched
_MAX_ROWS = 8  # more rows evict each other from a cache of 8 ways when their stride is a power of two
_FULL_TILE, _IDLE_REGISTERS = 24, 0.4  # accumulators, and the loss for each share of them that is unused
_STRADDLING = 1.03  # breaks a tie for packing: in a caller's array, each vector may lie across two cache lines
_TRANSPOSED = 1.06  # breaks a tie too: measured, a matmul that transposes its results loses more than the copy
_FUSED_BELOW = 48  # shorter rows are fused with the axes outside them, which makes their tails rare
_LEFT_TILES = 16  # register tiles in a packed block of the left operand
_BAND_ROWS = (384, 2048)  # each band of rows packs the right operand again, so it must not be small
_STREAMED_COLUMNS = 2048
_Way = Literal["packed", "in place", "streamed"]


@dataclass(frozen=True)
class Blocking:
    """A plan for a contraction, and the operands to pack, each inside that many of the plan's loops."""

    described: LoopNest
    plan: Plan
    packed: tuple[tuple[Operand, int], ...]
    is_transposed: bool  # the lanes are not along the result's last axis
    task_sizes: dict[Axis, int]
    task_cycles: float
    is_narrow: bool  # it has so few rows, columns or terms that the plans of any reduction may be faster
    converted: tuple[tuple[Operand, int], ...] = ()  # as `packed`, for narrow operands that are copied with no panels
    streamed: Operand | None = None  # it is read a few rows at a time, along their whole length

    def __str__(self) -> str:
        axes = ",".join("*".join(x.axis.var.name for x in group) for group in self.described.loops)
        packed = "".join(f" pack {x.load.buffer.name}" for x, _ in self.packed)
        return f"{axes}: {self.plan}{packed}{' converted' * bool(self.described.conversion)}"


@dataclass(frozen=True)
class _Knobs:
    tile: RegisterTile
    right: _Way
    depth: int
    packs_left: bool = False
    split: tuple[int, int] = (1, 1)  # the tasks along the columns and the rows are a multiple of these


def ranked_blockings(
    ctx: ScheduleContext, processor: Processor, described: LoopNest, has_tasks: bool, is_wide: bool = False
) -> list[tuple[float, Blocking]]:
    """Blockings with their cycles, the fastest first. `described` has one dimension for each loop."""
    given = as_contraction(ctx, ctx.block(described.name))
    sides = (given, given.transposed()) if given else ()
    orientations = [x for each in sides for x in _orientations(ctx, processor, described, each, has_tasks) if x.tiles]
    least = min((each.tiles[0][0] for each in orientations), default=0)
    hopeful = [each for each in orientations if each.tiles[0][0] <= _HOPELESS * least * (1 + is_wide)]
    found = [x for each in hopeful for x in (each.everything() if is_wide else each.search())]
    return sorted(found, key=lambda each: each[0])


def _orientations(
    ctx: ScheduleContext, processor: Processor, described: LoopNest, contraction: Contraction, has_tasks: bool
) -> Iterator[_Orientation]:
    nest, axes = described.nest, [loop.axis for (loop,) in described.loops]
    moving = [d for d, dim in enumerate(nest.dims) if dim.size > 1 or not dim.is_fixed]
    rows, columns = ([d for d in moving if axes[d] in side] for side in (contraction.rows, contraction.columns))
    if not rows or not columns or len(set(axes)) < len(axes) or not set(nest.of_kind("reduce")) & set(moving):
        return
    periods = {axes.index(axis): period for axis, period in contraction.periods if axis in axes}
    is_rectangle = all(nest.dims[d].is_fixed for d in rows[1:]) and periods.keys().isdisjoint(rows)
    fused_rows = tuple(rows if is_rectangle and nest.dims[rows[-1]].size < _FUSED_BELOW else rows[-1:])
    adjacent = next(group for group in nest.coalescing() if columns[-1] in group)
    for fused_columns in dict.fromkeys([(columns[-1],), adjacent if set(adjacent) <= set(columns) else (columns[-1],)]):
        others = [(d,) for d in moving if d not in fused_rows + fused_columns]
        groups = [*others, fused_rows, fused_columns]
        yield _Orientation(ctx, processor, described, groups, contraction, periods, has_tasks)


class _Orientation:
    """One choice of the axes along which a register tile has its rows and its lanes: the last two of `groups`."""

    def __init__(
        self,
        ctx: ScheduleContext,
        processor: Processor,
        described: LoopNest,
        groups: Sequence[tuple[int, ...]],
        contraction: Contraction,
        periods: dict[int, int],
        has_tasks: bool,
    ) -> None:
        if described.conversion and (left := main_load(contraction.left)):
            described = replace(described, conversion=oriented(described.conversion, left))
        self._conversion = conversion = described.conversion
        self._intrinsic = conversion.intrinsic if conversion else None
        # Some instructions need a register for their products before those are added.
        self._processor = replace(processor, registers=processor.registers - bool(self._intrinsic))
        self._has_tasks = has_tasks
        self._described = described = described.fused(groups)
        self._nest = nest = described.nest
        self._row, self._column = len(groups) - 2, len(groups) - 1
        self._periods = {k: periods[group[-1]] for k, group in enumerate(groups) if group[-1] in periods}
        self._rows = [d for d, loops in enumerate(described.loops) if loops[0].axis in contraction.rows]
        self._columns = [d for d, loops in enumerate(described.loops) if loops[0].axis in contraction.columns]
        self._terms = nest.of_kind("reduce")
        self._batches = [d for d in nest.of_kind("spatial") if d not in self._rows + self._columns]
        self._left = packing.operand(ctx, described, contraction.left, contraction.right, self._row)
        self._right = packing.operand(ctx, described, contraction.right, contraction.left, self._column)
        site = ctx.tree.sites[described.name]
        last = [axis for axis in site.block.axes_of("spatial") if ctx.size(axis.extent) > 1][-1]
        self._is_transposed = nest.accesses[-1].strides[self._column] != 1 and described.loops[-1][-1].axis != last
        self._is_read = self._is_transposed or bool(ctx.tree.consumers(site))
        self._is_narrow = any(
            math.prod(map(self._length, x)) <= _NARROW for x in (self._rows, self._columns, self._terms)
        )
        self._is_left_strided = bool(self._left and nest.accesses[self._left.access].order[0] not in self._terms)
        self._to_convert = [x for x in (self._left, self._right) if x and self._needs_conversion(ctx, x)]
        self.tiles = self._tiles() if self._right else []

    def _needs_conversion(self, ctx: ScheduleContext, operand: Operand) -> bool:
        load, conversion = operand.load, self._conversion
        if (
            not conversion
            or load.buffer not in conversion.dtypes
            or (operand is self._left and operand.is_on_both_sides)
        ):
            return False
        is_apart = conversion.axis is not None and (operand is self._right or ctx.stride(load, conversion.axis.var) > 1)
        return is_apart or conversion.dtypes[load.buffer] is not load.dtype or is_decoded(ctx, load.buffer)

    def search(self) -> list[tuple[float, Blocking]]:
        """Coordinate descent: tries each knob's settings in turn, with the best so far of the others."""
        tiles, threads = [tile for _, tile in self.tiles], self._processor.threads
        modes = [{"right": way, "depth": depth} for way in ("packed", "in place") for depth in _DEPTHS[:2]]
        splits = [(threads, 1), (1, threads), (2 * threads, 1), (1, 4 * threads)] if self._has_tasks else []
        settings: list[list[dict[str, Any]]] = [
            [*modes, *[{"right": "streamed", "depth": depth} for depth in _STREAMED_DEPTHS]],
            [{"split": split} for split in splits],
            [{"tile": tile} for tile in tiles],
            [{"packs_left": True}] * self._is_left_strided,
            [{"right": "packed"}, {"right": "in place"}, *[{"depth": depth} for depth in _DEPTHS]],
        ]
        best, tried = _Knobs(tiles[0], "in place", _DEPTHS[0]), dict[_Knobs, tuple[float, Blocking]]()
        for options in settings:
            for knobs in [replace(best, **option) for option in options]:
                if knobs not in tried and (priced := self._priced(knobs)) is not None:
                    tried[knobs] = priced
            best = min(tried, key=lambda knobs: tried[knobs][0], default=best)
        return list(tried.values())

    def everything(self) -> list[tuple[float, Blocking]]:
        """For the tuner: every setting of the knobs, with more register tiles."""
        threads, tiles = self._processor.threads, [tile for _, tile in self._tiles(each=2, most=6)]
        splits = [(1, 1), *[(threads, 1), (1, threads), (1, 4 * threads)] * self._has_tasks]
        ways: dict[_Way, Sequence[int]] = {"packed": _DEPTHS, "in place": _DEPTHS[:2], "streamed": _STREAMED_DEPTHS[:1]}
        knobs = [
            _Knobs(tile, right, depth, packs_left, split)
            for right, depths in ways.items()
            for tile, depth, packs_left, split in itertools.product(
                tiles, depths, {False, self._is_left_strided}, splits
            )
        ]
        return list(filter(None, map(self._priced, knobs)))

    def _length(self, d: int) -> int:
        return min(self._periods.get(d, self._nest.dims[d].size), self._nest.dims[d].size)

    def _tiles(self, each: int = 1, most: int = 3) -> list[tuple[float, RegisterTile]]:
        """The best register tiles, `each` of a width and `most` in all, with their cycles if memory were free."""
        processor, row, column = self._processor, self._row, self._column
        nest = self._with_packed([x for x in (self._right,) if x and x.dimension is not None], 0)
        nest = nest._replace(dims=tuple(x._replace(size=self._length(d)) for d, x in enumerate(nest.dims)))
        groups = math.prod(self._nest.sizes) / math.prod(nest.sizes)
        lanes, prepacked = processor.lanes(nest.itemsize), self._right.prepacked if self._right else 0
        widths = [count * lanes for count in range(1, 5) if prepacked % (count * lanes) == 0]
        if self._right and self._right.alignment and self._nest.accesses[self._right.access].strides[column] > 1:
            widths = [x for x in range(4 * lanes, 1, -1) if self._right.alignment % x == 0][:4] or widths
        limits = [dim.size if dim.is_fixed else math.inf for dim in nest.dims]
        if nest.is_on_tiles:  # four registers of results, or fewer, leave two for each operand
            width, height = (TILE_ROWS * (1 + (limits[d] > TILE_ROWS)) for d in (column, row))
            tile = RegisterTile(((column, width),), ((row, height),))
            is_possible = (
                self._right and self._right.is_packable(width) and min(limits[row], limits[column]) >= TILE_ROWS
            )
            return [(model.tile_cycles(nest, tile, processor) * groups, tile)] if is_possible else []
        best = []
        for width in dict.fromkeys(int(min(width, limits[column])) for width in widths):
            heights = filter(self._can_stay_in_registers, range(1, int(min(_MAX_ROWS, limits[row])) + 1))
            tiles = [RegisterTile(((column, width),), ((row, count),) * (count > 1)) for count in heights]
            if self._intrinsic and self._right:  # it takes whole groups of rows, and its lanes only from a panel
                rows = math.prod(self._intrinsic.extents[: self._intrinsic.rank - 1])
                tiles = tiles[rows - 1 :: rows] if self._right.is_packable(width) else []
            tallest = itertools.islice((x for x in reversed(tiles) if fits(nest, x, processor)), 2)
            best += sorted((model.tile_cycles(nest, x, processor) * groups, x) for x in tallest)[:each]
        return sorted(best)[:most]

    def _can_stay_in_registers(self, height: int) -> bool:
        """A long sum goes in passes, and for those a tile of fused rows has to be a box of their axes."""
        if math.prod(self._nest.dims[d].size for d in self._terms) <= _UNSPLIT_DEPTHS * _DEPTHS[0]:
            return True
        for loop in reversed(self._described.loops[self._row][1:]):
            if height % loop.size:
                return loop.size % height == 0
            height //= loop.size
        return True

    def _with_packed(self, operands: Sequence[Operand], result_bytes: int) -> Nest:
        nest, held = self._nest, self._processor.caches[1] // 2

        def packed(access: Access, d: int, held: int) -> Access:
            strides = tuple(1 if k == d else x and x + nest.dims[d].size for k, x in enumerate(access.strides))
            return access._replace(strides=strides, symbolic=frozenset(), held=held, is_packed=True)

        accesses = list(nest.accesses)
        for each in operands:
            accesses[each.access] = packed(accesses[each.access], each.along, held)
        if self._right and self._right.prepacked:
            accesses[self._right.access] = packed(right := accesses[self._right.access], self._column, right.held)
        if self._is_transposed:
            accesses[-1] = packed(accesses[-1], self._column, result_bytes)
        return nest._replace(accesses=tuple(accesses))

    def _priced(self, knobs: _Knobs) -> tuple[float, Blocking] | None:
        nest, processor, row, column = self._nest, self._processor, self._row, self._column
        factors = knobs.tile.extents(len(nest.dims))
        operands = [
            x for x, is_packed in ((self._right, knobs.right == "packed"), (self._left, knobs.packs_left)) if is_packed
        ]
        packed = [replace(x, width=factors[x.along]) for x in operands if x and x.is_packable(factors[x.along])]
        converted = [x for x in self._to_convert if x not in operands]
        if len(packed) < len(operands) or (knobs.packs_left and self._conversion):
            return None
        if self._right in converted and self._right.is_packable(factors[column]):
            return None  # it has to be copied anyway
        passes, terms = self._passes(knobs, factors)
        depth = math.prod(span for _, span in terms)
        panel = max(processor.caches[1] // 2 // (depth * nest.itemsize) // factors[column], 1) * factors[column]
        panel = round_up(_STREAMED_COLUMNS, factors[column]) if knobs.right == "streamed" else panel
        sizes = self._task_sizes(knobs, factors, panel) if self._has_tasks else {}
        spans = [math.prod(min(sizes.get(x.axis, x.size), x.size) for x in loops) for loops in self._described.loops]
        tiled = [d for d, loops in enumerate(self._described.loops) if any(x.axis in sizes for x in loops)]

        def over(dims: Sequence[int]) -> Factors:
            return tuple((d, spans[d]) for d in dims if spans[d] > factors[d] or not nest.dims[d].is_fixed)

        has_panels = column not in tiled and (spans[column] > panel * 5 // 4 or not nest.dims[column].is_fixed)
        outer = over([d for d in self._batches if d not in tiled]) + over([column]) * has_panels
        across = over(self._columns[:-1]) + (((column, panel),) if has_panels else over([column]))
        down = over(self._rows)
        blocks: Factors = ()
        if knobs.packs_left and (spans[row] > _LEFT_TILES * factors[row] or not nest.dims[row].is_fixed):
            blocks, down = down, ((row, _LEFT_TILES * factors[row]),)
        elif knobs.packs_left:
            blocks, down = over(self._rows[:-1]), over([row])
        loops = (*outer, *passes, *blocks, *(across + down if knobs.right == "streamed" else down + across), *terms)
        order = sorted(tiled, key=lambda d: (d in self._rows, d in self._columns))
        plan = Plan(
            knobs.tile, loops, tuple((d, spans[d]) for d in order), tuple(range(len(outer), len(outer + passes)))
        )

        results = math.prod(spans[d] for d in nest.of_kind("spatial")) * nest.itemsize
        serial = model.serial_cycles(self._with_packed(packed, results), plan, processor)
        serial *= self._idling(factors)
        if knobs.right == "in place" and processor.vector_bytes == LINE and spans[row] > _LEFT_TILES * factors[row]:
            serial *= _STRADDLING
        if self._is_transposed and len(nest.dims) == 3 and not self._is_narrow:
            serial *= _TRANSPOSED
        places = [len(outer + passes) + len(blocks) * (x.along == row) for x in packed]
        serial += sum(packing.cycles(nest, plan, x, place, processor) for x, place in zip(packed, places, strict=True))
        serial += packing.transposing_cycles(nest, processor) if self._is_transposed else 0
        tasks = model.task_count(nest, plan)
        serial += sum(tasks[1] * packing.converting_cycles(nest, x, spans, processor) for x in converted)
        # Plain rows are converted one register tile at a time. Windows would overlap, and columns are transposed.
        by_rows = [x for x in converted if x is self._left and x.is_plain and not self._is_left_strided]
        copies = tuple((x, len(outer + passes + down) if x in by_rows else 0) for x in converted)
        cycles = model.on_threads(serial, tasks, processor) if self._has_tasks else serial
        placed = tuple(zip(packed, places, strict=True))
        streamed = self._right if knobs.right == "streamed" and not converted else None
        return cycles, Blocking(
            self._described,
            plan,
            placed,
            self._is_transposed,
            sizes,
            serial / tasks[1],
            self._is_narrow,
            copies,
            streamed,
        )

    def _idling(self, factors: Sequence[int]) -> float:
        """With 32 registers, a tile that leaves many unused loses more than its loads alone would explain."""
        if self._is_narrow or self._conversion or self._processor.registers < 32:
            return 1
        sums = factors[self._row] * ceil_div(factors[self._column], self._processor.lanes(self._nest.itemsize))
        return 1 + _IDLE_REGISTERS * max(1 - sums / _FULL_TILE, 0)

    def _passes(self, knobs: _Knobs, factors: Sequence[int]) -> tuple[Factors, Factors]:
        """The reduction loops outside the register tile's sum, and those inside it."""
        nest = self._nest
        terms = tuple((d, nest.dims[d].size) for d in self._terms)
        # A pass's sums stay in registers only for a rectangular tile, which one over fused axes is not.
        is_rectangle = all(len(self._described.loops[d]) == 1 for d in (self._row, self._column))
        is_short = math.prod(span for _, span in terms) <= _UNSPLIT_DEPTHS * knobs.depth and not is_rectangle
        if is_short or any(nest.dims[d].is_ragged for d in self._terms):
            passes: Factors = ()
        else:
            axis = self._conversion.axis if self._conversion and nest.is_on_tiles else None
            steps = [
                TILE_ROWS if x[-1].axis == axis else n for x, n in zip(self._described.loops, factors, strict=True)
            ]
            passes, terms = split_sum(nest, steps, terms, knobs.depth // (TILE_ROWS if axis else 1))
        # The longest loop goes innermost: LLVM would unroll a short one, and run out of registers.
        long = max((span for _, span in terms), default=0) // 2
        return passes, tuple(sorted(terms, key=lambda term: term[1] > long))

    def _task_sizes(self, knobs: _Knobs, factors: Sequence[int], panel: int) -> dict[Axis, int]:
        """The extent of one task along each axis that is tiled."""
        nest, loops = self._nest, self._described.loops
        length, height = (math.prod(map(self._length, side)) for side in (self._columns, self._rows))
        panels = round_up(ceil_div(length, panel + panel // 4), knobs.split[0])
        # Results that are read again have to stay in the cache until then.
        kept = self._processor.caches[1] // 2 // (ceil_div(length, panels) * nest.itemsize)
        bands = round_up(ceil_div(height, max(kept, _BAND_ROWS[0]) if self._is_read else _BAND_ROWS[1]), knobs.split[1])
        sizes = {each.axis: 1 for d in self._batches for each in loops[d]}
        for dims, count in ((self._rows, ceil_div(height, bands)), (self._columns, ceil_div(length, panels))):
            axes = [(d, each) for d in dims for each in loops[d]]
            for d, each in reversed(axes):
                unit = factors[d] if each is loops[d][-1] else 1
                if d in self._periods:
                    sizes[each.axis], count = self._periods[d], 1
                elif count >= each.size and (each.is_fixed or each is not axes[0][1]):
                    count //= each.size
                else:  # an estimate may be far too small
                    least = panel if d in self._columns else _BAND_ROWS[0]
                    is_whole = count >= each.size and len(axes) == 1
                    sizes[each.axis] = (
                        round_up(max(count, least), unit) if is_whole else balanced_tile(each.size, count, unit)
                    )
                    count = 1
        return sizes
