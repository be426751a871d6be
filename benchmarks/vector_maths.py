"""Each vector maths function on one thread and in cache, beside NumPy (or SciPy) and PyTorch."""

from functools import partial

import numpy as np
import scipy.special
import torch
from harness import check, race, random, ratio, table, threads

import cinnpy as cn
from cinnpy.cost.processor import Processor

COUNT = 16384
FUNCTIONS = {
    "float32": ["exp", "exp2", "expm1", "log", "log2", "log1p", "tanh", "sigmoid", "erf", "sin", "cos", "power"],
    "float64": ["exp", "log", "tanh"],
}
_IN_NUMPY = {"sigmoid": scipy.special.expit, "erf": scipy.special.erf}


def _kernel(name, dtype, arity):
    n = cn.Var("n")
    inputs = [cn.placeholder((n,), dtype) for _ in range(arity)]
    Y = cn.compute((n,), lambda i: getattr(cn, name)(*[X[i] for X in inputs]), name="Y")
    s = cn.Schedule(cn.lower(name, [*inputs, Y]))
    s.vectorize(s.get_loops(Y)[0], 2 * Processor.of(s.module.target).lanes(np.dtype(dtype).itemsize))
    return cn.build(s)


def functions():
    row = table(
        f"Vector maths, ns for each of {COUNT} elements", "Function", "Type", "cinnpy", "NumPy", "PyTorch", "Ratio"
    )
    for dtype, names in FUNCTIONS.items():
        for name in names:
            x = random(COUNT, dtype=dtype) * 2
            inputs = [np.abs(x) + 0.01 if name.startswith(("log", "pow")) else x] + [x] * (name == "power")
            out, kernel = np.empty_like(x), _kernel(name, dtype, len(inputs))
            in_numpy = _IN_NUMPY.get(name) or getattr(np, name)
            check(name, kernel(*inputs), in_numpy(*[each.astype(np.float64) for each in inputs]), 1e-6)
            in_torch = getattr(torch, name.replace("power", "pow"))
            contenders = {
                "ours": partial(kernel, *inputs, out),
                "numpy": partial(in_numpy, *inputs, out=out),
                "torch": partial(in_torch, *map(torch.from_numpy, inputs), out=torch.from_numpy(out)),
            }
            with threads(1):
                ours, *peers = race(contenders, rounds=5, pause=0).values()
            row(name, dtype, *[f"{seconds / COUNT * 1e9:.2f}" for seconds in (ours, *peers)], ratio(min(peers), ours))
