"""Look-ups, the primitives that reshape loops, and those that say how a loop is run."""

import numpy as np
import pytest
from support.checks import (
    PLACES,
    check,
    matmul,
    matrices,
    numbers,
    products,
    refused,
    schedule,
    spread,
    target_of,
    vectors,
)

import cinnpy as cn

m, n = cn.Var("m"), cn.Var("n")
M, V = cn.placeholder((m, n), name="M"), cn.placeholder((n,), name="V")
T = cn.compute((n, m), lambda i, j: M[j, i] + 1, name="T")
SHAPES = matrices((0, 3), (3, 0), (1, 1), (4, 8), (5, 9), (7, 3))


def transposed(a):
    return a.T + 1


def test_look_ups():
    P = cn.compute((n,), lambda i: V[i] + 1, name="padded")
    Q = cn.compute((n,), lambda i: P[i] * 2, name="Q")
    R = cn.compute((n, 2), lambda row, col: P[row] + Q[row], name="R")
    s = schedule(V, R)
    p, q, r = s.get_all_blocks()
    assert s.get_block("padded") == s.get_block(P) == s.get_block(p) == p
    assert (s.get_producers(R), s.get_consumers("padded")) == ([p, q], [q, r])
    assert s.get_producers(p) == s.get_consumers(r) == []
    assert [loop.name for loop in s.get_loops(r)] == ["row", "col"]
    with refused(s, "no block called 'paded'", "Did you mean 'padded'?"):
        s.get_block("paded")
    with refused(s, "placeholder"):
        s.get_loops(V)
    s.compute_inline(Q)
    with refused(s, "Q has been inlined"):
        s.get_loops(q)


def test_a_handle_is_valid_until_a_step_consumes_it():
    s = schedule(M, T)
    i, j = s.get_loops(T)
    s.split(i, [-1, 2])
    with refused(s, "the loop i no longer exists: split consumed it", "get_loops"):
        s.parallel(i)
    with refused(s, "another schedule"):
        s.parallel(schedule(M, T).get_loops(T)[0])
    with refused(s, "expected a loop", "get_loops"):
        s.parallel("j")
    s.parallel(j)
    check(s, transposed, *SHAPES)


def test_a_copy_is_independent_and_takes_the_same_handles():
    s = schedule(M, T)
    i, j = s.get_loops(T)
    before, other = str(s), s.copy()
    other.reorder([j, i])
    assert str(s) == before != str(other) and (len(s.trace), len(other.trace)) == (0, 1)


@pytest.mark.parametrize("factors", [[-1, 4], [3, -1], [2, -1, 3], [-1, 1], (None, np.int64(64))])
def test_split(factors):
    s = schedule(M, T)
    parts = s.split(s.get_loops(T)[0], factors)
    assert s.get_loops(T)[:-1] == parts and len(parts) == len(factors)
    s.split(parts[-1], [-1, 2])
    s.reorder(s.get_loops(T)[::-1])
    check(s, transposed, *SHAPES)


@pytest.mark.parametrize(
    ("factors", "reason"),
    [
        ([-1, -1], "at most one"),
        ([-1, 0], "whole number"),
        ([-1, 2.0], "whole number"),
        ([4, 4], "Make one of them -1"),
        (8, "[-1, 8]"),
        ([-1, 2**40], "whole number"),
        ([-1, n], "whole number"),
    ],
)
def test_bad_factors(factors, reason):
    s = schedule(M, T)
    with refused(s, reason):
        s.split(s.get_loops(T)[0], factors)


def test_tile_then_run_each_part_in_its_own_way():
    s = schedule(M, T)
    io, jo, ii, ji = parts = s.tile(*s.get_loops(T), 3, 4)
    assert s.get_loops(T) == parts
    s.parallel(s.fuse([io, jo]))
    s.unroll(ii)
    s.vectorize(ji)
    check(s, transposed, *SHAPES)


@pytest.mark.parametrize("place", PLACES)
def test_fuse_symbolic_extents_and_split_across_rows(place):
    s = schedule(M, T, target=target_of(place))
    s.vectorize(s.fuse(s.get_loops(T)), 4)
    spread(s, T, threads=3)
    check(s, transposed, *SHAPES, place=place)


def test_loops_that_cannot_be_fused():
    s = schedule(*matmul())
    i, j, r = s.get_loops("C")
    with refused(s, "neighbours"):
        s.fuse([i, r])
    with refused(s, "outermost first"):
        s.fuse([j, i])
    with refused(s, "both the elements of C and its reduction"):
        s.fuse([j, r])


@pytest.mark.parametrize("order", ["rij", "irj", "jri"])
def test_the_initial_value_follows_the_reduction_loop(order):
    s = schedule(*matmul())
    loops = dict(zip("ijr", s.get_loops("C"), strict=True))
    s.reorder([loops[name] for name in order])
    s.split(loops["r"], [-1, 3])
    s.vectorize(loops["j"], 4)
    check(s, np.matmul, *products())


@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_a_loop_moves_outside_the_one_that_its_extent_depends_on(target):
    def prefix(i):
        r = cn.reduce_axis(i + 1, name="r")
        return cn.reduce_sum(V[r], r)

    s = schedule(V, cn.compute((n,), prefix, name="S"), target=target)
    i, r = s.get_loops("S")
    outer, inner = s.split(i, [-1, 4])
    s.reorder([r, inner])
    s.split(r, [-1, 3])
    spread(s, "S") if target == "cuda" else s.reorder([s.get_loops("S")[1], outer])
    check(s, np.cumsum, *vectors(0, 1, 11))


def test_a_loop_whose_extent_is_loaded_stays_inside_the_one_that_it_depends_on():
    lengths = cn.placeholder((n,), "int32", name="lengths")

    def total(i):
        r = cn.reduce_axis(lengths[i], name="r")
        return cn.reduce_sum(r, r)

    s = schedule(lengths, cn.compute((n,), total, name="S"))
    with refused(s, "the extent of r depends on i", "Keep i outside r"):
        s.reorder(s.get_loops("S")[::-1])


def test_the_error_for_a_parallel_reduction_loop():
    s = schedule(*matmul())
    with pytest.raises(cn.ScheduleError) as caught:
        s.parallel(s.get_loops("C")[-1])
    assert str(caught.value).split("\n") == [
        "parallel(r): r is a reduction loop of block C, so every iteration updates the same C[i, j].",
        "",
        "    for i in range(m):",
        "      for j in range(n):",
        "        for r in range(k):",
        "            ^",
        "          C[i, j] += A[i, r] * B[r, j]",
        "",
        "Run i or j in parallel instead, or split r and call rfactor on its outer part.",
    ]


@pytest.mark.parametrize(
    ("target", "step"),
    [
        ("cpu", lambda s, r: s.parallel(r)),
        ("cpu", lambda s, r: s.vectorize(r)),
        ("cpu", lambda s, r: s.vectorize(r, 8)),
        ("cuda", lambda s, r: s.vectorize(r, 4)),
        ("cuda", lambda s, r: s.bind(r, "blockIdx.x")),
    ],
)
def test_a_concurrent_reduction_loop_is_refused_with_a_pointer_to_rfactor(target, step):
    r = cn.reduce_axis(n)
    for args in (matmul(), (V, cn.compute((), lambda: cn.reduce_sum(V[r], r), name="C"))):
        s = schedule(*args, target=target)
        with refused(s, "rfactor"):
            step(s, s.get_loops("C")[-1])


def test_limits_are_refused_at_the_call():
    A = cn.placeholder((64, 300), name="A")
    s = schedule(A, cn.compute(A.shape, lambda i, j: -A[i, j], name="B"))
    i, j = s.get_loops("B")
    with refused(s, "limit of 256"):
        s.vectorize(j)
    s.unroll(j)
    with refused(s, "limit of 1024"):
        s.unroll(i)
    with refused(s, "already marked unroll"):
        s.parallel(j)
    with refused(s, "for the CPU"):
        s.bind(i, "blockIdx.x")


def test_vectors_and_unrolling_need_constant_extents_and_vectors_do_not_nest():
    s = schedule(M, T)
    i, j = s.get_loops(T)
    for step in (s.vectorize, s.unroll):
        with refused(s, "is not a constant", "Split i"):
            step(i)
    s.vectorize(i, 4)
    with refused(s, "inside the vectorized loop"):
        s.vectorize(j, 4)
    check(s, transposed, *SHAPES)


def test_a_vector_of_mixed_types_with_strided_loads():
    A, B = cn.placeholder((2 * n,), "int8", name="A"), cn.placeholder((n,), "float64", name="B")
    s = schedule(A, B, cn.compute((n,), lambda i: cn.cast(A[2 * i + 1] * B[n - 1 - i], "int16"), name="C"))
    s.vectorize(*s.get_loops("C"), 16)
    calls = [(numbers(2 * size, dtype="int8"), numbers(size, dtype="float64")) for size in (1, 15, 16, 37)]
    check(s, lambda a, b: a[1::2] * b[::-1], *calls)


def test_a_misspelt_gpu_axis_and_threads_on_the_gpu():
    s = schedule(M, T, target="cuda")
    with refused(s, "Did you mean 'threadIdx.x'?"):
        s.bind(s.get_loops(T)[0], "threadidx.x")
    with refused(s, "bind(loop"):
        s.parallel(s.get_loops(T)[0])


@pytest.mark.parametrize("seed", range(6))
def test_a_long_chain_of_splits_keeps_few_guards_and_every_iteration(seed):
    rng, X = np.random.default_rng(seed), cn.placeholder((cn.Var("n"),))
    r = cn.reduce_axis(X.shape[0])
    Y = (
        cn.compute((), lambda: cn.reduce_sum(X[r], r), "Y")
        if seed % 2
        else cn.compute(X.shape, lambda i: X[i] + 1, "Y")
    )
    s = schedule(X, Y)
    for _ in range(7):
        s.split(s.get_loops(Y)[0], [-1, int(rng.integers(2, 4))])
    assert str(s).count(" < ") <= 3
    kernel = cn.build(s)
    for x in [numbers(int(n)) for n in (0, 1, *rng.integers(2, 3000, 8))]:
        assert np.array_equal(kernel(x), x.sum() if seed % 2 else x + 1)
