"""`custom_op`, beside the same functions in PyTorch."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import FakeTensorMode

import cinnpy as cn
from cinnpy.pytorch import custom_op


def gated(x, w, scale=1.0):
    h = x @ w
    return h * cn.sigmoid(h * scale)


def gated_in_torch(x, w, scale=1.0):
    return x @ w * torch.sigmoid(x @ w * scale)


GATED = custom_op(gated)


def drawn(*shapes, dtype=torch.float64):
    generator = torch.Generator().manual_seed(len(shapes))
    return [torch.randn(shape, generator=generator).to(dtype).requires_grad_() for shape in shapes]


def assert_agree(ours, theirs, tensors, *more, **tolerances):
    results = []
    for function in (ours, theirs):
        result = function(*tensors, *more)
        results.append((result, *torch.autograd.grad(result.square().sum(), tensors)))
    torch.testing.assert_close(*results, **tolerances)


def test_it_passes_pytorchs_own_checks():
    args = (*drawn((3, 4), (4, 5)), 0.5)
    assert set(torch.library.opcheck(GATED, args).values()) == {"SUCCESS"}
    assert torch.autograd.gradcheck(GATED, args)
    assert torch.autograd.gradgradcheck(GATED, args)


@pytest.mark.parametrize("backend", ["eager", "aot_eager", "inductor", "cinnpy"])
def test_it_is_one_graph_under_any_back_end_with_sizes_that_vary(backend):
    torch._dynamo.reset()
    compiled = torch.compile(lambda x, w: GATED(x, w, 2.0)[1:], fullgraph=True, backend=backend)
    for rows in (3, 6, 9):
        with torch._dynamo.config.patch(error_on_recompile=rows == 9):
            assert_agree(compiled, lambda x, w: gated_in_torch(x, w, 2.0)[1:], drawn((rows, 4), (4, 5)))


def test_a_graph_that_another_process_cached_cannot_name_it():
    code = "from cinnpy.pytorch import custom_op; print(custom_op(lambda x: x))"
    children = [subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) for _ in range(2)]
    first, second = (x.communicate()[0] for x in children)
    assert first.startswith(b"cinnpy.") and first != second


def test_bfloat16_and_views_go_in_and_tensors_come_out():
    x, w = drawn((4, 3), (4, 5), dtype=torch.bfloat16)
    assert_agree(lambda x, w: GATED(x.T, w), lambda x, w: gated_in_torch(x.T, w), [x, w], atol=0.3, rtol=0.05)
    with torch.inference_mode():
        assert GATED(x.T, w).dtype is torch.bfloat16


def test_other_arguments_and_several_results():
    @custom_op
    def best(x, k, bias=None, *, dim=-1):
        return cn.ops.topk(x if bias is None else x + bias, k, dim)

    x, bias = drawn((4, 6), (6,))
    torch.testing.assert_close(best(x, 2), tuple(x.topk(2)))
    assert_agree(lambda x, b: best(x, 3, b, dim=0)[0], lambda x, b: (x + b).topk(3, 0)[0], [x, bias])
    assert set(torch.library.opcheck(best, (x, 2)).values()) == {"SUCCESS"}
    total = custom_op(lambda *parts: sum(parts[1:], parts[0]))
    assert_agree(total, lambda a, b, c: a + b + c, [x, bias, x.detach().requires_grad_()])


def test_a_hand_schedule_sees_both_modules_and_the_product_is_not_computed_again():
    seen = {}

    def schedule(module):
        s = seen[module.name] = cn.Schedule(module)
        return s

    x, w = drawn((3, 4), (4, 5))
    assert_agree(custom_op(gated, schedule), gated_in_torch, [x, w])
    assert list(seen) == ["gated", "gated_backward"]
    assert [str(s).count("+=") for s in seen.values()] == [1, 2]
    with pytest.raises(cn.ScheduleError, match="must return None or a Schedule of the module gated"):
        custom_op(gated, lambda module: seen["gated"])(x, w)


def test_a_backward_of_ones_own_replaces_the_derived_one():
    rounded = custom_op(lambda x, step: cn.round(x / step) * step, backward=lambda g, x, step: (g, None))
    x, step = drawn((5,), (5,))
    ones, zeros = torch.autograd.grad(rounded(x, step).sum(), [x, step])
    assert ones.tolist() == [1] * 5 and zeros.tolist() == [0] * 5
    for backward, problem in [
        (lambda g, x: (g, g), "for each of its 1 tensors"),
        (lambda g, x: g[1:], "must have shape"),
    ]:
        with pytest.raises(cn.DefinitionError, match=problem):
            custom_op(lambda x: x * 2, backward=backward)(x).sum().backward()


def test_cycles_keep_their_steps_for_the_backward_pass():
    def rnn(x, w):
        return cn.iterate(lambda t, h: cn.tanh(h @ w + x[t]), x[0] * 0, x.shape[0])

    assert torch.autograd.gradcheck(custom_op(rnn), drawn((4, 2, 3), (3, 3)))
    attention = custom_op(lambda q, k, v: cn.ops.attention(q, k, v, is_causal=True))
    causal = lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True)  # noqa: E731
    assert_agree(attention, causal, drawn(*[(2, 300, 4)] * 3))


def test_results_on_a_gpu_are_described_without_one():
    with FakeTensorMode():
        result = GATED(torch.empty(3, 4, device="cuda"), torch.empty(4, 5, device="cuda"))
    assert result.is_cuda and result.shape == (3, 5)


def test_bad_input():
    with pytest.raises(cn.DefinitionError, match="needs a function for fn"):
        custom_op(3)
    with pytest.raises(cn.DefinitionError, match="must return tensors"):
        custom_op(lambda x: None)(torch.ones(2))
    with pytest.raises(cn.DefinitionError, match="inner extents"):
        GATED(torch.ones(2, 3), torch.ones(2, 3))
