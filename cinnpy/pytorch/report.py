"""The report on a compiled model: its kernels, and its fallbacks to eager PyTorch."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from cinnpy.ir.support.caching import cached_property
from cinnpy.schedule import Schedule


@dataclass
class Group:
    """Operators that were fused into one kernel. `uses` counts the places in the model that call it."""

    name: str
    operators: list[str]
    inputs: list[str]
    _make_schedule: Callable[[], Schedule] = field(repr=False)
    uses: int = 0

    @cached_property
    def schedule(self) -> Schedule:
        return self._make_schedule()


@dataclass(frozen=True)
class Fallback:
    """An operator that runs in eager PyTorch, or the option "freeze" or "quantize" where it was not applied."""

    operator: str
    reason: str


@dataclass(eq=False, repr=False)
class Report:
    """Pass one as `options={"report": report}`, and it is filled as the model's graphs are compiled.

    `reruns` counts, by the name of the group, the calls that met a bad index and were run again in eager.
    `sequences` lists how many kernels each native call runs, and `slow_calls` counts the calls of those that went
    kernel by kernel instead, because a tensor had to be copied first. `folds` counts the computations of frozen values.
    """

    groups: list[Group] = field(default_factory=list, init=False)
    fallbacks: list[Fallback] = field(default_factory=list, init=False)
    reruns: Counter[str] = field(default_factory=Counter, init=False)
    sequences: list[int] = field(default_factory=list, init=False)
    slow_calls: int = field(default=0, init=False)
    folds: int = field(default=0, init=False)

    def __repr__(self) -> str:
        calls = sum(group.uses for group in self.groups)
        lines = [f"{len(self.groups)} kernels, called from {calls} places; {len(self.fallbacks)} fallbacks"]
        lines += [f"Native calls: {len(self.sequences)}"] * bool(self.sequences)
        lines += [f"Calls that went kernel by kernel, to copy a tensor: {self.slow_calls}"] * bool(self.slow_calls)
        lines += [f"Frozen values computed: {self.folds}"] * bool(self.folds)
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
