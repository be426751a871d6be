"""ATen's operators that move elements: views, padding, gathers and scatters."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import cinnpy as cn
from cinnpy import ops
from cinnpy.ir.expr.operators import in_range
from cinnpy.language.stages import compute_one
from cinnpy.language.tensor import Tensor
from cinnpy.language.value import Value
from cinnpy.ops.shapes import Definition
from cinnpy.pytorch.metadata import Result, Unsupported
from cinnpy.pytorch.pointwise import as_result, at, convert, converted, promoted

Point = tuple[Any, ...]


def _replace_index(point: Point, dim: int, *values: Any) -> Point:
    """`point` with the index along `dim` replaced by `values`, of which there may be any number."""
    return (*point[: dim % len(point)], *values, *point[dim % len(point) + 1 :]) if point else ()


def _slice_bound(index: Any, extent: Any) -> Any:
    """Normalises a slice bound as Python does: a negative one counts from the end, and both kinds are clamped."""
    if isinstance(index, int) and isinstance(extent, int):
        return min(max(index + extent if index < 0 else index, 0), extent)
    if isinstance(index, int):
        return cn.maximum(extent + index, 0) if index < 0 else index and cn.minimum(min(index, 1 << 40), extent)
    return cn.minimum(cn.where(index < 0, cn.maximum(index + extent, 0), index), extent)


def sliced(out: Result, x: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1) -> Tensor:
    first = 0 if start is None else _slice_bound(start, x.shape[dim])
    return compute_one(out.shape, lambda *point: x[_replace_index(point, dim, point[dim] * step + first)], "slice")


def selected(out: Result, x: Tensor, dim: int, index: Any) -> Tensor:
    dim, position = dim % x.ndim, _slice_bound(index, x.shape[dim])
    return compute_one(out.shape, lambda *point: x[*point[:dim], position, *point[dim:]], "select")


def split(outs: Sequence[Result], x: Tensor, sizes: Sequence[Any], dim: int = 0) -> list[Tensor]:
    return [sliced(out, x, dim, sum(sizes[:k])) for k, out in enumerate(outs)]


def flipped(out: Result, x: Tensor, dims: Sequence[int]) -> Tensor:
    flipped_dims = {dim % max(x.ndim, 1) for dim in dims}
    return compute_one(
        out.shape,
        lambda *point: x[tuple(x.shape[k] - 1 - i if k in flipped_dims else i for k, i in enumerate(point))],
        "flip",
    )


def repeated(out: Result, x: Tensor, repeats: Sequence[Any]) -> Tensor:
    def element(*point: Value) -> Any:
        own = zip(point[len(point) - x.ndim :], x.shape, repeats[len(point) - x.ndim :], strict=True)
        return x[tuple(index if isinstance(times, int) and times == 1 else index % size for index, size, times in own)]

    return compute_one(out.shape, element, "repeat")


def concatenated(out: Result, tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    # PyTorch allows a tensor of shape (0,) among tensors of any rank, and skips it.
    parts = [as_result(out, x) for x in tensors if x.ndim == len(out.shape)]
    return ops.concatenate(parts, dim)


def padded(out: Result, x: Tensor, pad: Sequence[Any], value: Any = 0) -> Tensor:
    before = [0] * (x.ndim - len(pad) // 2) + list(pad[::2])[::-1]

    def element(*point: Value) -> Any:
        source = tuple(index - width for index, width in zip(point, before, strict=True))
        inside: Any = True
        for index, extent in list(zip(source, x.shape, strict=True))[x.ndim - len(pad) // 2 :]:
            inside = (index >= 0) & (index < extent) & inside
        return cn.where(inside, x[source], convert(value, out.dtype, out.is_on_gpu))

    return compute_one(out.shape, element, "pad")


def slice_scatter(
    out: Result, x: Tensor, src: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1
) -> Tensor:
    first = 0 if start is None else _slice_bound(start, x.shape[dim])
    op, values = Definition("slice_scatter"), as_result(out, src)
    op.match(src, x[(*[slice(None)] * (dim % x.ndim), slice(start, end, step))].buffer.shape, "src")
    if out.is_in_place:
        update = op.stage(values.buffer.shape, lambda *p: values[p])
        return cn.scatter(x, update.shape, lambda *p: (_replace_index(p, dim, p[dim] * step + first), update[p]))

    def element(*point: Value) -> Any:
        offset = point[dim] - first
        inside = (offset >= 0) & (offset < src.shape[dim] * step) & (offset % step == 0)
        return cn.where(inside, values[_replace_index(point, dim, offset // step)], x[point])

    return op.stage(x.buffer.shape, element)


def select_scatter(out: Result, x: Tensor, src: Tensor, dim: int, index: Any) -> Tensor:
    op, position, values = Definition("select_scatter"), _slice_bound(index, x.shape[dim]), as_result(out, src)
    extent = x.buffer.shape[dim]
    op.require(in_range(op.size(index, "index") + extent, extent * 2), f"index {index} is out of range")
    op.match(src, _replace_index(x.buffer.shape, dim), "src")
    if out.is_in_place:
        update, axis = op.stage(values.buffer.shape, lambda *p: values[p]), dim % x.ndim
        return cn.scatter(x, update.shape, lambda *p: ((*p[:axis], position, *p[axis:]), update[p]))
    return op.stage(x.buffer.shape, lambda *p: cn.where(p[dim] == position, values[_replace_index(p, dim)], x[p]))


def _unsigned(index: Value) -> Value:
    """Casts to unsigned, so that a negative index fails the bounds check instead of counting from the end."""
    return cn.cast(cn.cast(index, "int64"), "uint64")


def embedding(out: Result, weight: Tensor, indices: Tensor, *_: Any) -> Tensor:
    return compute_one(out.shape, lambda *point: weight[_unsigned(indices[point[:-1]]), point[-1]], "embedding")


def index_select(out: Result, x: Tensor, dim: int, index: Tensor) -> Tensor:
    if not x.ndim:
        raise Unsupported("the tensor has no axes")
    return compute_one(out.shape, lambda *p: x[_replace_index(p, dim, _unsigned(at(index, (p[dim],))))], "index_select")


def _same_rank(*tensors: Tensor) -> None:
    if len({x.ndim for x in tensors}) > 1 or not tensors[0].ndim:
        raise Unsupported("the tensors have no axes, or differ in how many")


def gather(out: Result, x: Tensor, dim: int, index: Tensor, sparse_grad: bool = False) -> Tensor:
    _same_rank(x, index)
    return compute_one(out.shape, lambda *point: x[_replace_index(point, dim, _unsigned(index[point]))], "gather")


def scattered(out: Result, x: Tensor, dim: int, index: Tensor, src: Any, adds: bool = False) -> Tensor:
    _same_rank(x, index, *([src] if isinstance(src, Tensor) else []))

    def update(*point: Value) -> tuple[Point, Any]:
        value = src[point] if isinstance(src, Tensor) else src
        return _replace_index(point, dim, _unsigned(index[point])), convert(value, out.dtype, out.is_on_gpu)

    return (cn.scatter_add if adds else cn.scatter)(x, index.shape, update)


def scattered_slices(
    out: Result, x: Tensor, dim: int, index: Tensor, source: Tensor, alpha: Any = 1, adds: bool = False
) -> Tensor:
    """`index_add` and `index_copy`."""
    _same_rank(x, source)
    op = Definition("index_add" if adds else "index_copy")
    op.match(source, _replace_index(x.buffer.shape, dim, *ops.reshape(index, -1).buffer.shape), "the source")
    if isinstance(alpha, Value) or alpha != 1:
        source = promoted(operator.mul)(replace(out, shape=source.shape), source, alpha)
    values = op.stage(source.buffer.shape, lambda *point: source[point])
    return (cn.scatter_add if adds else cn.scatter)(
        x, values.shape, lambda *p: (_replace_index(p, dim, _unsigned(at(index, (p[dim],)))), values[p])
    )


def index_fill(out: Result, x: Tensor, dim: int, index: Tensor, value: Any) -> Tensor:
    """Not decomposed: PyTorch would turn it into `index_copy`, which rejects the negative indices that it allows."""
    _same_rank(x)
    shape, fill = _replace_index(x.shape, dim, *ops.reshape(index, -1).shape), converted(replace(out, shape=()), value)
    return cn.scatter(x, shape, lambda *point: (_replace_index(point, dim, at(index, (point[dim],))), fill[()]))


class _AdvancedIndex:
    """`x[indices]`, where the index tensors broadcast together, and None takes a whole axis."""

    def __init__(self, x: Tensor, indices: Sequence[Tensor | None]) -> None:
        self._indices = [*indices, *[None] * (x.ndim - len(indices))]
        given = {k: index for k, index in enumerate(indices) if index is not None}
        if not given or any(index.dtype in ("bool", "uint8") for index in given.values()):
            raise Unsupported("a mask selects a number of elements that depends on data")
        rank = max(index.ndim for index in given.values())
        first = min(given) if max(given) - min(given) < len(given) else 0
        self._common = slice(first, first + rank)
        extents = [[x.shape[k] for x in given.values() if x.ndim >= -k] for k in range(-rank, 0)]
        common = [next((x for x in each if not (isinstance(x, int) and x == 1)), 1) for each in extents]
        whole = [extent for k, extent in enumerate(x.shape) if k not in given]
        self.shape = (*whole[:first], *common, *whole[first:])

    def source(self, point: Point) -> Point:
        whole = iter((*point[: self._common.start], *point[self._common.stop :]))
        return tuple(next(whole) if index is None else at(index, point[self._common]) for index in self._indices)


def indexed(out: Result, x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    index = _AdvancedIndex(x, indices)
    return compute_one(out.shape, lambda *point: x[index.source(point)], "index")


def index_put(
    out: Result, x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False
) -> Tensor:
    index = _AdvancedIndex(x, indices)
    if values.ndim > len(index.shape):
        raise Unsupported("the values have more axes than the elements that they replace")
    spread = ops.broadcast_to(values, index.shape)
    return (cn.scatter_add if accumulate else cn.scatter)(x, index.shape, lambda *p: (index.source(p), spread[p]))
