"""Moves for programs that carry state. Each is a sequence of steps that would seldom come about by chance."""

from fuzzing.schedules import NoChoice, Scheduler


class CarriedScheduler(Scheduler):
    def is_carrying(self, site):
        return any(self.tree.is_carried(x.block.buffer) for x in self.tree.sites.values() if x.nest is site.nest)

    def free_loop(self, site, likely=lambda loop: True):
        """Most times, not one that is known to carry a dependence."""
        carrying = {x for axis in site.block.recurrent_axes[:1] for x in site.block.bind(axis.var).free}
        if self.tree.own_depth(site) and self.is_carrying(site):
            carrying.add(site.loops[0].var)
        return super().free_loop(site, lambda loop: likely(loop) and (loop.var not in carrying or self.chance(0.2)))

    def spread(self, loop):
        """Makes the iterations of a loop run together."""
        if self.chance(0.3):
            outer, inner = self.parts(loop, [-1, self.factor()])
            self.do("parallel", outer)
            self.do("vectorize", inner)
        else:
            self.do(*self.random.choice([("parallel", loop), ("vectorize", loop, self.factor())]))

    def _skewed(self, outer, inner, factor):
        name, depth = self._place(inner)
        if not self.do("skew", outer, inner, factor):
            raise NoChoice
        return self.tree.sites[name].loops[depth]

    def skew(self):
        loops = self.site(lambda site: len(site.loops) > 1).loops
        if len(loops) > 1:
            outer, inner = sorted(self.random.sample(range(len(loops)), 2))
            slanted = self._skewed(loops[outer], loops[inner], self.random.choice([1, 1, 2, 3, -1, -2]))
            if self.chance(0.6) and self.do("reorder", [slanted, loops[outer]]):
                self.spread(self.random.choice([slanted, loops[outer]]))

    def _perfect_cycle(self):
        """Two or more perfectly nested loops of a cycle, whose other blocks are first inlined if they can be."""
        site = self.site(lambda site: self.tree.is_carried(site.block.buffer) and len(site.loops) > 1)
        for other in [x for x in self.tree.all_sites() if x.nest is site.nest]:
            if other.block.is_elementwise and not self.tree.is_carried(other.block.buffer) and self._movable(other):
                self.do("compute_inline", other)
        if site.name not in self.tree.sites:
            raise NoChoice
        loops = self.tree.sites[site.name].loops
        first = self.pick(range(len(loops) - 1), lambda k: len(loops[k].body) == 1 and (not k or self.chance(0.5)))
        return list(loops[first : first + (3 if len(loops[first + 1].body) == 1 and self.chance(0.6) else 2)])

    def wavefront(self):
        outer, inner, *_ = self._perfect_cycle()
        if self.do("reorder", [self._skewed(outer, inner, self.random.choice([1, 1, 2, 3, 3])), outer]):
            self.spread(outer)

    def skewed_tiles(self):
        """Time tiling, perhaps with a wavefront of the tiles."""
        time, *others = self._perfect_cycle()
        factor = self.random.choice([1, 1, 2, 2, 2, 3])
        tiles = [self.parts(self._skewed(time, loop, factor), [-1, self.factor()]) for loop in others]
        steps = self.parts(time, [-1, self.random.choice([2, 3, 4])]) if self.chance(0.6) else [time]
        outer, inner = zip(*tiles, strict=True)
        if not self.do("reorder", [*steps[:-1], *outer, steps[-1], *inner]):
            return
        if steps[1:] and self.chance(0.5):
            if self.do("reorder", [self._skewed(steps[0], outer[0], 1), steps[0]]):
                self.spread(steps[0])
        elif self.chance(0.6):
            self.spread(inner[-1])

    def interchange(self):
        """Takes tiles of an independent axis outside the loop that carries a dependence."""
        carrying, free, *_ = self._perfect_cycle()
        outer, inner = self.parts(free, [-1, self.factor()])
        if self.do("reorder", [outer, carrying]):
            self.spread(self.random.choice([outer, outer, inner]))

    def factor_scan(self):
        site = self.site(lambda site: site.block.stores_each_step)
        factors = self.random.choice([[-1, self.factor()]] * 3 + [[self.random.choice([2, 3, 4]), -1]])
        chunks, _ = self.parts(self.pick(site.loops_feeding("ordered")), factors)
        if self.do("rfactor", chunks) and self.chance(0.6):
            self.spread(chunks)

    def tile_triangle(self):
        site = self.site(self._triangles)
        tiles = [self.parts(loop, [-1, self.factor()]) for loop in self.pick(self._triangles(site))]
        (i_outer, i_inner), (r_outer, r_inner) = tiles
        orders = [[i_outer, r_outer, i_inner, r_inner], [i_outer, r_outer, r_inner, i_inner], [r_outer, i_outer]]
        if self.do("reorder", self.random.choice(orders)) and self.chance(0.6):
            self.spread(self.random.choice([i_outer, i_inner]))

    def _triangles(self, site):
        spatial, reducing = site.loops_feeding("spatial"), site.loops_feeding("reduce")
        return [(i, r) for r in reducing for i in spatial if i.var in r.stop.free and not r.stop.has_load]

    def _tile_of(self, site):
        loop = self.pick(site.loops, lambda loop: loop is site.loops[0] or self.chance(0.4))
        return self.parts(loop, [-1, self.factor()])[0] if self.chance(0.5) else loop

    def place_scatter(self):
        site = self.site(self._is_read_scatter)
        reader = self.pick([x for x in self.tree.consumers(site) if x is not site])
        if self.do("compute_at", site, loop := self._tile_of(reader)) and self.chance(0.5):
            self.spread(loop)

    def _is_read_scatter(self, site):
        return site.block.updates_in_place and any(x is not site for x in self.tree.consumers(site))

    def lag(self):
        site = self.site(self._feeds_stencil)
        self.do("reverse_compute_at", self.pick(self.tree.consumers(site)), self._tile_of(site))

    def _feeds_stencil(self, site):
        return site.loops and self._movable(site) and self._overlaps(site)

    def aimed_moves(self):
        """Those that the program has something for."""
        sites = self.tree.all_sites()
        has_cycle = any(self.tree.is_carried(x.block.buffer) and len(x.loops) > 1 for x in sites)
        moves = [self.wavefront, self.wavefront, self.skewed_tiles, self.skewed_tiles, self.interchange] * has_cycle
        moves += [self.factor_scan] * 3 * any(x.block.stores_each_step for x in sites)
        moves += [self.rfactor] * any(x.block.is_reduction and not x.block.reducer.commutes for x in sites)
        moves += [self.place_scatter] * 3 * any(map(self._is_read_scatter, sites))
        return (
            moves
            + [self.tile_triangle] * any(map(self._triangles, sites))
            + [self.lag] * any(map(self._feeds_stencil, sites))
        )

    def moves(self):
        return [*super().moves(), self.skew, *dict.fromkeys(self.aimed_moves())]

    def improvise(self):
        if (aimed := self.aimed_moves()) and self.chance(0.55):
            self.maybe(self.random.choice(aimed))
        super().improvise()
