"""Small models for the tests of torch.compile."""

import torch
from torch import nn

from cinnpy.pytorch import Report


def compiled(model, dynamic=False, **options):
    report = Report()
    return torch.compile(
        model, backend="cinnpy", dynamic=dynamic, fullgraph=True, options={"report": report, **options}
    ), report


class Layer(nn.Module):
    def __init__(self, width=32):
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(width), nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x):
        q, k, v = (each.unflatten(-1, (2, -1)).transpose(1, 2) for each in self.qkv(self.norm(x)).chunk(3, -1))
        mixed = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        return x + nn.functional.gelu(self.out(mixed.transpose(1, 2).flatten(2)))


def transformer(layers=2):
    return nn.Sequential(nn.Embedding(50, 32), *[Layer() for _ in range(layers)]), torch.randint(50, (2, 9))


def convnet():
    first, second = nn.Conv2d(3, 36, 3, stride=2, padding=1), nn.Conv2d(36, 5, 1, bias=False)
    return nn.Sequential(first, nn.BatchNorm2d(36), nn.ReLU(), second, nn.AdaptiveAvgPool2d(1)), torch.randn(
        2, 3, 13, 11
    )
