"""The CPU suite through `cn.jit`, beside NumPy, PyTorch, torch.compile and JAX. Every side allocates its output."""

import os
import statistics
import tempfile
from functools import partial

import jax
import numpy as np
import torch
from harness import check, ms, race, random, ratio, table
from overheads import LOADED, fresh_process
from workloads import OTHER_SHAPES, SUITE

import cinnpy as cn
from cinnpy.cost.limits import peak_flops, streaming

PEERS = ("NumPy", "PyTorch", "torch.compile", "JAX")
TUNING_SECONDS = float(os.environ.get("TUNING_SECONDS", "10"))


def _contenders(workload, arrays, tuned):
    jax.config.update("jax_enable_x64", workload.dtype == "float64")
    torch.compiler.reset()
    tensors, on_device = [torch.from_numpy(x) for x in arrays], [jax.numpy.asarray(x) for x in arrays]
    in_torch, in_jax = partial(workload.torch, torch), jax.jit(partial(workload.jax, jax))
    traced = cn.jit(workload.ours)
    contenders = {
        "cinnpy": partial(traced, *arrays),
        "NumPy": workload.numpy and partial(workload.numpy, *arrays),
        "PyTorch": partial(in_torch, *tensors),
        "torch.compile": partial(torch.compile(in_torch, dynamic=False), *tensors),
        "JAX": lambda: in_jax(*on_device).block_until_ready(),
    }
    if tuned:
        best = cn.tune(traced.lower(*arrays), *arrays, seconds=TUNING_SECONDS, progress=False)
        contenders["tuned"] = partial(cn.build(best), *arrays)
    return {name: run for name, run in contenders.items() if run}


def _measure(title, workloads, tuned):
    columns = ["cinnpy", *["tuned"] * tuned, *PEERS]
    row = table(f"{title}, ms", "Kernel", *columns, "Floor", "Ratio to best peer", "Ratio to torch.compile")
    to_best, to_inductor = [], []
    for name, workload in workloads.items():
        arrays = [random(*shape, dtype=workload.dtype, seed=k) for k, shape in enumerate(workload.shapes)]
        exact = workload.torch(torch, *[torch.from_numpy(x).double() for x in arrays]).numpy()
        contenders = _contenders(workload, arrays, tuned)
        for label, run in contenders.items():
            check(f"{name} in {label}", run(), exact)
        written = contenders["cinnpy"]().nbytes
        times = race(contenders | {"memory": streaming(sum(x.nbytes for x in arrays), written)}, rounds=5)
        floor = max(times["memory"], workload.flops / peak_flops(cn.get_num_threads(), workload.dtype))
        ours, best = times["cinnpy"], min(times.get(peer, np.inf) for peer in PEERS)
        to_best.append(best / ours)
        to_inductor.append(times["torch.compile"] / ours)
        cells = [ms(times[column]) if column in times else "" for column in columns]
        row(name, *cells, ms(floor), ratio(best, ours), ratio(times["torch.compile"], ours))
    means = [f"{statistics.geometric_mean(ratios):.2f}" for ratios in (to_best, to_inductor)]
    row("geometric mean", *[""] * (len(columns) + 1), *means)


def suite():
    _measure("The suite through jit", SUITE, tuned=TUNING_SECONDS > 0)


def shapes():
    _measure("Other shapes through jit", OTHER_SHAPES, tuned=False)


def first_results():
    """A second process counts from `import cinnpy`, and also from the import of the CPU's back end."""
    columns = "Kernel", "cinnpy", "XLA", "Cached", "Cached, with LLVM imported"
    row = table("First result through jit, in a fresh process, in ms", *columns)
    for name in SUITE:
        arrays = f"from workloads import SUITE; from harness import random; w = SUITE[{name!r}]"
        arrays, ours = f"{arrays}; x = [random(*s) for s in w.shapes]", "cn.jit(w.ours)(*x)"
        started = "import jax; x = list(map(jax.device_put, x)); jax.jit(lambda a: a + 1)(1.0).block_until_ready()"
        xla = fresh_process(f"{arrays}; {started}", "jax.jit(lambda *x: w.jax(jax, *x))(*x).block_until_ready()")
        with tempfile.TemporaryDirectory() as folder:
            cached = partial(fresh_process, CINNPY_CACHE="1", CINNPY_CACHE_DIR=folder)
            cached(f"{LOADED}; {arrays}", ours, runs=1)
            warm = [cached(f"{each}; {arrays}", ours) for each in ("import cinnpy as cn", LOADED)]
        row(name, *map(ms, (fresh_process(f"{LOADED}; {arrays}", ours), xla, *warm)))
