"""The machine code that whole schedules get, for a named processor so that it is the same on every host."""

import re

import numpy as np
import pytest
from support.llvm import assembly

import cinnpy as cn
from cinnpy.ir.passes.pipeline import lower_to_program


def innermost_loops(schedule, cpu="znver3"):
    """The instructions of each loop that is a single basic block."""
    text = assembly(lower_to_program(schedule.module), cpu)
    return [body for _, body in re.findall(r"^(\.LBB\w+):\n((?:\t[^j].*\n)+)\tj\w+\t\1$", text, re.MULTILINE)]


def test_the_main_loop_of_a_tiled_matmul_is_fused_and_spills_nothing():
    m, n, k = cn.Var("m"), cn.Var("n"), cn.Var("k")
    A, B, r = cn.placeholder((m, k)), cn.placeholder((k, n)), cn.reduce_axis(k)
    C = cn.compute((m, n), lambda i, j: cn.reduce_sum(A[i, r] * B[r, j], r), name="C")
    s = cn.Schedule(cn.lower("matmul", [A, B, C]))
    i, j, r = s.get_loops("C")
    (io, ii), (jo, ji) = s.split(i, [-1, 6]), s.split(j, [-1, 16])
    s.reorder([jo, io, r, ii, ji])
    store = s.cache_write("C", "local")
    s.reverse_compute_at(store, io)
    s.vectorize(ji)
    s.unroll(ii)
    s.parallel(jo)
    s.vectorize(s.get_loops(store)[-1])
    hot = [body for body in innermost_loops(s) if "vfmadd" in body]
    assert hot
    for body in hot:
        assert (body.count("vfmadd"), body.count("vbroadcastss")) == (12, 6)
        assert not re.search(r"vmulps|vblend|%rsp", body)
    matmul = cn.build(s)
    for rows, columns in ((5, 15), (6, 16), (13, 33)):
        a, b = (np.random.default_rng(0).integers(-9, 9, shape).astype("f") for shape in ((rows, 7), (7, columns)))
        assert matmul(a, b).tolist() == (a @ b).tolist()


def test_an_unrolled_transpose_becomes_shuffles():
    m, n = cn.Var("m"), cn.Var("n")
    A = cn.placeholder((n, m))
    T = cn.compute((m, n), lambda i, j: A[j, i], name="T")
    s = cn.Schedule(cn.lower("transpose", [A, T]))
    i, j = s.get_loops("T")
    (io, ii), (jo, ji) = s.split(i, [-1, 8]), s.split(j, [-1, 8])
    s.reorder([io, jo, ii, ji])
    s.unroll(ii)
    s.vectorize(ji)
    assert any(body.count("vunpck") >= 8 and "vinsertps" not in body for body in innermost_loops(s))
    a = np.arange(17 * 23, dtype="f").reshape(17, 23)
    assert cn.build(s)(a).tolist() == a.T.tolist()


@pytest.mark.parametrize("width", [3, 8, 24])
def test_vector_code_gives_the_bits_of_scalar_code_whatever_the_names(width):
    n = cn.Var("größe")
    X = cn.placeholder((n,), name="a b*/")
    Y = cn.compute((n,), lambda i: cn.sin(X[i]) + cn.where(i > 0, cn.exp(X[i - 1]), cn.lgamma(X[i])), name="sinf")
    module = cn.lower("malloc", [X, Y])
    s = cn.Schedule(module)
    s.vectorize(s.get_loops(Y)[0], width)
    x = np.random.default_rng(0).normal(size=2 * width + 1).astype("f")
    x[width + 1] = -1e30  # beyond the vector routine of sin
    result = cn.build(s)(x)
    assert result.tobytes() == cn.build(module)(x).tobytes()
    np.testing.assert_allclose(result[1:], np.sin(x[1:].astype("d")) + np.exp(x[:-1].astype("d")), atol=1e-5)


def test_vector_division_by_a_symbolic_extent_needs_no_runtime_library():
    n, m = cn.Var("n"), cn.Var("m")
    A, y, x = cn.placeholder((n, m)), cn.reduce_axis(m // 6 + 2), cn.reduce_axis(n // 6 + 2)
    B = cn.compute((13,), lambda i: cn.reduce_sum(cn.cast(y * 5 + x * i, "float32") * A[0, 0], [y, x]))
    s = cn.Schedule(cn.lower("divide", [A, B]))
    i, *terms = s.get_loops(B)
    fused = s.fuse(terms)
    outer, lanes = s.split(i, [-1, 8])
    s.reorder([fused, outer, lanes])
    s.vectorize(lanes)
    assert cn.build(s)(np.ones((9, 9), "f")).tolist() == [45 + 9 * i for i in range(13)]
