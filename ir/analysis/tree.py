"""An index of a module's loop tree: where each block and loop is, and who writes and reads each buffer."""

from __future__ import annotations

import copy
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter, is_not

from cinnpy.ir.arith.ranges import Ranges
from cinnpy.ir.expr import Buffer, Var
from cinnpy.ir.nodes.block import AxisKind, Block
from cinnpy.ir.nodes.module import Module
from cinnpy.ir.nodes.stmt import Body, For, Stmt
from cinnpy.ir.support.caching import cached_property

Path = tuple[For, ...]


@dataclass(frozen=True, eq=False)
class Site:
    """A block and the loops around it, outermost first. `rank` orders the blocks of one nest."""

    block: Block
    loops: Path
    rank: int = 0

    @property
    def name(self) -> str:
        return self.block.name

    @property
    def nest(self) -> Stmt:
        return self.loops[0] if self.loops else self.block

    def is_under(self, var: Var) -> bool:
        return any(loop.var is var for loop in self.loops)

    def loops_feeding(self, *kinds: AxisKind) -> list[For]:
        """The loops whose variables step through the block's axes of the given kinds."""
        used = [self.block.stepping[kind] for kind in kinds]
        return [loop for loop in self.loops if any(loop.var in each for each in used)] if any(used) else []

    @cached_property
    def key(self) -> tuple[object, ...]:
        """Equal for the sites that run one block in the same way, whatever else their loops hold."""
        return self.block, *[(loop.var, loop.stop, loop.kind) for loop in self.loops]


def sites_in(body: Body, around: Path = ()) -> Iterator[Site]:
    stack = [(stmt, around) for stmt in reversed(body)]
    rank = 0
    while stack:
        stmt, path = stack.pop()
        if isinstance(stmt, For):
            stack += [(inner, (*path, stmt)) for inner in reversed(stmt.body)]
        elif isinstance(stmt, Block):
            yield Site(stmt, path, rank)
            rank += 1


def common_depth(sites: Iterable[Site]) -> int:
    """How many loops are around all of `sites`."""
    depth = 0
    for loops in zip(*[site.loops for site in sites], strict=False):
        if any(loop.var is not loops[0].var for loop in loops):
            break
        depth += 1
    return depth


def _difference(old: Body, new: Body) -> tuple[Body, Body]:
    """The nests that only one of two bodies has. Most steps change one short stretch of a long body."""
    shorter = min(len(old), len(new))
    start = next(itertools.compress(itertools.count(), map(is_not, old, new)), shorter)
    end = next(itertools.compress(range(shorter - start), map(is_not, reversed(old), reversed(new))), shorter - start)
    old, new = old[start : len(old) - end], new[start : len(new) - end]
    kept = set(old).intersection(new)
    return tuple(x for x in old if x not in kept), tuple(x for x in new if x not in kept)


class Tree:
    """An immutable index.

    `updated` reindexes only the changed nests, whose sites are then in `changed`.
    """

    def __init__(self, module: Module) -> None:
        self.module = module
        self.sites: dict[str, Site] = {}
        self.paths: dict[Var, Path] = {}  # for each loop, its enclosing loops and then itself
        self._writers: dict[Buffer, frozenset[str]] = {}
        self._readers: dict[Buffer, frozenset[str]] = {}
        self.changed: list[Site] = []
        self._reindex((), module.body)

    def updated(self, module: Module) -> Tree:
        tree = copy.copy(self)
        tree.module, tree.changed = module, []
        if module.body is not self.module.body:
            vars(tree).pop("_nest_numbers", None)
            tree.sites, tree.paths = self.sites.copy(), self.paths.copy()
            tree._writers, tree._readers = self._writers.copy(), self._readers.copy()
            tree._reindex(*_difference(self.module.body, module.body))
        return tree

    def _reindex(self, old: Body, new: Body) -> None:
        removed, self.changed = list(sites_in(old)), list(sites_in(new))
        for site in removed:
            del self.sites[site.name]
            for loop in site.loops:
                self.paths.pop(loop.var, None)
        for site in self.changed:
            self.sites[site.name] = site
            for depth, loop in enumerate(site.loops, 1):
                self.paths[loop.var] = site.loops[:depth]
        for table, used in ((self._writers, attrgetter("buffers")), (self._readers, attrgetter("reads"))):
            toggled = defaultdict[Buffer, set[str]](set)  # a block that was there and still is cancels out
            for site in removed + self.changed:
                for buffer in used(site.block):
                    toggled[buffer] ^= {site.name}
            table.update({buffer: table.get(buffer, frozenset()) ^ names for buffer, names in toggled.items() if names})

    def in_order(self, sites: Iterable[Site]) -> list[Site]:
        found = list(dict.fromkeys(sites))
        return sorted(found, key=self.position) if len(found) > 1 else found

    def nest_number(self, site: Site) -> int:
        return self._nest_numbers[site.nest]

    @cached_property
    def _nest_numbers(self) -> dict[Stmt, int]:
        return dict(zip(self.module.body, itertools.count()))

    def position(self, site: Site) -> tuple[int, int]:
        return self.nest_number(site), site.rank

    def all_sites(self) -> list[Site]:
        return [self.sites[site.name] for site in sites_in(self.module.body)]

    def sites_under(self, path: Path) -> list[Site]:
        return [self.sites[site.name] for site in sites_in(path[-1:])]

    def writers(self, buffer: Buffer) -> list[Site]:
        """One block, or for a scatter the one that fills the buffer and then those that update it."""
        return self.in_order(self.sites[name] for name in self._writers.get(buffer, ()))

    def readers(self, buffer: Buffer) -> list[Site]:
        return self.in_order(self.sites[name] for name in self._readers.get(buffer, ()))

    def reader_count(self, buffer: Buffer) -> int:
        return len(self._readers.get(buffer, ()))

    def producers(self, site: Site) -> list[Site]:
        return self.in_order(writer for buffer in site.block.reads for writer in self.writers(buffer))

    def consumers(self, site: Site) -> list[Site]:
        return self.in_order(reader for buffer in site.block.buffers for reader in self.readers(buffer))

    def _with_siblings(self, buffer: Buffer) -> tuple[Buffer, ...]:
        writers = self._writers.get(buffer)
        return self.sites[min(writers)].block.buffers if writers else (buffer,)

    def is_output(self, buffer: Buffer) -> bool:
        """Whether it is an output, or is computed in one block with one. Either way it is stored whole."""
        return any(each in self.module.signature.outputs for each in self._with_siblings(buffer))

    def is_shared_storage(self, buffer: Buffer) -> bool:
        return any(each in pair for pair in self.module.shares for each in self._with_siblings(buffer))

    def is_carried(self, buffer: Buffer) -> bool:
        return self.module.storage_of(buffer).carried

    def is_mutable(self, buffer: Buffer) -> bool:
        return self.module.storage_of(buffer).mutable

    def is_on_cycle(self, site: Site) -> bool:
        """Whether the block depends on its own results, directly or through other blocks."""
        reached, pending = set[Site](), [site]
        while pending and site not in reached:
            found = {x for x in self.consumers(pending.pop()) if x.nest is site.nest} - reached
            reached |= found
            pending += found
        return site in reached

    def scope(self, buffer: Buffer) -> Path:
        """The loops that enclose the buffer's allocation: each of their iterations has a private copy."""
        writers = self.writers(buffer)
        readers = self.consumers(writers[0]) if writers else []
        if not readers or self.is_output(buffer) or self.is_shared_storage(buffer) or self.is_carried(buffer):
            return ()
        return writers[0].loops[: common_depth([*writers, *readers])]

    def own_depth(self, site: Site) -> int:
        """The depth at which the block's own loops start: the loops above it contain other blocks too."""
        return max((depth for depth, loop in enumerate(site.loops, 1) if len(loop.body) > 1), default=0)

    def ranges(self, loops: Sequence[For] = ()) -> Ranges:
        ranges = self.module.signature.entry_ranges()
        for loop in loops:
            ranges = ranges.within(loop.var, loop.stop)
        return ranges
