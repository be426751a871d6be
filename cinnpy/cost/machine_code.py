"""The cycles of compiled loops, read off their assembly, if all their data is in the first cache."""

from __future__ import annotations

import math
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from cinnpy.backends.llvm.assembly import BasicBlock, Instruction
from cinnpy.cost.sizes import Estimates
from cinnpy.ir.expr import Var
from cinnpy.ir.nodes.intrinsic import Intrinsic
from cinnpy.ir.nodes.program import Program
from cinnpy.ir.nodes.stmt import Body, For, If, Stmt

# For x86 and AArch64: the names of each kind of instruction, and its latency. The first that matches counts.
_KINDS = {
    "call": (r"callq?|blr?", 30),
    "branch": (r"j(?!mp)\w+|b\.\w+|[ct]bn?z", 0),
    "division": (r"i?div[lq]|[su]div", 14),
    "float division": (r"[vf]?(div|sqrt)\w*", 12),
    "multiply-add": (r"vfn?m(add|sub)\w+|vp?dp\w+|fml[as]|fn?m(add|sub)|\w+(dot|mmla)", 4),
    "tile product": (r"tdp\w+", 16),
    "tile move": (r"tile(load|store)d\w*", 8),
    "lane move": (r"v?(insertps|extractps|pinsr\w|pextr\w|movh[pl]\w+)|ins|[su]mov|vp?(gather|scatter)\w+", 3),
    "shuffle": (r"v?p?(shuf|perm|unpck|alignr|insert|extract|pack|mov[sz]x)\w*|(zip|uzp|trn)\d|tbl|ext", 2),
    "move": (r"v?mov\w*|vp?(broadcast|maskmov)\w+|ld\w+|st\w+|fmov|prefetch\w+", 0),
    "float": (r"v?(add|sub|mul|min|max|cvt|rnd|round)\w*[ps][sdh]\w*|vcvt\w+|f\w+", 3),
    "vector": (r"v\w+|p(?!op|ush)\w+", 1),
    "scalar": (r".*", 1),
}
_ISSUED, _LOADS, _STORES, _FLOATS, _VECTORS, _SHUFFLES, _BRANCHES = 5, 2, 1, 2, 3.5, 1.5, 1.5  # in each cycle
_DIVISION, _RELOAD, _ENTRY = 6, 6, 3  # cycles: between divisions, through the stack, and to leave a loop
_REORDER_WINDOW = 160  # instructions: a shorter chain of updates overlaps with the next
_SAMPLES = 32
_REGISTER = re.compile(r"%[xyz](mm\d+)|%[re]?([a-d]x|[sd]i|bp|k\d)\b|%(r\d+)|\b[vqdsh](\d+)\b|\b[xw](\d+)\b")


@dataclass(eq=False)
class CompiledLoop:
    """A loop of the assembly without the loops inside it, or with no `label` the code outside every loop."""

    label: str | None
    blocks: list[BasicBlock] = field(default_factory=list)
    source: For | None = None
    iterations: float = 1  # in a whole call
    entries: float = 1
    is_innermost: bool = True
    counts: dict[str, float] = field(default_factory=lambda: defaultdict(float))  # of each kind, in one iteration
    hot: list[Instruction] = field(default_factory=list)  # the instructions that most iterations run
    latency: float = 0  # of the longest chain that runs from one iteration to the next
    path: float = 0  # the latency of the longest chain within an iteration

    @property
    def throughput(self) -> float:
        """The cycles of an iteration if it need not wait for the one before. Only a window's worth of them overlap."""
        n = self.counts
        shuffles = n["shuffle"] + n["lane move"]
        vectors = n["multiply-add"] + n["float"] + n["vector"] + shuffles
        ports = n["load"] / _LOADS, n["store"] / _STORES, n["multiply-add"] / _FLOATS, n["float"] / (1.5 * _FLOATS)
        others = [vectors / _VECTORS, shuffles / _SHUFFLES, n["branch"] / _BRANCHES, n["all"] / _ISSUED]
        others += [n[kind] * _KINDS[kind][1] for kind in ("tile product", "tile move")]  # these are not pipelined
        others.append(self.path * min(n["all"] / _REORDER_WINDOW, 1))
        return max(*ports, *others, (n["division"] + n["float division"]) * _DIVISION) + n["call"] * _KINDS["call"][1]

    @property
    def waiting(self) -> float:
        return self.latency * min(self.iterations / self.entries * self.counts["all"] / _REORDER_WINDOW, 1)

    @property
    def cycles(self) -> float:
        return self.iterations * max(self.throughput, self.waiting) + self.entries * _ENTRY


def compiled_loops(program: Program, blocks: Sequence[BasicBlock], estimates: Estimates) -> list[CompiledLoop]:
    runs = _runs(program, estimates)
    loops: dict[str | None, CompiledLoop] = {None: CompiledLoop(None)}
    for block in blocks:
        loops.setdefault(block.loop, CompiledLoop(block.loop)).blocks.append(block)
    outer = {block.label: loops[block.outer] for block in blocks if block.label == block.loop}
    for label in outer:
        own = [x for block in loops[label].blocks for x in block.instructions]
        steps = [(kind_of(x.name) == "branch", x.source) for x in own if isinstance(x.source, For)]
        loops[label].source = max(steps, key=lambda each: each[0], default=(False, None))[1]
        outer[label].is_innermost = False
    versions = Counter(loop.source for loop in loops.values())  # LLVM may make several of a loop, of which one runs

    def iterations(loop: CompiledLoop) -> float:
        if loop.source is not None:
            return runs[loop.source] / versions[loop.source]
        return iterations(outer[loop.label]) if loop.label else 1

    for loop in loops.values():
        loop.iterations = iterations(loop)
        loop.entries = max(min(iterations(outer[loop.label]), loop.iterations), 1e-9) if loop.label else 1
        _count(loop, runs)
    return list(loops.values())


def cycles_per_point(intrinsic: Intrinsic) -> float:
    return (_KINDS["tile product"][1] if intrinsic.is_on_tiles else 1 / _FLOATS) / math.prod(intrinsic.extents)


@cache
def kind_of(name: str) -> str:
    return next(kind for kind, (pattern, _) in _KINDS.items() if re.fullmatch(pattern, name))


def _count(loop: CompiledLoop, runs: Mapping[Stmt, float]) -> None:
    for block in loop.blocks:
        known = [runs[x.source] if x.source else 0 for x in block.instructions if x.source or x.is_unlikely]
        share = min(sorted(known)[len(known) // 2] / loop.iterations, 1) if known and loop.iterations else 1
        loop.hot += block.instructions * (share > 0.5)
        for each in block.instructions:
            places = [k for k, x in enumerate(each.operands, 1 - len(each.operands)) if "(" in x or "[" in x]
            is_store = each.name.startswith("st") or (places == [0] and not each.name.startswith(("cmp", "prefetch")))
            moves = ["store" if is_store else "load"] * (bool(places) and not each.name.startswith("lea"))
            for kind in ("all", kind_of(each.name), *moves, *["spill"] * each.is_spill):
                loop.counts[kind] += share
    loop.path, loop.latency = _latencies(loop.hot) if loop.is_innermost else (0, 0)


def _latencies(body: Sequence[Instruction]) -> tuple[float, float]:
    """Runs the body a few times with unlimited ports: when its first results are ready, and how much later the next."""
    ready, ends = defaultdict[object, float](float), []
    for _ in range(3):
        for each in body:
            kind, (*sources, result) = kind_of(each.name), each.operands or ("",)
            is_update = kind == "multiply-add" or (len(sources) < 2 and kind not in ("move", "shuffle", "branch"))
            read = [x for operand in (*sources, *[result] * is_update) for x in _places(operand)]
            is_zeroed = "xor" in each.name and len(set(each.operands)) == 1
            delay = _KINDS[kind][1] + _RELOAD * (each.is_spill and "(" not in result)
            if not each.name.startswith(("cmp", "test", "st", "vucomi")) and ("(" not in result or each.is_spill):
                for place in _places(result)[:1]:
                    ready[place] = 0 if is_zeroed else max((ready[x] for x in read), default=0) + delay
        ends.append(max(ready.values(), default=0))
    return ends[0], ends[-1] - ends[-2]


def _places(operand: str) -> list[object]:
    return [operand] if operand.endswith("(%rsp)") else _REGISTER.findall(operand)


def _runs(program: Program, estimates: Estimates) -> dict[Stmt, float]:
    """How often each statement runs in a call, and each loop's body, from a few evenly spread descents."""
    runs = defaultdict[Stmt, float](float)

    def visit(body: Body, point: dict[Var, Any], weight: float, sample: int, depth: int) -> None:
        for stmt in body:
            inner, times = stmt.bodies, 1
            if isinstance(stmt, For):
                extent = estimates.extent(stmt.extent, point)
                times = min(extent, 1) if stmt.kind == "vectorize" else extent
                fraction = (sample * (4 * depth + 1) % _SAMPLES + 0.5) / _SAMPLES * (stmt.kind != "vectorize")
                point[stmt.var] = estimates.value(stmt.start, point) + int(fraction * extent)
            elif isinstance(stmt, If):
                inner = (
                    stmt.then if stmt.condition.has_load or estimates.value(stmt.condition, point) else stmt.otherwise,
                )
            runs[stmt] += weight * times
            for each in inner if times else ():
                visit(each, point, weight * times, sample, depth + isinstance(stmt, For))

    for nest in program.nests:
        for sample in range(_SAMPLES):
            visit(nest.body, estimates.scalars.copy(), 1 / _SAMPLES, sample, 0)
    return runs
