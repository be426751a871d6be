"""ATen's convolutions and their gradients, in terms of `cn.ops`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import cinnpy as cn
from cinnpy import ops
from cinnpy.language.tensor import Tensor
from cinnpy.ops import convolutions, windows
from cinnpy.ops.shapes import Definition
from cinnpy.pytorch.metadata import Result, Unsupported


@dataclass(frozen=True)
class _Convolution:
    """The parameters of a convolution from images to features. A transposed convolution maps the other way."""

    rank: int
    settings: tuple[list[int], list[int], list[int], int]  # the strides, paddings, dilations and groups

    @staticmethod
    def of(weight: Tensor, stride: Any, padding: Any, dilation: Any, groups: int) -> _Convolution:
        if not all(isinstance(x, int) for x in (*stride, *padding, *dilation, groups)):
            raise Unsupported("a stride, a padding, a dilation or the number of groups is symbolic")
        rank = weight.ndim - 2
        strides, paddings, dilations = (list(x) * (rank // len(x)) for x in (stride, padding, dilation))
        return _Convolution(rank, (strides, paddings, dilations, groups))

    def features(self, images: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        op = Definition(f"conv{self.rank}d", images)
        return windows.convolution(op, images, weight, bias, *self.settings, self.rank)

    def images(self, features: Tensor, weight: Tensor, sides: Sequence[Any], bias: Tensor | None = None) -> Tensor:
        op = Definition(f"conv_transpose{self.rank}d")
        return convolutions.spread(op, features, weight, bias, op.sizes(sides, "a side"), *self.settings)

    def weight_gradient(self, images: Tensor, features: Tensor, shape: Sequence[Any]) -> Tensor:
        return convolutions.weight_gradient(images, shape, features, *self.settings)


def convolution(
    out: Result,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Tensor:
    plain = _Convolution.of(weight, stride, padding, dilation, groups)
    return plain.images(x, weight, out.shape[2:], bias) if transposed else plain.features(x, weight, bias)


def convolution_backward(
    outs: Sequence[Result | None],
    gradient: Tensor,
    x: Tensor,
    weight: Tensor,
    bias_sizes: Any,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
    output_mask: Sequence[bool],
) -> list[Tensor]:
    plain = _Convolution.of(weight, stride, padding, dilation, groups)
    if transposed:
        whole = plain.features(gradient, weight)  # longer than the input where `output_padding` is a stride or more
        grad_input = cn.compute(x.shape, lambda *point: whole[point], "input_gradient")
        grad_weight = plain.weight_gradient(gradient, x, weight.shape)
    else:
        grad_input = plain.images(gradient, weight, x.shape[2:])
        grad_weight = plain.weight_gradient(x, gradient, weight.shape)
    return [grad_input, grad_weight, ops.sum(gradient, (0, *range(2, x.ndim)))]
