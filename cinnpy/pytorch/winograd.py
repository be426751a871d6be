"""3 x 3 convolutions by Winograd's minimal filtering, F(2 x 2, 3 x 3) and F(4 x 4, 3 x 3) (Lavin and Gray, 2016).

Patches of the image and the filters are each evaluated at a few points, multiplied there, and interpolated back. The
products are matmuls over the channels, with 2.25 or 4 times fewer multiplications than the convolution has.
"""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Sequence
from functools import cache, reduce
from typing import Any, NamedTuple

import numpy as np
import torch

import cinnpy as cn
from cinnpy.backends.runtime.arrays import Array
from cinnpy.language.tensor import Tensor
from cinnpy.language.value import Value, call
from cinnpy.pytorch.metadata import Result

# For each side of a tile of results. Infinity is one more point.
_POINTS = {2: (0, 1, -1), 4: (0, 1, -1, 2, -2)}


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
    return int(os.environ.get("WT", 0))


def transformed_weights(weight: torch.Tensor, tile: int) -> torch.Tensor:
    """As (row point, column point, channel, filter)."""
    matrix = torch.from_numpy(np.kron(*[_matrices(tile).filter] * 2)).to(weight.dtype)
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
        terms = sorted(((float(x), element(k)) for k, x in enumerate(factors) if x), key=lambda term: term[0] != 1)
        result = terms[0][1] if terms[0][0] == 1 else terms[0][1] * terms[0][0]
        for factor, value in terms[1:]:
            result = (
                result + value
                if factor == 1
                else result - value
                if factor == -1
                else call("multiply_add", value, cn.cast(factor, value.dtype), result)
            )
        return result

    return reduce(
        lambda later, k: cn.where(row <= k, total(matrix[k]), later), range(len(matrix) - 2, -1, -1), total(matrix[-1])
    )


def lowered(out: Result, x: Tensor, weight: Tensor, bias: Tensor | None, padding: Sequence[int]) -> Tensor:
    raise NotImplementedError
