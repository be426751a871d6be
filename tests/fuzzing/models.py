"""Draws small models, and compares them frozen with eager in float64: `python -m fuzzing.models`."""

import copy
import math
import random

import torch
from torch import nn

from cinnpy.pytorch import Report
from fuzzing.graphs import run_cases

_TOLERANCES = {torch.float32: 5e-5, torch.float64: 1e-11, torch.bfloat16: 6e-2}


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


class Gate(nn.Module):
    """Squeeze and excitation."""

    def __init__(self, channels):
        super().__init__()
        self.linear = nn.Linear(channels, channels)

    def forward(self, x):
        return x * self.linear(x.flatten(2).mean(2)).sigmoid().view(*x.shape[:2], *[1] * (x.ndim - 2))


class OnChannels(nn.Sequential):
    def forward(self, x):
        return super().forward(x.movedim(1, -1)).movedim(-1, 1)


class Branches(nn.ModuleList):
    def forward(self, x):
        return torch.cat([branch(x) for branch in self], 1)


class Scale(nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def forward(self, x):
        return x * self.factor


class Attention(nn.Module):
    def __init__(self, draw, width):
        super().__init__()
        self.heads, self.is_causal, inner = draw.choice([1, 2, 3]), draw.random() < 0.5, 6 * draw.choice([4, 11, 16])
        self.projections = nn.ModuleList(nn.Linear(width, inner, draw.random() < 0.7) for _ in range(3))
        self.out = nn.Linear(inner, width)

    def forward(self, x):
        q, k, v = (each(x).unflatten(-1, (self.heads, -1)).transpose(1, 2) for each in self.projections)
        mixed = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=self.is_causal)
        return self.out(mixed.transpose(1, 2).flatten(2))


def _width(draw, most=200):
    return draw.choice([16, 32, 48, 64, 96, int(math.exp(draw.uniform(0, math.log(most))))])


def _activation(draw):
    return draw.choice([nn.ReLU, nn.ReLU6, nn.GELU, nn.SiLU, nn.Identity])()


def _convolution(draw, rank, channels, filters, keeps_sides=False):
    is_plain = draw.random() < 0.3
    taps = 3 if is_plain else draw.choice([1, 1, 3, 3, 5, *[2, 4] * (not keeps_sides)])
    dilation = 1 if is_plain else draw.choice([1, 1, 1, 2])
    common = math.gcd(channels, filters)
    groups = 1 if is_plain else draw.choice([1, 1, common, common, math.gcd(common, 2), math.gcd(common, 3)])
    stride = 1 if keeps_sides or is_plain else draw.choice([1, 1, 2, 3])
    padding = dilation * (taps // 2) + (0 if keeps_sides else draw.choice([0, 0, 0, 1]))
    kind = "ConvTranspose" if not keeps_sides and stride == 1 and padding == 0 and draw.random() < 0.3 else "Conv"
    settings = {"dilation": dilation, "groups": groups, "bias": draw.random() < 0.5}
    layers = [getattr(nn, f"{kind}{rank}d")(channels, filters, taps, stride, padding, **settings)]
    layers += [getattr(nn, f"BatchNorm{rank}d")(filters, affine=draw.random() < 0.8)] * (draw.random() < 0.6)
    return nn.Sequential(*layers, _activation(draw))


def convolutional(draw, depth):
    rank, channels, layers = draw.choice([1, 2, 2, 2, 2, 3]), _width(draw), []
    shape = [draw.choice([1, 1, 2, 3]), channels, *[draw.randint(2, (300, 40, 8)[rank - 1]) for _ in range(rank)]]
    for _ in range(depth):
        filters = draw.choice([channels, _width(draw)])
        match draw.choice(["plain", "plain", "residual", "pool", "gate", "mlp", "branches"]):
            case "plain":
                layers, channels = [*layers, _convolution(draw, rank, channels, filters)], filters
            case "residual":
                layers += [Residual(_convolution(draw, rank, channels, channels, True))]
            case "pool":
                pool = getattr(nn, f"{draw.choice(['Max', 'Avg'] if rank < 3 else ['Max'])}Pool{rank}d")
                layers += [
                    _convolution(draw, rank, channels, channels),
                    pool(draw.choice([2, 3]), draw.randint(1, 2), 1),
                ]
            case "gate":
                layers += [_convolution(draw, rank, channels, channels), Gate(channels)]
            case "mlp":
                layers, channels = [*layers, OnChannels(nn.LayerNorm(channels), nn.Linear(channels, filters))], filters
            case _:
                layers += [Branches(_convolution(draw, rank, channels, filters, True) for _ in range(2))]
                channels = 2 * filters
    x = torch.randn(shape)
    return nn.Sequential(*layers), x.movedim(1, -1).contiguous().movedim(-1, 1) if draw.random() < 0.3 else x


def sequential(draw, depth):
    width, layers = max(_width(draw), 4), []
    for _ in range(depth):
        inner = draw.choice([_width(draw), _width(draw, 3000)])
        scale = draw.choice([0.5, nn.Parameter(torch.randn(width))])
        mlp = nn.Linear(width, inner), _activation(draw), nn.Linear(inner, width, draw.random() < 0.7), Scale(scale)
        layers += [Residual(nn.LayerNorm(width), *(mlp if draw.random() < 0.5 else [Attention(draw, width)]))]
    return nn.Sequential(*layers), torch.randn(draw.choice([1, 1, 2, 3]), draw.choice([1, draw.randint(2, 300)]), width)


@torch.no_grad()
def check(seed, depth=3):
    """Returns the report, if the model is right."""
    draw, report = random.Random(seed), Report()
    torch.manual_seed(seed)
    torch.compiler.reset()
    model, x = draw.choice([convolutional, convolutional, sequential])(draw, draw.randint(1, depth))
    for name, value in model.state_dict().items():
        if value.ndim == 1:
            value.uniform_(0.5 if "var" in name or "weight" in name else -0.5, 1.5)
    dtype, is_dynamic = draw.choice([*[torch.float32] * 6, torch.float64, torch.bfloat16]), draw.random() < 0.25
    model, x = model.eval().to(dtype), x.to(dtype)
    exact = copy.deepcopy(model).double()
    fast = torch.compile(model, backend="cinnpy", dynamic=is_dynamic, options={"freeze": True, "report": report})
    is_sequence = isinstance(model[0], Residual) and isinstance(model[0][0], nn.LayerNorm)
    for each in [x, *[torch.cat([x, x.flip(0)], 1 if is_sequence else -1)] * is_dynamic]:
        ours, expected = fast(each), exact(each.double())
        error = (ours - expected).abs().max() / expected.abs().max().clamp(min=1)
        assert error < _TOLERANCES[dtype], (
            f"seed {seed}: an error of {error:.1e} on {dtype}{list(each.shape)} in {model}"
        )
    assert not report.fallbacks and not report.reruns, f"seed {seed}: {report}"
    return report


if __name__ == "__main__":
    run_cases(check, __doc__, 200)
