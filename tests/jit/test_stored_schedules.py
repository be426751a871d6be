"""A second process takes a function's schedule and code from the disk cache."""

import os
import subprocess
import sys

import numpy as np
import pytest

import cinnpy as cn
from cinnpy import ops
from cinnpy.jit import stored

PROGRAM = """
import sys, numpy as np, cinnpy as cn
x = np.arange(60, dtype="float32").reshape(6, 10)
print(cn.jit(lambda x: cn.ops.cumsum(cn.ops.softmax(x, 1), 1) @ x.T)(x).sum())
print([name for name in ("networkx", "islpy", "cinnpy.ir.passes.pipeline") if name in sys.modules])
"""


def test_a_second_process_neither_schedules_nor_compiles(tmp_path):
    environment = os.environ | {"CINNPY_CACHE": "1", "CINNPY_CACHE_DIR": str(tmp_path), "CINNPY_VERIFY": "0"}
    first, second = (
        subprocess.check_output([sys.executable, "-c", PROGRAM], env=environment, text=True).splitlines() for _ in "12"
    )
    assert first[0] == second[0] and "networkx" in first[1] and second[1] == "[]"


X = np.arange(48, dtype=np.float32).reshape(6, 8) - 20


def steps(count):
    return lambda x: cn.iterate(lambda t, y: y + x, x, count)


def folded(combine):
    reducer, r = cn.reducer(combine, 0.0, checked=False), cn.reduce_axis(8)
    return lambda x: cn.compute((6,), lambda i: reducer(abs(x[i, r]), r))


@pytest.mark.parametrize(
    "variants",
    [
        [(lambda x: x * 2, X), (lambda x: x * 3, X), (lambda x: x * 0.0, X), (lambda x: x * -0.0, X)],
        [(lambda x: x + 1, x) for x in (X, X.astype("int32"), X[:5], X.T, X[:, ::2], X[:, :4], X[::-1])],
        [(lambda x: (x + 1, x + 2), X), (lambda x: (x + 1, x + 2)[::-1], X)],
        [(lambda x: ops.sum(x[:, :6], 0), X), (lambda x: ops.sum(x[:, :6], 1), X), (lambda x: ops.max(x[:, :6], 1), X)],
        [(steps(2), X), (steps(3), X)],
        [(folded(lambda a, b: a + b), X), (folded(cn.maximum), X)],
    ],
)
def test_programs_that_differ_a_little_have_their_own_entries(variants, tmp_path, monkeypatch):
    def results():
        return [np.array(cn.jit(function)(x)).tobytes() for function, x in variants]

    monkeypatch.setenv("CINNPY_CACHE", "0")
    expected = results()
    monkeypatch.setenv("CINNPY_CACHE", "1")
    monkeypatch.setenv("CINNPY_CACHE_DIR", str(tmp_path))
    assert results() == expected
    monkeypatch.setattr(stored, "schedule_with", None)
    assert results() == expected
    monkeypatch.setattr(stored, "scheduled_threads", lambda: 1000)
    with pytest.raises(TypeError, match="not callable"):
        results()
