"""The shapes that the library's instructions have."""

from __future__ import annotations

from cinnpy.language.reductions import reduce_axis, reduce_sum
from cinnpy.language.stages import compute_one
from cinnpy.language.tensor import Tensor, placeholder


def dots(lanes: int, depth: int, left: str, right: str, total: str = "int32") -> Tensor:
    """Each of `lanes` results is a dot product of its own, `depth` long."""
    a, b, r = placeholder((lanes, depth), left, "a"), placeholder((lanes, depth), right, "b"), reduce_axis(depth, "r")
    return compute_one(
        (lanes,), lambda i: reduce_sum(a[i, r].astype(total) * b[i, r].astype(total), r, dtype=total), "c"
    )


def matrix_product(depth: int, left: str, right: str, total: str = "int32") -> Tensor:
    """A 2 x `depth` matrix times the transpose of another."""
    return product_of(placeholder((2, depth), left, "a"), placeholder((2, depth), right, "b"), total)


def product_of(a: Tensor, b: Tensor, total: str) -> Tensor:
    """`a` times the transpose of `b`."""
    shape, r = (a.shape[0], b.shape[0]), reduce_axis(a.shape[1], "r")
    return compute_one(
        shape, lambda i, j: reduce_sum(a[i, r].astype(total) * b[j, r].astype(total), r, dtype=total), "c"
    )


def tile_product(group: int, left: str, right: str, total: str) -> Tensor:
    """A product of 16 x 16 matrices, whose elements are groups of terms that are multiplied as dot products."""
    a, b = placeholder((16, 16, group), left, "a"), placeholder((16, 16, group), right, "b")
    q, r = reduce_axis(16, "q"), reduce_axis(group, "r")
    return compute_one(
        (16, 16), lambda i, j: reduce_sum(a[i, q, r].astype(total) * b[q, j, r].astype(total), [q, r], dtype=total), "c"
    )
