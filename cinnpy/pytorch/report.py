"""The report on a compiled model: its kernels, and its fallbacks to eager PyTorch."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

from cinnpy.schedule import Schedule


@dataclass
class Group:
    """Operators that were fused into one kernel. `uses` counts the places in the model that call it."""

    name: str
    operators: list[str]
    inputs: list[str]
    schedule: Schedule = field(repr=False)
    uses: int = 0


@dataclass(frozen=True)
class Fallback:
    """An operator that runs in eager PyTorch, or the option "freeze" where it was not applied."""

    operator: str
    reason: str


@dataclass(eq=False, repr=False)
class Report:
    """Pass one as `options={"report": report}`, and it is filled as the model's graphs are compiled.

    `reruns` counts, by the name of the group, the calls that met a bad index and were run again in eager.
    """

    groups: list[Group] = field(default_factory=list, init=False)
    fallbacks: list[Fallback] = field(default_factory=list, init=False)
    reruns: Counter[str] = field(default_factory=Counter, init=False)

    def __repr__(self) -> str:
        calls = sum(group.uses for group in self.groups)
        lines = [f"{len(self.groups)} kernels, called from {calls} places; {len(self.fallbacks)} fallbacks"]
        for group in self.groups:
            lines += [
                f"\n{group.name}, used {'once' if group.uses == 1 else f'{group.uses} times'}",
                f"  operators: {', '.join(group.operators)}",
                f"  inputs:    {', '.join(group.inputs) or 'none'}",
                f"  schedule:  {len(group.schedule.trace)} steps",
            ]
        for fallback, count in Counter(self.fallbacks).items():
            lines.append(
                f"\nIn eager PyTorch: {fallback.operator}{f' ({count} times)' * (count > 1)}: {fallback.reason}"
            )
        for name, count in self.reruns.items():
            lines.append(f"\nRun again in eager PyTorch: {name}{f' ({count} times)' * (count > 1)}: a bad index")
        return "\n".join(lines)
