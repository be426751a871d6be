import copy
import ctypes
import re
import subprocess
import sys
import threading
from functools import partial

import pytest
import torch
from fuzzing import graphs
from support.llvm import parallel_for
from support.models import compiled, convnet, transformer
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import cinnpy as cn
from cinnpy.backends.llvm.runtime import pool
from cinnpy.pytorch import Report, kernels
from cinnpy.pytorch.compiling import GraphCompiler
from cinnpy.pytorch.decompositions import decompositions
from cinnpy.pytorch.openmp import guest_runtime


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.manual_seed(0)
    torch.compiler.reset()


@pytest.mark.parametrize("make", [transformer, convnet])
def test_a_training_step_matches_eager(make):
    model, x = make()
    twin = copy.deepcopy(model)
    fast, report = compiled(model)
    for each in (fast, twin):
        each(x).square().mean().backward()
    for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad)
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    assert report.fallbacks == [] and report.groups


@torch.no_grad()
def test_repeated_layers_compile_once_and_a_new_length_does_not_recompile():
    model, x = transformer(layers=4)
    fast, report = compiled(model.eval(), dynamic=True)
    torch.testing.assert_close(fast(x), model(x))
    kernels = len(report.groups)
    for length in (5, 70):
        x = torch.randint(50, (3, length))
        torch.testing.assert_close(fast(x), model(x))
    assert len(report.groups) == kernels and not report.fallbacks
    assert max(group.uses for group in report.groups) >= 3


def test_groups_that_differ_only_in_the_names_of_their_sizes_share_a_kernel():
    def function(caches, x):
        return [torch.cat([cache, x]) @ x.T for cache in caches]

    fast, report = compiled(function, dynamic=None)
    x = torch.randn(2, 4)
    for lengths in ([5, 5, 5], [3, 9, 6]):
        caches = [torch.randn(length, 4) for length in lengths]
        for cache in caches:
            torch._dynamo.mark_dynamic(cache, 0)
        torch.testing.assert_close(fast(caches, x), function(caches, x))
    assert {group.uses for group in report.groups if "mm" in group.operators} == {3}


def test_numbers_that_are_computed_from_sizes_reach_the_kernel():
    def function(x):
        return torch.arange(int(len(x) * 0.6)) > len(x) ** 0.5, x / len(x) ** 0.5

    fast, report = compiled(function, dynamic=True)
    for x in (torch.randn(9), torch.randn(25), torch.randn(14)):
        torch.testing.assert_close(fast(x), function(x))
    assert len(report.groups) == 1 and not report.fallbacks


def test_an_operator_that_we_lack_runs_in_eager_between_kernels():
    def function(x):
        return torch.kthvalue(x * 2, 3).values + 1

    fast, report = compiled(function)
    x = torch.randn(7)
    torch.testing.assert_close(fast(x), function(x))
    assert len(report.groups) == 2
    assert "aten.kthvalue.default: cinnpy has no such operator" in str(report)


def test_sorts_and_running_extremes_keep_ties_and_nans_in_eagers_order():
    def function(x):
        down, up = x.sort(stable=True, descending=True), x.argsort(stable=True)
        alone = x.flip(1).sort(stable=True, descending=True).values
        return *down, up, 1 / alone, *x.cummax(1), *x.cummin(1), x.logcumsumexp(1)

    fast, report = compiled(function, dynamic=True)
    values = torch.tensor([0.0, -0.0, 1, -1, torch.inf, -torch.inf, torch.nan])
    for shape in [(30, 4), (5, 37), (2, 130)]:
        x = values[torch.randint(len(values), shape)]
        torch.testing.assert_close(fast(x), function(x), equal_nan=True)
    assert not report.fallbacks and len(report.groups) == 1


def test_pooling_convolution_in_three_dimensions_and_topk_train_with_no_fallback():
    def function(x, weight):
        pooled = nn.functional.avg_pool3d(nn.functional.conv3d(x, weight, padding=1), 2, 1, 1)
        return nn.functional.adaptive_avg_pool2d(pooled.sum(2), (3, 2)).flatten(1).topk(3).values

    inputs = [torch.randn(shape, requires_grad=True) for shape in ((2, 3, 4, 7, 6), (5, 3, 2, 3, 2))]
    torch._dynamo.mark_dynamic(inputs[0], 3)
    fast, report = compiled(function, None)
    ours, theirs = ((y, torch.autograd.grad(y.sum(), inputs)) for y in (fast(*inputs), function(*inputs)))
    torch.testing.assert_close(ours, theirs)
    assert not report.fallbacks


def test_long_attention_gives_its_gradient_the_right_log_sum():
    def function(q, k, v, bias):
        return nn.functional.scaled_dot_product_attention(q, k, v, bias)

    inputs = [torch.randn(1, 2, length, 8, requires_grad=True) for length in (20, 600, 600)]
    bias = torch.randn(20, 600).index_fill(0, torch.tensor(3), -torch.inf)
    fast, report = compiled(function)
    results = [f(*inputs, bias) for f in (fast, function)]
    ours, theirs = ((y, torch.autograd.grad(y.square().sum(), inputs)) for y in results)
    torch.testing.assert_close(ours, theirs)
    assert not report.fallbacks


def test_layouts_aliasing_and_mutation_are_eagers():
    def function(x, y):
        doubled = x * 2
        y[1].add_(doubled[0, 0, 0])
        return doubled, doubled.transpose(1, 2)[1:], y.t(), y[:, ::2] + 1

    x, y = torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last), torch.randn(3, 5)
    mutated = y.clone()
    results, expected = compiled(function)[0](x, y), function(x, mutated)
    torch.testing.assert_close((results, y), (expected, mutated), check_stride=True)
    assert results[1].untyped_storage().data_ptr() == results[0].untyped_storage().data_ptr()
    assert results[2].data_ptr() == y.data_ptr()


def test_a_result_that_starts_inside_its_storage_stays_there():
    def function(x):
        return x.slice_scatter(x[1:] * 2, 0, 1).as_strided((2,), (1,), 5) + 1

    x = torch.randn(3, 4)[1]
    torch.testing.assert_close(compiled(function)[0](x), function(x))


def test_assignments_to_slices_are_compiled():
    def function(x, y):
        z = x * 2
        z[:, 1:, 2:] = y
        z[0, 1:] += 1
        return z, x[:, ::2].slice_scatter(y[:, :2, :1], 2, 4)

    fast, report = compiled(function)
    x, y = torch.randn(3, 4, 5), torch.randn(3, 3, 3)
    torch.testing.assert_close(fast(x, y), function(x, y))
    assert not report.fallbacks


def test_the_model_sees_pytorchs_meaning_where_ours_differs():
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        compiled(lambda a, b: a // b + 1)[0](torch.tensor([1, 2]), torch.tensor([1, 0]))
    look_up, report = compiled(nn.Embedding(4, 3))
    with pytest.raises(IndexError):
        look_up(torch.tensor([0, -1]))
    assert not report.fallbacks and list(report.reruns.values()) == [1] and "Run again in eager" in str(report)

    def casts(x):
        return x.to(torch.uint8), x.to(torch.int8), x.clamp(x.new_tensor(torch.nan), x.new_tensor(1))

    x = torch.tensor([-1.5, 300.0, 2.5])
    torch.testing.assert_close(compiled(casts)[0](x), casts(x), equal_nan=True)

    def truncated(a, b):
        return torch.div(a, b, rounding_mode="trunc")

    a, b = torch.tensor([[0.3], [0.1]], dtype=torch.float16) * torch.arange(1, 40)
    torch.testing.assert_close(compiled(truncated)[0](a, b), truncated(a, b))


def break_kernels(monkeypatch, message):
    def broken(*_):
        raise cn.ArgumentError(message)

    monkeypatch.setattr(kernels, "on_pytorchs_threads", lambda kernel: broken)
    monkeypatch.setattr(pool, "native_function", lambda name: lambda *_: 0)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (torch.index_select, "in0 must have rank 2"),
        (lambda x, _, i: x + i, "a reads b at an index that is out of range"),
    ],
)
def test_only_a_bad_index_from_data_is_run_again_in_eager(function, message, monkeypatch):
    break_kernels(monkeypatch, message)
    fast, report = compiled(function)
    with pytest.raises(RuntimeError, match=message):
        fast(torch.ones(2), 0, torch.tensor([1, 0]))
    assert not report.reruns


def test_a_rerun_that_eager_accepts_warns_and_so_fails_any_test(monkeypatch):
    break_kernels(monkeypatch, "a reads b at an index that is out of range")
    fast, report = compiled(partial(torch.index_select, dim=0))
    x, index = torch.tensor([5.0, 6.0]), torch.tensor([1, 0])
    with pytest.raises(RuntimeWarning, match="again in eager"):
        fast(x, index=index)
    with pytest.warns(RuntimeWarning):
        assert fast(x, index=index).tolist() == [6, 5]
    assert report.reruns.total() == 2


@pytest.mark.parametrize(
    ("function", "good", "bad"),
    [
        (lambda x, n: x.masked_fill(x > 0, n), [5, 7], 300),
        (lambda x, n: x.clamp(max=n), [5, 7], -300),
        (lambda x, n: x**n, [2, 3], -2),
        (lambda x, y: y.select_scatter(x[0], 0, 4), [torch.ones(n).char() for n in (5, 6)], torch.ones(4).char()),
        (lambda x, y: x.slice_scatter(y, 0, 1), [torch.ones(2).char()], torch.ones(5).char()),
        (lambda x, y: x.index_add(0, torch.arange(2), y), [torch.ones(2).char()], torch.ones(5).char()),
    ],
)
def test_a_symbolic_scalar_or_size_is_checked_at_every_call(function, good, bad):
    fast, report = compiled(function, dynamic=True)
    x = torch.tensor([-3, 0, 4], dtype=torch.int8)
    for value in good:
        torch.testing.assert_close(fast(x, value), function(x, value))
    assert report.groups and not report.fallbacks
    for each in (function, fast):
        with pytest.raises((RuntimeError, IndexError)):
            each(x, bad)


def test_a_symbolic_position_may_be_negative():
    def function(x, n):
        return x + n, x[n:] * 2, nn.functional.pad(x, (n, 1)), x.slice_scatter(x[n:-1:2] * 2, 0, n, -1, 2)

    fast, report = compiled(function, dynamic=True)
    x = torch.randn(9, 7)
    for n in (2, -3, -4):
        torch.testing.assert_close(fast(x, n), function(x, n))
    assert not report.fallbacks


def test_a_gradient_may_be_a_zero_tensor_without_memory():
    x = torch.randn(5, requires_grad=True)
    compiled(torch.sin)[0](x).sgn().sum().backward()
    assert x.grad.tolist() == [0] * 5
    assert compiled(torch.cos)[0](torch._efficientzerotensor(2)).tolist() == [1, 1]


@pytest.mark.parametrize("is_returned", [False, True])
def test_a_chain_of_views_may_be_longer_than_pythons_stack(is_returned):
    def function(x):
        x = x + 1
        for _ in range(550):
            x = x.permute(1, 0)
        return [x if is_returned else x.sum(0)]

    x = torch.randn(3, 4)
    graph = make_fx(function, decompositions(), "fake")(x)
    torch.testing.assert_close(GraphCompiler(Report()).compile(graph, [x])([x]), function(x))


def test_a_group_can_be_scheduled_by_hand_and_shows_in_the_profiler():
    def by_hand(module):
        s = cn.Schedule(module)
        s.vectorize(s.get_loops(s.get_all_blocks()[-1])[-1], 4)
        return s

    fast, report = compiled(torch.exp, schedule=by_hand)
    x = torch.randn(10)
    torch.testing.assert_close(fast(x), x.exp())
    (group,) = report.groups
    assert "vectorized(4)" in str(group.schedule)
    with torch.profiler.profile() as profile:
        fast(x)
    assert f"cinnpy::{group.name}" in {event.name for event in profile.events()}


@pytest.mark.parametrize("count", [1, 2, 5])
def test_kernels_run_on_pytorchs_own_threads_in_the_callers_floating_point_mode(count):
    theirs, ours, meeting = set(), {}, threading.Barrier(count, timeout=60)
    runtime, before = guest_runtime(), torch.get_num_threads()

    def step(_):
        meeting.wait()
        ours[threading.get_ident()] = float("5e-324") * 1 == 0

    torch.set_num_threads(count)
    try:
        x = torch.randn(1 << 17)
        torch.testing.assert_close(compiled(torch.sin)[0](x), x.sin())
        assert runtime.threads == count and torch.set_flush_denormal(True)
        parallel_for(count, step, ctypes.addressof(runtime))
        torch.set_flush_denormal(False)
        member = ctypes.CFUNCTYPE(None)(lambda: theirs.add((threading.get_ident(), float("5e-324") * 1 == 0)))
        ctypes.CDLL(torch._C.__file__).GOMP_parallel(member, None, 0, 0)
    finally:
        torch.set_flush_denormal(False)
        torch.set_num_threads(before)
    assert list(ours.values()) == [True] * count
    assert theirs == {(thread, False) for thread in ours}


@pytest.mark.parametrize(
    ("operator", "settings"),
    [("efficient", (None, False, 0.0, True)), ("cudnn", (None, False, 0.0, True)), ("flash", (0.0, True))],
)
def test_cuda_tensors_are_compiled_for_the_gpu(operator, settings):
    """Traced with PyTorch's fake tensors, and then run by the interpreter."""
    attention = getattr(torch.ops.aten, f"_scaled_dot_product_{operator}_attention").default
    real = [torch.randn(1, 2, 3, 8) for _ in range(3)]
    with FakeTensorMode():
        inputs = [torch.empty(1, 2, 3, 8, device="cuda") for _ in real]
        graph = make_fx(lambda *x: [attention(*x, *settings)[0].relu()], decompositions(), "fake")(*inputs)
    report = Report()
    GraphCompiler(report, contractions=True).compile(graph, inputs)
    (group,) = report.groups
    assert group.schedule.module.target.kind == "cuda" and "threadIdx.x" in str(group.schedule)
    result = torch.from_numpy(cn.interpret(group.schedule)(*[x.numpy() for x in real]))
    expected = nn.functional.scaled_dot_product_attention(*real, is_causal=True).relu()
    torch.testing.assert_close(result, expected if result.shape == expected.shape else expected.transpose(1, 2))


@pytest.mark.parametrize(
    ("contraction", "name"),
    [
        (lambda x: torch.mm(x.view(32, 8), x.view(8, 32)), "mm"),
        (lambda x: torch.baddbmm(*[x.view(4, 8, 8)] * 3), "baddbmm"),
        (lambda x: torch.ops.aten._scaled_dot_product_efficient_attention(x, x, x, None, False)[0], "attention"),
    ],
)
def test_on_a_gpu_contractions_are_left_to_pytorch_and_the_rest_is_fused(contraction, name):
    with FakeTensorMode():
        x = torch.empty(2, 2, 8, 8, device="cuda")
        graph = make_fx(lambda x: [contraction(x.sin()).relu().softmax(-1)], decompositions(), "fake")(x)
    report = Report()
    GraphCompiler(report).compile(graph, [x])
    assert [group.operators for group in report.groups] == [["sin"], ["relu", "softmax"]]
    (fallback,) = report.fallbacks
    assert name in fallback.operator and 'options["contractions"]' in fallback.reason


@pytest.mark.parametrize("sync_checks", [False, True])
def test_on_a_gpu_an_index_is_checked_by_an_assertion_unless_the_host_is_to_wait(sync_checks):
    with FakeTensorMode():
        inputs = [torch.empty(9, 4, device="cuda"), torch.empty(5, dtype=torch.int64, device="cuda")]
        graph = make_fx(lambda table, at: [nn.functional.embedding(at, table)], decompositions(), "fake")(*inputs)
    compiler = GraphCompiler(Report(), sync_checks=sync_checks)
    compiler.compile(graph, inputs)
    ((group, _),) = compiler._kernels.values()
    assert ("*status = " in group._kernel.source, "assert(" in group._kernel.source) == (sync_checks, not sync_checks)


@pytest.mark.parametrize("freeze", [False, True])
@pytest.mark.parametrize("with_gradients", [False, True])
def test_a_model_runs_on_pytorchs_contractions(freeze, with_gradients):
    layers, tokens = transformer()
    model = nn.Sequential(layers, nn.Conv1d(9, 20, 3), nn.Tanh())
    twin, (fast, report) = copy.deepcopy(model), compiled(model, contractions=False, freeze=freeze)
    with torch.set_grad_enabled(with_gradients):
        results = fast(tokens), twin(tokens)
    torch.testing.assert_close(*results)
    if with_gradients:
        sum(result.square().mean() for result in results).backward()
        torch.testing.assert_close(*[[weight.grad for weight in each.parameters()] for each in (model, twin)])
    left = {fallback.operator for fallback in report.fallbacks if "contractions" in fallback.reason}
    assert {"aten.addmm.default", "aten.convolution.default"} < left
    assert not [x for group in report.groups for x in group.operators if re.search("mm|convolution|attention", x)]
    assert not [fallback for fallback in report.fallbacks if "pack" in fallback.operator]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"frozen": True}, "no option 'frozen'"),
        ({"freeze": 1}, "True or"),
        ({"quantize": 2}, "8 or 4"),
        ({"quantize": 8, "freeze": False}, "cannot be False"),
    ],
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises(Exception, match=message):
        torch.compile(torch.sin, backend="cinnpy", options=options)(torch.ones(1))


def test_needs_no_compiler():
    script = "import torch; assert torch.compile(torch.exp, backend='cinnpy')(torch.zeros(9)).sum() == 9"
    subprocess.run([sys.executable, "-c", script], env={"PATH": "", "CINNPY_CACHE": "0"}, check=True)


def test_random_chains_of_operators_match_eager():
    """`make fuzz-graphs` runs many more."""
    reports = [graphs.check(seed) for seed in range(12)]
    assert sum(len(report.groups) for report in reports) > sum(len(report.fallbacks) for report in reports) + 10
