"""Tunes the slowest tenth of the survey's cases, and times each result beside the untuned one in a new race."""

import argparse
import statistics
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import survey
from drawn_work import drawn_case, function_of
from harness import ms, race, table
from run import describe_machine, restart_for_benchmarks

import cinnpy as cn


def slowest_tenth(seed, count):
    """By the ratio to the better of NumPy and PyTorch."""
    entries = []
    for first in range(0, count, 10):
        batch = [survey.prepared(n, drawn_case(seed, n)) for n in range(first, min(first + 10, count))]
        survey.race(batch)
        entries += batch
    return [entry.number for entry in sorted(entries, key=lambda each: each.ratio)[: max(count // 10, 1)]]


def tuning(seed, numbers, seconds=30, rounds=9):
    row, gains = table(f"Tuned for {seconds} s, seed {seed}", "Case", "Work", "Untuned, ms", "Candidates", "Gain"), []
    for number in numbers:
        case = drawn_case(seed, number)
        arrays = [each.make(number * 1000 + k)[0] for k, each in enumerate(case.operands)]
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / "records.jsonl"
            untuned, tuned = cn.jit(function_of(case.ours)), cn.jit(function_of(case.ours), records=path)
            tuned.tune(*arrays, seconds=seconds, progress=False)
            with np.errstate(all="ignore"):
                before, after = race({0: partial(untuned, *arrays), 1: partial(tuned, *arrays)}, rounds, 0).values()
            gains.append(before / after)
            row(number, case, ms(before), len(path.read_text().splitlines()) - 1, f"{gains[-1]:.2f}")
    print(f"\nThe geometric mean is {statistics.geometric_mean(gains):.2f}, and the least gain {min(gains):.2f}.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", type=int, help="the survey's cases to tune, in place of its slowest")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--seconds", type=float, default=30)
    options = parser.parse_args()
    restart_for_benchmarks()
    describe_machine()
    tuning(options.seed, options.only or slowest_tenth(options.seed, options.count), options.seconds)


if __name__ == "__main__":
    main()
