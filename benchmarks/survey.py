"""Times drawn cases through `cn.jit`, beside the better of NumPy and PyTorch, and lists the worst as commands."""

import argparse
import contextlib
import statistics
import time
from collections import defaultdict
from dataclasses import dataclass, field
from functools import partial

import numpy as np
from drawn_work import drawn_case, function_of
from harness import ms, table
from run import describe_machine, restart_for_benchmarks

import cinnpy as cn

_TOLERANCES = {"float64": 1e-10, "float32": 1e-4, "float16": 1e-2, "bfloat16": 5e-2}
_BATCH, _ROUNDS = 10, 3
_TURN_SECONDS, _PAUSE_SECONDS = 0.012, 0.12
_HOPELESS = 3  # a peer this many times slower than the other is not timed again


@dataclass
class Entry:
    number: int
    case: object
    runs: dict
    compile_seconds: float
    turns: dict = field(default_factory=lambda: defaultdict(list))

    def seconds(self, name):
        return statistics.median(self.turns[name]) if self.turns[name] else np.inf

    @property
    def peer(self):
        return min(("NumPy", "PyTorch"), key=self.seconds)

    @property
    def ratio(self):
        return self.seconds(self.peer) / self.seconds("cinnpy")


def prepared(number, case, earlier=0):
    """Compiles the case and checks its result. The function has seen `earlier` other shapes by then."""
    arrays, tensors = zip(*[each.make(number * 1000 + k) for k, each in enumerate(case.operands)], strict=True)
    ours, in_torch = cn.jit(function_of(case.ours)), function_of(case.torch)
    _show_other_shapes(ours, arrays, earlier)
    start = time.perf_counter()
    result = ours(*arrays)
    seconds = time.perf_counter() - start
    _check(number, case, result, in_torch(*[x.double() if x.is_floating_point() else x for x in tensors]).numpy())
    runs = {"cinnpy": partial(ours, *arrays), "PyTorch": partial(in_torch, *tensors)}
    return Entry(
        number, case, runs | ({"NumPy": partial(function_of(case.numpy), *arrays)} if case.numpy else {}), seconds
    )


def _show_other_shapes(function, arrays, count):
    """Calls it with the extents over 4 cut short, unless the operands then no longer suit it."""
    for eighths in range(7, 7 - count, -1):
        with contextlib.suppress(cn.CinnError):
            function(*[x[*[slice(max(n * eighths // 8, 4)) for n in x.shape]].copy("K") for x in arrays])


def _check(number, case, result, exact):
    if result.shape != exact.shape:
        raise SystemExit(f"Case {number}, {case}, has the shape {result.shape}, not {exact.shape}.")
    tolerance = _TOLERANCES.get(result.dtype.name, 0)
    with np.errstate(all="ignore"):
        wanted = exact.astype(result.dtype)  # a half may overflow
        if tolerance:
            wanted, result = wanted.astype(np.float64), result.astype(np.float64)
            finite = np.abs(wanted[np.isfinite(wanted)])
            scale = finite.mean() if finite.size else 0
            is_right = np.isclose(result, wanted, tolerance, 10 * tolerance * scale, equal_nan=True).all()
        else:
            is_right = np.array_equal(result, wanted)
    if not is_right:
        raise SystemExit(f"Case {number}, {case}, is wrong.")


def turn(run):
    """The median time of a few calls, after one that warms the caches and wakes the threads."""
    times, end = [], time.perf_counter() + _TURN_SECONDS
    while len(times) < 3 or time.perf_counter() < end:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def race(entries):
    """Each library runs all the entries in its turn, so that one pause for idle workers serves them all."""
    for _ in range(_ROUNDS):
        for name in ("cinnpy", "PyTorch", "NumPy"):
            time.sleep(_PAUSE_SECONDS)
            for entry in entries:
                is_hopeless = entry.turns[name] and entry.seconds(name) > _HOPELESS * entry.seconds(entry.peer)
                if name in entry.runs and (name == "cinnpy" or not is_hopeless):
                    with np.errstate(all="ignore"):
                        entry.turns[name].append(turn(entry.runs[name]))
    for entry in entries:
        entry.runs = {}


def report(entries, seed, worst):
    groups = defaultdict(list)
    for entry in entries:
        first = entry.case.operands[0]
        for key in ((0, entry.case.kind), (1, first.dtype), (2, first.layout), (3, "all")):
            groups[key].append(entry.ratio)
    row = table(f"The survey, seed {seed}", "Cases", "Count", "Geometric mean", "Under 0.9", "Worst")
    for (_, name), ratios in sorted(groups.items()):
        losses = sum(x < 0.9 for x in ratios) / len(ratios)
        row(name, len(ratios), f"{statistics.geometric_mean(ratios):.2f}", f"{losses:.1%}", f"{min(ratios):.2f}")
    compiles = [entry.compile_seconds for entry in entries]
    print(f"\nFirst call: median {ms(statistics.median(compiles))} ms, longest {ms(max(compiles))} ms.\n")
    for entry in sorted(entries, key=lambda each: each.ratio)[:worst]:
        times = f"{ms(entry.seconds('cinnpy'))} ms, {entry.peer} {ms(entry.seconds(entry.peer))}"
        print(f"make survey SEED={seed} ONLY={entry.number}  # {entry.ratio:.2f} ({times}): {entry.case}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", type=int, help="the numbers of the cases to run, in place of all")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=300)
    parser.add_argument("--worst", type=int, default=20, help="how many cases to list")
    parser.add_argument("--earlier", type=int, default=0, help="how many other shapes each function sees first")
    options = parser.parse_args()
    restart_for_benchmarks()
    describe_machine()
    numbers, entries = options.only or range(options.count), []
    for first in range(0, len(numbers), _BATCH):
        batch = [prepared(n, drawn_case(options.seed, n), options.earlier) for n in numbers[first : first + _BATCH]]
        race(batch)
        entries += batch
    report(entries, options.seed, options.worst)


if __name__ == "__main__":
    main()
