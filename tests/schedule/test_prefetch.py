"""Prefetches: what they ask for, and that asking for anything at all is harmless."""

import math
import pickle

import numpy as np
import pytest
from support.checks import blur, blurred, check, lowered, matmul, matrices, numbers, products, raises, refused, schedule
from support.cuda import DEVICES

import cinnpy as cn
from cinnpy.ir.nodes.stmt import Check, Prefetch


def asks_the_cache(kernel):
    return "prefetch" in kernel.asm or "prfm" in kernel.asm


def test_neighbouring_reads_are_fetched_together_a_line_at_a_time():
    s = schedule(*blur((6, 40)))
    y, _ = s.get_loops("Y")
    s.prefetch("Y", "X", y, 1)
    s.prefetch("Y", "X", y, 3)
    assert str(s).count("prefetch") == 1
    assert "row in range(3):\n      for line in range(3):\n        prefetch(X[y + row + 3, line * 16])" in str(s)
    assert asks_the_cache(check(s, blurred, *matrices((8, 42))))


def test_a_prefetch_follows_the_layout_and_survives_steps_that_keep_its_loop():
    A, B, C = matmul()
    s = schedule(A, B, C)
    i, j, r = s.get_loops(C)
    jo, ji = s.split(j, [-1, 16])
    s.reorder([jo, i, r, ji])
    panel = s.cache_read(C, B, "global")
    s.compute_at(panel, jo)
    s.prefetch(C, panel, r, 8)
    s.prefetch(C, A, i, 60_000)
    s.transform_layout(panel, lambda r, j: (j // 16, r, j % 16))
    s.vectorize(ji)
    s.parallel(jo)
    assert "prefetch(B_global[0, r + 8, 0])" in str(s)
    assert asks_the_cache(check(s, np.matmul, *products((3, 37, 5), (2, 2, 0), (0, 1, 1))))


@pytest.mark.parametrize("is_vector", [False, True])
def test_the_rows_of_a_gather_are_fetched_without_reading_or_failing_past_its_end(is_vector):
    m, n = cn.Var("m"), cn.Var("n")
    table, rows = cn.placeholder((n, 20), name="table"), cn.placeholder((m,), "int32", name="rows")
    order = cn.placeholder((m,), "int32", name="order")
    s = schedule(table, rows, order, cn.compute((m, 20), lambda i, j: table[rows[order[i]], j], name="G"))
    i = s.vectorize(s.get_loops("G")[0], 4)[1] if is_vector else s.get_loops("G")[0]
    checks = {stmt.code for stmt in lowered(s, Check)}
    s.prefetch("G", table, i, 2)
    assert lowered(s, Prefetch) and {stmt.code for stmt in lowered(s, Check)} == checks
    call = numbers(5, 20), numbers(9, dtype="int32", low=-5, high=5), np.arange(9, dtype=np.int32)[::-1]
    kernel = check(s, lambda table, rows, order: table[rows[order]], call)
    with raises(cn.ArgumentError, "G reads table"):
        kernel(call[0], call[1] + 10, call[2])


@pytest.mark.parametrize(("rows", "fetch"), [(8, "prefetch(W[p + 1, 0, i * 24 + r * 4])"), (1, "for line in range(2)")])
def test_a_spread_prefetch_deals_the_next_panel_out_over_the_inner_loops(rows, fetch):
    X, W, r = cn.placeholder((rows, 6), name="X"), cn.placeholder((3, 6, 32), name="W"), cn.reduce_axis(6, "r")
    s = schedule(X, W, cn.compute((3, rows, 32), lambda p, i, j: cn.reduce_sum(X[i, r] * W[p, r, j], r), "C"))
    p, _, j, terms = s.get_loops("C")
    s.reorder([terms, j])
    s.vectorize(j)
    with refused(s, "does not have 3 serial loops of constant extent"):
        s.prefetch("C", W, p, 1, spread=3)
    s.prefetch("C", W, p, 1, spread=2)
    assert fetch in str(s) == str(pickle.loads(pickle.dumps(s.module)))
    x, w = (np.arange(math.prod(each.shape), dtype="float32").reshape(each.shape) for each in (X, W))
    assert asks_the_cache(check(s, np.matmul, (x, w)))


def test_only_a_run_of_elements_can_be_spread():
    A = cn.placeholder((9, 64), name="A")
    s = schedule(A, cn.compute((64, 9), lambda j, i: A[i, j], "T"))
    with refused(s, "does not read one run of A"):
        s.prefetch("T", A, s.get_loops("T")[0], 1, spread=1)


def test_what_cannot_be_prefetched():
    A, B, C = matmul()
    s = schedule(A, B, C)
    i, j, _ = s.get_loops(C)
    with refused(s, "the same part of B in every iteration of i"):
        s.prefetch(C, B, i, 1)
    with refused(s, "C does not read C"):
        s.prefetch(C, C, i, 1)
    for distance in (0, -1, 1.5, 2**40):
        with refused(s, "the distance must be a whole number"):
            s.prefetch(C, A, i, distance)
    copy = s.cache_read(C, A, "local")
    with refused(s, "A_local does not read elements of A inside j"):
        s.prefetch(copy, A, j, 1)
    s.compute_at(copy, i)
    with refused(s, "A_local is computed inside i"):
        s.prefetch(C, copy, i, 1)


def test_a_later_step_that_would_lose_the_prefetch_is_refused():
    A, Y = blur()
    s = schedule(A, Y)
    y, x = s.get_loops("X")
    s.prefetch("X", A, y, 2)
    steps = [("split", y, [-1, 2]), ("fuse", [y, x]), ("compute_inline", "X"), ("cache_read", "X", A, "local")]
    for name, *args in [*steps, ("compute_at", "X", s.get_loops(Y)[0])]:
        with refused(s, "the earlier prefetch at y would no longer hold"):
            getattr(s, name)(*args)
    s.reorder([x, y])
    check(s, blurred, *matrices((5, 6)))


@pytest.mark.parametrize("device", DEVICES)
def test_a_gpu_thread_fetches_for_its_own_later_iterations(device):
    A, B, C = matmul()
    s = schedule(A, B, C, target="cuda")
    i, j, r = s.get_loops(C)
    s.bind(i, "blockIdx.x")
    s.bind(j, "threadIdx.x")
    with refused(s, "i is bound to blockIdx.x", "serial loop"):
        s.prefetch(C, A, i, 1)
    s.prefetch(C, B, r, 4)
    assert "prefetch" in check(s, np.matmul, *products(), place=device).asm
