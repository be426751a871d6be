"""Frozen weights, native sequences of kernels, and start-up."""

import gc
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from fuzzing import models
from support.models import compiled, convnet, transformer
from torch import nn

import cinnpy as cn
from cinnpy.jit import remote
from cinnpy.pytorch import arena, builders, freezing


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.manual_seed(0)
    torch.compiler.reset()
    with torch.no_grad():
        yield


def operators(report):
    return [name for group in report.groups for name in group.operators * group.uses]


@pytest.mark.parametrize("make", [transformer, convnet])
def test_frozen_weights_are_packed_once_and_again_when_changed(make):
    model, x = make()
    fast, report = compiled(model.eval(), freeze=True)
    torch.testing.assert_close(fast(x), model(x))
    folds = report.folds
    fast(x)
    assert report.folds == folds > 0 and not report.fallbacks
    for weight in model.parameters():
        weight.mul_(2)
    torch.testing.assert_close(fast(x), model(x), rtol=1e-4, atol=1e-4)
    assert report.folds == 2 * folds


def stepped(optimizer, **options):
    def update(model):
        model.weight.grad = torch.zeros_like(model.weight)
        model.weight.grad[3, 7] = 1
        optimizer([model.weight], lr=0.5, **options).step()

    return update


def load_one_changed_element(model):
    state = {name: value.clone() for name, value in model.state_dict().items()}
    state["weight"][3, 7] += 1
    model.load_state_dict(state)


IN_PLACE_UPDATES = [
    *[stepped(getattr(torch.optim, x), fused=True) for x in ("SGD", "Adam", "AdamW", "Adagrad")],
    *[stepped(getattr(torch.optim, x), foreach=each) for x in ("SGD", "RMSprop") for each in (False, True)],
    load_one_changed_element,
    lambda model: model.weight[3, 7].add_(1),
    lambda model: model.weight.data.mul_(2),
    lambda model: model.weight.data[5].zero_(),
    lambda model: model.weight.data[:, 9].zero_(),
    lambda model: model.weight.detach().numpy().fill(0.5),
]
REPLACEMENTS = [
    lambda model: setattr(model.weight, "data", torch.randn(40, 50)),
    lambda model: model.load_state_dict(nn.Linear(50, 40).state_dict(), assign=True),
]


@pytest.mark.parametrize(("made", "used"), [(False, False), (False, True), (True, True)])
def test_frozen_weights_follow_every_update_in_and_out_of_inference_mode(made, used):
    with torch.inference_mode(made):
        model, x = nn.Linear(50, 40), torch.randn(4, 50)
    fast, report = compiled(model, freeze=True)
    with torch.inference_mode(used), torch.no_grad():
        fast(x)
        for update in IN_PLACE_UPDATES + REPLACEMENTS * (made == used):
            before = model(x)
            update(model)
            assert not torch.allclose(model(x), before)
            torch.testing.assert_close(fast(x), model(x))
    assert [fallback.operator for fallback in report.fallbacks] == ["freeze"] * made


@pytest.mark.parametrize("seed", range(8))
def test_drawn_models_match_eager(seed):
    """`make fuzz-models` runs many more, and deeper ones."""
    assert not models.check(seed, depth=1).slow_calls


def test_activations_stay_channels_last_between_layers_whose_norms_are_folded():
    layers = nn.Conv2d(3, 32, 3, 2), nn.BatchNorm2d(32), nn.Conv2d(32, 32, 3, 1, 1, groups=32), nn.Conv2d(32, 48, 1)
    model, x = nn.Sequential(*layers).eval(), torch.randn(1, 3, 11, 13)
    model[1].running_mean.normal_(), model[1].running_var.uniform_(1, 2)
    fast, report = compiled(model, freeze=True)
    torch.testing.assert_close(fast(x), model(x), check_stride=True)
    assert ["float32[1, 5, 6, 32]" in group.inputs for group in report.groups] == [False, True, True]
    assert operators(report) == ["convolution"] * 3 and report.sequences == [3]
    assert not [group for group in report.groups[1:] if '"global"' in str(group.schedule)]


def test_projections_of_one_input_are_one_matmul_whose_next_panel_is_prefetched():
    model, x = models.Attention(random.Random(0), 40), torch.randn(2, 11, 40)
    fast, report = compiled(model, freeze=True)
    torch.testing.assert_close(fast(x), model(x))
    assert sum("mm" in name for name in operators(report)) == 2
    assert "prefetch(" in str(report.groups[0].schedule)


def test_one_packed_copy_serves_every_graph_and_goes_with_the_model():
    gc.collect()
    model, before = nn.Linear(50, 70), len(freezing._values)
    fast, report = compiled(model, freeze=True)
    for rows in (4, 33):
        x = torch.randn(rows, 50)
        torch.testing.assert_close(fast(x), model(x))
    assert (len(report.groups), report.folds, len(freezing._values)) == (2, 1, before + 1)
    del model, fast
    torch.compiler.reset()
    gc.collect()
    assert len(freezing._values) == before


def test_models_that_share_a_graph_keep_their_own_weights():
    fast, report = compiled(lambda model, x: (model(x), model.bias * 2), freeze=True)
    twins, x = [nn.Linear(20, 40) for _ in range(2)], torch.randn(3, 20)
    for model in twins * 2:
        result, constant = fast(model, x)
        torch.testing.assert_close((result, constant), (model(x), model.bias * 2))
        constant.zero_()  # which must not reach the next call
    assert len(report.groups) == 1


@pytest.mark.parametrize(("sides", "points", "uses_winograd"), [((29, 30), 6, True), ((13, 14), 0, False)])
def test_winograds_convolution_is_close_and_can_be_switched_off(sides, points, uses_winograd):
    model, x = nn.Conv2d(96, 96, 3, padding=(1, 2)), torch.randn(1, 96, *sides)
    fast, report = compiled(model, freeze=True, winograd=uses_winograd)
    ours, exact = fast(x), nn.functional.conv2d(x.double(), model.weight.double(), model.bias.double(), 1, (1, 2))
    assert (ours - exact).abs().max() < 1e-5 * exact.abs().max()
    assert any(f"[{points}, {points}, " in x for x in report.groups[0].inputs) == uses_winograd
    assert operators(report) == ["winograd_convolution" if uses_winograd else "convolution"]


@pytest.mark.parametrize(("bits", "rows", "least", "most"), [(8, 1, 1e-3, 1e-2), (4, 5, 2e-2, 1e-1)])
def test_quantized_weights_round_as_much_as_their_bits_allow(bits, rows, least, most):
    model, x = nn.Sequential(nn.Linear(96, 50), nn.Linear(50, 64)), torch.randn(rows, 96)
    fast, report = compiled(model, quantize=bits)
    for _ in range(2):
        assert least < (fast(x) - model(x)).norm() / model(x).norm() < most
        model[0].weight.data.neg_()
    assert operators(report).count("quantized_linear") == 2 - len(report.fallbacks)
    assert [x.reason for x in report.fallbacks] == ["50 input features do not make groups of 32"] * (bits == 4)


def test_weights_that_need_gradients_are_not_quantized_and_the_report_says_so():
    model, x = nn.Linear(32, 8), torch.randn(2, 32)
    fast, report = compiled(model, quantize=8)
    with torch.enable_grad():
        torch.testing.assert_close(fast(x), model(x))
    assert [fallback.operator for fallback in report.fallbacks] == ["quantize"]


@pytest.mark.parametrize("keeps_old", [False, True])
def test_a_cache_is_updated_in_place_unless_its_old_value_is_needed(keeps_old):
    def step(cache, at, x):
        new = cache.index_copy(0, at, x * 2)
        mixed = x @ new.T @ (cache if keeps_old else new)
        cache.copy_(new)
        return mixed

    fast, report = compiled(step)
    ours, x = torch.randn(9, 8), torch.randn(1, 8)
    theirs = ours.clone()
    for at in torch.tensor([[2], [8]]):
        torch.testing.assert_close((fast(ours, at, x), ours), (step(theirs, at, x), theirs))
    with torch.profiler.profile() as profile:
        fast(ours, at, x)
    assert ("aten::copy_" in {event.name for event in profile.events()}) == keeps_old
    with pytest.raises(IndexError):
        fast(ours, torch.tensor([9]), x)
    assert torch.equal(ours, theirs) and not report.fallbacks


def test_threads_that_call_one_model_at_once_have_arenas_of_their_own():
    model, _ = transformer()
    fast, report = compiled(model.eval(), freeze=True)
    inputs = list(torch.randint(50, (40, 2, 9)))
    fast(inputs[0])
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(torch.no_grad()(lambda x: fast(x)), inputs))
    torch.testing.assert_close(results, [model(x) for x in inputs])
    assert len(report.sequences) == 1 and not report.slow_calls


def test_tensors_that_live_at_once_do_not_overlap_in_the_arena():
    draw = random.Random(0)
    lives = [(first, first + draw.randrange(4), draw.randrange(5000)) for first in range(200)]
    offsets, total = arena.offsets_for(lives)
    for step in range(204):
        spans = sorted((at, at + size) for at, (a, b, size) in zip(offsets, lives, strict=True) if a <= step <= b)
        ends = [x for span in spans for x in span] + [total]
        assert ends == sorted(ends)
    assert total < 40_000 and not any(at % 64 for at in offsets)


def test_workers_schedule_the_groups_and_nothing_is_scheduled_twice(monkeypatch, tmp_path, capsys):
    def function(x):
        for width in range(2, 9):
            x = x.sin() @ x.new_ones(x.shape[1], width)
        return x

    monkeypatch.setenv("CINNPY_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cn, "get_num_threads", lambda: 2)
    monkeypatch.setattr(builders, "_PATIENCE", 0)
    monkeypatch.setattr(remote, "schedule_with", None)  # in this process
    x = torch.randn(3, 4)
    torch.testing.assert_close(compiled(function)[0](x), function(x))
    assert "cinnpy: compiling" in capsys.readouterr().err
    torch.compiler.reset()
    monkeypatch.setattr(remote, "start_process", None)
    fast, report = compiled(function)
    torch.testing.assert_close(fast(x), function(x))
    assert all(group.schedule.trace for group in report.groups)


def test_a_worker_that_cannot_start_is_reported_and_done_without(monkeypatch, tmp_path):
    def refuse(*_):
        raise OSError("no more processes")

    monkeypatch.setenv("CINNPY_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cn, "get_num_threads", lambda: 2)
    monkeypatch.setattr(builders, "_MODULES_PER_PROCESS", 1)
    monkeypatch.setattr(remote, "start_process", refuse)
    fast, x = compiled(lambda x: x.sin() @ x)[0], torch.randn(3, 3)
    with pytest.warns(UserWarning, match="a worker failed.*no more processes"):
        torch.testing.assert_close(fast(x), x.sin() @ x)
