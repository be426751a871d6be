"""Arguments that are changed in place, and the module behind a NumPy function."""

import pickle
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import cinnpy as cn

TAPS = np.linspace(0, 1, 20)


@cn.jit(numpy=True)
def relax(u, rate, steps):
    for _ in range(steps):
        for i in range(1, len(u)):
            change = rate * (u[i - 1] - u[i])
            u[i] += change * TAPS
    return u.sum()


def relaxed(u, rate, steps):
    return relax.__wrapped__(u, rate, steps)


def grid():
    return np.arange(120.0).reshape(6, 20) % 7


@pytest.mark.parametrize(
    "view", [lambda x: x[:6, :20], lambda x: x[::-2, ::2], lambda x: x.reshape(40, 12)[::2, :6].T], ids=range(3)
)
def test_a_view_is_changed_and_the_rest_of_its_base_is_not(view):
    ours, theirs = (np.arange(480.0).reshape(12, 40) % 7 for _ in range(2))
    assert relax(view(ours), 0.5, 3) == pytest.approx(relaxed(view(theirs), 0.5, 3))
    np.testing.assert_allclose(ours, theirs)


def test_a_changed_argument_is_not_copied():
    @cn.jit(numpy=True)
    def scale(a, b):
        a *= 2
        a[0] += b[0]

    a, b = np.ones((1000, 1000)), np.ones((1000, 1000))
    assert "alloc" not in str(scale.schedule(a, b))
    scale(a, b)
    tracemalloc.start()
    scale(a, b)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10_000
    assert (a[0, 0], a[1, 0]) == (7, 4)


def test_arguments_that_overlap_are_refused_only_if_one_is_changed():
    add, x = cn.jit(lambda a, b: np.add(a, b, out=a), numpy=True), np.arange(8.0)
    with pytest.raises(cn.ArgumentError, match="a and b share memory"):
        add(x[1:], x[:-1])
    assert add(x[::2], x[1::2]).tolist() == [1, 5, 9, 13]
    assert cn.jit(lambda a, b: a - b, numpy=True)(x, x).tolist() == [0] * 8


def test_a_read_only_argument_cannot_be_changed():
    (u := grid()).flags.writeable = False
    with pytest.raises(cn.ArgumentError, match=r"u .*read-only"):
        relax(u, 0.5, 1)


def test_a_subclass_of_ndarray_is_refused():
    with pytest.raises(cn.ArgumentError, match="u is a recarray"):
        relax(grid().view(np.recarray), 0.5, 1)


def test_a_new_float_needs_no_new_kernel_unless_a_branch_does(monkeypatch):
    built, build = [], cn.jit.__globals__["build"]
    monkeypatch.setitem(cn.jit.__globals__, "build", lambda s: built.append(s) or build(s))
    f = cn.jit(lambda x, a, b: x * a if b > 0 else x - a, numpy=True)
    found = [f(np.ones(1), a, b)[0] for a, b in ((2.0, 1.0), (3.0, 1.0), (3.0, -1.0))]
    assert (found, len(built)) == ([2, 3, -2], 2)


def test_it_calls_other_jit_functions():
    softmax = cn.jit(lambda t: cn.ops.softmax(t, -1))
    found = cn.jit(lambda u: softmax(u * 2) * relax(u, 0.5, 2), numpy=True)(ours := grid())
    expected = softmax((theirs := grid()) * 2) * relaxed(theirs, 0.5, 2)
    np.testing.assert_allclose([found, ours], [expected, theirs])


def test_the_module_has_the_users_names_and_is_scheduled_by_hand():
    s = cn.Schedule(relax.lower(grid(), 0.5, 3))
    _, rows, columns = s.get_loops("u_update")
    with pytest.raises(cn.ScheduleError, match="u_update"):
        s.parallel(rows)
    with pytest.raises(cn.ScheduleError, match="u_update"):
        s.reorder([rows, s.get_loops("u_update")[0]])
    s.vectorize(columns, 4)
    expected = relaxed(theirs := grid(), 0.5, 3)
    for kernel in (cn.build(s), cn.interpret(s), pickle.loads(pickle.dumps(cn.build(s)))):
        _, total = kernel(*relax.inputs(ours := grid(), 0.5, 3))
        assert total == pytest.approx(expected)
        np.testing.assert_allclose(ours, theirs)


def test_a_read_cannot_be_inlined_past_an_update():
    @cn.jit(numpy=True)
    def rotate(a):
        for i in range(1, len(a)):
            kept = a[0] * 2
            a[0] = a[i]
            a[i] = (kept * a[0]).sum()

    s = cn.Schedule(rotate.lower(grid()))
    with pytest.raises(cn.ScheduleError, match=r"changes a in place, and .* would access it at another time"):
        s.compute_inline("kept")
    rotate(ours := grid())
    rotate.__wrapped__(theirs := grid())
    np.testing.assert_allclose(ours, theirs)


def test_a_copy_of_an_array_that_changes_is_not_kept_between_steps():
    @cn.jit(numpy=True)
    def smear(a):
        for _ in range(3):
            for _ in range(3):
                doubled = a[::-1] * 2
                a += doubled % 5

    s = cn.Schedule(smear.lower(np.arange(4.0)))
    outer, inner, _ = s.get_loops("a_update")
    reader = s.get_producers("a_update")[-1]
    copy = s.cache_read(reader, "a", "local")
    s.simple_compute_at(copy, inner)
    with pytest.raises(cn.ScheduleError, match="may go stale"):
        s.store_at(copy, outer)


def test_the_automatic_schedule_can_be_replayed():
    s = relax.schedule(grid(), 0.5, 3)
    again = cn.Schedule(relax.lower(grid(), 0.5, 3))
    s.trace.apply(again)
    assert str(again) == str(s)


def test_a_stored_kernel_that_updates_in_place_still_opens():
    """The file is never to be made again."""
    kernel = pickle.loads((Path(__file__).parents[1] / "data/kernels_v1_updates.pickle").read_bytes())
    expected = relaxed(theirs := grid(), 0.5, 3)
    _, total = kernel(ours := grid(), 0.5, TAPS)
    assert total == pytest.approx(expected)
    np.testing.assert_allclose(ours, theirs)


def test_a_tuned_schedule_is_used(tmp_path):
    f = cn.jit(relax.__wrapped__, numpy=True, records=tmp_path / "records.jsonl")
    f.tune(ours := grid(), 0.5, 3, seconds=0.5, progress=False)
    np.testing.assert_array_equal(ours, grid())
    assert f(ours, 0.5, 3) == pytest.approx(relaxed(grid(), 0.5, 3))
    assert "1 of 1 signatures had a tuned schedule" in repr(f)
