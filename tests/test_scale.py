"""Long chains and stacked diamonds cost work in proportion to their size. Work is counted in calls, not timed."""

import cProfile
import functools
import gc

import numpy as np
import pytest
from support.checks import numbers

import cinnpy as cn


def chain(count):
    tensors = [cn.placeholder((cn.Var("n"),), "int32", name="A")]
    for _ in range(count):
        tensors.append(cn.compute(tensors[0].shape, lambda i: tensors[-1][i] * 3 + 1))
    return tensors, lambda x: functools.reduce(lambda x, _: x * 3 + 1, range(count), x)


def diamonds(count):
    tensors = [cn.placeholder((cn.Var("n"),), "int32", name="A")]
    shape = tensors[0].shape
    for _ in range(count):
        tensors.append(cn.compute(shape, lambda i: tensors[-1][i] * 3))
        tensors.append(cn.compute(shape, lambda i: tensors[-2][i] >> 2))
        tensors.append(cn.compute(shape, lambda i: tensors[-2][i] ^ tensors[-1][i]))
    return tensors, lambda x: functools.reduce(lambda x, _: x * 3 ^ x >> 2, range(count), x)


def cost(make, count, order):
    """The calls that each phase makes, and the length of the printed IR."""
    costs = {}
    gc.collect()  # or the callbacks of earlier tests' garbage would be counted

    def phase(name, work):
        with cProfile.Profile() as profile:
            result = work()
        costs[name] = sum(entry.callcount for entry in profile.getstats())
        return result

    tensors, reference = phase("define", lambda: make(count))
    s = phase("lower", lambda: cn.Schedule(cn.lower("deep", [tensors[0], tensors[-1]])))
    inlined = tensors[1:-1][::order] if order else []
    phase("inline", lambda: [s.compute_inline(tensor) for tensor in inlined])
    costs["text"] = len(phase("print", lambda: str(s)))
    kernel = phase("build", lambda: cn.build(s))
    data = numbers(5, dtype="int32")
    for run in (kernel, cn.interpret(s)):
        np.testing.assert_array_equal(run(data), reference(data))
    return costs


@pytest.mark.parametrize("order", [1, -1, None], ids=["inlined first to last", "last to first", "not inlined"])
@pytest.mark.parametrize(("make", "count"), [(chain, 1000), (diamonds, 40)])
def test_four_times_the_stages_take_about_four_times_the_work(make, count, order, monkeypatch):
    monkeypatch.setenv("CINNPY_VERIFY", "0")  # the verifier reads the whole module after every step
    monkeypatch.setenv("CINNPY_CACHE", "0")
    small, large = cost(make, count // 4, order), cost(make, count, order)
    assert {name: large[name] / small[name] for name in small if large[name] > 4.8 * small[name]} == {}


def test_scheduling_many_updates_of_one_array_is_not_cubic(monkeypatch):
    """Each step still looks once at every block that uses the array."""
    monkeypatch.setenv("CINNPY_VERIFY", "0")

    def rewritten(total, x, at, count):
        for _ in [None] * count:
            total = total + x
            x[at] = total[0] * 0.5
        return total

    def calls(count):
        arrays = np.ones((400, 300)), np.ones((400, 300)), np.arange(9)
        module = cn.jit(rewritten, numpy=True).lower(*arrays, count)
        with cProfile.Profile() as profile:
            cn.auto_schedule(module)
        return sum(entry.callcount for entry in profile.getstats())

    calls(2)  # imports
    assert calls(32) < 10 * calls(8)
