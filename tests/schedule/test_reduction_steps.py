"""Every kind of reduction under every way of running one."""

import numpy as np
import pytest
from support.checks import (
    PLACES,
    check,
    matmul,
    numbers,
    products,
    raises,
    refused,
    schedule,
    spread,
    target_of,
    temporaries,
)
from support.cuda import DEVICES

import cinnpy as cn

m, n = cn.Var("m"), cn.Var("n")
M = cn.placeholder((m, n), name="M")
NAN, INF = np.nan, np.inf


def serial(s, block):
    spread(s, block)


def lanes(s, block):
    inner = s.split(s.get_loops(block)[-1], [-1, 4])[1]
    s.rfactor(inner, -1)
    s.vectorize(inner)


def chunks(s, block):
    outer = s.split(s.get_loops(block)[-1], [3, -1])[0]
    s.rfactor(outer)
    s.parallel(outer)


def chunks_of_lanes(s, block):
    outer, _, inner = s.split(s.get_loops(block)[-1], [2, -1, 4])
    s.rfactor(outer)
    s.rfactor(inner, -1)
    s.parallel(outer)
    s.vectorize(inner)


def blocked(s, block):
    outer = s.split(s.get_loops(block)[-1], [-1, 3])[0]
    s.rfactor(outer)
    s.reverse_compute_at(block, outer)


def threads(s, block):
    row, r = s.get_loops(block)
    s.bind(row, "blockIdx.x")
    s.bind(s.split(r, [-1, 6])[1], "threadIdx.x")


def gpu_blocks(s, block):
    row, r = s.get_loops(block)
    outer, _, inner = s.split(r, [3, -1, 4])
    s.rfactor(outer)
    s.bind(row, "blockIdx.y")
    s.bind(outer, "blockIdx.x")
    s.bind(inner, "threadIdx.x")
    spread(s, block)


WAYS = [("cpu", way) for way in (serial, lanes, chunks, chunks_of_lanes, blocked)]
WAYS += [("emulated", way) for way in (threads, gpu_blocks)]
WAYS += [pytest.param("gpu", way, marks=pytest.mark.gpu) for way in (threads, gpu_blocks)]


def over_rows(source, reduce, **options):
    r = cn.reduce_axis(source.shape[1], name="r")
    return cn.compute(source.shape[:1], lambda i: reduce(source[i, r], r, **options))


def scheduled(place, way, inputs, outputs):
    s = schedule(*inputs, *outputs, target=target_of(place))
    for output in outputs:
        way(s, output)
    return s


@pytest.mark.parametrize(("place", "way"), WAYS)
def test_ties_nans_and_infinities(place, way):
    kinds = ["argmax", "argmin", "max", "min", "any", "all"]
    outputs = [over_rows(M, getattr(cn, f"reduce_{kind}")) for kind in kinds]
    rows = [[[2, 4, 3, 4, 4]], [[1, NAN, 5, NAN]], [[-INF, -INF], [INF, INF], [-0.0, 0.0]], [[*range(15), NAN]]]
    rows += [numbers(3, 29, low=-4, high=0), numbers(2, 14, low=0, high=3), np.zeros((1, 1)), np.zeros((0, 3))]
    calls = [(np.array(each, np.float32),) for each in rows]
    s = scheduled(place, way, [M], outputs)
    check(s, lambda a: tuple(getattr(np, kind)(a, axis=1) for kind in kinds), *calls, place=place)


@pytest.mark.parametrize(("place", "way"), WAYS)
def test_accumulators_have_their_own_type(place, way):
    small, half, brain = (cn.placeholder((m, n), dtype) for dtype in ("int8", "float16", "bfloat16"))
    outputs = [over_rows(source, cn.reduce_sum) for source in (small, half, brain)]
    outputs += [over_rows(small, cn.reduce_prod, dtype="uint16")]
    assert [output.dtype for output in outputs] == ["int64", "float16", "bfloat16", "uint16"]
    s = scheduled(place, way, [small, half, brain], outputs)

    def reference(x, *_):
        ones = np.full(len(x), x.shape[1])
        return x.sum(1, np.int64), ones, ones, x.prod(1, np.uint16)

    def call(*shape):
        return numbers(*shape, dtype="int8", low=-128, high=128) | 1, np.ones(shape, "f2"), np.ones(shape, "bfloat16")

    kernel = check(s, reference, call(2, 13), call(2, 0), place=place)
    np.testing.assert_array_equal(np.array(kernel(*call(1, 4096))[1:3], float), [[4096], [4096]])


@pytest.mark.parametrize("place", PLACES)
def test_a_half_precision_mean_of_more_values_than_the_type_can_count(place):
    X, r = cn.placeholder((n,), "float16"), cn.reduce_axis(n)
    mean = cn.compute((), lambda: cn.reduce_sum(X[r], r, name="total") / n)
    exact = cn.compute((), lambda: cn.cast(cn.reduce_sum(X[r], r, name="wide", dtype="float32") / n, "float16"))
    s = schedule(X, mean, exact, target=target_of(place))
    for block in ("total", "wide"):
        lanes(s, block) if place == "cpu" else s.bind(s.split(*s.get_loops(block), [-1, 32])[1], "threadIdx.x")
    # The sum is a float16 too, and the nearest to 50,000 is 49,984.
    halves = np.full(100_000, 0.5, np.float16)
    check(s, lambda _: (np.float16(49_984 / 100_000), 0.5), (halves,), place=place, interpret=False)


@pytest.mark.parametrize("place", PLACES)
def test_a_sum_of_10_split_into_20_parts(place):
    X, r = cn.placeholder((10,)), cn.reduce_axis(10)
    s = schedule(X, cn.compute((), lambda: cn.reduce_sum(X[r], r), name="S"), target=target_of(place))
    outer, _ = s.split(*s.get_loops("S"), [20, -1])
    factored = s.copy()
    factored.rfactor(outer)
    if place != "cpu":
        s.bind(outer, "threadIdx.x")
        factored.bind(outer, "blockIdx.x")
        factored.bind(*factored.get_loops("S"), "threadIdx.x")
    for each in (s, factored):
        check(each, lambda _: 55, (np.arange(1, 11, dtype=np.float32),), place=place)


@pytest.mark.parametrize("place", PLACES)
def test_an_int8_matmul_multiplies_in_int32(place):
    k = cn.Var("k")
    A, B, r = cn.placeholder((m, k), "int8"), cn.placeholder((k, n), "int8"), cn.reduce_axis(k)
    C = cn.compute((m, n), lambda i, j: cn.reduce_sum(A[i, r] * B[r, j], r, dtype="int32"))
    s = schedule(A, B, C, target=target_of(place))
    s.vectorize(s.get_loops(C)[1], 4)
    spread(s, C)
    a, b = (numbers(*shape, dtype="int8", low=-128, high=128) for shape in ((3, 9), (9, 7)))
    check(s, lambda a, b: a.astype(np.int32) @ b, (a, b), place=place)


def test_rfactor_keeps_the_loops_and_the_name_stays_with_the_combining_block():
    A, r = cn.placeholder((5, 7)), cn.reduce_axis(7)
    for axis, shape in ((0, (3, 5)), (1, (5, 3))):
        s = schedule(A, cn.compute((5,), lambda i: cn.reduce_sum(A[i, r], r), name="S"))
        row, column = s.get_loops("S")
        outer, inner = s.split(column, [-1, 3])
        with refused(s, "reduction loop of no block"):
            s.rfactor(row)
        with refused(s, "the axis must be"):
            s.rfactor(inner, 2)
        partial = s.rfactor(inner, axis)
        assert s.get_loops(partial) == [row, outer, inner] and s.get_producers("S") == [partial]
        assert temporaries(s) == {"S_rf": shape}
        check(s, lambda a: a.sum(1), (numbers(5, 7),))


def test_a_blocked_reduction_keeps_its_accumulator_tile_sized():
    s = schedule(*matmul())
    i, j, r = s.get_loops("C")
    io, jo, ii, ji = s.tile(i, j, 2, 4)
    ro, ri = s.split(r, [-1, 3])
    s.reorder([ro, io, jo, ri, ii, ji])
    s.rfactor(ro)
    s.reverse_compute_at("C", jo)
    s.vectorize(ji)
    s.parallel(io)
    assert temporaries(s) == {"C_rf": (1, 2, 4)}
    with refused(s, "reduction loop of block C"):
        s.parallel(ro)
    check(s, np.matmul, *products())


def embedding_bag(target):
    bags, count = cn.Var("bags"), cn.Var("count")
    starts, rows = cn.placeholder((bags + 1,), "int32", name="starts"), cn.placeholder((count,), "int64", name="rows")

    def bag(b, j):
        r = cn.reduce_axis(starts[b + 1] - starts[b], name="r")
        return cn.reduce_sum(M[rows[starts[b] + r], j], r)

    return schedule(M, starts, rows, cn.compute((bags, n), bag, name="bag"), target=target)


def bagged(table, starts, rows):
    return np.array([table[rows[a:b]].sum(0) for a, b in zip(starts, starts[1:], strict=False)])  # noqa: RUF007


BAGS = numbers(6, 7), np.array([0, 3, 3, 14, 12, 13], np.int32), numbers(14, dtype="int64", low=-6, high=6)


@pytest.mark.parametrize("way", ["columns", "rows", "rfactor"])
def test_an_embedding_bag(way):
    s = embedding_bag("cpu")
    b, j, r = s.get_loops("bag")
    if way == "columns":
        s.reorder([r, j])
        s.vectorize(j, 4)
        s.parallel(b)
    elif way == "rows":
        s.vectorize(b, 4)
    else:
        with refused(s, "depends on data", "factor the inner part"):
            s.rfactor(r)
        lanes(s, "bag")
    kernel = check(s, bagged, BAGS)
    with raises(cn.ArgumentError, "rows"):
        kernel(BAGS[0], np.array([0, 15], np.int32), BAGS[2])


@pytest.mark.parametrize("device", DEVICES)
def test_an_embedding_bag_with_columns_on_threads(device):
    s = embedding_bag("cuda")
    b, j, _ = s.get_loops("bag")
    s.bind(b, "blockIdx.x")
    s.bind(s.split(j, [-1, 4])[1], "threadIdx.x")
    check(s, bagged, BAGS, place=device)
