"""`explain`: runs the target's performance checks on a schedule, and collects their findings."""

from __future__ import annotations

import html
import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Protocol

from cinnpy.ir.expr import Var
from cinnpy.ir.expr.printer import identifier
from cinnpy.ir.planning.tensorizing import Match
from cinnpy.ir.support.display import MUTED, badge, code_box, highlighted, span
from cinnpy.ir.support.dump import listening
from cinnpy.ir.support.locks import critical_section
from cinnpy.schedule import Schedule
from cinnpy.views import carried, checks_gpu, edits
from cinnpy.views.sizes import estimates_for
from cinnpy.views.survey import Finding, Survey, recomputed, repeated_by_inlining

_GPU_CHECKS = [
    checks_gpu.unbound,
    checks_gpu.synchronous,
    checks_gpu.uncoalesced,
    checks_gpu.bank_conflicts,
    recomputed,
    repeated_by_inlining,
]


class Rules(Protocol):
    """The auto-scheduler, which belongs to a layer beside this one."""

    def automatic(self) -> Schedule | None: ...

    def schedule_block(self, schedule: Schedule, name: str) -> None: ...


class Findings(tuple[Finding, ...]):
    """The findings of `explain`, the most promising first. `assumed` lists the values used for sizes not given.

    `prediction` gives the share of the machine's limit that is reached, and `automatic` how many times as fast the
    automatic schedule would be. Both are for the CPU, where there is work enough to matter.

    `facts` are no faults: they say which loops carry dependences, how carried buffers are stored, and what is
    tensorized.
    """

    assumed = prediction = ""
    automatic: float | None = None
    facts: tuple[str, ...] = ()

    def _notes(self) -> list[str]:
        notes = [
            "Nothing stands out." * (not self),
            self.prediction,
            self.assumed and f"Sizes were taken as {self.assumed}.",
        ]
        return list(filter(None, notes))

    def __repr__(self) -> str:
        return "\n\n".join(filter(None, ["\n".join(self.facts), *map(repr, self), "\n".join(self._notes())]))

    def _repr_html_(self) -> str:
        items = [f"<div>{html.escape(fact)}</div>" for fact in self.facts]
        items += [
            f'<div style="margin:10px 0">{span(each.kind, badge("#f08c00"))} {span(each.place, "font-weight:600")}'
            f'<div style="margin-top:4px">{html.escape(each._summary)}</div>{code_box(highlighted(each.fix))}</div>'
            for each in self
        ]
        return f'{"".join(items)}<div style="{MUTED}">{html.escape(" ".join(self._notes()))}</div>'


def _instruction_fact(match: Match) -> str:
    edges = (
        " Its edges are padded with zeros."
        if match.whole is None
        else " Its edges cannot be padded, and run as plain loops."
    )
    edges *= bool(match.element_guards or match.term_guards)
    return f"{identifier(match.site.name)} runs on the instruction {match.intrinsic.name}.{edges}"


def explain(
    schedule: Schedule, sizes: Mapping[str, object], rules_for: Callable[[Mapping[Var, int]], Rules]
) -> Findings:
    estimates, assumed = estimates_for(schedule.module, sizes, "explain")
    survey, rules = Survey(schedule, estimates), rules_for(dict(estimates.scalars))
    with listening(lambda *_: None):
        if schedule.module.target.is_gpu:
            findings = Findings(_on_gpu(survey, rules))
        elif survey.matters(survey.total):
            with critical_section():  # it needs llvmlite, which CUDA does not
                from cinnpy.views.advice import Adviser

            adviser = Adviser(survey, rules.automatic(), rules.schedule_block)
            findings = Findings(adviser.findings())
            findings.prediction, findings.automatic = adviser.summary(), adviser.gap
        else:
            findings = Findings()
    findings.assumed = ", ".join(f"{var.name} = {size}" for var, size in assumed.items())
    findings.facts = (*carried.facts(survey.plan), *map(_instruction_fact, survey.plan.matches.values()))
    return findings


def _on_gpu(survey: Survey, rules: Rules) -> Iterator[Finding]:
    """Each finding has the first of its fixes that is accepted, or else the rules' schedule."""
    tensorized = {match.site for match in survey.plan.matches.values()}
    for site in sorted(survey.work, key=survey.work.__getitem__, reverse=True):
        for check in _GPU_CHECKS[: 1 if site in tensorized else None]:
            for _, group in itertools.groupby(check(survey, site), lambda x: (x.kind, x.problem)):
                options = list(group)
                if accepted := next((x for x in options if x.fix and edits.applied(survey.schedule, x.fix)), None):
                    yield accepted
                elif (automatic := rules.automatic()) and automatic.trace != survey.schedule.trace:
                    yield replace(options[0], fix=edits.replaced_by(survey.schedule, automatic))
