"""Random schedules for the GPU."""

from cinnpy.ir.expr.index import as_int
from cinnpy.ir.nodes.stmt import BLOCK_AXES, THREAD_AXES
from cinnpy.ir.planning.storage import StoragePlan
from fuzzing.carried_schedules import CarriedScheduler
from fuzzing.schedules import MAX_STEPS


class GpuScheduler(CarriedScheduler):
    """Tiles each kernel, stages its operands, and binds before or after that."""

    _most_steps = 4 * MAX_STEPS  # as every kernel needs several to be finished

    def __init__(self, trial, rng):
        super().__init__(trial, rng)
        self._pending, self._binds_late = [], False

    def improvise(self):
        self.memories = ["global"]
        if (aimed := self.aimed_moves()) and self.chance(0.6):
            self.maybe(self.random.choice(aimed))
        self.wander(self.random.choice([0, 0, 1, 2, 3]))
        self.memories = ["global", "local", "local", "shared", "warp"]
        if self.chance(0.7):
            self.maybe(self.by_warps)
        for name in reversed(list(self.tree.sites)):
            if name in self.tree.sites and self.is_carrying(self.tree.sites[name]):
                self.maybe(self.step_kernel, self.tree.sites[name])
            elif name in self.tree.sites and self.tree.own_depth(self.tree.sites[name]) == 0:
                self.maybe(self.kernel, self.tree.sites[name])
        for loop, axis in self._pending:
            self.maybe(self.do, "bind", loop, axis)
        self.wander(self.random.choice([0, 0, 1, 2]))
        for site in reversed(self.tree.all_sites()):
            self.maybe(self.bind_somehow, site.name)

    def moves(self):
        return [move for move in super().moves() if move != self.parallel] + [
            self.bind_anything,
            self.double_buffer,
            self.prefetch,
        ]

    def bind(self, loop, axis):
        if self._binds_late:
            self._pending.append((loop, axis))
        else:
            self.do("bind", loop, axis)

    def spread(self, loop):
        if self.chance(0.3):
            self.do("bind", loop, self.random.choice(["blockIdx.x", "threadIdx.x", "threadIdx.x"]))
        else:
            for part, axis in zip(self.parts(loop, [-1, self.factor()]), ("blockIdx.x", "threadIdx.x"), strict=True):
                self.do("bind", part, axis)

    def step_kernel(self, site):
        """Binds a loop of a block on a cycle. The loops outside it run on the host, or in each thread."""
        if all(loop.kind == "serial" for loop in site.loops) and self.chance(0.85):
            self.spread(self.free_loop(site))

    def bind_anything(self):
        self.do("bind", self.pick(self.site().loops), self.pick(BLOCK_AXES + THREAD_AXES))

    def double_buffer(self, site=None):
        site = site or self.site(lambda site: self.tree.module.storage_of(site.block.buffer).memory == "shared")
        if self.chance(0.3):
            self.do("double_buffer", site)
        else:
            self.do("pipeline", site, self.random.randint(2, 4))

    def by_warps(self):
        """Gives a block that fits to a warp's instruction, with operands that may go through shared tiles."""
        name, depth = self.tensorize(), self.random.choice([1, 2])
        outer = [x for x in self.tree.sites[name].loops[:-3] if x in self.tree.sites[name].loops_feeding("spatial")]
        for loop, axis in zip(outer[:depth], ("blockIdx.x", self.pick(THREAD_AXES[1:])), strict=False):
            self.do("bind", loop, axis)
        for _ in range(self.random.choice([0, 1, 2])):
            copy = self.made_by("cache_read", name, self._read(self.tree.sites[name]), "shared")
            if self.do("compute_at", copy, self.pick(self.tree.sites[name].loops[:-3])):
                self.share_out(copy.name, THREAD_AXES[:1])

    def bind_somehow(self, name):
        site = self.tree.sites[name]
        if all(loop.kind not in BLOCK_AXES + THREAD_AXES for loop in site.loops):
            if self.is_carrying(site) and (self.chance(0.5) or not site.loops[1:]):
                return  # one thread may run a cycle
            if self.tree.own_depth(site) == 0 and self.tree.module.storage_of(site.block.buffer).memory == "shared":
                return
            self.do("bind", self.free_loop(site), "blockIdx.x" if site.loops_feeding("spatial") else "threadIdx.x")

    def kernel(self, site):
        name, rng = site.name, self.random
        self._binds_late = self.chance(0.3)
        if self.tree.consumers(site) and self.chance(0.6):
            self.maybe(self.compute_at, site)
            if self.tree.own_depth(self.tree.sites[name]):
                return self.share_out(name) if self.chance(0.6) else None
        spatial, reducing = site.loops_feeding("spatial"), site.loops_feeding("reduce")
        if len(spatial) > 1 and self.chance(0.3) and self.do("fuse", spatial[:2]):
            spatial = self.tree.sites[name].loops_feeding("spatial")
        tiles = [self.parts(x, [-1, self.factor(), *[rng.choice([2, 4])] * self.chance(0.4)]) for x in spatial[:2]]
        steps = self.parts(reducing[0], [-1, self.factor()]) if reducing and self.chance(0.7) else reducing[:1]
        order = [x[0] for x in tiles] + [x[1] for x in tiles] + steps + [x[2] for x in tiles if x[2:]]
        if len(order) > 1:
            self.do("reorder", order)
        grid, threads = rng.sample(BLOCK_AXES, 2), rng.sample(THREAD_AXES, 3)
        for tile, block_axis, thread_axis in zip(tiles, grid, threads, strict=False):
            self.bind(tile[0], block_axis)
            self.bind(tile[1], thread_axis)
        if steps and (not tiles or self.chance(0.35)):
            self.bind(steps[-1], threads[2])
        elif tiles and self._movable(site) and self.chance(0.3):
            self.do("reverse_compute_at", self.made_by("cache_write", name, "local"), tiles[-1][1])
        for _ in range(rng.choice([0, 1, 1, 2])):
            memory = rng.choice(["shared", "shared", "local"])
            copy = self.made_by("cache_read", name, self._read(self.tree.sites[name]), memory)
            if self.do("compute_at", copy, self.pick(steps[:1] * 3 + order)) and memory == "shared":
                self.share_out(copy.name, threads[: len(tiles)])
        return None

    def share_out(self, name, axes=None):
        """Makes the threads compute a shared tile together."""
        site = self.tree.sites[name]
        if axes is None:
            self.do("set_buffer", name, "shared")
            axes = [self.pick(THREAD_AXES)]
        site = self.tree.sites[name]
        own = [x for x in site.loops[self.tree.own_depth(site) :] if x in site.loops_feeding("spatial")]
        if len(own) > 1 and self.chance(0.5) and self.do("fuse", own):
            own = [self.tree.sites[name].loops[self.tree.own_depth(site)]]
        for loop, axis in zip(reversed(own), axes, strict=False):
            parts = self.parts(loop, [-1, self.factor(), *[self.random.choice([2, 4])] * self.chance(0.25)])
            self.bind(parts[1], axis)
            if parts[2:]:
                self.do("vectorize", parts[2])
        if self.chance(0.5):
            self.double_buffer(site)
        placed = StoragePlan(self.tree.module).placements.get(site.block.buffer)
        shape = placed.buffer.shape if placed else ()
        row = (as_int(shape[-1]) or 0 if shape else 0) * site.block.buffer.dtype.itemsize
        if (row >= 32 and row.bit_count() == 1) or self.chance(0.03):
            self.do("swizzle", site)
