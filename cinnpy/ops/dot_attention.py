"""Scaled dot-product attention."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from cinnpy.ir.expr import ZERO, index
from cinnpy.ir.expr.dtypes import BOOL, FLOAT64
from cinnpy.language.functions import exp, maximum, sqrt
from cinnpy.language.reductions import reduce_axis, reduce_sum
from cinnpy.language.tensor import Tensor
from cinnpy.language.value import Value, cast, where
from cinnpy.ops.elementwise import dropout
from cinnpy.ops.normalization import minus_row_max
from cinnpy.ops.reductions import Rows
from cinnpy.ops.shapes import Definition, Extents, broadcast_indices, count


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    seed: Any = None,
) -> Tensor:
    """`softmax(query @ key.mT * scale + attn_mask) @ value`, as PyTorch's `scaled_dot_product_attention`.

    A bool mask is true where a query may attend to a key. With `is_causal`, query `i` attends only to keys 0 to `i`. A
    fully masked query gives zeros. With `enable_gqa`, each head (axis -3) of `key` and `value` is shared by a group of
    consecutive query heads.
    """
    op = Definition("attention", query, key, value)
    if min(query.ndim, key.ndim, value.ndim) < 2 + bool(enable_gqa):
        raise op.error(f"query, key and value need at least {2 + bool(enable_gqa)} axes each")
    if not query.dtype == key.dtype == value.dtype:
        raise op.error(f"query, key and value must have one type, not {query.dtype}, {key.dtype} and {value.dtype}")
    work = op.floating(query)
    q, k, v = query.buffer.shape, key.buffer.shape, value.buffer.shape
    depth = op.same(q[-1], k[-1], f"a query has {q[-1]} features, but a key has {k[-1]}")
    keys = op.same(k[-2], v[-2], f"there are {k[-2]} keys, but {v[-2]} values")
    for heads in (k[-3], v[-3]) if enable_gqa else ():
        op.require(index.less(0, heads), "there are no heads")
        op.same(q[-3] % heads, ZERO, f"{q[-3]} query heads cannot be shared evenly among {heads}")
    batch = op.broadcast([(*each[:-3], q[-3]) if enable_gqa else each[:-2] for each in (q, k, v)])
    shape = (*batch, q[-2], keys)

    def head(of: Extents, point: tuple[Value, ...]) -> tuple[Any, ...]:
        if not enable_gqa or of is q:
            return broadcast_indices(of[:-2], batch, point[:-2])
        return *broadcast_indices(of[:-3], batch[:-1], point[:-3]), Value(point[-3].node // (q[-3] // of[-3]))

    if attn_mask is not None:
        op.fit(op.tensor(attn_mask).buffer.shape, shape, "attn_mask")
        if attn_mask.buffer.dtype.is_integer:
            raise op.error(f"attn_mask must hold bools or floats, not {attn_mask.dtype}")
    factor = cast(1 / sqrt(count([index.maximum(depth, 1)], FLOAT64)) if scale is None else scale, work)
    d, j = reduce_axis(Value(depth), "d"), reduce_axis(Value(keys), "j")

    def dot(*at: Value) -> Value:
        return reduce_sum(query[*head(q, at), at[-2], d] * key[*head(k, at), at[-1], d], d, dtype=work)

    def score(*at: Value) -> Any:
        result = dots[at] * factor
        if attn_mask is not None:
            mask = attn_mask[broadcast_indices(attn_mask.buffer.shape, shape, at)]
            result = where(mask, result, -math.inf) if attn_mask.buffer.dtype is BOOL else result + cast(mask, work)
        return where(at[-1] <= at[-2], result, -math.inf) if is_causal else result

    dots = op.stage(shape, dot, "dots")
    scores = op.stage(shape, score, "scores")
    rows = Rows("attention", scores, -1)
    # Clamp the maximum: in a fully masked row, -inf - (-inf) would be NaN.
    lowest = float(np.finfo(work.numpy).min)
    shifted = minus_row_max(rows, scores, lambda top: top if attn_mask is None else maximum(top, lowest))
    weights = op.stage(shape, lambda *at: exp(shifted(at)), "exp")
    total = rows.reduce(reduce_sum, weights.__getitem__, "sum")
    inverse = rows.each(lambda *row: where(total[row] == 0, 0, 1 / total[row]), "scale")
    kept = dropout(weights, dropout_p, seed=seed)
    result = (*shape[:-1], v[-1])
    mixed = op.stage(result, lambda *at: reduce_sum(kept[*at[:-1], j] * value[*head(v, at), j, at[-1]], j), "mix")
    return op.stage(result, lambda *at: cast(mixed[at] * inverse[at[:-1]], query.dtype))
