"""Where a kernel's time goes, and how near each stage comes to the machine's limits."""

from __future__ import annotations

import html
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from cinnpy.backends.kernel import Timing
from cinnpy.backends.runtime.thread_count import get_num_threads
from cinnpy.cost import limits
from cinnpy.cost.points import flops_per_point, is_function
from cinnpy.cost.sizes import Estimates
from cinnpy.ir.analysis.tree import Site
from cinnpy.ir.expr import Buffer, Op
from cinnpy.ir.expr.dtypes import FLOAT64
from cinnpy.ir.expr.printer import identifier
from cinnpy.ir.expr.walk import loads, postorder
from cinnpy.ir.nodes.module import Module
from cinnpy.ir.planning.storage import StoragePlan
from cinnpy.ir.support.display import MUTED
from cinnpy.views.figures import INK, Picture

_HEADINGS = ("stage", "time", "share", "GFLOP/s", "of peak", "GB/s", "of limit")
_MIN_SAMPLES = 10  # with fewer samples, a stage's rates are too noisy to show


@dataclass(frozen=True)
class StageTiming:
    """`flops` counts the operations in the definition. `bytes` counts each element accessed once, ignoring tiles."""

    name: str
    seconds: float
    flops: float
    bytes: float


@dataclass(frozen=True, repr=False)
class Profile:
    """The time of a call in `seconds`, and its `stages`. `peak_flops` and `bandwidth` are measured rates per second.

    On the CPU, the stages' shares come from `samples` samples of an instrumented copy of the kernel, which took
    `overhead` times as long as the original. Both are None if no sampling was needed.
    """

    total: StageTiming
    stages: list[StageTiming]
    peak_flops: float
    bandwidth: float
    samples: int | None
    overhead: float | None
    _functions: Sequence[str] = ()

    @property
    def seconds(self) -> float:
        return self.total.seconds

    def roofline(self) -> Picture:
        """The roofline plot: each stage's FLOP/s against its flops per byte, under the bandwidth and peak limits."""
        lines = [f"The roof rises at {self.bandwidth / 1e9:.1f} GB/s to {self.peak_flops / 1e9:.1f} GFLOP/s."]
        for stage in self._plotted():
            intensity, rate = stage.flops / stage.bytes, stage.flops / stage.seconds
            roof = min(self.peak_flops, intensity * self.bandwidth)
            bound = "arithmetic" if roof == self.peak_flops else "memory"
            lines.append(f"{stage.name}: {intensity:.3g} flops per byte, at {rate / roof:.0%} of the {bound} limit")
        return Picture(self._draw, "\n".join(lines + self._caveats()))

    def _has_rates(self, stage: StageTiming) -> bool:
        is_sampled = self.samples is not None and stage is not self.total
        return stage.seconds > (self.seconds * _MIN_SAMPLES / max(self.samples or 0, 1) if is_sampled else 0)

    def _listed(self) -> list[StageTiming]:
        return self.stages if len(self.stages) == 1 else [*self.stages, self.total]

    def _plotted(self) -> list[StageTiming]:
        return [stage for stage in self._listed() if stage.flops and stage.bytes and self._has_rates(stage)]

    def _draw(self, figure: Any) -> None:
        from matplotlib.ticker import LogLocator

        figure.set_size_inches(7.5, 4)
        axes, stages, ridge = figure.add_subplot(), self._plotted(), self.peak_flops / self.bandwidth
        intensities = [stage.flops / stage.bytes for stage in stages]
        xs = [min([ridge / 8, *intensities]) / 2, ridge, max([ridge * 8, *intensities]) * 2]
        label = f"{self.bandwidth / 1e9:.0f} GB/s, {self.peak_flops / 1e9:.0f} GFLOP/s"
        axes.loglog(xs, [min(self.peak_flops, x * self.bandwidth) / 1e9 for x in xs], color=INK, lw=2, label=label)
        for stage, intensity in zip(stages, intensities, strict=True):
            marker = "*" if stage is self.total else "o"
            axes.plot(intensity, stage.flops / stage.seconds / 1e9, marker, ms=10, label=f" {stage.name}")
        axes.set(xlabel="flops per byte", ylabel="GFLOP/s", xlim=(xs[0], xs[-1]))
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5), numticks=20))
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter("{x:g}")
            axis.set_minor_formatter("")
        figure.supxlabel("".join(self._caveats()), fontsize=8)
        axes.grid(color=INK, alpha=0.25)
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1))

    def _rows(self) -> list[list[str]]:
        rows = []
        for stage in self._listed():
            row = [stage.name, _duration(stage.seconds), f"{stage.seconds / (self.seconds or 1):.0%}"]
            for amount, limit in ((stage.flops, self.peak_flops), (stage.bytes, self.bandwidth)):
                rate = amount / stage.seconds if self._has_rates(stage) else 0
                row += [f"{rate / 1e9:.{1 if rate >= 1e9 else 3}f}", f"{rate / limit:.0%}"] if rate else ["-", "-"]
            rows.append(row)
        return rows

    def _caveats(self) -> list[str]:
        caveat = f"Functions ({', '.join(self._functions)}) count as one flop but take tens, so GFLOP/s reads low."
        return [caveat] if self._functions else []

    def _notes(self) -> list[str]:
        notes = [f"Measured limits: {self.peak_flops / 1e9:.1f} GFLOP/s, and {self.bandwidth / 1e9:.1f} GB/s."]
        notes += self._caveats()
        if self.samples is not None:
            error = 1 / math.sqrt(max(self.samples, 1))
            notes.append(
                f"Shares are from {self.samples} samples (give or take {error:.0%}) of a marked copy, "
                f"which took {self.overhead:.2f} times as long."
            )
        return notes

    def __repr__(self) -> str:
        rows = [_HEADINGS, *self._rows()]
        first, *widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join([name.ljust(first), *map(str.rjust, cells, widths)]) for name, *cells in rows]
        return "\n".join([*lines, *self._notes()])

    def _repr_html_(self) -> str:
        def row(cells: Sequence[str], tag: str, share: float = 0) -> str:
            bar = f"background:linear-gradient(90deg,#4c8bf566 {share:.0%},#0000 0)"
            styles = ["text-align:left", "text-align:right", f"text-align:right;min-width:90px;{bar}"]
            styles += ["text-align:right"] * (len(cells) - len(styles))
            return "<tr>{}</tr>".format(
                "".join(
                    f'<{tag} style="padding:3px 10px;{style}">{html.escape(cell)}</{tag}>'
                    for cell, style in zip(cells, styles, strict=True)
                )
            )

        shares = [stage.seconds / (self.seconds or 1) for stage in self._listed()]
        rows = [row(cells, "td", share) for cells, share in zip(self._rows(), shares, strict=True)]
        notes = html.escape(" ".join(self._notes()))
        table = f'<table style="color:inherit;font:inherit">{row(_HEADINGS, "th")}{"".join(rows)}</table>'
        return f'{table}<div style="{MUTED};font-size:12px">{notes}</div>'


def profile_of(module: Module, timing: Timing) -> Profile:
    plan, estimates, on_gpu = StoragePlan(module), Estimates(timing.scalars), module.target.is_gpu
    sites = plan.tree.all_sites()

    def stage(name: str, seconds: float, members: Sequence[Site]) -> StageTiming:
        flops = sum(flops_per_point(site.block) * estimates.points(site.block) for site in members)
        return StageTiming(name, seconds, flops, _traffic(plan, estimates, members))

    stages = [
        stage(" + ".join(map(identifier, names)), seconds, [plan.tree.sites[name] for name in names])
        for names, seconds in _merge_overlapping(timing.stages, [site.name for site in sites])
    ]
    total = stage("all stages", timing.seconds, sites)
    is_wide = any(site.block.buffer.dtype is FLOAT64 and flops_per_point(site.block) for site in sites)
    dtype = "float64" if is_wide else "float32"
    peak = limits.gpu_peak_flops(dtype) if on_gpu else limits.peak_flops(get_num_threads(), dtype)
    nodes = postorder(value for site in sites if site.block.call is None for value in site.block.values)
    functions = sorted({node.name for node in nodes if isinstance(node, Op) and is_function(node)})
    bandwidth = limits.bandwidth(total.bytes, on_gpu)
    return Profile(total, stages, peak, bandwidth, timing.samples, timing.overhead, functions)


def _merge_overlapping(times: dict[tuple[str, ...], float], order: list[str]) -> list[tuple[list[str], float]]:
    """Merges the stages that share a block, so that no block's work is counted twice."""
    groups: list[tuple[set[str], float]] = []
    for names, seconds in times.items():
        overlapping = [group for group in groups if not group[0].isdisjoint(names)]
        groups = [group for group in groups if group not in overlapping]
        groups.append((set(names).union(*[x for x, _ in overlapping]), seconds + sum(x for _, x in overlapping)))
    ordered = [([name for name in order if name in names], seconds) for names, seconds in groups]
    return sorted(ordered, key=lambda group: order.index(group[0][0]))


def _traffic(plan: StoragePlan, estimates: Estimates, sites: Sequence[Site]) -> float:
    """Estimated memory traffic in bytes. An element counts once per loop nest or GPU kernel that accesses it.

    Buffers that hold only a tile are assumed to stay in cache, and a folded buffer counts at its stored size.
    """
    touched: dict[tuple[int, Buffer], float] = {}
    for site in sites:
        block, points = site.block, estimates.points(site.block)
        accessed = [x.buffer for x in loads(block.formula.exprs)] if block.call is None else []
        for buffer in (*block.buffers, *block.reads):
            if plan.memory(buffer) == "global" and not plan.scope(buffer):
                placement = plan.placements.get(buffer)
                stored = placement.buffer if placement and placement.ring else buffer
                upper_bound = points * max(accessed.count(buffer), 1) if block.call is None else math.inf
                key, size = (plan.step(site), buffer), estimates.elements(stored)
                touched[key] = min(touched.get(key, 0) + upper_bound, size)
    return sum(count * buffer.dtype.itemsize for (_, buffer), count in touched.items())


def _duration(seconds: float) -> str:
    unit, scale = next((x for x in (("s", 1), ("ms", 1e3), ("us", 1e6)) if seconds * x[1] >= 0.9995), ("ns", 1e9))
    return f"{seconds * scale:.{0 if seconds * scale >= 99.95 else 1 if seconds * scale >= 9.995 else 2}f} {unit}"
