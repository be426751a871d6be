"""Schedules of the reducers that users define, and of scans."""

import numpy as np
import pytest
from support.checks import check, lowered, numbers, refused, schedule, spread, temporaries
from support.cuda import DEVICES
from support.cycles import INTEGER_TABLES, INTEGERS, TABLES, X, compose, composed, m, moments, n

import cinnpy as cn
from cinnpy.ir.nodes.stmt import For

r = cn.reduce_axis(n, name="r")
LONG = (numbers(2, 150, dtype="int32"),)


def variance(target="cpu", dtype="float32"):
    A = cn.placeholder((m, n), dtype, name="A")
    count, _, squares = cn.compute((m,), lambda i: moments((1.0, A[i, r], 0.0), r), name="W")
    return schedule(A, cn.compute((m,), lambda i: squares[i] / count[i], name="V"), target=target)


def check_variance(s, place="cpu"):
    calls = [(numbers(*shape),) for shape in [(5, 37), (1, 2), (0, 3), (9, 8)]]
    check(s, lambda x: x.var(1, float), *calls, place=place, rtol=1e-5)


def composition(target="cpu"):
    parts = cn.compute((m,), lambda i: compose((INTEGERS[i, r] | 1, INTEGERS[i, r]), r), name="F")
    return schedule(INTEGERS, *parts, target=target)


def check_composition(s, place="cpu"):
    def reference(x):
        return tuple(y[:, -1] for y in composed(np.pad(x, [(0, 0), (1, 0)])))

    check(s, reference, *INTEGER_TABLES, LONG, place=place)


@pytest.mark.parametrize(("part", "axis"), [(0, 0), (1, 1)])
def test_partial_results_of_a_tuple_in_threads_or_lanes(part, axis):
    s = variance()
    loop = s.split(s.get_loops("W")[1], [[3, -1], [-1, 8]][part])[part]
    s.rfactor(loop, axis)
    (s.parallel, s.vectorize)[part](loop)
    check_variance(s)


@pytest.mark.parametrize("step", ["compute_at", "reverse_compute_at"])
def test_all_the_parts_move_and_shrink_together(step):
    s = variance()
    moved, host = "WV" if step == "compute_at" else "VW"
    outer, _ = s.split(s.get_loops(host)[0], [-1, 4])
    getattr(s, step)(moved, outer)
    s.vectorize(s.get_loops("W")[1])
    s.parallel(outer)
    assert list(temporaries(s).values()) == [(4,)] * 3
    check_variance(s)


def test_cache_write_of_a_tuple():
    s = composition()
    outer, inner = s.split(s.get_loops("F")[0], [-1, 4])
    s.cache_write("F", "local")
    for store in s.get_consumers("F"):
        s.reverse_compute_at(store, outer)
    assert list(temporaries(s).values()) == [(4,)] * 2
    s.vectorize(inner)
    check_composition(s)


@pytest.mark.parametrize("factors", [[4, -1], [-1, 4], [2, 3, -1]])
def test_a_reducer_that_does_not_commute_is_factored_into_runs(factors):
    s = composition()
    outer, *_, inner = s.split(s.get_loops("F")[1], factors)
    with refused(s, "does not commute", "Factor the outermost"):
        s.rfactor(inner)
    with refused(s, "does not commute", "out of order"):
        s.reorder([inner, outer])
    s.rfactor(outer, 1)
    if factors[0] == 4:
        s.reorder([inner, outer])
        s.vectorize(outer)
    else:
        s.parallel(outer)
    check_composition(s)


def test_two_axes_of_a_reducer_that_does_not_commute_are_fused_but_not_swapped():
    q = cn.reduce_axis(m, name="q")
    s = schedule(INTEGERS, cn.compute((), lambda: compose((INTEGERS[q, r] | 1, INTEGERS[q, r]), [q, r]), name="F")[1])
    loops = s.get_loops("F")
    with refused(s, "out of order"):
        s.reorder(loops[::-1])
    s.rfactor(s.split(s.fuse(loops), [3, -1])[0])
    check(s, lambda x: composed(np.append(np.int32(0), x)[None])[1][0, -1], *INTEGER_TABLES)


@pytest.mark.parametrize("device", DEVICES)
def test_gpu_threads_share_a_reduction_of_a_tuple(device):
    s = variance("cuda")
    (i,) = s.get_loops("V")
    s.compute_at("W", i)
    s.bind(i, "blockIdx.x")
    s.bind(s.split(s.get_loops("W")[-1], [-1, 64])[1], "threadIdx.x")
    check_variance(s, device)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("threads", "axis"), [(96, "threadIdx.x"), (5, "threadIdx.y")])
def test_gpu_threads_keep_the_order_of_the_terms(device, threads, axis):
    s = composition("cuda")
    i, terms = s.get_loops("F")
    strided = s.copy()
    inner = strided.split(terms, [-1, threads])[1]
    with refused(strided, "does not commute"):
        strided.bind(inner, axis)
    s.bind(s.split(terms, [threads, -1])[0], axis)
    spread(s, "F", threads=4) if axis != "threadIdx.x" else s.bind(i, "blockIdx.x")
    check_composition(s, device)


def running_composition(reverse, target="cpu"):
    odd = cn.compute((m, n), lambda i, j: INTEGERS[i, j] | 1, name="odd")
    s = schedule(INTEGERS, *cn.scan(compose, (odd, INTEGERS), 1, reverse, name="S"), target=target)
    s.compute_inline("odd")
    order = slice(None, None, -1 if reverse else 1)
    return s, lambda x: tuple(y[:, order] for y in composed(x[:, order]))


@pytest.mark.parametrize(("factors", "reverse"), [([-1, 4], False), ([-1, 4], True), ([3, -1], True)])
def test_rfactor_makes_a_scan_parallel(factors, reverse):
    s, reference = running_composition(reverse)
    chunk, step = s.split(s.get_loops("S")[1], factors)
    with refused(s, "must run in order"):
        s.parallel(chunk)
    with refused(s, "not the outer part"):
        s.rfactor(step)
    partial = s.rfactor(chunk)
    assert s.get_loops(partial)[1] == chunk  # so each chunk is scanned into a buffer of its own length
    for loop in (chunk, s.get_loops("S_totals")[1]):
        s.parallel(loop)
    s.vectorize(step, 4)
    assert sum(loop.kind == "parallel" for loop in lowered(s, For)) >= 2
    check(s, reference, *INTEGER_TABLES)


@pytest.mark.parametrize("reducer", ["reduce_sum", "reduce_argmax"])
def test_rfactor_of_a_built_in_scan_twice(reducer):
    s = schedule(X, cn.scan(getattr(cn, reducer), X, 1, name="S"))
    plain = cn.interpret(s)
    s.rfactor(s.split(s.get_loops("S")[1], [-1, 3])[0])
    s.rfactor(s.split(s.get_loops("S_carry")[1], [-1, 2])[0])
    check(s, plain, *TABLES)


@pytest.mark.parametrize("device", DEVICES)
def test_a_scan_across_the_threads_of_a_block(device):
    s, reference = running_composition(False, "cuda")
    i, j = s.get_loops("S")
    chunk, _ = s.split(j, [8, -1])
    s.rfactor(chunk)
    s.bind(i, "blockIdx.x")
    s.bind(chunk, "threadIdx.x")
    for name in ("S_carry", "S_totals"):
        s.compute_at(name, i)
    s.bind(s.get_loops("S_totals")[1], "threadIdx.x")
    kernel = check(s, reference, *INTEGER_TABLES, LONG, place=device)
    assert kernel.source.count("__global__") == 1


@pytest.mark.parametrize("device", DEVICES)
def test_a_scan_across_gpu_blocks(device):
    s, reference = running_composition(True, "cuda")
    s.rfactor(s.split(s.get_loops("S")[1], [-1, 4])[0])
    for name in ("S", "S_totals"):
        row, chunk = s.get_loops(name)[:2]
        block, thread = s.split(chunk, [-1, 8])
        for loop, axis in {row: "blockIdx.y", block: "blockIdx.x", thread: "threadIdx.x"}.items():
            s.bind(loop, axis)
    spread(s, "S_carry")
    check(s, reference, *INTEGER_TABLES, LONG, place=device)


def test_a_factored_scan_of_halves_carries_float32():
    H = cn.placeholder((n,), "float16", name="H")
    s = schedule(H, cn.cumsum(H, 0, name="S"))
    s.rfactor(s.split(s.get_loops("S")[0], [-1, 7])[0])
    check(s, lambda h: h.cumsum(dtype=np.float32).astype(h.dtype), (np.ones(2300, np.float16),), interpret=False)
