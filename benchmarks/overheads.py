"""What a call, a parallel loop, an import and a compile cost."""

import os
import statistics
import subprocess
import sys
import tempfile
from functools import partial, reduce
from pathlib import Path

import numpy as np
from harness import check, ms, race, random, ratio, table, us

import cinnpy as cn

LOADED = "import cinnpy as cn, networkx, islpy, cinnpy.backends.llvm.kernel"


def _add(parallel=False):
    n = cn.Var("n")
    A, B = cn.placeholder((n,)), cn.placeholder((n,))
    C = cn.compute((n,), lambda i: A[i] + B[i], name="C")
    s = cn.Schedule(cn.lower("add", [A, B, C]))
    outer, _ = s.vectorize(s.get_loops(C)[0], 16)
    if parallel:
        s.parallel(outer)
    return cn.build(s)


def calls():
    a, b, c, kernel = random(16), random(16, seed=1), random(16), _add()
    traced = cn.jit(lambda x, y: x + y)
    for run in (kernel, traced):
        check("add", run(a, b), a.astype(np.float64) + b)
    row = table("One call on 16 elements", "Call", "cinnpy, us", "np.add, us", "Ratio")
    cases = {
        "output passed": (kernel, (a, b, c)),
        "output allocated": (kernel, (a, b)),
        "through jit": (traced, (a, b)),
    }
    for label, (run, args) in cases.items():
        ours, peer = race({"ours": partial(run, *args), "peer": partial(np.add, *args)}, pause=0).values()
        row(label, us(ours), us(peer), ratio(peer, ours))


def _spin(parallel, steps):
    """One iteration for each worker, each a chain of dependent additions."""
    X, r = cn.placeholder((cn.get_num_threads() if parallel else 1, 32)), cn.reduce_axis(steps)
    Y = cn.compute(X.shape, lambda i, j: cn.reduce_sum(X[i, j], r), name="Y")
    s = cn.Schedule(cn.lower("spin", [X, Y]))
    i, j, r = s.get_loops(Y)
    s.reorder([r, j])
    s.vectorize(j)
    if parallel:
        s.parallel(i)
    return partial(cn.build(s), random(*X.shape), random(*X.shape))


def pool():
    """Iterations are long enough that the caller would take twice the time if it ran another worker's too."""
    row = table("A warm parallel loop", "Workers", "One iteration alone, us", "One on each worker, us", "Cost, us")
    alone, together = race({"alone": _spin(False, 10_000), "together": _spin(True, 10_000)}, pause=0).values()
    row(cn.get_num_threads(), us(alone), us(together), us(together - alone))


def many():
    import torch

    sizes = np.random.default_rng(0).integers(16, 1025, 1000)
    left, right = ([random(size, seed=side) for size in sizes] for side in (0, 1))
    tensors = [[torch.from_numpy(x) for x in side] for side in (left, right)]
    kernel = _add()
    for inputs in ((left, right), tensors):
        check(
            "map", np.concatenate(kernel.map(*inputs)), np.concatenate(left).astype(np.float64) + np.concatenate(right)
        )
    contenders = {
        "NumPy arrays": partial(kernel.map, left, right),
        "PyTorch tensors": partial(kernel.map, *tensors),
        "peer": partial(torch._foreach_add, *tensors),
    }
    times = race(contenders, rounds=15)
    row = table("1000 additions of 16 to 1024 elements", "Inputs", "kernel.map, ms", "torch._foreach_add, ms", "Ratio")
    for label in list(contenders)[:2]:
        row(label, ms(times[label]), ms(times["peer"]), ratio(times["peer"], times[label]))


def fresh_process(setup, timed, runs=3, **environment):
    """The median seconds that the statements `timed` take in a new interpreter, with the disk cache off."""
    script = f"import time\n{setup}\nstart = time.perf_counter()\n{timed}\nprint(time.perf_counter() - start)"
    env = os.environ | {"CINNPY_CACHE": "0", "PYTHONPATH": str(Path(__file__).parent)} | environment
    run = partial(subprocess.run, [sys.executable, "-c", script], env=env, stdout=subprocess.PIPE, check=True)
    return statistics.median(float(run().stdout) for _ in range(runs))


def chain(stages, diamonds=False):
    """Defines, lowers, inlines, prints and builds a long program."""
    A = T = cn.placeholder((cn.Var("n"),), name="A")
    for _ in range(stages):
        if diamonds:
            left, right = (cn.compute(T.shape, lambda i, T=T, by=by: T[i] * by) for by in (0.25, 0.75))
            T = cn.compute(T.shape, lambda i, left=left, right=right: left[i] + right[i])
        else:
            T = cn.compute(T.shape, lambda i, T=T: T[i] * 0.5 + 1)
    s = cn.Schedule(cn.lower("chain", [A, T]))
    for block in s.get_all_blocks()[:-1]:
        s.compute_inline(block)
    return str(s), cn.build(s)


def _doubling():
    A = cn.placeholder((cn.Var("n"),))
    s = cn.Schedule(cn.lower("double", [A, cn.compute(A.shape, lambda i: A[i] * 2 + 1, name="B")]))
    return s, *s.get_loops("B")


def unrolled(copies):
    s, loop = _doubling()
    s.unroll(loop, copies)
    cn.build(s)


def nested_splits(count):
    s, loop = _doubling()
    for _ in range(count):
        loop, _ = s.split(loop, [-1, 2])
    cn.build(s)


def multiply_adds(count):
    cn.jit(lambda x, a: reduce(lambda x, _: x * a + 1, range(count), x))(*np.ones((2, 1000), np.float32))


def argmaxes(count):
    def top(x):
        for _ in range(count):
            yield (best := cn.ops.argmax(x, 1))
            x = cn.compute(x.shape, lambda i, j, x=x, best=best: cn.where(best[i] == j, -np.inf, x[i, j]))

    cn.jit(lambda x: list(top(x)))(random(64, 1000))


def growth():
    row = table("Long programs, in a fresh process", "Program", "Size", "ms", "Size", "ms")
    for name, sizes in {"unrolled": (250, 1000), "nested_splits": (10, 20), "multiply_adds": (750, 3000)}.items():
        seconds = [fresh_process(f"{LOADED}; import overheads", f"overheads.{name}({n})", runs=1) for n in sizes]
        row(name, *[x for size, each in zip(sizes, seconds, strict=True) for x in (size, ms(each))])
    with tempfile.TemporaryDirectory() as folder:
        run = partial(fresh_process, "import overheads", "overheads.argmaxes(50)", 1, CINNPY_CACHE_DIR=folder)
        row("argmaxes", 50, ms(run(CINNPY_CACHE="1")), "50, cached", ms(run(CINNPY_CACHE="1")))


def compiles():
    row = table("In a fresh process", "What", "ms")
    row("`import cinnpy`, after NumPy", ms(fresh_process("import numpy", "import cinnpy", runs=5)))
    matmul = "s = demo.matmul(); list(demo.steps(s)); cn.build(s)"
    setup = f"{LOADED}; from cinnpy import demo"
    row("Lower, schedule and build the matmul", ms(fresh_process(setup, matmul)))
    lazily = fresh_process("import cinnpy as cn; from cinnpy import demo", matmul)
    row("The same, with the first imports of networkx, islpy and llvmlite", ms(lazily))
    with tempfile.TemporaryDirectory() as folder:
        scheduled = f"{setup}; s = demo.matmul(); list(demo.steps(s))"
        warm = partial(fresh_process, CINNPY_CACHE="1", CINNPY_CACHE_DIR=folder)
        warm(scheduled, "cn.build(s)", runs=1)
        row("Its `build` from the disk cache, as the process's first", ms(warm(scheduled, "cn.build(s)")))
        row("The same, as a later one", ms(warm(f"{scheduled}; cn.build(demo.matmul())", "cn.build(s)")))
    for label, arguments in (("stages", "250"), ("stages", "1000"), ("diamonds", "10, True"), ("diamonds", "40, True")):
        seconds = fresh_process(f"{LOADED}; from overheads import chain", f"chain({arguments})")
        row(f"Lower, inline, print and build {arguments.split(',')[0]} {label}", ms(seconds))
