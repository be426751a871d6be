"""One kernel over lists of arrays."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.runtime import add_kernel, gather_module, matmul_schedule, natively

import cinnpy as cn


def arrays(sizes, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.random(size, np.float32) for size in sizes]


def test_items_have_sizes_and_scalars_of_their_own():
    n, alpha = cn.Var("n"), cn.Var("alpha", "float64")
    a, b = cn.placeholder((n, n), "float64"), cn.placeholder((n, n), "float64")
    c = cn.compute((n, n), lambda i, j: a[i, j] + b[i, j], name="c")
    d = cn.compute((n, n), lambda i, j: c[i, j] + b[i, j], name="d")
    s = cn.Schedule(cn.lower("chain", [a, b, alpha, cn.compute((n,), lambda i: d[i, 0] + alpha)]))
    s.compute_inline("c")
    s.compute_inline("d")
    kernel, rng = cn.build(s), np.random.default_rng(0)
    xs, ys = ([rng.random((size, size)) for size in (32, 16, 0, 8)] for _ in range(2))
    for alphas in (0.5, (1.0, 2, 3.0, np.float64(4))):
        with natively():
            results = kernel.map(xs, ys, alphas)
        for x, y, each, result in zip(xs, ys, np.broadcast_to(alphas, 4), results, strict=True):
            assert_array_equal(result, (x + y + y)[:, :1].ravel() + each)


def test_a_thousand_items_allocated_passed_and_in_place():
    sizes = np.random.default_rng(0).integers(16, 1025, 1000)
    xs, ys, outs = arrays(sizes), arrays(sizes, 1), arrays(sizes)
    expected = np.concatenate(xs) + np.concatenate(ys)
    with natively():
        allocated, passed = add_kernel().map(xs, ys), add_kernel().map(xs, ys, outs)
        updated = add_kernel().map(xs, ys, xs)
    assert [*map(id, passed + updated)] == [*map(id, outs + xs)]
    for results in (allocated, passed, updated):
        assert_array_equal(np.concatenate(results), expected)


def test_items_with_parallel_loops_and_temporaries():
    kernel, shapes = cn.build(matmul_schedule()), [(5, 7, 40), (1, 1, 1), (33, 0, 17), (20, 30, 100)]
    xs, ys = arrays([shape[:2] for shape in shapes]), arrays([shape[1:] for shape in shapes])
    for x, y, result in zip(xs, ys, kernel.map(xs, ys), strict=True):
        assert_allclose(result, x.astype(float) @ y, rtol=1e-5)


def test_items_of_mixed_kinds():
    torch = pytest.importorskip("torch")
    a, b = arrays([6, 6])
    xs, outs = [a, a[::-1], torch.from_numpy(a), a.astype(">f4")], [torch.empty(6), *np.empty((6, 3), np.float32).T]
    for results in (add_kernel().map(xs, b), add_kernel().map(xs, b, outs)):
        assert_array_equal([np.asarray(each) for each in results], [np.asarray(x) + b for x in xs])
    with natively():
        assert_array_equal(add_kernel().map([xs[2]] * 2, b), [a + b] * 2)


def test_several_outputs_give_tuples():
    A = cn.placeholder((2,))
    kernel = cn.build(cn.lower("ends", [A, cn.compute((), lambda: A[0]), cn.compute((), lambda: A[1])]))
    assert kernel.map(list(np.float32([[1, 2], [3, 4]]))) == [(1, 2), (3, 4)]


def test_no_items():
    assert add_kernel().map([], []) == add_kernel().map([], [], []) == []


def test_all_inputs_are_read_before_any_output_is_written():
    rng, refused = np.random.default_rng(0), 0
    for _ in range(600):
        memory = rng.random(40, np.float32)
        places = [
            [
                slice(at, at + 3 * step, step)
                for at, step in zip(rng.integers(0, 17, 3) * 2, rng.choice([1] * 7 + [2], 3), strict=True)
            ]
            for _ in range(3)
        ]
        if rng.random() < 0.5:
            places[0] = places[2]
        expected, writes = memory.copy(), np.zeros(40, int)
        for a, b, out in zip(*places, strict=True):
            expected[out] = memory[a] + memory[b]
            writes[out] += 1
        args = [[memory[place] for place in column] for column in places]
        if writes.max() > 1:
            refused, expected = refused + 1, memory.copy()
            with pytest.raises(cn.ArgumentError, match=r"outputs C of item \d and C of item \d overlap"):
                add_kernel().map(*args)
        else:
            add_kernel().map(*args)
        assert_array_equal(memory, expected, str(places))
    assert 50 < refused < 400


def test_a_bad_item_is_named_before_anything_is_written():
    kernel, good = cn.build(gather_module()), np.ones(5, np.float32)
    positions, outs = np.array([0, 1]), list(np.zeros((3, 2), np.float32))
    for bad, message in ((np.ones(5), "X must have elements of type float32"), (good[:2], ".*n = 2")):
        with pytest.raises(cn.ArgumentError, match=f"Item 2: {message}"):
            kernel.map([good, good, bad], positions, outs)
    assert not np.any(outs)
    with pytest.raises(cn.ArgumentError, match=r"Item 1: .*X"):
        kernel.map(good, [positions, positions + 5, positions])


def test_lists_that_do_not_fit():
    (a,) = arrays([4])
    for args, message in [
        ((a, a), "needs a list"),
        (([a, a], [a]), "A has 2, B has 1"),
        (([a, a], a, a.copy()), "C is an output"),
        (([a],), "given 1 argument,"),
    ]:
        with pytest.raises(cn.ArgumentError, match=message):
            add_kernel().map(*args)
