"""Measures the error of the vector maths functions on this CPU, and fails if one is over 4 ULP.

    python benchmarks/accuracy.py [--step N] [--cpu NAME] [function ...]

Each function gets about 2 ** 26 / N seeded random arguments in each type. A float32 function of one argument also gets
every Nth bit pattern.
"""

import argparse
import sys
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.maths import BINARY, FUNCTIONS, arguments, build, errors

LIMIT = 4
BATCH = 1 << 16


def batches(name, dtype, step):
    rng = np.random.default_rng(0)
    for _ in range(max(1, (1 << 26) // BATCH // step)):
        yield arguments(name, dtype, BATCH // 15, rng)
    if dtype == "float32" and name not in BINARY:
        for start in range(0, 1 << 32, BATCH * step):
            yield [np.arange(start, min(start + BATCH * step, 1 << 32), step).astype(np.uint32).view(dtype)]


def worst_error(name, dtype, step, cpu):
    """The greatest error in ULP, and its arguments."""
    kernel, worst = build(name, dtype, cpu), (0.0, [])
    with np.errstate(all="ignore"):
        for arrays in batches(name, dtype, step):
            error = errors(name, kernel, arrays)
            worst = max(worst, (error.max(), [float(x[error.argmax()]) for x in arrays]))
    return worst


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--step", type=int, default=1)
    parser.add_argument("--cpu", help="an older CPU to compile for, such as nehalem, which has no FMA")
    parser.add_argument("functions", nargs="*")
    options = parser.parse_args()
    failed = False
    for name in options.functions or FUNCTIONS:
        for dtype in ("float32", "float64"):
            error, where = worst_error(name, dtype, options.step, options.cpu)
            print(f"{name:8} {dtype}  {error:5.2f} ULP  at {where}", flush=True)
            failed |= error > LIMIT
    sys.exit(1 if failed else 0)


if __name__ == "__main__":
    main()
