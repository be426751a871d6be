"""How far the cost model's pick is from the fastest of the candidates that it offers the tuner, on drawn cases."""

import argparse
import statistics
from functools import partial
from unittest import mock

from drawn_work import drawn_case, function_of
from harness import table
from run import describe_machine, restart_for_benchmarks
from survey import turn

import cinnpy as cn
from cinnpy.auto import Choices

_ALTERNATIVES, _ROUNDS = 6, 3


def _run_with(case, arrays, choices):
    function = cn.jit(function_of(case.ours))
    with mock.patch.dict(type(function).__init__.__globals__, Choices=lambda: choices):
        function(*arrays)
    return partial(function, *arrays)


def slowdown(number, case):
    """The pick's time over the best's. Each candidate differs from it in one decision, the likeliest ones first."""
    arrays = [each.make(number * 1000 + k)[0] for k, each in enumerate(case.operands)]
    pick = _run_with(case, arrays, choices := Choices())
    others = sorted((rank, key) for key, options in choices.offered.items() for rank in range(1, len(options)))
    runs = [_run_with(case, arrays, Choices({key: choices.offered[key][k]})) for k, key in others[:_ALTERNATIVES]]

    def fastest(runs):
        return [min(times) for times in zip(*[list(map(turn, runs)) for _ in range(_ROUNDS)], strict=True)]

    # The winner is timed again, or the least of several noisy times would be taken for a gain.
    times = fastest([pick, *runs])
    picked, best = fastest([pick, [pick, *runs][times.index(min(times))]])
    return max(picked / best, 1) if min(times) < times[0] else 1


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=60)
    options = parser.parse_args()
    restart_for_benchmarks()
    describe_machine()
    found = sorted((slowdown(n, drawn_case(options.seed, n)), n) for n in range(options.count))
    ratios = [ratio for ratio, _ in found]
    row = table("The pick's time over the best candidate's", "Cases", "Geometric mean", "Within 10%", "Worst")
    close = sum(ratio <= 1.1 for ratio in ratios) / len(ratios)
    row(len(ratios), f"{statistics.geometric_mean(ratios):.2f}", f"{close:.0%}", f"{ratios[-1]:.2f}")
    print()
    for ratio, number in found[:-6:-1]:
        print(f"{ratio:.2f} in case {number}: {drawn_case(options.seed, number)}")


if __name__ == "__main__":
    main()
