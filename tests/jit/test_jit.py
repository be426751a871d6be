"""`jit` gives what the function means for each call's own arguments, and builds no more kernels than it must."""

import collections
import importlib
import math
import pickle
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.checks import numbers, raises
from support.paths import TESTS
from support.runtime import natively

import cinnpy as cn
from cinnpy import ops


@pytest.fixture
def built(monkeypatch):
    """The module of each kernel that `jit` builds."""
    modules = []

    def build(module):
        modules.append(module)
        return cn.build(module)

    monkeypatch.setattr(importlib.import_module("cinnpy.jit"), "build", build)
    return modules


def agree(function, *calls):
    """Calls a function that NumPy's arrays can take too, with and without `jit`."""
    jitted = cn.jit(function)
    for args in calls:
        args = [numbers(*arg, seed=k) if isinstance(arg, tuple) else arg for k, arg in enumerate(args)]
        assert_array_equal(jitted(*args), function(*args), strict=True)


@cn.jit
def double(x):
    """Twice x."""
    return x * 2


def test_a_warm_call_neither_traces_nor_builds(built):
    seen = []
    add = cn.jit(lambda a, b: seen.append(a) or a + b)
    for seed in range(3):
        a, b = numbers(5, seed=seed), numbers(5, seed=seed + 9)
        assert_array_equal(add(a, b), a + b)
    assert len(seen) == len(built) == 1


def test_each_type_and_rank_gets_its_kernel(built):
    agree(lambda x: x + x, [(4,)], [numbers(4, dtype="int8")], [(2, 2)], [()], [numbers(8)[::2]], [(4,)])
    assert len(built) == 4


def test_only_the_sizes_that_vary_become_symbols(built):
    agree(lambda x, w: (x @ w).sum(1), *[[(n, 6), (6, 3)] for n in (4, 5, 9, 1, 30, 4)])
    assert [repr(module.signature.buffers[0].shape) for module in built] == ["(4, 6)", "(n0, 6)"]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: ops.softmax(x) + ops.layer_norm(x, x.shape[-1:]),
        lambda x: ops.attention(x, x, x, is_causal=True),
        lambda x: ops.max_pool2d(ops.pad(x, 1)[None], 3, 2, 1, ceil_mode=True),
        lambda x: ops.concatenate([x[1:], x[::-2]]).reshape(-1) / x.shape[0],
        lambda x: x.var(0) + x.T.argmax(1),
    ],
)
def test_the_operators_share_one_kernel_among_shapes(built, function):
    jitted = cn.jit(function)
    for shape in [(3, 4), (5, 6), (7, 5), (6, 9)]:
        x = numbers(*shape) / 4
        result = jitted(x)
    assert len(built) == 2
    assert_allclose(result, cn.interpret(jitted.lower(x))(x), rtol=1e-5, atol=1e-6)


def test_much_larger_arrays_are_scheduled_afresh(built):
    agree(lambda x: -x, [(2,)], [(3,)], [(200_000,)], [(300_000,)], [(7,)])
    assert len(built) == 4


def test_a_size_of_one_still_broadcasts_and_equal_sizes_may_part():
    pairs = [(2, 2), (3, 3), (1, 4), (5, 1), (1, 1), (6, 6), (0, 1)]
    agree(lambda a, b: a - b, *[[(m,), (n,)] for m, n in pairs])
    agree(lambda a, b: a[:, None] * b, *[[(m,), (n,)] for m, n in [*pairs, (3, 4)]])


def test_shapes_that_do_not_fit_are_refused_as_with_constants():
    add = cn.jit(lambda a, b: a + b)
    for n in (2, 3):
        add(numbers(n), numbers(n))
    with raises(cn.DefinitionError, "(4,) and (5,) do not broadcast"):
        add(numbers(4), numbers(5))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[:4] * 1,
        lambda x: x[-3:][::-1] * 1,
        lambda x: x[1:] - x[:-1],
        lambda x: x[: x.shape[0] // 2] * 1,
        lambda x: x * 2 if x.shape[0] > 4 else x * 3,
        lambda x: sum((x * k for k in range(x.shape[0])), x * 1),
        lambda x: x * {6: 10}.get(x.shape[0], 1),
        lambda x: x * (x.shape[0] if isinstance(x.shape[0], int) and x.shape[0] > 5 else 1),
        lambda x: x * len(str(x.shape[0])),
        lambda x: x.astype("int8") * x.shape[0],
        lambda x: x.astype("float64") * (1 / (x.shape[0] + 1)),
        lambda x: x[None].squeeze() * 1,
        lambda x: x - x[-1] if len(x) else x,
    ],
)
def test_a_symbol_never_changes_the_answer(function):
    agree(function, *[[(n,)] for n in (5, 3, 6, 1, 0, 12)])


def test_floats_are_arguments_of_the_kernel_and_promote_as_literals(built):
    for dtype in ("float32", "float64"):
        x = numbers(9, dtype=dtype)
        agree(lambda x, rate: x * (1 - rate) / 3 + -rate * 0.1, *[[x, rate] for rate in (0.1, 0.7, -0.0)])
    assert len(built) == 2
    assert cn.jit(lambda x, s: x * s)(numbers(3, dtype="float16"), 0.1).dtype == np.float16
    assert cn.jit(lambda x, s: x * s)(numbers(3, dtype="int32"), 0.5).dtype == np.float32


@pytest.mark.parametrize(
    "function",
    [
        lambda x, s: x * s if s > 1 else x + s,
        lambda x, s: x * math.copysign(1, s),
        lambda x, s: x**s,
        lambda x, s: x * s**2,
        lambda x, s: x * (2 if isinstance(s, float) and s > 1 else 1),
        lambda x, s: x * {2.0: 5}.get(s, 1),
    ],
)
def test_a_float_that_python_needs_is_never_stale(function):
    agree(function, *[[numbers(4, low=1), s] for s in (0.0, 2.0, -0.0, 0.0)])


def test_one_float_can_be_fixed_while_another_varies(built):
    agree(lambda x, p, s: x**p * s, *[[(4,), p, s] for p in (2.0, 3.0) for s in (0.5, 1.5, 2.5)])
    assert len(built) == 2


def test_other_python_values_are_static_by_type_and_value():
    agree(lambda x, axis: x.sum(axis), [(3, 3), 0], [(3, 3), 1], [(3, 3), None], [(3, 3), 0])
    agree(lambda x, k: x * (3 if k is True else 4), [(3,), 1], [(3,), True], [(3,), 1.0])
    agree(lambda x, dtype: x.astype(dtype), [(3,), "int8"], [(3,), np.int16], [(3,), np.dtype("float64")])
    apply = cn.jit(lambda f, x: f(x))
    assert [apply(f, np.float32([-2])).item() for f in (cn.relu, double, cn.abs)] == [0, -4, 2]


def test_numpy_scalars_are_arguments_of_their_own_type(built):
    drop = cn.jit(lambda x, seed: ops.dropout(x, seed=seed))
    masks = [drop(np.ones(200, "f"), np.int64(seed)).tobytes() for seed in (1, 2, 1)]
    assert masks[0] == masks[2] != masks[1] and len(built) == 1
    agree(lambda x, s: x * s, [(3,), np.float64(0.1)], [(3,), np.float32(0.1)])


def test_keywords_and_containers():
    @cn.jit
    def mix(x, layers=(), *, scale=1.0, shift=0):
        for layer in layers:
            x = x @ layer["w"]
        return x * scale - shift

    x, w, y = numbers(2, 3), numbers(3, 3), numbers(2, 3, seed=1)
    assert_array_equal(mix(x, scale=2.0, shift=y), x * 2 - y)
    assert_array_equal(mix(x, shift=2.0, scale=y), x * y - 2)
    assert_array_equal(mix(shift=x, x=y), y - x)
    for layers in ([{"w": w}], [{"w": -w}], [{"w": w}, {"w": w}]):
        assert_array_equal(mix(x, layers), np.linalg.multi_dot([x, *[layer["w"] for layer in layers]]))


def test_results_keep_their_form_and_never_alias():
    Pair = collections.namedtuple("Pair", "low high")
    x = numbers(4)
    same, again, first = cn.jit(lambda x: (x, x, x[0]))(x)
    assert_array_equal([same, again], [x, x])
    assert first == x[0] and not np.shares_memory(same, again) and not np.shares_memory(same, x)
    assert cn.jit(lambda x: (x.max(),))(x) == (x.max(),)
    result = cn.jit(lambda x: {"range": Pair(x.min(), x.max()), "sums": [x.sum()] * 2})(x)
    assert result == {"range": (x.min(), x.max()), "sums": [x.sum()] * 2} and result["range"].high == x.max()


def test_a_jit_function_is_inlined_into_another(built):
    assert_array_equal(cn.jit(lambda x: double(x) + 1)(numbers(3)), numbers(3) * 2 + 1)
    assert len(built) == 1


def test_compute_works_inside():
    shifted = cn.jit(lambda x, s: cn.compute(x.shape, lambda i: x[x.shape[0] - 1 - i] + s))
    for n in (3, 4, 5):
        assert_array_equal(shifted(numbers(n), n / 2), numbers(n)[::-1] + n / 2)


def test_the_schedule_can_be_read_and_built():
    scaled, x = cn.jit(lambda x, axis, s: x.sum(axis) * s), numbers(40, 50)
    schedule, replayed = scaled.schedule(x, 1, 2.0), cn.Schedule(scaled.lower(x, 1, 2.0))
    schedule.trace.apply(replayed)
    for each in (schedule, replayed):
        assert_array_equal(cn.build(each)(x, 3.0), x.sum(1) * 3)


def test_threads_build_each_kernel_once(built):
    negate, barrier = cn.jit(lambda x: -x), threading.Barrier(4)

    def work(seed):
        barrier.wait()
        return all((negate(numbers(n, seed=seed)) == -numbers(n, seed=seed)).all() for n in range(2, 12))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(4)))
    assert len(built) == 2


def test_other_libraries_arrays(built):
    torch = pytest.importorskip("torch")
    triple, x = cn.jit(lambda x: x * 3), numbers(2, 3)
    for array in (x, torch.tensor(x), torch.tensor(x.T).T, x.astype(">f4")):
        assert_array_equal(triple(array), x * 3)
    assert len(built) == 1
    assert triple(torch.tensor(x).bfloat16()).dtype.name == "bfloat16"


def test_it_keeps_its_name_and_can_be_pickled():
    assert (double.__name__, double.__doc__) == ("double", "Twice x.")
    assert pickle.loads(pickle.dumps(double)) is double
    assert pickle.loads(pickle.dumps(cn.jit(ops.sum)))(np.ones(3)) == 3


@pytest.mark.parametrize(
    ("function", "argument", "error", "phrase"),
    [
        (lambda x: x, object(), cn.ArgumentError, "could change"),
        (lambda x: x, np.zeros(2, complex), cn.ArgumentError, "x has elements of type complex128"),
        (lambda x: None, numbers(2), cn.DefinitionError, "must return tensors"),
        (lambda x: x + np.ones(2), numbers(2), cn.DefinitionError, "placeholder"),
        (lambda x: x if x.sum() > 0 else -x, numbers(2), cn.DefinitionError, "cn.where"),
        (lambda x: x if x.min() == x.max() else -x, numbers(2), cn.DefinitionError, "cn.where"),
        (lambda x: np.exp(x), numbers(2), cn.DefinitionError, "cn.exp"),
    ],
)
def test_mistakes_name_their_cause(function, argument, error, phrase):
    with raises(error, phrase):
        cn.jit(function)(argument)


def test_gpu_arrays_choose_the_cuda_target():
    """The fake driver takes over its process."""
    cases = TESTS / "backends" / "cuda" / "jit_cases.py"
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", cases]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def drawn_view(rng, array):
    """Some mix of transposed, cropped, stepped, reversed and broadcast."""
    view = array.transpose(rng.permutation(array.ndim))
    view = view[*[slice(int(rng.integers(2)), None) if rng.random() < 0.5 else slice(None) for _ in view.shape]]
    view = view[*[slice(None, None, int(rng.choice([1, 1, 1, 2, -1, -3]))) for _ in view.shape]]
    return np.broadcast_to(view[:, :1], view.shape) if rng.random() < 0.2 else view


@pytest.mark.parametrize("seed", range(10))
def test_views_are_read_in_place(seed):
    rng, function = np.random.default_rng(seed), cn.jit(lambda x: (x * 2, x.sum(1)))
    view = drawn_view(
        rng, rng.integers(-9, 9, (3, 64, 45, 37), np.int32)[seed % 3] if seed % 2 else np.ones((70, 90, 33), "f")
    )
    function(view)
    with natively():
        results = function(view)
    assert results[0].flags.c_contiguous
    np.testing.assert_array_equal(results[0], view * 2)
    np.testing.assert_array_equal(results[1], view.sum(1))


def test_one_shape_in_two_layouts_gets_two_kernels_and_small_views_share_one(built):
    torch, double = pytest.importorskip("torch"), cn.jit(lambda x: x * 2)
    for side, count in ((8, 1), (100, 3)):
        x = np.arange(side * side, dtype="f").reshape(side, side)
        unaligned = np.ndarray(x.shape, "f", np.zeros(x.nbytes + 1, np.uint8), 1).T
        for view in (x, x.T, torch.from_numpy(x), torch.from_numpy(x).T, torch.from_numpy(x).T._neg_view(), unaligned):
            expected = (view.resolve_neg().numpy() if torch.is_tensor(view) else view) * 2
            np.testing.assert_array_equal(double(view), expected)
        assert len(built) == count


def test_crops_of_any_size_share_a_few_kernels(built):
    image, total = np.arange(300 * 400, dtype="f").reshape(300, 400) % 7, cn.jit(lambda x: x.sum(0))
    for k in range(40):
        crop = image[k : 200 + 2 * k, k : 210 + k]
        np.testing.assert_array_equal(total(crop), crop.sum(0))
    assert len(built) <= 6


def test_a_schedule_does_not_depend_on_which_shapes_came_first(built):
    def last_trace(shapes):
        total = cn.jit(lambda x: x.sum(1))
        for shape in [*shapes, (40_000, 3)]:
            assert (total(np.ones(shape, "f")) == shape[1]).all()
        return str(built[-1])

    wide, narrow = [(100 + k, 900 + k) for k in range(6)], [(20_000 + k, 3 + k % 2) for k in range(5)]
    assert last_trace(wide[:1]) == last_trace([])
    assert last_trace(wide) == last_trace(narrow)


@pytest.mark.parametrize("dtype", ["float32", "bool", "float16"])
def test_a_hand_built_kernel_has_its_large_views_copied_by_a_kernel(dtype, monkeypatch):
    module, copies = importlib.import_module("cinnpy.jit"), []
    monkeypatch.setattr(module, "copy", lambda array, real=module.copy: copies.append(array) or real(array))
    X = cn.placeholder((cn.Var("m"), cn.Var("n")), dtype)
    flip = cn.build(cn.lower("flip", [X, cn.compute(X.shape, lambda i, j: X[X.shape[0] - 1 - i, j])]))
    x = np.random.default_rng(0).integers(0, 3, (700, 1100)).astype(dtype)
    for view, count in ((x.T, 1), (x[:, ::-2], 1), (x[1:, 2:], 0), (x[:50].T, 0)):
        copies.clear()
        assert_array_equal(flip(view), view[::-1])
        assert len(copies) == count
    copies.clear()
    flip(x, out := np.zeros(x.shape, dtype, order="F"))
    assert_array_equal(out, x[::-1])
    assert len(copies) == 1
