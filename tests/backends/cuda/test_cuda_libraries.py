"""Kernels among PyTorch's and CuPy's own work on a GPU: their arrays, streams and CUDA graphs, and torch.compile."""

import copy
import gc
import re
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from cuda_examples import add, gather, on_the_gpu, random, reverse_doubled, schedule_of, spread
from gpu_libraries import CuPy, StandIn, Torch
from numpy.testing import assert_allclose, assert_array_equal
from support.cuda import require_gpu
from support.cycles import jacobi_on_the_gpu, relaxed
from support.gpu_run import FAKE_DRIVER

import cinnpy as cn
from cinnpy.backends.cuda.runtime import driver
from cinnpy.backends.cuda.runtime.transfers import host_copies

pytestmark = pytest.mark.gpu
N = 1000
A, B, ZEROS = random(N), random(N, seed=1), np.zeros(N, np.float32)


def imported(name):
    require_gpu()
    module = pytest.importorskip(name, reason=f"needs {name}", exc_type=ImportError)
    if not module.cuda.is_available():
        pytest.skip(f"needs a {name} that can use the GPU")
    return module


@pytest.fixture(params=["torch", "cupy"])
def library(request, monkeypatch):
    name = request.param
    if fake := request.config.stash.get(FAKE_DRIVER, None):
        library = StandIn(name, fake, blocking=name == "cupy")  # one of each kind of stream
        monkeypatch.setitem(sys.modules, name, library.module)
    else:
        library = {"torch": Torch, "cupy": CuPy}[name](imported(name))
    yield library
    library.synchronize()


@pytest.fixture(scope="module")
def adder():
    """It has run once, as loading a module may wait for the whole GPU and so hide a missing wait."""
    require_gpu()
    kernel = cn.build(add())
    kernel(A, B)
    return kernel


def test_arrays_are_used_in_place(library, adder):
    a, b, out = map(library.array, (A, B, ZEROS))
    assert adder(a, b, out) is out
    adder(out, b, out)
    assert_array_equal(library.numpy(out), A + B + B)
    assert_array_equal(adder(a, B).numpy(), A + B)


@pytest.mark.parametrize("dtype", ["int8", "int64", "float16", "float64"])
def test_a_result_is_lent_without_a_copy(library, dtype):
    values = (A * 20).astype(dtype)
    result = cn.build(add(dtype))(library.array(values), library.array(values))
    theirs = library.from_dlpack(result)
    assert library.address(theirs) == result.__cuda_array_interface__["data"][0]
    del result
    gc.collect()
    assert_array_equal(library.numpy(theirs), values + values, strict=True)


@pytest.mark.parametrize("part", [slice(1, None), slice(3, None, 2), slice(0, 0)], ids=str)
def test_views_are_read_and_written(library, adder, part):
    a, b, out = map(library.array, (A, B, ZEROS))
    adder(a[part], b[part], out[part])
    expected = ZEROS.copy()
    expected[part] = (A + B)[part]
    assert_array_equal(library.numpy(out), expected)


def test_the_kernel_takes_its_turn_on_the_current_stream(library, adder):
    a, late, out, seen = map(library.array, (A, ZEROS, ZEROS, ZEROS))
    with library.on(library.stream()):
        library.stall()
        library.assign(late, a)
        adder(late, late, out)
        library.assign(seen, out)
        assert_array_equal(library.numpy(seen), A + A)


def test_a_named_stream_waits_for_the_inputs_and_the_reader_for_it(library, adder):
    a, late = library.array(A), library.array(ZEROS)
    writer, ours, reader = (library.stream() for _ in range(3))
    with library.on(writer):
        library.stall()
        library.assign(late, a)
        result = adder(late, late, stream=ours)
    with library.on(reader):
        assert_array_equal(library.numpy(library.from_dlpack(result)), A + A)


def test_jit_and_map(library, adder):
    softmax = cn.jit(lambda x, scale: cn.ops.softmax(x * scale, -1))
    for shape in ((3, 70), (5, 301)):
        x = random(*shape)
        with library.on(library.stream()):
            result = library.numpy(library.from_dlpack(softmax(library.array(x), 2.0)))
        assert_allclose(result, np.exp(2 * x) / np.exp(2 * x).sum(-1, keepdims=True), rtol=1e-5)
    arrays = [library.array(A[:n]) for n in (7, 300)]
    assert_array_equal(np.concatenate(adder.map(arrays, arrays)), 2 * np.r_[A[:7], A[:300]])


def test_arrays_on_a_gpu_that_is_not_the_current_one(library, adder):
    if driver.call("cuDeviceGetCount") < 2:
        pytest.skip("needs a second GPU")
    with library.device(1):
        a = library.array(A)
    for result in (adder(a, a), cn.jit(lambda x: x + x)(a)):
        assert result.__dlpack_device__()[1] == 1
        assert_array_equal(result.numpy(), A + A)


def short_calls(kernel):
    return int(re.search(r"(\d+) of \d+ calls took the short path", repr(kernel))[1])


@pytest.mark.parametrize(("make", "inputs", "answer"), [(add, 2, np.add), (reverse_doubled, 1, lambda a: 2 * a[::-1])])
def test_drawn_calls_on_parts_of_one_array_give_numpy_s_answer_by_either_path(library, make, inputs, answer):
    """Layouts repeat, at addresses that are aligned or not, and equal, overlapping or apart."""
    rng, kernel, streams = np.random.default_rng(0), cn.build(make()), [library.stream() for _ in range(2)]
    for _ in range(300):
        expected, length = A[:64].copy(), int(rng.choice([8, 13]))
        starts = rng.choice([0, 4, 8, 16, 20, 32, 33], inputs + 1).tolist()
        parts = [slice(x, x + length) if rng.random() < 0.95 else slice(x, x + 2 * length, 2) for x in starts]
        whole = library.array(expected)
        with library.on(streams[rng.integers(2)]):
            arrays = [whole[part] for part in parts]
            assert kernel(*arrays) is arrays[-1]
            expected[parts[-1]] = answer(*[expected[part] for part in parts[:-1]])
            assert_array_equal(library.numpy(whole), expected, err_msg=str(parts))
    assert 50 < short_calls(kernel) < 250


def test_the_short_path_tells_scalars_apart_and_returns_each_output(library):
    n, scale = cn.Var("n"), cn.Var("scale", "float32")
    x = cn.placeholder((n,))
    outputs = [cn.compute((n,), lambda i: x[i] * scale), cn.compute((n,), lambda i: x[i] + scale)]
    s = schedule_of([outputs[0], scale, x, outputs[1]])
    for output in outputs:
        spread(s, output)
    kernel = cn.build(s)
    for value in (0.0, -0.0, 1, 1.5) * 2:
        product, a, total = map(library.array, (ZEROS, A, ZEROS))
        assert list(map(id, kernel(product, value, a, total))) == [id(product), id(total)]
        assert library.numpy(product).tobytes() == (A * np.float32(value)).tobytes()
        assert_array_equal(library.numpy(total), A + np.float32(value))
    for _ in range(2):
        with library.on(library.stream()):
            assert_array_equal([each.numpy() for each in kernel(2.0, a)], [2 * A, A + 2])
    assert short_calls(kernel) == 5
    with pytest.raises(cn.ArgumentError, match="must be a number"):
        kernel(product, True, a, total)
    with pytest.raises(cn.ArgumentError, match="overlap"):
        kernel(product, 1.5, a, product)


def test_a_host_loop_is_repeated_on_new_arrays(library):
    kernel = cn.build(jacobi_on_the_gpu(inline=False))
    for seed in range(3):
        x = random(5, 9, seed=seed)
        assert_array_equal(library.numpy(kernel(library.array(x), 3, library.array(0 * x))), relaxed(x, 3))
    assert short_calls(kernel) == 2


def test_a_repeated_call_is_in_order_with_other_streams(library):
    kernel, (a, late, out) = cn.build(add()), map(library.array, (A, ZEROS, ZEROS))
    own, total = on_the_gpu(ZEROS), on_the_gpu(ZEROS)
    kernel(late, late, out), kernel(own, own, total)
    with library.on(library.stream()):
        library.stall()
        library.assign(late, a)
        kernel(late, late, out, stream=(named := library.stream()))
    kernel(out, out, own, stream=named)
    kernel(own, own, total)
    with library.on(library.stream()):
        assert_array_equal(library.numpy(library.from_dlpack(total)), 8 * A)
    assert short_calls(kernel) == 1
    with library.on(library.stream()):
        library.stall()
        result = kernel(kernel(a, a), a)
    for stream in (None, named, library.stream(), None):
        result = kernel(result, total, stream=stream)
    assert_allclose(result.numpy(), 35 * A, rtol=1e-6)
    assert short_calls(kernel) == 4


def repeated(x, out):
    kernel = cn.build(add())
    kernel(x[:8], x[:8], out[8:16])
    kernel(x[:8], x[:8], out[:8])
    assert short_calls(kernel) == 1
    kernel(x[8:], x[8:], out[8:])
    return out


def repeated_with_the_output_allocated(x, out):
    kernel = cn.build(add())
    return [kernel(x, x) for _ in range(2)][1]


def outputs_given(x, out):
    cn.build(add())(x, x, out)
    return out


def through_a_temporary(x, out):
    return cn.build(reverse_doubled())(x, out)


def through_views(x, out):
    for part in (slice(0, None, 2), slice(1, None, 2)):
        cn.build(add())(x[part], x[part], out[part])
    return out


def mapped(x, out):
    cn.build(add()).map([x[:12], x[12:]], [x[:12], x[12:]], [out[:12], out[12:]])
    return out


def outputs_allocated(x, out):
    return cn.jit(lambda y, x: y - x)(cn.jit(lambda x: x * 4)(x), cn.build(add())(x, x))


@pytest.mark.parametrize(
    "calls",
    [
        outputs_given,
        repeated,
        repeated_with_the_output_allocated,
        through_a_temporary,
        through_views,
        mapped,
        outputs_allocated,
    ],
)
def test_a_graph_replays_calls_whose_kernels_were_built_and_dropped_in_the_capture(library, adder, calls, monkeypatch):
    if calls not in (repeated, repeated_with_the_output_allocated):  # it turns the short path off
        monkeypatch.setenv("CINNPY_DEBUG_SYNC", "1")  # which has nothing to wait for in a capture
    x, out = library.array(ZEROS), library.array(ZEROS)
    adder(x, x)
    with library.capture() as replay:
        result = calls(x, out)
    gc.collect()
    for values in (A, B):
        assert_array_equal(adder(values, values), 2 * values)
        source = library.array(values)
        with library.on(library.stream()):
            library.stall()
            library.assign(x, source)
            replay()
            got = library.numpy(out) if result is out else result.numpy()
        assert_array_equal(got, 2 * (values[::-1] if calls is through_a_temporary else values))


def test_a_graph_reads_a_result_that_was_pending_when_the_capture_began(library, adder):
    a, out = library.array(A), library.array(ZEROS)
    with library.on(library.stream()):
        library.stall()
        pending = adder(a, a)
    with library.capture() as replay:
        adder(pending, a, out)
    del pending
    replay()
    assert_array_equal(library.numpy(out), A + A + A)


def test_a_capture_survives_refused_calls_dropped_arrays_and_other_threads(library, adder):
    a, picks, out = map(library.array, (A, np.arange(N, dtype=np.int32), ZEROS))
    elsewhere, resident = library.stream(), on_the_gpu(B)
    with library.on(elsewhere):
        dropped = [library.from_dlpack(adder(a, a)), adder(a, a)]
    refused = {
        "B is in the host's memory": lambda: adder(a, B, out),
        "times the kernel": lambda: adder.benchmark(a, a, out),
        "check indices": lambda: cn.build(gather())(a, picks, out),
    }
    with library.capture() as replay, ThreadPoolExecutor(1) as thread:
        for cause, call in refused.items():
            with pytest.raises(cn.BackendError, match=f"cannot be captured in a CUDA graph, because .*{cause}"):
                call()
        dropped.clear()
        gc.collect()
        beside = thread.submit(adder, resident, B, stream=elsewhere).result()
        adder(a, a, out)
    replay()
    assert_array_equal(library.numpy(out), A + A)
    assert_array_equal(beside.numpy(), B + B)
    assert driver.Device.of(0)._put_off
    adder(a, a, out)
    assert not driver.Device.of(0)._put_off


@pytest.fixture
def torch(request):
    if FAKE_DRIVER in request.config.stash:
        pytest.skip("PyTorch itself needs the real driver")
    torch = imported("torch")
    torch.manual_seed(0)
    torch.compiler.reset()
    return torch


def compiled(torch, model, contractions=True, **options):
    """The back end is given as a function, since it has a name only once cinnpy is installed."""
    from cinnpy.pytorch import Report, backend

    ours = {"report": Report(), "contractions": contractions}
    return torch.compile(model, backend=backend, fullgraph=True, options=ours, **options), ours["report"]


def assert_ran_as_gpu_kernels(report, contractions=True):
    assert report.groups and all(group.schedule.module.target.is_gpu for group in report.groups)
    assert {"contractions" in x.reason for x in report.fallbacks} == (set() if contractions else {True})


def perceptron(nn):
    return nn.Sequential(nn.Linear(33, 70), nn.GELU(), nn.LayerNorm(70), nn.Linear(70, 5), nn.Softmax(-1)), (9, 33)


def convnet(nn):
    return nn.Sequential(nn.Conv2d(3, 20, 3, 2, 1), nn.BatchNorm2d(20), nn.ReLU(), nn.Conv2d(20, 5, 1)), (2, 3, 13, 11)


@pytest.mark.parametrize("make", [perceptron, convnet])
@pytest.mark.parametrize("contractions", [None, True])
def test_torch_compile_gives_eager_s_outputs_and_gradients(torch, make, contractions, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    model, shape = make(torch.nn)
    twin, x = copy.deepcopy(model.cuda()).double(), torch.randn(shape, device="cuda")
    fast, report = compiled(torch, model, contractions)
    ours, theirs = fast(x), twin(x.double())
    for result in (ours, theirs):
        result.square().mean().backward()
    gradients = [[weight.grad.double() for weight in each.parameters()] for each in (model, twin)]
    torch.testing.assert_close([ours.double(), *gradients[0]], [theirs, *gradients[1]], rtol=1e-3, atol=1e-5)
    assert_ran_as_gpu_kernels(report, contractions)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_torch_compile_with_changing_sizes_on_another_stream(torch, dtype):
    def model(x, y):
        return (x * y + 1).softmax(-1)

    fast, report = compiled(torch, model, dynamic=True)
    with torch.cuda.stream(torch.cuda.Stream()):
        for shape in ((4, 70), (9, 301), (3, 2000)):
            x, y = (torch.rand(shape, device="cuda").to(getattr(torch, dtype)) for _ in range(2))
            torch.testing.assert_close(fast(x, y), model(x.double(), y.double()).to(x.dtype))
    assert_ran_as_gpu_kernels(report)


def test_a_compiled_model_replays_in_a_cuda_graph(torch):
    model, shape = perceptron(torch.nn)
    (fast, report), x = compiled(torch, model.cuda()), torch.zeros(shape, device="cuda")
    with torch.no_grad():
        fast(x)
        with Torch(torch).capture() as replay:
            result = fast(x)
        x.normal_()
        replay()
        torch.testing.assert_close(result, model(x), rtol=1e-4, atol=1e-5)
    assert_ran_as_gpu_kernels(report)


def test_the_tuner_copies_a_library_s_arrays_to_the_host(library, adder):
    a, b = host_copies(adder.module.signature, [library.array(np.repeat(A, 2))[::2], ZEROS])
    assert_array_equal(a, A)
    assert b is ZEROS


def test_tuning_on_the_gpu(torch, tmp_path):
    def schedule(s, choose):
        blocks, threads = s.split(s.get_loops(s.get_all_blocks()[0])[0], [None, choose("threads", [2048, 32, 256])])
        s.bind(blocks, "blockIdx.x")
        s.bind(threads, "threadIdx.x")

    function, x = cn.jit(lambda x: x + 1, records=tmp_path / "records"), torch.zeros(1 << 22, device="cuda")
    function.tune(x, schedule=schedule, progress=False)
    assert '"failure": "' not in (tmp_path / "records").read_text()
    assert torch.from_dlpack(function(x)).sum() == 1 << 22 and "1 of 1" in repr(function)
