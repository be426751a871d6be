"""Each vector maths function on one thread and in cache, beside NumPy (or SciPy) and PyTorch."""

from functools import partial

import numpy as np
import scipy.special
import torch
from harness import check, race, random, ratio, table, threads

import cinnpy as cn
from cinnpy.cost.processor import Processor

COUNT = 16384
_UNARY = "exp exp2 expm1 log log2 log10 log1p sinh cosh tanh sigmoid sin cos tan arcsin arccos arctan erf erfc lgamma"
_BINARY = ["arctan2", "power", "fmod", "remainder", "floor_divide"]
FUNCTIONS = [*_UNARY.split(), *_BINARY]
_IN_SCIPY = {"sigmoid": "expit", "erf": "erf", "erfc": "erfc", "lgamma": "gammaln"}


def _inputs(name, dtype):
    """Arguments of an everyday size, inside the function's domain."""
    x = random(COUNT, dtype=dtype) * 2
    if name in ("arcsin", "arccos"):
        return [np.sin(x)]
    first = np.abs(x) + 0.01 if name.startswith(("log", "pow", "lgamma")) else x
    return [first, np.roll(x, 1)] if name in _BINARY else [first]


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
    for dtype in ("float32", "float64"):
        for name in FUNCTIONS:
            inputs = _inputs(name, dtype)
            out, kernel = np.empty_like(inputs[0]), _kernel(name, dtype, len(inputs))
            in_numpy = getattr(scipy.special, _IN_SCIPY[name]) if name in _IN_SCIPY else getattr(np, name)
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
