"""The primitives that say where and how values are stored."""

import numpy as np
import pytest
from support.checks import (
    IMAGES,
    PLACES,
    blur,
    blurred,
    check,
    matmul,
    matrices,
    numbers,
    products,
    refused,
    schedule,
    spread,
    target_of,
    temporaries,
    vectors,
)
from support.cuda import DEVICES

import cinnpy as cn


def test_a_matmul_with_a_register_tile_and_a_packed_panel():
    A, B, C = matmul()
    s = schedule(A, B, C)
    i, j, r = s.get_loops("C")
    io, ii = s.split(i, [-1, 6])
    jo, jm, ji = s.split(j, [-1, 8, 16])
    s.reorder([jo, io, jm, r, ii, ji])
    store = s.cache_write("C", "local")
    s.reverse_compute_at(store, jm)
    panel = s.cache_read("C", B, "global")
    s.compute_at(panel, jo)
    s.transform_layout(panel, lambda r, j: (j // 16, r, j % 16))
    s.vectorize(ji)
    s.unroll(ii)
    s.parallel(jo)
    s.vectorize(s.get_loops(store)[-1])
    s.vectorize(s.get_loops(panel)[-1], 16)
    assert s.get_loops(C) == s.get_loops("C") == [jo, io, jm, r, ii, ji]
    assert {name: str(shape) for name, shape in temporaries(s).items()} == {
        "B_global": "(8, k, 16)",
        "C_local": "(6, 16)",
    }
    check(s, np.matmul, *products((7, 17, 2), (0, 3, 2), (3, 4, 0)))
    check(s, np.matmul, *products((6, 128, 1), (5, 127, 9), (61, 259, 33)), interpret=False)


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("depth", [None, 0, 1])
def test_cache_write_after_a_split_that_does_not_divide(place, depth):
    A = cn.placeholder((28,), name="A")
    s = schedule(A, cn.compute((28,), lambda i: A[i] + 1, name="B"), target=target_of(place))
    spread(s, "B", threads=16) if place != "cpu" else s.split(*s.get_loops("B"), [-1, 16])
    store = s.cache_write("B", ["shared", "local"][depth] if depth is not None else "global")
    spread(s, store) if depth is None else s.reverse_compute_at(store, s.get_loops("B")[depth])
    check(s, lambda a: a + 1, *vectors(28), place=place)


def test_a_block_stands_for_its_buffer_where_a_tensor_is_wanted():
    A, B, C = matmul()
    s = schedule(A, B, C)
    i, j, _ = s.get_loops(C)
    first = s.cache_read(C, A, "shared")
    second = s.cache_read(C, first, "local")
    assert s.get_producers(second) == [first] and s.get_producers(C) == [second]
    s.compute_at(second, s.split(j, [-1, 2])[0])
    s.compute_at(first, s.split(i, [-1, 3])[0])
    check(s, np.matmul, *products())
    with refused(s, "C does not read A", "It reads A_shared_local, B"):
        s.cache_read(C, A, "local")
    with refused(s, "Did you mean 'shared'?"):
        s.cache_read(C, B, "Shared")


def test_the_temporary_of_a_half_precision_sum_is_float32():
    A, r = cn.placeholder((2, 4096), "float16"), cn.reduce_axis(4096)
    s = schedule(A, cn.compute((2,), lambda i: cn.reduce_sum(A[i, r], r), name="S"))
    s.reorder(s.get_loops("S")[::-1])
    s.cache_write("S", "local")
    assert [x.dtype for x in s.module.functions[0].temp_buffers] == ["float32"]
    check(s, lambda _: [4096, 4096], (np.ones((2, 4096), np.float16),), interpret=False)


@pytest.mark.parametrize(
    "layout",
    [
        lambda y, x: (x, y),
        lambda y, x: (y // 2, x // 4, y % 2, x % 4),
        lambda y, x: (y, x + y),
        lambda y, x: (y, 2 * x),
    ],
)
@pytest.mark.parametrize("is_tiled", [False, True])
def test_transform_layout(layout, is_tiled):
    s = schedule(*blur())
    if is_tiled:
        s.compute_at("X", s.tile(*s.get_loops("Y"), 3, 5)[1])
    loops = s.get_loops("X")
    s.transform_layout("X", layout)
    assert s.get_loops("X") == loops
    check(s, blurred, *IMAGES)


def test_a_buffer_is_padded_to_whole_tiles_and_aligned():
    s = schedule(*blur((5, 10)))
    s.transform_layout("X", lambda y, x: (x // 4, y, x % 4))
    assert temporaries(s) == {"X": (3, 7, 4)}
    s.storage_align("X", -2, 8, 5)
    assert temporaries(s) == {"X": (3, 7, 5)}
    check(s, blurred, *matrices((7, 12)))


@pytest.mark.parametrize(
    ("layout", "reason"),
    [
        (lambda y, x: (y, x // 2), "would both be stored"),
        (lambda y, x: y + x, "would both be stored"),
        (lambda y, x: (y, x - 1), "negative index"),
        (lambda y: (y,), "does not map 2 indices"),
        (lambda y, x: (y, x / 2), "Use only"),
        (lambda y, x: (y, x * y), "Use only"),
        (lambda y, x: (y, x if x > 2 else 0), "Use only"),
        ((1, 0), "expected a function"),
    ],
)
def test_a_bad_layout_is_refused(layout, reason):
    s = schedule(*blur())
    with refused(s, reason):
        s.transform_layout("X", layout)


def test_the_storage_of_an_output_is_fixed():
    s = schedule(*blur())
    for name, *args in [("set_buffer", "local"), ("storage_align", 0, 8, 1), ("transform_layout", lambda y, x: (x, y))]:
        with refused(s, "Y is an output", "cache_write"):
            getattr(s, name)("Y", *args)
    with refused(s, "shared memory"):
        s.double_buffer("X")


@pytest.mark.parametrize("device", DEVICES)
def test_a_local_temporary_holds_only_its_own_thread_s_elements_densely(device):
    A = cn.placeholder((cn.Var("n"),), name="A")
    s = schedule(A, cn.compute(A.shape, lambda i: A[i] * 2, name="B"), target="cuda")
    block, step, thread = s.split(*s.get_loops("B"), [-1, 4, 8])
    s.reorder([thread, step])
    s.bind(block, "blockIdx.x")
    s.bind(thread, "threadIdx.x")
    shared = s.cache_read("B", A, "shared")
    s.compute_at(s.cache_read("B", shared, "local"), thread)
    s.compute_at(shared, block)
    assert temporaries(s) == {"A_shared": (32,), "A_shared_local": (4,)}
    check(s, lambda a: a * 2, (numbers(45),), place=device)


@pytest.mark.parametrize("read", [0, 1])
def test_cache_read_takes_one_of_several_reads_and_its_copy_covers_only_that(read):
    X = cn.placeholder((40,), name="X")
    Y = cn.compute((32,), lambda i: X[i] - X[39 - i], "Y")
    s = schedule(X, Y)
    outer, _ = s.split(s.get_loops(Y)[0], [-1, 4])
    with pytest.raises(cn.ScheduleError, match="read"):
        s.cache_read(Y, X, "local", read=2)
    s.compute_at(s.cache_read(Y, X, "local", read=read), outer)
    assert str(temporaries(s)["X_local"]) == "(4,)"
    operands = str(s).rpartition("] = ")[2].split(" - X")
    assert ["_local" in x for x in operands] == [read == 0, read == 1]
    x = np.arange(40, dtype=np.float32) ** 2
    assert np.array_equal(cn.build(s)(x), x[:32] - x[:7:-1])
