"""ATen's fused attention operators, in terms of `cn.ops`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import cinnpy as cn
from cinnpy import ops
from cinnpy.language.stages import compute_one
from cinnpy.language.tensor import Tensor
from cinnpy.ops.attention_forward import Attention
from cinnpy.pytorch.metadata import Result, Unsupported
from cinnpy.pytorch.pointwise import widened


def _scores(query: Tensor, key: Tensor, is_causal: bool, mask: Tensor | None, scale: Any) -> tuple[Tensor, Any]:
    factor = 1 / cn.sqrt(cn.cast(query.shape[-1], "float64")) if scale is None else scale
    factor = cn.cast(factor, widened(query).dtype)
    scores = ops.matmul(widened(query), ops.swapaxes(widened(key), -1, -2)) * factor
    masked = scores if mask is None else scores + mask
    if is_causal:
        return compute_one(
            masked.shape, lambda *at: cn.where(at[-1] <= at[-2], masked[at], -math.inf), "causal"
        ), factor
    return masked, factor


def _repeat_heads(x: Tensor, query: Tensor) -> Tensor:
    """Grouped-query attention: repeats each key or value head for the group of query heads that shares it."""
    if x.ndim != 4 or str(x.shape[0]) != str(query.shape[0]):
        raise Unsupported("the queries and the keys differ in their batch")
    if str(x.shape[1]) == str(query.shape[1]):
        return x
    group_size = query.shape[1] // x.shape[1]
    return compute_one((*query.shape[:2], *x.shape[2:]), lambda b, h, i, d: x[b, h // group_size, i, d], "heads")


def _sum_over_head_groups(gradient: Tensor, x: Tensor) -> Tensor:
    if str(gradient.shape[1]) == str(x.shape[1]):
        return gradient
    group_size = gradient.shape[1] // x.shape[1]
    r = cn.reduce_axis(group_size)
    return compute_one(x.shape, lambda b, h, i, d: cn.reduce_sum(gradient[b, h * group_size + r, i, d], r), "heads")


def _refuse_dropout(dropout_p: float) -> None:
    if dropout_p:
        raise Unsupported("dropout must draw from PyTorch's own generator")


def on_cpu(
    outs: Sequence[Result],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> list[Tensor]:
    _refuse_dropout(dropout_p)
    key, value = _repeat_heads(key, query), _repeat_heads(value, query)
    return [*Attention(query, key, value, attn_mask, is_causal=is_causal, scale=scale).results()]


def backward_on_cpu(
    outs: Sequence[Result],
    gradient: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    result: Tensor,
    log_total: Tensor,
    dropout_p: float,
    is_causal: bool,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> list[Tensor]:
    _refuse_dropout(dropout_p)
    keys, values = _repeat_heads(key, query), _repeat_heads(value, query)
    scores, factor = _scores(query, keys, is_causal, attn_mask, scale)
    gradient, weights = widened(gradient), cn.exp(scores - ops.expand_dims(log_total, -1))
    grad_weights = ops.matmul(gradient, ops.swapaxes(widened(values), -1, -2))
    grad_scores = weights * (grad_weights - ops.sum(gradient * result, -1, keepdims=True)) * factor
    return [
        ops.matmul(grad_scores, widened(keys)),
        _sum_over_head_groups(ops.matmul(ops.swapaxes(grad_scores, -1, -2), widened(query)), key),
        _sum_over_head_groups(ops.matmul(ops.swapaxes(weights, -1, -2), gradient), value),
    ]


# The GPU operators return only the attention output here. Their other results are in a layout private to PyTorch's
# matching backward operators.


def on_gpu(
    outs: Sequence[Result],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Tensor | None,
    compute_log_sumexp: bool,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    return_debug_mask: bool = False,
    scale: float | None = None,
) -> list[Tensor]:
    return on_cpu(outs, query, key, value, dropout_p, is_causal, attn_bias, scale)[:1]


def flash_on_gpu(
    outs: Sequence[Result],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    return_debug_mask: bool = False,
    scale: float | None = None,
) -> list[Tensor]:
    if is_causal and str(query.shape[-2]) != str(key.shape[-2]):
        raise Unsupported("its causal mask ends at the last key, where ours starts at the first")
    return on_cpu(outs, query, key, value, dropout_p, is_causal, None, scale)[:1]
