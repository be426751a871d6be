"""3 x 3 convolutions by Winograd's minimal filtering, F(2 x 2, 3 x 3) and F(4 x 4, 3 x 3) (Lavin and Gray, 2016).

Patches of the image and the filters are each evaluated at a few points, multiplied there, and interpolated back. The
products are matmuls over the channels, with 2.25 or 4 times fewer multiplications than the convolution has.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch

import cinnpy as cn
from cinnpy.auto.context import ceil_div
from cinnpy.backends.runtime.arrays import Array
from cinnpy.cost.processor import Processor
from cinnpy.language.stages import compute_one
from cinnpy.language.tensor import Tensor
from cinnpy.language.value import Value, call
from cinnpy.pytorch.metadata import Result, hint

# For each side of a tile of results. Infinity is one more point. Those of 4 round less than 1 and 2 would.
_POINTS = {2: (0, 1, -1), 4: (0, 0.625, -0.625, 1.5, -1.5)}
# In multiply-adds: what a weight's way from memory costs for each lane of a vector, and an element's transform.
_STREAMING, _TRANSFORMING = 1.5, 50
_WORTHWHILE = {2: 0.85, 4: 0.75}  # of the cost of the next smaller tile, which rounds less and takes less memory


class _Matrices(NamedTuple):
    """In one dimension, the results are `output @ ((filter @ taps) * (image @ patch))`."""

    image: Array
    filter: Array
    output: Array


@cache
def _matrices(tile: int) -> _Matrices:
    points = _POINTS[tile]

    def evaluation(terms: int) -> Array:
        return np.vstack([np.vander(points, terms, increasing=True), np.eye(terms)[-1]])

    # Lagrange's polynomials, with their denominators moved to the filter, which is transformed only once.
    others = [[x for x in points if x != point] for point in points]
    image = np.array([np.pad(np.poly(roots)[::-1], (0, len(points) - len(roots))) for roots in (*others, points)])
    scales = [math.prod(point - x for x in roots) for point, roots in zip(points, others, strict=True)]
    return _Matrices(image, evaluation(3) / np.array([*scales, 1])[:, None], evaluation(tile).T)


def tile_for(out: torch.Tensor, weight: torch.Tensor, stride: Any, padding: Any, dilation: Any, *rest: Any) -> int:
    """The side of a tile of results, or 0 if the plain convolution is predicted to be as fast."""
    is_plain = all(type(x) is int for x in (*stride, *padding, *dilation)) and {*stride, *dilation, rest[-1]} == {1}
    if not is_plain or weight.shape[2:] != (3, 3) or weight.dtype != torch.float32:
        return 0
    images, filters, height, width = map(hint, out.shape)
    least = _STREAMING * Processor.of(cn.Target("cpu")).lanes(weight.element_size())
    best, cost = 0, 9 * max(images * height * width, least)
    for tile, share in _WORTHWHILE.items():
        count = images * ceil_div(height, tile) * ceil_div(width, tile)
        own = (tile + 2) ** 2 * (max(count, least) + count * _TRANSFORMING * (1 / filters + 1 / weight.shape[1]))
        best, cost = (tile, own) if own < share * cost else (best, cost)
    return best


def transformed_weights(weight: torch.Tensor, tile: int) -> torch.Tensor:
    """As (row point, column point, channel, filter)."""
    matrix = torch.from_numpy(np.kron(_matrices(tile).filter, _matrices(tile).filter)).to(weight.dtype)
    return (matrix @ weight.reshape(-1, 9).T).view(tile + 2, tile + 2, *weight.shape[:2]).mT


def winograd_convolution(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, padding: Sequence[int]
) -> torch.Tensor:
    """The operator in eager PyTorch, for a group that is run again there."""
    inverse = torch.from_numpy(np.linalg.pinv(_matrices(len(weight) - 2).filter)).to(weight.dtype)
    return torch.nn.functional.conv2d(x, torch.einsum("ia,jb,abcf->fcij", inverse, inverse, weight), bias, 1, padding)


def _times(matrix: Array, row: Value, element: Callable[[int], Any]) -> Any:
    """Element `row` of the matrix times a vector. The choice of row is gone once its loop is unrolled."""

    def total(factors: Array) -> Any:
        (factor, first), *rest = sorted(((float(x), k) for k, x in enumerate(factors) if x), key=lambda x: x[0] != 1)
        result = element(first) * factor if factor != 1 else element(first)
        for factor, k in rest:
            result = call("multiply_add", element(k), cn.cast(factor, result.dtype), result)
        return result

    result = total(matrix[-1])
    for k in reversed(range(len(matrix) - 1)):
        result = cn.where(row <= k, total(matrix[k]), result)
    return result


def lowered(out: Result, x: Tensor, weight: Tensor, bias: Tensor | None, padding: Sequence[int]) -> Tensor:
    """Each stage has its channels last. A patch is (image, row of tiles, column of tiles)."""
    points, _, channels, filters = weight.shape
    tile, (images, _, height, width) = points - 2, out.shape
    patches, (image, _, output) = (images, (height + tile - 1) // tile, (width + tile - 1) // tile), _matrices(tile)

    def down(n: Value, py: Value, px: Value, a: Value, j: Value, c: Value) -> Any:
        def pixel(i: int) -> Any:
            y, at = py * tile + i - padding[0], px * tile + j - padding[-1]
            return cn.where((y >= 0) & (y < x.shape[2]) & (at >= 0) & (at < x.shape[3]), x[n, c, y, at], 0.0)

        return _times(image, a, pixel)

    def across(a: Value, b: Value, n: Value, py: Value, px: Value, c: Value) -> Any:
        return _times(image, b, lambda j: columns[n, py, px, a, j, c])

    def product(a: Value, b: Value, n: Value, py: Value, px: Value, f: Value) -> Any:
        return cn.reduce_sum(evaluated[a, b, n, py, px, rc] * weight[a, b, rc, f], rc)

    def back_down(n: Value, py: Value, px: Value, i: Value, b: Value, f: Value) -> Any:
        return _times(output, i, lambda a: products[a, b, n, py, px, f])

    def back_across(n: Value, y: Value, at: Value, f: Value) -> Any:
        return _times(output, at % tile, lambda b: rows[n, y // tile, at // tile, y % tile, b, f])

    rc = cn.reduce_axis(channels, "rc")
    columns = compute_one((*patches, points, points, channels), down, "columns")
    evaluated = compute_one((points, points, *patches, channels), across, "evaluated")
    products = compute_one((points, points, *patches, filters), product, "products")
    rows = compute_one((*patches, tile, points, filters), back_down, "rows")
    total = compute_one((images, height, width, filters), back_across, "interpolated")
    return compute_one(out.shape, lambda n, f, *at: total[n, *at, f] if bias is None else total[n, *at, f] + bias[f])
