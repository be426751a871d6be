"""Running sums and products."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from cinnpy.language.reductions import reduce_prod, reduce_sum
from cinnpy.language.stages import scan
from cinnpy.language.tensor import Tensor
from cinnpy.language.value import Value
from cinnpy.ops.layout import reshape
from cinnpy.ops.shapes import Definition


def cumsum(a: Tensor, axis: int | None = None, dtype: object = None) -> Tensor:
    """The running sum, in the type that `sum` would have. With no axis, it runs over the flattened tensor."""
    return _running("cumsum", partial(reduce_sum, dtype=dtype), a, axis)


def cumprod(a: Tensor, axis: int | None = None, dtype: object = None) -> Tensor:
    """The running product, in the type that `prod` would have. With no axis, it runs over the flattened tensor."""
    return _running("cumprod", partial(reduce_prod, dtype=dtype), a, axis)


def _running(name: str, reducer: Callable[..., Value], a: Tensor, axis: int | None) -> Tensor:
    Definition(name, a)
    source = reshape(a, -1) if axis is None or not a.ndim else a
    result: Tensor = scan(reducer, source, 0 if axis is None else axis, name=name)
    return result
