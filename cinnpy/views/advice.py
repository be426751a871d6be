"""Tries the fixes of a CPU schedule's findings, and keeps those that are predicted to pay."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace

from cinnpy.ir.analysis.tree import Site
from cinnpy.schedule import Schedule
from cinnpy.views import checks_code, checks_cpu, edits
from cinnpy.views.prediction import Prediction
from cinnpy.views.survey import Finding, Survey, finding, recomputed, repeated_by_inlining

BlockRules = Callable[[Schedule, str], None]  # schedules one block's own loops as `auto_schedule` would

_LOOP_CHECKS = [
    recomputed,
    repeated_by_inlining,
    checks_cpu.strided,
    checks_cpu.unvectorized,
    checks_cpu.single_threaded,
]
_BESIDE_INSTRUCTIONS = [recomputed, checks_cpu.single_threaded]
_LEAST_GAIN, _LEAST_GAP = 1.12, 1.2  # of a fix, and of the automatic schedule. A prediction cannot tell less from none
_ENOUGH = 1.4  # with such a gain, a finding's other fixes are not tried
_LEAST_SHARE = 0.08  # of the time, for a block to be looked at
_MAX_FIXES, _MAX_BLOCKS = 5, 4  # each fix costs a compile


class Adviser:
    def __init__(self, survey: Survey, automatic: Schedule | None, block_rules: BlockRules) -> None:
        self._s, self._block_rules, self.predicted = survey.schedule, block_rules, Prediction(survey)
        self._gains = {"": 1.0}
        self._new_schedule = "" if automatic is None else edits.replaced_by(self._s, automatic)
        self._is_automatic = automatic is not None and automatic.trace == self._s.trace
        self.gap = None if automatic is None else 1.0 if self._is_automatic else self._gain(self._new_schedule)

    def findings(self) -> list[Finding]:
        """Small fixes if any pays. Else the rules' loops for a block, or as a last resort the rules' whole schedule."""
        costs, least = self.predicted.costs, _LEAST_SHARE * self.predicted.cycles
        sites = sorted((x for x in costs if costs[x].cycles > least), key=lambda x: -costs[x].cycles)[:_MAX_BLOCKS]
        is_good = self.gap is not None and self.gap < _LEAST_GAP
        found = [] if self._is_automatic else [x for site in sites for x in self._mended(site, is_good)]
        paying = [x for x in found if (x.gain or 0) >= (_ENOUGH if is_good else _LEAST_GAIN)]
        if not (paying or is_good):
            causes = [
                next((x for x in found if x.block == site.name), None) or self._unexplained(site) for site in sites
            ]
            anew = [self._with(x, self._rescheduled(site)) for x, site in zip(causes, sites, strict=True)]
            paying = [x for x in anew if (x.gain or 0) >= _LEAST_GAIN]
            paying = paying or [self._with(x, self._new_schedule) for x in causes[:1] if self.gap]
        return sorted(paying, key=lambda x: -(x.gain or 0))

    def _mended(self, site: Site, is_good: bool) -> Iterator[Finding]:
        """Each of the block's findings, with its best fix. A good schedule is searched for gross faults only."""
        survey = self.predicted.survey
        is_tensorized = any(match.site is site for match in survey.plan.matches.values())
        checked = [check(survey, site) for check in (_BESIDE_INSTRUCTIONS if is_tensorized else _LOOP_CHECKS)]
        checked += [] if is_good else [check(self.predicted, site) for check in checks_code.CHECKS]
        for _, options in itertools.groupby(itertools.chain(*checked), lambda x: (x.kind, x.problem)):
            tried: list[Finding] = []
            for option in options:
                tried.append(self._with(option, option.fix))
                if (tried[-1].gain or 0) >= _ENOUGH or sum(x.gain != 1 for x in tried) == _MAX_FIXES:
                    break
            yield max(tried, key=lambda x: x.gain or 0)

    def _unexplained(self, site: Site) -> Finding:
        share = self.predicted.costs[site].cycles / self.predicted.cycles
        problem = f"It takes {share:.0%} of the time. No one fault stands out, but the rules have faster loops."
        return finding("slower than the rules", site, site.loops[-1], problem)

    def _rescheduled(self, site: Site) -> str:
        tree = self.predicted.survey.tree
        # The loops that it shares with its own copies are its own.
        others = [
            x
            for x in tree.sites_under(site.loops[:1])
            if x is not site and x.name in self.predicted.survey.initial.sites
        ]
        depth = max((sum(a is b for a, b in zip(site.loops, x.loops, strict=False)) for x in others), default=0)
        changes = edits.unshaped(self._s, site.name, depth)
        return edits.edited(self._s, changes, lambda s: self._block_rules(s, site.name))

    def _with(self, found: Finding, fix: str) -> Finding:
        return replace(found, fix=fix, gain=self._gain(fix))

    def _gain(self, fix: str) -> float:
        if fix not in self._gains:
            trial, estimates = edits.applied(self._s, fix), self.predicted.survey.estimates
            self._gains[fix] = self.predicted.cycles / Prediction(Survey(trial, estimates)).cycles if trial else 1.0
        return self._gains[fix]

    def summary(self) -> str:
        limits = self.predicted.limits()
        bound, gap = max(limits, key=limits.__getitem__), self.gap or 1
        share = min(limits[bound] / self.predicted.cycles, 1 / max(gap, 1))
        compared = f"{gap:.1f} times as fast" if gap >= 1.05 else "about as fast" if gap > 0.95 else "slower"
        other = f" The automatic schedule would be {compared}." * (self.gap is not None)
        percent = f"{share:.0%}" if share >= 0.01 else "under 1%"
        return f"It is predicted to reach {percent} of the machine's limit, which {bound} sets.{other}"
