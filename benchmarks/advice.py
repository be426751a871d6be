"""Follows `explain`'s first finding from flawed schedules until it is silent, and times the result."""

import argparse
import statistics
import time
from functools import partial

import flaws
from harness import check, race, random, table
from run import describe_machine, restart_for_benchmarks

import cinnpy as cn

_MAX_FIXES = 8


def advice(seed=0, numbers=range(30), rounds=3):
    columns = "Case", "Flaw", "Predicted", "Measured", "Findings followed", "After", "Seconds to explain"
    row, ratios, starts = table(f"Speed as a share of the automatic schedule's, seed {seed}", *columns), [], 0
    for number in numbers:
        case = flaws.drawn(seed, number)
        s, arrays = case.schedule, [random(*shape) for shape in case.shapes]
        kernels = {"automatic": cn.build(cn.auto_schedule(s._state.initial.module)), "before": cn.build(s)}
        start, findings, followed = time.perf_counter(), s.explain(), []
        seconds, predicted = time.perf_counter() - start, 1 / findings.automatic
        while findings and len(followed) < _MAX_FIXES:
            is_new = findings[0].gain == findings.automatic
            followed.append(findings[0].kind + "*" * is_new)
            starts += is_new
            exec(findings[0].fix, {"s": s})
            findings = s.explain()
        kernels["after"] = cn.build(s)
        check(case.flaw, kernels["after"](*arrays), out := kernels["automatic"](*arrays))
        automatic, before, after = race({k: partial(x, *arrays, out) for k, x in kernels.items()}, rounds, 0).values()
        ratios.append(automatic / after)
        shares = (f"{x:.2f}" for x in (predicted, automatic / before))
        row(number, case.flaw, *shares, ", ".join(followed), f"{ratios[-1]:.2f}", f"{seconds:.1f}")
    print(f"\n* The fix was the automatic schedule itself, as in {starts} of the cases.")
    good, mean = sum(x >= 0.8 for x in ratios), statistics.geometric_mean(ratios)
    print(f"{good} of {len(ratios)} end at 0.8 or more. Geometric mean: {mean:.2f}. Worst: {min(ratios):.2f}.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", type=int, help="the numbers of the cases to run, in place of all")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=30)
    options = parser.parse_args()
    restart_for_benchmarks()
    describe_machine()
    advice(options.seed, options.only or range(options.count))


if __name__ == "__main__":
    main()
