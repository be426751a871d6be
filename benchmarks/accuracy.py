"""Measures the error of the vector maths functions on this CPU, and fails if one is over 4 ULP.

    python benchmarks/accuracy.py [--step N] [--cpu NAME] [function ...]

A float32 function of one argument gets every Nth bit pattern. The others get 2 ** 26 / N seeded random arguments.
"""

import argparse
import sys
from pathlib import Path

import numpy as np
import scipy.special

import cinnpy as cn

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.elementwise import ulp_error

LIMIT = 4
BATCH = 1 << 16
BOTH_TYPES = ["exp", "exp2", "expm1", "log", "log2", "log1p", "tanh", "sigmoid"]
FUNCTIONS = {"float32": [*BOTH_TYPES, "erf", "sin", "cos", "power"], "float64": BOTH_TYPES}
REFERENCES = {"erf": scipy.special.erf, "sigmoid": lambda x: 1 / (1 + np.exp(-x))}


def build(name, dtype, cpu):
    n = cn.Var("n")
    inputs = [cn.placeholder((n,), dtype) for _ in range(2 if name == "power" else 1)]
    output = cn.compute((n,), lambda i: getattr(cn, name)(*[x[i] for x in inputs]))
    schedule = cn.Schedule(cn.lower(name, [*inputs, output], cn.Target("cpu", cpu)))
    schedule.vectorize(schedule.get_loops(output)[0], 8)
    return cn.build(schedule)


def batches(name, dtype, step):
    if dtype == "float32" and name != "power":
        for start in range(0, 1 << 32, BATCH * step):
            yield [np.arange(start, min(start + BATCH * step, 1 << 32), step).astype(np.uint32).view(dtype)]
        return
    rng = np.random.default_rng(0)
    for batch in range(max(6, (1 << 26) // BATCH // step)):
        patterns = rng.integers(0, 256, BATCH * np.dtype(dtype).itemsize, np.uint8).view(dtype)
        scale = (None, 0.05, 0.5, 2, 40, 1100)[batch % 6]
        x = rng.uniform(-scale, scale, BATCH).astype(dtype) if scale else patterns + 0
        # Exponents that spread a power's results over the whole range, and a little beyond.
        yield (
            [np.abs(x), (rng.uniform(-155, 130, BATCH) / np.log2(np.abs(x))).astype(dtype)] if name == "power" else [x]
        )


def worst_error(name, dtype, step, cpu):
    """The greatest error in ULP, and its arguments."""
    kernel, reference = build(name, dtype, cpu), REFERENCES.get(name) or getattr(np, name)
    wide, worst = np.float64 if dtype == "float32" else np.longdouble, (0.0, [])
    with np.errstate(all="ignore"):
        for arrays in batches(name, dtype, step):
            errors = ulp_error(kernel(*arrays), reference(*[x.astype(wide) for x in arrays]))
            worst = max(worst, (errors.max(), [float(x[errors.argmax()]) for x in arrays]))
    return worst


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--step", type=int, default=1)
    parser.add_argument("--cpu", help="an older CPU to compile for, such as nehalem, which has no FMA")
    parser.add_argument("functions", nargs="*")
    options = parser.parse_args()
    failed = False
    for dtype, names in FUNCTIONS.items():
        for name in [name for name in names if name in (options.functions or names)]:
            error, where = worst_error(name, dtype, options.step, options.cpu)
            print(f"{name:8} {dtype}  {error:5.2f} ULP  at {where}", flush=True)
            failed |= error > LIMIT
    sys.exit(1 if failed else 0)


if __name__ == "__main__":
    main()
