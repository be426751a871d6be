"""Random schedules. Most steps are aimed where they have a chance, and some anywhere."""

import itertools

from support.instructions import portable

from cinnpy.ir.analysis.tree import Tree
from cinnpy.ir.expr.index import as_int
from cinnpy.ir.expr.walk import loads
from cinnpy.ir.planning.matching import Mismatch, operands_for, values_for
from cinnpy.schedule.primitives.matmuls import factors as sides_of
from cinnpy.vetting import library, missing_features

MAX_STEPS = 20
_FACTORS = [1, 2, 2, 3, 3, 4, 4, 4, 5, 8, 8, 16]
_MAX_COPIES = 32  # of one block by unrolling, as LLVM's time grows with them


class Scheduler:
    _most_steps = MAX_STEPS

    def __init__(self, trial, rng):
        self.trial, self.random = trial, rng
        self.memories = ["global", "local", "local", "shared"]
        self._module = self._tree = None
        self._most_iterations = 2 * self.trial.iterations() + 2000

    @property
    def tree(self):
        if self._module is not self.trial.schedule.module:
            self._module = self.trial.schedule.module
            self._tree = Tree(self._module)
        return self._tree

    def chance(self, probability):
        return self.random.random() < probability

    def pick(self, every, likely=lambda item: True):
        """Raises NoChoice if there is none, or most times if none is `likely`."""
        choices = list(every) if self.chance(0.04) else [item for item in every if likely(item)]
        if not choices:
            raise NoChoice
        return self.random.choice(choices)

    def site(self, likely=lambda site: True):
        return self.pick(self.tree.all_sites(), likely)

    def temporary(self, likely=lambda site: True):
        return self.site(lambda site: not self.tree.is_output(site.block.buffer) and likely(site))

    def do(self, primitive, *arguments):
        if len(self.trial.steps) >= self._most_steps:
            raise NoChoice
        before = self.trial.schedule.copy()
        if not self.trial.attempt(f"s.{primitive}({', '.join(map(self._text, arguments))})"):
            return False
        if self.trial.iterations() > self._most_iterations:
            self.trial.undo(before)
            raise NoChoice
        return True

    def _text(self, value):
        if isinstance(value, list):
            return f"[{', '.join(map(self._text, value))}]"
        if hasattr(value, "var"):
            return f"loop{self._place(value)}"
        if isinstance(value, str) and value.startswith("lambda"):
            return value
        return repr(getattr(value, "name", value))

    def _place(self, loop):
        """A block inside the loop, and the loop's position among those around it."""
        if loop.var not in self.tree.paths:
            raise NoChoice
        path = self.tree.paths[loop.var]
        return self.tree.sites_under(path)[-1].name, len(path) - 1

    def made_by(self, primitive, *arguments):
        """The new block of a step."""
        before = set(self.tree.sites)
        if not self.do(primitive, *arguments):
            raise NoChoice
        return next(site for site in self.tree.all_sites() if site.name not in before)

    def parts(self, loop, factors):
        """The loops that a split makes."""
        name, depth = self._place(loop)
        if not self.do("split", loop, factors):
            raise NoChoice
        return list(self.tree.sites[name].loops[depth : depth + len(factors)])

    def factor(self):
        return self.random.choice(_FACTORS)

    def chain(self):
        """Two or more loops that lie directly inside each other."""
        loops = self.site(lambda site: len(site.loops) > 1).loops
        first = self.pick(range(len(loops) - 1), lambda k: len(loops[k].body) == 1)
        last = first + 1
        while last + 1 < len(loops) and len(loops[last].body) == 1 and self.chance(0.6):
            last += 1
        return list(loops[first : last + 1])

    def split(self):
        factors = [self.factor() for _ in range(self.random.choice([1, 1, 1, 2]))]
        loop = self.pick(self.site().loops, lambda loop: loop.kind in ("serial", "parallel", "vectorize"))
        extent = as_int(loop.stop)
        rest = -(-extent // factors[0]) + self.chance(0.5) if extent and self.chance(0.2) else -1
        if extent is None and self.chance(0.25):
            rest = self.factor()  # which only a bound on the extent can justify
        factors.insert(0 if self.chance(0.75) else self.random.randint(0, len(factors)), rest)
        self.do("split", loop, factors)

    def tile(self):
        self.do("tile", *self.random.sample(self.chain(), 2), self.factor(), self.factor())

    def fuse(self):
        self.do("fuse", self.chain()[: self.random.choice([2, 2, 3])])

    def reorder(self):
        chain = self.chain()
        self.do("reorder", self.random.sample(chain, self.random.randint(2, len(chain))))

    def free_loop(self, site, likely=lambda loop: True):
        """One whose iterations may run together."""
        spatial = site.loops if site.block.kind == "scatter" else site.loops_feeding("spatial")
        return self.pick(site.loops, lambda loop: loop in spatial and loop.kind == "serial" and likely(loop))

    def parallel(self):
        self.do("parallel", self.free_loop(self.site()))

    def vectorize(self):
        site = self.site(lambda site: all(loop.kind != "vectorize" for loop in site.loops))
        loop = self.free_loop(site, lambda loop: loop is site.loops[-1] or self.chance(0.4))
        is_short = as_int(loop.stop) is not None and as_int(loop.stop) <= 17
        self.do("vectorize", loop, *([] if is_short and self.chance(0.6) else [self.factor()]))

    def unroll(self):
        loop = self.pick(self.site().loops, lambda loop: loop.kind == "serial" and as_int(loop.stop) is not None)
        for site in self.tree.sites_under(self.tree.paths[loop.var]):
            copies = 1
            for each in site.loops:
                copies *= (as_int(each.stop) or 1) if each.kind == "unroll" or each.var is loop.var else 1
            if copies > _MAX_COPIES:
                return
        self.do("unroll", loop)

    def _movable(self, site):
        return len(self.tree.writers(site.block.buffer)) == 1 and site.block.kind != "extern"

    def compute_at(self, site=None):
        site = site or self.site(lambda site: self.tree.consumers(site) and self._movable(site))
        readers = self.tree.consumers(site) or [self.site()]
        loop = self.pick(readers[0].loops, lambda loop: all(x.is_under(loop.var) for x in readers))
        self.do("compute_at", site, loop)

    def _overlaps(self, site):
        """Whether neighbouring points of a consumer are likely to read the same elements."""
        readers = [x.block for x in self.tree.consumers(site)]
        reads = [x for reader in readers for x in loads(reader.formula.exprs) if x.buffer is site.block.buffer]
        return len(reads) > 1 or any(len(value.free) > 1 for load in reads for value in load.indices)

    def store_at(self):
        site = self.temporary(lambda site: self._overlaps(site) and not self.tree.is_on_cycle(site))
        if self.tree.own_depth(site) < 2:
            reader = self.pick(self.tree.consumers(site))
            if len(reader.loops) < 2 or self.chance(0.3):
                self.parts(self.pick(reader.loops), [-1, self.factor()])
            self.do("compute_at", site, self.pick(self.tree.sites[reader.name].loops[1:]))
        site = self.tree.sites[site.name]
        depth = self.tree.own_depth(site)
        self.do("store_at", site, self.pick(site.loops, lambda loop: loop in site.loops[: max(depth - 1, 1)]))

    def reverse_compute_at(self, site=None):
        site = site or self.site(lambda site: self.tree.producers(site) and self._movable(site))
        writer = (self.tree.producers(site) or [self.site()])[-1]
        reducing = writer.loops_feeding("reduce", "ordered")
        before = writer.loops[: writer.loops.index(reducing[0])] if reducing else writer.loops
        self.do("reverse_compute_at", site, self.pick(writer.loops, lambda loop: loop in before))

    def simple_compute_at(self):
        site = self.site(self._movable)
        other = self.site(lambda other: other.nest is not site.nest)
        self.do("simple_compute_at", site, self.pick(other.loops[: self.random.randint(1, 3)]))

    def share(self):
        """Merges two nests as far as their extents agree, and then reshapes the loops that they share."""

        def alike(a, b):
            pairs = zip(a.loops, b.loops, strict=False) if a.nest is not b.nest else ()
            return len(list(itertools.takewhile(lambda pair: str(pair[0].stop) == str(pair[1].stop), pairs)))

        sites = self.tree.all_sites()
        pairs = [(a, b) for a in sites for b in sites if self._movable(a) and alike(a, b)]
        site, host = self.pick(pairs + [pair for pair in pairs if alike(*pair) > 1] * 4)
        depth = alike(site, host) if self.chance(0.7) else self.random.randint(1, alike(site, host))
        if self.do("simple_compute_at", site, host.loops[depth - 1]):
            if depth > 1 and self.chance(0.5):
                self.do("fuse", list(self.tree.sites[host.name].loops[depth - 2 : depth]))
                self.maybe(self.rfactor)
            for move in self.random.choices([self.fuse, self.split, self.reorder, self.rfactor], k=3):
                self.maybe(move)

    def hoist_reduction(self):
        """Moves a reduction loop outside the block's other loops, which then hold accumulators, and splits round it."""
        site = self.site(lambda site: site.loops_feeding("reduce"))
        if self.tree.consumers(site) and self._movable(site) and self.chance(0.6):
            self.maybe(self.compute_at, site)
            site = self.tree.sites[site.name]
        depth, loop = self.tree.own_depth(site), self.pick(site.loops_feeding("reduce"))
        outside = site.loops[depth : site.loops.index(loop)]
        if outside and self.do("reorder", [loop, *outside[self.random.randrange(len(outside)) :]]):
            if depth:
                self.do("split", self.pick(site.loops[:depth]), [-1, self.random.choice([3, 4, 8])])
            self.maybe(self.split_exactly, outside[-1])
            for move in self.random.choices([self.split, self.vectorize, self.unroll, self.fuse], k=2):
                self.maybe(move)

    def split_exactly(self, loop):
        """Gives every factor. They may fall just short, or cover the loop only where another loop is not empty."""
        extent = as_int(loop.stop)
        factors = [2, self.random.choice([1, 2, 2, 4, 6])] if extent is None else [1, extent - self.chance(0.7)]
        self.do("split", loop, self.random.sample(factors, 2))

    def tempt(self):
        """Tries a step that only a missing check would allow, such as reordering a loop that carries a dependence."""
        if self.chance(0.3):
            return self.split_exactly(self.pick(self.site().loops))
        site = self.site(lambda site: site.loops_feeding("reduce", "ordered"))
        loop = self.pick(site.loops_feeding("reduce", "ordered"))
        if self.chance(0.5):
            return self.do("reorder", self.parts(loop, [-1, self.random.choice([2, 3])])[::-1])
        return self.do(*self.random.choice([("parallel", loop), ("vectorize", loop, 4)]))

    def crowd(self):
        """Brings several blocks to one loop, where each comes to follow the tiles and guards of another."""
        host = self.site(lambda site: site.loops)
        loop = self.pick(host.loops)
        if loop.kind == "serial" and self.chance(0.7):
            extent, factor = as_int(loop.stop), self.random.choice([1, 2, 2, 3, 4])
            outer = -(-extent // factor) + 1 if extent and self.chance(0.5) else -1
            loop = self.pick(self.parts(loop, [outer, factor]))
        for _ in range(self.random.randint(3, 6)):
            site = self.site(self._movable)
            readers, ways = self.tree.consumers(site), ["simple_compute_at"] * (not site.is_under(loop.var))
            ways += ["compute_at"] * 3 * (bool(readers) and all(x.is_under(loop.var) for x in readers))
            ways += ["reverse_compute_at"] * 3 * any(x.is_under(loop.var) for x in self.tree.producers(site))
            if ways and self.tree.sites_under(self.tree.paths.get(loop.var, (loop,))) != [site]:
                self.do(self.random.choice(ways), site, loop)

    def compute_inline(self):
        self.do("compute_inline", self.temporary(lambda site: site.block.kind == "assign" and self._movable(site)))

    def reverse_compute_inline(self):
        def likely(site):
            producers = [x for x in self.tree.producers(site) if not self.tree.is_output(x.block.buffer)]
            return site.block.kind == "assign" and any(x.block.kind == "assign" for x in producers)

        self.do("reverse_compute_inline", self.site(lambda site: likely(site) and self._movable(site)))

    def _read(self, site):
        return self.pick([buffer.name for buffer in site.block.reads])

    def cache_read(self):
        site = self.site()
        stored = [self.random.choice(["float32", "float64", "int16", "int64"])] if self.chance(0.15) else []
        tensor = self._read(site)
        count = sum(load.buffer.name == tensor for load in loads(site.block.formula.exprs))
        stored = [*(stored or [None]), self.random.randrange(count)] if count > 1 and self.chance(0.4) else stored
        copy = self.made_by("cache_read", site, tensor, self.pick(self.memories), *stored)
        if self.chance(0.8):
            self.compute_at(copy)

    def cache_write(self):
        copy = self.made_by("cache_write", self.site(self._movable), self.pick(self.memories))
        if self.chance(0.7):
            self.reverse_compute_at(copy)

    def set_buffer(self):
        self.do("set_buffer", self.temporary(), self.pick(self.memories))

    def transform_layout(self):
        site = self.temporary(lambda site: site.block.buffer.shape)
        names = list("abcdefghij"[: len(site.block.buffer.shape)])
        x, factor = self.pick(names), self.factor()
        other = self.pick(names)
        forms = [
            [x],
            [f"{x} // {factor}", f"{x} % {factor}"],
            [f"{x} // {factor}", f"{x} % {factor}"],
            [f"{x} * 2 + 1"],
        ]
        forms += [[f"{x} + {other}"], [f"({x} + 1) // {factor}", f"({x} + {other}) % {factor}"], [f"20 - {x}"]]
        indices = [name for name in names if name != x] + self.pick(forms)
        self.random.shuffle(indices)
        self.do("transform_layout", site, f"lambda {', '.join(names)}: ({', '.join(indices)},)")

    def storage_align(self):
        site = self.temporary(lambda site: len(site.block.buffer.shape) > 1)
        self.do("storage_align", site, self.pick([0, -2]), self.factor(), self.random.randint(0, 3))

    def prefetch(self):
        site = self.site()
        read, loop, distance = self._read(site), self.pick(site.loops), self.random.randint(1, 4)
        self.do("prefetch", site, read, loop, distance, max(distance - 2, 0))

    def pad(self):
        site = self.temporary(lambda site: site.block.buffer.shape and not site.block.splits and self._movable(site))
        axis, multiple = self.random.randrange(max(len(site.block.buffer.shape), 1)), self.factor()
        for each in [site, *self.tree.consumers(site)[: self.chance(0.5)]]:
            self.do("pad", each, axis, multiple)

    def as_matmul(self):
        site = self.site(lambda site: sides_of(site.block) and not site.block.splits)
        self.do("as_matmul", site, [self.factor() for _ in range(3)])

    def rfactor(self):
        site = self.site(lambda site: site.loops_feeding("reduce"))
        choices = None if site.block.reducer is None or site.block.reducer.commutes or self.chance(0.2) else 1
        loop = self.pick(site.loops, lambda loop: loop in site.loops_feeding("reduce")[:choices])
        if loop.kind == "serial" and self.chance(0.6):
            loop = self.pick(self.parts(loop, [-1, self.factor()])[:choices])
        self.made_by("rfactor", loop, self.random.randint(0, len(site.block.buffer.shape)))
        if self.chance(0.4):
            self.do("reverse_compute_at", site, loop)

    def tensorize(self):
        """Splits off loops of an instruction's extents, and moves them innermost in any order."""
        offered = [*[x._intrinsic for x in portable().values()], *library().values()]
        offered = [x for x in offered if not missing_features(x, self.tree.module.target)]

        def fits(site, intrinsic):
            try:
                operands_for(self.tree, values_for(self.tree, site.block, intrinsic, 100), intrinsic)
            except Mismatch:
                return False
            return len(self._own_loops(site, "spatial")) >= intrinsic.rank

        pairs = [(site, x) for site in self.tree.all_sites() if not site.block.is_call for x in offered]
        site, intrinsic = self.pick(pairs, lambda pair: fits(*pair) and (pair[1].reducer or self.chance(0.3)))
        inner = []
        for k, extent in enumerate(intrinsic.extents):
            loops = self._own_loops(self.tree.sites[site.name], "spatial" if k < intrinsic.rank else "reduce")
            inner.append(
                self.parts(self.pick([x for x in loops if x.var not in {y.var for y in inner}]), [-1, extent])[1]
            )
        site, variables = self.tree.sites[site.name], {x.var for x in inner}
        own = site.loops[min(k for k, x in enumerate(site.loops) if x.var in variables) :]
        self.random.shuffle(inner)
        if len(own) == 1 or self.do("reorder", [x for x in own if x.var not in variables] + inner):
            self.do("tensorize", inner[0], intrinsic.name)
        return site.name

    def _own_loops(self, site, kind):
        return [x for x in site.loops[self.tree.own_depth(site) :] if x in site.loops_feeding(kind)]

    def moves(self):
        loops = [self.split] * 5 + [self.tile, self.fuse, self.fuse] + [self.reorder] * 3
        marks = [self.parallel, self.vectorize, self.vectorize, self.unroll]
        places = [self.compute_at] * 5 + [self.reverse_compute_at] * 3 + [self.simple_compute_at, self.crowd]
        merges = [self.compute_inline, self.reverse_compute_inline, self.cache_read, self.cache_write] * 2
        stores = [self.set_buffer, self.transform_layout, self.storage_align, self.pad, self.as_matmul]
        return (
            loops
            + marks
            + places
            + merges
            + stores
            + [self.rfactor] * 2
            + [self.share, self.hoist_reduction, self.tempt]
        )

    def wander(self, count):
        goal = min(len(self.trial.steps) + count, MAX_STEPS)
        for _ in range(3 * count):
            if len(self.trial.steps) < goal:
                self.maybe(self.random.choice(self.moves()))

    def maybe(self, move, *arguments):
        try:
            move(*arguments)
        except NoChoice:
            return

    def run(self):
        if self.chance(0.6 if self.trial.oracle.program.is_large else 0.04):
            hints = {name: self.random.choice([3, 100, 100, 5000]) for name in self.trial.oracle.symbols}
            rules = "cn.auto_schedule" if self.chance(0.4) else f"tuner({self.random.randrange(1000)}).candidate"
            self.trial.attempt(f"s = {rules}(s.module, sizes(**{hints}))")
            self.wander(self.random.choice([0, 0, 2]))
        else:
            if self.chance(0.25):
                self.maybe(self.as_matmul)
            is_cpu, is_first = not self.tree.module.target.is_gpu, self.chance(0.4)
            if is_cpu and is_first and self.chance(0.5):
                self.maybe(self.tensorize)
            self.improvise()
            if is_cpu and not is_first and self.chance(0.6):
                self._most_steps += 6
                self.maybe(self.tensorize)

    def improvise(self):
        if self.chance(0.7):
            self.maybe(self.random.choice([self.store_at, self.crowd, self.share, self.hoist_reduction]))
        self.wander(self.random.choice([1, 2, 3, 3, 4, 4, 5, 6, 8, 10, 14, MAX_STEPS]))
        # These two would stand in the way of most steps that came after them.
        hints = [move for move, share in ((self.store_at, 0.5), (self.prefetch, 0.15)) if self.chance(share)]
        for move in hints:
            self.maybe(move)
        self.wander(self.random.choice([0, 0, 1, 2]))


class NoChoice(Exception):
    """The move has nothing to work on."""
