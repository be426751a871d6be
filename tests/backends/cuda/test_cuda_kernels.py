"""The GPU suite's kernels: their results, and what can be seen of their speed without a GPU."""

import functools
import re
import runpy

import numpy as np
import pytest
from cuda_examples import random
from numpy.testing import assert_allclose
from support.cuda import DEVICES, build_on
from support.paths import ROOT

import cinnpy as cn

KERNELS = runpy.run_path(ROOT / "benchmarks" / "gpu_kernels.py")


@functools.cache
def schedule(name, *options):
    return KERNELS[name](*options)


def layernorm(x, gain, bias):
    return (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5) * gain + bias


def softmax(x):
    return np.exp(x) / np.exp(x).sum(1, keepdims=True)


CASES = [
    (("chain",), lambda a, b: (a * b + 1) / (1 + np.exp(-a * b - 1)), [[(n,)] * 2 for n in (0, 1, 1023, 2053)]),
    (("total",), np.sum, [[(n,)] for n in (0, 1, 8191, 8192, 20003)]),
    (("softmax", 1024), softmax, [[(0, 1024)], [(3, 1024)]]),
    (("softmax", 777), softmax, [[(3, 777)]]),
    (("layernorm", 1024), layernorm, [[(3, 1024), (1024,), (1024,)]]),
    (("layernorm", 100), layernorm, [[(2, 100), (100,), (100,)]]),
    (("transpose",), np.transpose, [[shape] for shape in ((64, 32), (33, 65), (36, 68), (1, 1), (0, 3))]),
    (
        ("matmul",),
        np.matmul,
        [[(m, k), (k, n)] for m, k, n in ((128, 32, 256), (132, 20, 4), (3, 0, 4), (129, 17, 131))],
    ),
    (("matmul", 8, False), np.matmul, [[(130, 36), (36, 128)]]),
]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("which", "reference", "calls"), CASES, ids=["-".join(map(str, case[0])) for case in CASES])
def test_results(device, which, reference, calls):
    kernel = build_on(device, schedule(*which))
    for shapes in calls:
        inputs = [random(*shape, seed=seed) for seed, shape in enumerate(shapes)]
        exact = np.asarray(reference(*[x.astype(np.float64) for x in inputs]))
        padded = np.full(exact.size + 8, np.nan, np.float32)
        assert_allclose(kernel(*inputs, padded[4:-4].reshape(exact.shape)), exact, rtol=1e-4, atol=1e-5)
        assert np.isnan(padded[:4]).all() and np.isnan(padded[-4:]).all()


@pytest.mark.parametrize(
    ("which", "reference", "shapes"),
    [
        (("total", 32, 2), np.sum, [(300,)]),
        (("softmax", 260), softmax, [(2, 260)]),
        (("transpose",), np.transpose, [(33, 5)]),
        (("matmul",), np.matmul, [(5, 19), (19, 3)]),
    ],
)
def test_the_interpreter_finds_no_race(which, reference, shapes):
    inputs = [random(*shape) for shape in shapes]
    assert_allclose(cn.interpret(schedule(*which))(*inputs), reference(*inputs), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("which", "barriers"),
    [(("chain",), 0), (("total",), 2), (("softmax", 4096), 2), (("layernorm", 4096), 2), (("transpose",), 1)],
)
def test_memory_bound_kernels_use_wide_accesses_and_no_stack(which, barriers):
    kernel = cn.build(schedule(*which))
    assert {(used.spill_bytes, used.stack_bytes) for used in kernel.resources.values()} == {(0, 0)}
    assert all(used.registers <= 64 for used in kernel.resources.values())
    assert "ld.global.nc.v4" in kernel.asm
    assert ("st.global.v4" in kernel.asm) == (which != ("total",))
    assert barriers <= kernel.source.count("__syncthreads") <= 2 * barriers  # the edge of a tile may have its own


def test_the_matmul_s_main_loop_is_only_loads_and_fused_multiplies():
    kernel = cn.build(schedule("matmul"))
    (used,) = kernel.resources.values()
    assert (used.spill_bytes, used.stack_bytes) == (0, 0)
    assert used.registers <= 128  # so that two blocks fit in a multiprocessor
    # A loop that is one basic block has no guard in it.
    loops = re.findall(r"(\$\w+):\n((?:(?!\$\w+:|\bbra\b).)*)bra\s+\1;", kernel.asm, re.DOTALL)
    main = max((body for _, body in loops), key=lambda body: body.count("fma.rn.f32"))
    accesses = re.findall(r"\b(?:ld|st)\.[\w.]+", main)
    assert (main.count("fma.rn.f32"), main.count("bar.sync"), main.count("@")) == (8 * 64, 1, 1)
    assert all(".v4." in access for access in accesses if access.startswith("ld"))
    assert sum(access.startswith("ld.shared") for access in accesses) == 8 * 4
    assert main.rindex("ld.global") < main.index("fma.rn.f32") < main.index("st.shared")
