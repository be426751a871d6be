"""Kernels and probes shared by the tests of calling, keeping and shipping kernels."""

import functools
import os
import subprocess
import sys
from contextlib import contextmanager
from unittest import mock

import cinnpy as cn
from cinnpy.backends.llvm.entry import calls
from support.paths import TESTS


def add_module(dtype="float32", rank=1, strided=False, target="cpu", name="add"):
    """C = A + B, for any shape."""
    shape = tuple(cn.Var(size) for size in "nmkl"[:rank])
    A, B = (cn.placeholder(shape, dtype, name=each, strided=strided) for each in "AB")
    C = cn.compute(shape, lambda *point: A[point] + B[point], name="C")
    return cn.lower(name, [A, B, C], target=target)


@functools.cache
def add_kernel(dtype="float32", rank=1, strided=False):
    return cn.build(add_module(dtype, rank, strided))


def matmul_schedule(target="cpu"):
    m, n, k = cn.Var("m"), cn.Var("n"), cn.Var("k")
    A, B = cn.placeholder((m, k), name="A"), cn.placeholder((k, n), name="B")
    r = cn.reduce_axis(k, name="r")
    C = cn.compute((m, n), lambda i, j: cn.reduce_sum(A[i, r] * B[r, j], r), name="C")
    s = cn.Schedule(cn.lower("matmul", [A, B, C], target=target))
    i, j, r = s.get_loops("C")
    io, ii = s.split(i, [-1, 2])
    jo, jm, ji = s.split(j, [-1, 2, 8])
    s.reorder([jo, io, jm, r, ii, ji])
    s.reverse_compute_at(s.cache_write("C", "local"), jm)
    panel = s.cache_read("C", B, "global")
    s.compute_at(panel, jo)
    s.transform_layout(panel, lambda r, j: (j // 8, r, j % 8))
    s.vectorize(ji)
    s.unroll(ii)
    s.parallel(jo)
    return s


def gather_module():
    """Y = X[I], with at least three elements in X."""
    n, m = cn.Var("n"), cn.Var("m")
    X, positions = cn.placeholder((n,), name="X"), cn.placeholder((m,), "int64", name="I")
    return cn.lower("gather", [X, positions, cn.compute((m,), lambda i: X[positions[i]] + X[2], name="Y")])


@contextmanager
def natively():
    """Fails if Python handles any argument, which is also the only way that one gets copied."""
    refuse = mock.Mock(side_effect=AssertionError("the native entry left a call to Python"))
    with mock.patch.multiple(calls, bind=refuse, bind_items=refuse, tidied=refuse):
        yield


def start_python(code, **environment):
    """Runs `code` in a fresh process that can import this file."""
    path = os.pathsep.join(filter(None, [str(TESTS), os.environ.get("PYTHONPATH")]))
    variables = {**os.environ, "PYTHONPATH": path, **environment}
    return subprocess.Popen([sys.executable, "-c", code], env=variables, stdout=subprocess.PIPE, text=True)


def output_of(process):
    output, _ = process.communicate(timeout=120)
    assert process.returncode == 0
    return output.strip()
