"""ATen's sorts, in terms of `cn.ops`. Each is stable, whether or not it was asked to be."""

from __future__ import annotations

from collections.abc import Sequence

from cinnpy.language.tensor import Tensor
from cinnpy.ops.sorting import Ordering
from cinnpy.pytorch.metadata import Result


def sort(
    outs: Sequence[Result], x: Tensor, dim: int = -1, descending: bool = False, stable: bool | None = None
) -> list[Tensor]:
    ordering = Ordering("sort", x, dim, descending)
    return [*ordering.first()] if outs[1].is_used else [ordering.values()]
