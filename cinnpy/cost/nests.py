"""What the cost model prices: a block's loop nest reduced to numbers, and a plan for running it.

These are tuples, so that estimates can be memoised. A dimension is named by its position in `Nest.dims`.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

from cinnpy.ir.nodes.block import AxisKind

Factors = tuple[tuple[int, int], ...]  # (dimension, count) pairs, outermost first


class Dim(NamedTuple):
    size: int
    kind: AxisKind = "spatial"
    is_fixed: bool = True  # if not, `size` is an estimate
    is_pinned: bool = False  # it stays a plain outer loop, as when the extent of another dimension depends on it
    is_ragged: bool = False  # its extent depends on another dimension, or on data
    pieces: int = 1  # how many arrays are concatenated along it


class Access(NamedTuple):
    """The loads of one buffer that differ only by constant `offsets`, as a stencil's do, or the block's store."""

    strides: tuple[int, ...]  # in elements, with no sign
    itemsize: int
    offsets: tuple[int, ...] = (0,)
    writes: bool = False
    share: float = 1  # the fraction of the points at which it is made
    gathered: frozenset[int] = frozenset()  # the dimensions along which it follows loaded indices
    symbolic: frozenset[int] = frozenset()  # those along which its stride is not known at compile time
    buffer: str = ""
    held: int = 0  # the bytes that are touched between two uses of its data, which decide the cache that it comes from
    is_packed: bool = False  # laid out in the order in which it is read

    @property
    def order(self) -> tuple[int, ...]:
        """The dimensions along which it moves, from the smallest stride to the largest."""
        return _order(self.strides)

    def elements(self, extents: Sequence[int]) -> float:
        """About how many different elements it touches over these extents."""
        moving = [(stride, extent) for stride, extent in zip(self.strides, extents, strict=True) if stride]
        return self.share * min(math.prod(n for _, n in moving), 1 + sum(stride * (n - 1) for stride, n in moving))


@lru_cache(maxsize=256)
def _order(strides: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(sorted((d for d, stride in enumerate(strides) if stride), key=lambda d: (strides[d], -d)))


class Nest(NamedTuple):
    dims: tuple[Dim, ...]
    accesses: tuple[Access, ...]  # the store is the last
    instructions: float  # the arithmetic of one point
    itemsize: int  # of the widest type that it computes in
    latency: int = 0  # the cycles that one update of an accumulator takes, or 0 if it has none
    accumulators: int = 1  # registers for each vector of results
    is_float_sum: bool = False
    mergeable: frozenset[tuple[int, int]] = frozenset()  # (outer, inner) pairs that fuse with no division left over
    reused: int = 0  # the values that its formula uses more than once, and so keeps in registers
    is_memcpy: bool = False  # it is one of many plain copies, each left to the C library to keep the code short
    beside: int = 0  # the cycles of the other blocks in the same tile, which dwarf a small gain in this one
    is_on_tiles: bool = False  # its products are those of AMX, which loads whole tiles beside them

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(dim.size for dim in self.dims)

    @property
    def is_reduction(self) -> bool:
        return bool(self.latency) and not self.of_kind("ordered")

    def of_kind(self, *kinds: AxisKind) -> list[int]:
        return [d for d, dim in enumerate(self.dims) if dim.kind in kinds]

    @lru_cache(maxsize=64)  # noqa: B019
    def large_accesses(self) -> list[Access]:
        """The accesses that decide the order of the loops, the largest first."""
        sizes = self.sizes
        weights = {x: x.elements(sizes) * x.itemsize * (1.01 if x.writes else 1) for x in self.accesses}
        ranked = sorted(weights, key=lambda x: -weights[x])
        return [x for x in ranked if 8 * weights[x] >= weights[ranked[0]] * x.share]

    def resized(self, sizes: Mapping[int, int]) -> Nest:
        """The nest of one tile."""
        dims = tuple(x._replace(size=sizes[d], is_fixed=True) if d in sizes else x for d, x in enumerate(self.dims))
        return self._replace(dims=dims, mergeable=frozenset(x for x in self.mergeable if x[1] not in sizes))

    def coalescing(self) -> list[tuple[int, ...]]:
        """Groups the dimensions that can be fused into one. A fixed one of size 1 is in no group."""
        groups: list[tuple[int, ...]] = [(d,) for d, x in enumerate(self.dims) if x.size > 1 or not x.is_fixed]
        for outer, inner in sorted(self.mergeable):
            first, second = (next((x for x in groups if x[end] == d), None) for end, d in ((-1, outer), (0, inner)))
            if first and second and first != second:
                groups = [first + second if x == first else x for x in groups if x != second]
        return groups

    def fused(self, groups: Sequence[tuple[int, ...]]) -> Nest:
        """The nest with one dimension for each group, which takes the strides of the group's innermost."""
        inner = [group[-1] for group in groups]

        def renumbered(dims: frozenset[int]) -> frozenset[int]:
            return frozenset(k for k, d in enumerate(inner) if d in dims)

        def merged(dims: list[Dim]) -> Dim:
            return dims[-1]._replace(size=math.prod(x.size for x in dims), is_fixed=all(x.is_fixed for x in dims))

        accesses = tuple(
            x._replace(
                strides=tuple(x.strides[d] for d in inner),
                gathered=renumbered(x.gathered),
                symbolic=renumbered(x.symbolic),
            )
            for x in self.accesses
        )
        dims = tuple(merged([self.dims[d] for d in group]) for group in groups)
        return self._replace(dims=dims, accesses=accesses, mergeable=frozenset())


class RegisterTile(NamedTuple):
    """The points that one step of the innermost loop computes: the `lanes` of a vector, in `unrolled` copies."""

    lanes: Factors = ()
    unrolled: Factors = ()

    @property
    def width(self) -> int:
        return math.prod(count for _, count in self.lanes)

    def extents(self, rank: int) -> list[int]:
        factors = dict(self.lanes + self.unrolled)
        return [factors.get(d, 1) for d in range(rank)]


class Plan(NamedTuple):
    """One candidate. Its loops are the `tasks`, fused into one parallel loop, then `loops`, then the register tile.

    An entry of `tasks` gives a dimension's extent in one task, and one of `loops` the extent that the loop covers.
    """

    tile: RegisterTile
    loops: Factors
    tasks: Factors = ()
    passes: tuple[int, ...] = ()  # which of `loops` are outside a sum in registers, and add it to the results so far

    def task_extents(self, nest: Nest) -> list[int]:
        spans = dict(self.tasks)
        return [min(spans.get(d, size), size) for d, size in enumerate(nest.sizes)]

    def __str__(self) -> str:
        parts = {"tasks": self.tasks, "loops": self.loops, "unroll": self.tile.unrolled, "lanes": self.tile.lanes}
        return " ".join(f"{name} {','.join(f'{d}:{n}' for d, n in x)}" for name, x in parts.items() if x)
