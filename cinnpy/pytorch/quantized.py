"""A linear layer whose frozen weights have been rounded to 8 or 4 bits."""

from __future__ import annotations

import torch

from cinnpy import ops
from cinnpy.language.tensor import Tensor
from cinnpy.pytorch.metadata import Result

GROUP_SIZE = 32  # the input features that share a scale and a zero point at 4 bits. At 8, a whole row shares a scale


def quantized_weights(weight: torch.Tensor, bits: int) -> tuple[torch.Tensor, ...]:
    """The codes, scales and, at 4 bits, zero points of (features, inputs), as `ops.weight_only_linear` takes them."""
    rows, tiny = weight.float().contiguous(), torch.finfo(torch.float32).tiny
    if bits == 8:
        scales = (rows.abs().amax(1) / 127).clamp(min=tiny)
        return (rows / scales[:, None]).round_().to(torch.int8), scales
    groups = rows.view(len(rows), -1, GROUP_SIZE)
    low, high = groups.amin(2, keepdim=True).clamp(max=0), groups.amax(2, keepdim=True).clamp(min=0)
    scales = ((high - low) / 15).clamp(min=tiny)
    zeros = (-low / scales).round()
    codes = (groups / scales).round_().add_(zeros).clamp_(0, 15).to(torch.uint8).view(len(rows), -1, 2)
    return codes[..., 0] | codes[..., 1] << 4, scales.squeeze(2), zeros.squeeze(2).to(torch.uint8)


def quantized_linear(
    x: torch.Tensor, bias: torch.Tensor | None, codes: torch.Tensor, scales: torch.Tensor, zeros: torch.Tensor | None
) -> torch.Tensor:
    """The operator in eager PyTorch, for a group that is run again there."""
    if zeros is None:
        weight = codes * scales[:, None]
    else:
        groups = torch.stack([codes & 15, codes >> 4], -1).view(*scales.shape, -1)
        weight = ((groups.float() - zeros[..., None]) * scales[..., None]).flatten(1)
    return torch.nn.functional.linear(x, weight.to(x.dtype), bias)


def lowered(out: Result, x: Tensor, bias: Tensor | None, codes: Tensor, scales: Tensor, zeros: Tensor | None) -> Tensor:
    if zeros is None:
        return ops.weight_only_linear(x, codes, scales, bias=bias)
    return ops.weight_only_linear(x, codes, scales, zeros, bias, group_size=GROUP_SIZE, bits=4)
