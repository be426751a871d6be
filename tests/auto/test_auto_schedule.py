import numpy as np
import pytest
from support.cuda import DEVICES, build_on

import cinnpy as cn
from cinnpy import ops
from cinnpy.auto import Choices
from cinnpy.scheduling import schedule_with


def blur(x):
    rows = x[:, :-2] + x[:, 1:-1] + x[:, 2:]
    return rows[:-2] + rows[1:-1] + rows[2:]


def softmax(x, axis=-1):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


def patches(x):
    """The 3 x 3 window round each pixel of padded images."""
    return np.lib.stride_tricks.sliding_window_view(np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)]), (3, 3), (2, 3))


# Each is ours, NumPy's, and shapes that are large enough to be tiled but that no tile divides.
KERNELS = {
    "matmul": (lambda a, b: a @ b, np.matmul, [(37, 801), (801, 147)]),
    "linear": (
        lambda a, w, b: cn.relu(a @ w.T + b),
        lambda a, w, b: np.maximum(a @ w.T + b, 0),
        [(70, 33), (90, 33), (90,)],
    ),
    "gram": (lambda a: a @ a.T, lambda a: a @ a.T, [(41, 29)]),
    "few_rows": (lambda a, b: a @ b, np.matmul, [(3, 70), (70, 301)]),
    "matvec": (lambda a, b: a @ b, np.matmul, [(70, 301), (301,)]),
    "batched": (lambda a, b: a @ b, np.matmul, [(5, 17, 9), (5, 9, 19)]),
    "conv": (
        lambda x, w: cn.relu(ops.conv2d(x, w, padding=1, stride=2)),
        lambda x, w: np.maximum(np.einsum("ncyxij,ocij->noyx", patches(x)[:, :, ::2, ::2], w), 0),
        [(2, 5, 13, 37), (19, 5, 3, 3)],
    ),
    "depthwise": (
        lambda x, w: ops.conv2d(x, w, padding=1, groups=3),
        lambda x, w: np.einsum("ncyxij,cij->ncyx", patches(x), w[:, 0]),
        [(1, 3, 45, 37), (3, 1, 3, 3)],
    ),
    "attention": (ops.attention, lambda q, k, v: softmax(q @ k.mT / 8**0.5) @ v, [(1, 2, 101, 8)] * 3),
    "softmax": (lambda x: ops.softmax(x, -1), softmax, [(21, 2301)]),
    "short_softmax": (lambda x: ops.softmax(x, -1), softmax, [(301, 7)]),
    "column_softmax": (lambda x: ops.softmax(x, 0), lambda x: softmax(x, 0), [(301, 150)]),
    "sum": (ops.sum, np.sum, [(301, 1001)]),
    "column_max": (lambda x: ops.max(x - 10, 0), lambda x: (x - 10).max(0), [(3001, 70)]),
    "argmax": (lambda x: ops.argmax(cn.floor(x), 1), lambda x: np.floor(x).argmax(1), [(33, 333)]),
    "blur": (blur, blur, [(77, 1001)]),
    "transpose_add": (lambda a, b: a + b.T, lambda a, b: a + b.T, [(101, 77), (77, 101)]),
    "cumsum": (lambda x: cn.cumsum(x * 2, 0) + 1, lambda x: (x * 2).cumsum(0) + 1, [(33, 77)]),
}


def lowered(fn, shapes, target="cpu", dtype="float32"):
    inputs = [cn.placeholder(shape, dtype) for shape in shapes]
    outputs = fn(*inputs)
    return cn.lower("f", [*inputs, *(outputs if isinstance(outputs, tuple) else [outputs])], target)


def assert_matches(kernel, reference, shapes):
    rng = np.random.default_rng(0)
    arrays = [rng.standard_normal(shape, np.float32) for shape in shapes]
    exact = reference(*[x.astype(np.float64) for x in arrays])
    np.testing.assert_allclose(kernel(*arrays), exact, rtol=0, atol=2e-5 * np.abs(exact).max(initial=0))


@pytest.mark.parametrize("name", KERNELS)
def test_on_the_cpu(name, caplog):
    caplog.set_level("DEBUG", "cinnpy.auto")
    ours, reference, shapes = KERNELS[name]
    module = lowered(ours, shapes)
    s = cn.auto_schedule(module)
    assert "vectorized(" in str(s)
    assert not caplog.text, "a rule's step was refused"
    assert_matches(cn.build(s), reference, shapes)
    replayed = cn.Schedule(module)
    exec(str(s.trace), {"s": replayed})
    assert str(replayed) == str(s)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", KERNELS)
def test_on_the_gpu(name, device, caplog):
    caplog.set_level("DEBUG", "cinnpy.auto")
    ours, reference, shapes = KERNELS[name]
    s = cn.auto_schedule(lowered(ours, shapes, "cuda"))
    assert "threadIdx.x" in str(s)
    assert not caplog.text, "a rule's step was refused"
    assert_matches(build_on(device, s), reference, shapes)


@pytest.mark.parametrize("name", ["matmul", "softmax", "sum", "transpose_add"])
@pytest.mark.parametrize("hint", [None, 3])
def test_symbolic_sizes_are_right_whatever_was_expected(name, hint):
    ours, reference, shapes = KERNELS[name]
    sizes = {size: cn.Var(f"n{size}") for shape in shapes for size in shape}
    module = lowered(ours, [[sizes[size] for size in shape] for shape in shapes])
    kernel = cn.build(cn.auto_schedule(module, hint and dict.fromkeys(sizes.values(), hint)))
    for scale in (1, 0.1, 0):
        assert_matches(kernel, reference, [[int(size * scale) + 1 for size in shape] for shape in shapes])


def test_each_choice_that_is_offered_gives_the_same_result():
    ours, reference, shapes = KERNELS["linear"]
    module, offered = lowered(ours, shapes), Choices()
    rule = schedule_with(module, offered, {})
    others = [schedule_with(module, Choices({key: each[-1]}), {}) for key, each in offered.offered.items()]
    assert any(s.trace != rule.trace for s in others)
    for s in others:
        assert_matches(cn.build(s), reference, shapes)


def test_a_matmul_of_the_users_own_is_scheduled_like_ours():
    def own(a, b):
        r = cn.reduce_axis(512)
        return cn.compute((512, 512), lambda i, j: cn.reduce_sum(a[i, r] * b[r, j], r), name="anything")

    traces = [cn.auto_schedule(lowered(fn, [(512, 512)] * 2)).trace for fn in (own, ops.matmul)]
    steps = [[line.partition("s.")[2].partition("(")[0] for line in str(trace).splitlines()] for trace in traces]
    assert steps[0] == steps[1]
    assert {"cache_read", "transform_layout", "unroll", "vectorize", "parallel"} <= set(steps[0])


def test_long_attention_holds_no_square_of_scores():
    (function,) = cn.auto_schedule(lowered(ops.attention, [(1, 1, 8192, 64)] * 3)).module.functions
    assert len(function.body) == 1
    assert sum(np.prod(buffer.shape) for buffer in function.temp_buffers) < 8192 * 8192 // 32


def test_outputs_that_read_one_input_share_a_nest():
    module = lowered(lambda x: (ops.sum(x, 1), ops.max(x, 1)), [(500, 500)])
    s = cn.auto_schedule(module)
    assert len(s.module.functions[0].body) == 1
    x = np.random.default_rng(0).integers(-9, 0, (500, 500)).astype(np.float32)
    np.testing.assert_array_equal(cn.build(s)(x), (x.sum(1), x.max(1)))


@pytest.mark.parametrize("size", [1 << 25, cn.Var("n")], ids=["constant", "symbolic"])
def test_a_long_sum_is_about_as_accurate_as_numpys(size):
    kernel = cn.build(cn.auto_schedule(lowered(ops.sum, [(size,)])))
    assert kernel(np.ones(1 << 25, np.float32)) == 1 << 25
    rng, errors = np.random.default_rng(0), []
    for x in (np.full(1 << 25, 0.1, np.float32), rng.random(1 << 25, np.float32), rng.random(1 << 25, np.float32) ** 8):
        exact = x.sum(dtype=np.float64)
        errors.append([abs(float(total) - exact) / exact for total in (kernel(x), x.sum())])
    ours, numpys = np.max(errors, axis=0)
    assert ours <= 4 * numpys


def test_a_histogram_gets_private_copies(monkeypatch):
    monkeypatch.setattr("cinnpy.cost.processor.get_num_threads", lambda: 2)
    bins, zeros = cn.placeholder((300_001,), "uint8"), cn.placeholder((256,), "int32")
    counts = cn.scatter_add(zeros, bins.shape, lambda i: ((bins[i],), 1))
    s = cn.auto_schedule(cn.lower("histogram", [zeros, bins, counts]))
    assert "rfactor" in str(s.trace) and "parallel" in str(s.trace)
    data = np.random.default_rng(0).integers(0, 256, 300_001, np.uint8)
    np.testing.assert_array_equal(cn.build(s)(np.zeros(256, np.int32), data), np.bincount(data))


def test_refuses_what_it_cannot_use():
    s = cn.auto_schedule(lowered(lambda x: x + 1, [(100,)]))
    with pytest.raises(cn.ScheduleError, match="scheduled already"):
        cn.auto_schedule(s.module)
    with pytest.raises(cn.ScheduleError, match="must map Vars"):
        cn.auto_schedule(lowered(lambda x: x + 1, [(100,)]), {"n": 5})


@pytest.mark.parametrize(("width", "dtype"), [(3, "float32"), (16, "float32"), (200, "float32"), (64, "float64")])
def test_an_operand_may_be_cut_into_panels_of_any_width(width, dtype):
    A, P, r = cn.placeholder((29, 70), dtype), cn.placeholder((3, 70, width), dtype), cn.reduce_axis(70)
    C = cn.compute((29, 3 * width - 1), lambda i, j: cn.reduce_sum(A[i, r] * P[j // width, r, j % width], r))
    a, p = (np.random.default_rng(0).integers(-9, 9, x.shape).astype(dtype) for x in (A, P))
    assert np.array_equal(cn.build(cn.auto_schedule(cn.lower("f", [A, P, C])))(a, p), a @ np.hstack(p)[:, :-1])
