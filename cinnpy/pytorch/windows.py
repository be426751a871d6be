"""ATen's convolutions and pooling, and their gradients, in terms of `cn.ops`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import cinnpy as cn
from cinnpy import ops
from cinnpy.ir.expr.dtypes import DType
from cinnpy.language.tensor import Tensor
from cinnpy.language.value import Value
from cinnpy.ops.convolutions import conv2d_weight, spread
from cinnpy.ops.shapes import Definition
from cinnpy.pytorch.metadata import Result, Unsupported
from cinnpy.pytorch.pointwise import converted

Pair = tuple[int, int]
_NOT_FOUND = 1 << 62


@dataclass(frozen=True)
class _Convolution:
    """The parameters of a 2-D convolution from images to features. A transposed convolution maps the other way."""

    strides: Pair
    paddings: Pair
    dilations: Pair
    groups: int

    @staticmethod
    def of(weight: Tensor, stride: Any, padding: Any, dilation: Any, groups: int) -> _Convolution:
        if weight.ndim not in (3, 4):
            raise Unsupported("only convolutions in one or two dimensions are ours")
        if not all(isinstance(x, int) for x in (*stride, *padding, *dilation, groups)):
            raise Unsupported("a stride, a padding, a dilation or the number of groups is symbolic")
        if weight.ndim == 3:
            return _Convolution((1, stride[0]), (0, padding[0]), (1, dilation[0]), groups)
        return _Convolution(_pair(stride), _pair(padding), _pair(dilation), groups)

    def features(self, images: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return ops.conv2d(images, weight, bias, self.strides, self.paddings, self.dilations, self.groups)

    def images(self, features: Tensor, weight: Tensor, sides: Sequence[Any], bias: Tensor | None = None) -> Tensor:
        op = Definition("conv_transpose2d")
        extents = op.sizes(sides, "a side")
        return spread(op, features, weight, bias, extents, self.strides, self.paddings, self.dilations, self.groups)

    def weight_gradient(self, images: Tensor, features: Tensor, shape: Sequence[Any]) -> Tensor:
        return conv2d_weight(images, shape, features, self.strides, self.paddings, self.dilations, self.groups)


def _pair(values: Sequence[int]) -> Pair:
    return values[0], values[-1]


def _as_images(x: Tensor) -> Tensor:
    return x if x.ndim == 4 else ops.expand_dims(x, 2)


def _with_rank_of(like: Tensor, images: Tensor) -> Tensor:
    return images if like.ndim == 4 else ops.squeeze(images, 2)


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
    plain, operands = _Convolution.of(weight, stride, padding, dilation, groups), (_as_images(x), _as_images(weight))
    sides = (1, *out.shape[2:])[-2:]
    return _with_rank_of(x, plain.images(*operands, sides, bias) if transposed else plain.features(*operands, bias))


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
    after, before, taps = map(_as_images, (gradient, x, weight))
    if transposed:
        whole = plain.features(after, taps)  # longer than the input where `output_padding` is a stride or more
        grad_input = cn.compute(before.shape, lambda *point: whole[point], "input_gradient")
        grad_weight = plain.weight_gradient(after, before, taps.shape)
    else:
        grad_input = plain.images(after, taps, before.shape[2:])
        grad_weight = plain.weight_gradient(before, after, taps.shape)
    return [_with_rank_of(x, grad_input), _with_rank_of(x, grad_weight), ops.sum(after, (0, 2, 3))]


def max_pool(
    outs: Sequence[Result],
    x: Tensor,
    kernel_size: Any,
    stride: Any = (),
    padding: Any = (0,),
    dilation: Any = (1,),
    ceil_mode: bool = False,
) -> list[Tensor]:
    top = ops.max_pool2d(x, kernel_size, stride or None, padding, dilation, ceil_mode)
    taps = [cn.reduce_axis(size) for size in _pair(kernel_size)]
    slides = list(zip(taps, _pair(stride or kernel_size), _pair(padding), _pair(dilation), strict=True))

    def rank(*point: Value) -> Value:
        """A key whose minimum selects PyTorch's index: the last NaN, or else the first maximum.

        NaNs get keys below 0.
        """
        row, column = (
            at * step - pad + tap * spacing for at, (tap, step, pad, spacing) in zip(point[-2:], slides, strict=True)
        )
        inside = (row >= 0) & (row < x.shape[-2]) & (column >= 0) & (column < x.shape[-1])
        value, position = x[*point[:-2], row, column], row * x.shape[-1] + column
        found = cn.where(value == top[point], position, _NOT_FOUND)
        found = cn.where(cn.isnan(value), -1 - position, found) if DType[x.dtype].is_float else found
        return cn.reduce_min(cn.where(inside, found, _NOT_FOUND), taps)

    ranks = cn.compute(top.shape, rank, "rank")
    return [top, cn.where(ranks < 0, -1 - ranks, ranks)]


def max_pool_backward(out: Result, gradient: Tensor, x: Tensor, *settings: Any) -> Tensor:
    positions, width = settings[-1], x.shape[-1]
    return cn.scatter_add(
        converted(out, 0),
        gradient.shape,
        lambda *point: ((*point[:-2], positions[point] // width, positions[point] % width), gradient[point]),
    )


def average_pool(out: Result, x: Tensor, kernel_size: Any, stride: Any = (), *more: Any, **named: Any) -> Tensor:
    return ops.avg_pool2d(x, kernel_size, stride or None, *more, **named)
