"""`explain`: runs the target's performance checks on a schedule, and collects their findings."""

from __future__ import annotations

import html
from collections.abc import Mapping

from cinnpy.cost.sizes import TYPICAL_SIZE, Estimates
from cinnpy.ir.expr.printer import identifier
from cinnpy.ir.nodes.module import Module
from cinnpy.ir.planning.tensorizing import Match
from cinnpy.ir.support.display import MUTED, badge, code_box, highlighted, span
from cinnpy.views import carried, checks_cpu, checks_gpu
from cinnpy.views.sizes import named_sizes
from cinnpy.views.survey import Finding, Survey, recomputed, repeated_by_inlining

# A check takes the survey and a site, and yields findings.
_CHECKS = {
    "cpu": [
        checks_cpu.strided,
        checks_cpu.unvectorized,
        checks_cpu.guarded,
        checks_cpu.single_threaded,
        recomputed,
        repeated_by_inlining,
    ],
    "cuda": [
        checks_gpu.unbound,
        checks_gpu.synchronous,
        checks_gpu.uncoalesced,
        checks_gpu.bank_conflicts,
        recomputed,
        repeated_by_inlining,
    ],
}
_BESIDE_INSTRUCTIONS = {"cpu": [checks_cpu.single_threaded, recomputed], "cuda": [checks_gpu.unbound]}


class Findings(tuple[Finding, ...]):
    """The findings of `explain`, costliest block first. `assumed` lists the values used for sizes not given.

    `facts` are no faults: they say which loops carry dependences, how carried buffers are stored, and what is
    tensorized.
    """

    assumed = ""
    facts: tuple[str, ...] = ()

    def _notes(self) -> list[str]:
        return ["Nothing stands out."] * (not self) + [f"Sizes were taken as {self.assumed}."] * bool(self.assumed)

    def __repr__(self) -> str:
        return "\n\n".join(filter(None, ["\n".join(self.facts), *map(repr, self), *self._notes()]))

    def _repr_html_(self) -> str:
        items = [f"<div>{html.escape(fact)}</div>" for fact in self.facts]
        items += [
            f'<div style="margin:10px 0">{span(each.kind, badge("#f08c00"))} {span(each.place, "font-weight:600")}'
            f'<div style="margin-top:4px">{html.escape(each.problem)}</div>{code_box(highlighted(each.fix))}</div>'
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


def explain(initial: Module, module: Module, sizes: Mapping[str, object]) -> Findings:
    given = named_sizes(module, sizes, "explain")
    assumed = {var: TYPICAL_SIZE for var in module.signature.scalars if var in module.signature.sizes - given.keys()}
    survey = Survey(initial, module, Estimates(assumed | given))
    sites = sorted(survey.work, key=survey.work.__getitem__, reverse=True)
    matches = {match.site.name: match for match in survey.plan.matches.values()}
    checks = {site: (_BESIDE_INSTRUCTIONS if site.name in matches else _CHECKS)[module.target.kind] for site in sites}
    findings = Findings(x for site in sites for check in checks[site] for x in check(survey, site))
    findings.assumed = ", ".join(f"{var.name} = {size}" for var, size in assumed.items())
    findings.facts = (*carried.facts(survey.plan), *map(_instruction_fact, matches.values()))
    return findings
