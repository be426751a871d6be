"""Scaled dot-product attention."""

from __future__ import annotations

from typing import Any

from cinnpy.language.tensor import Tensor
from cinnpy.ops.attention_backward import AttentionBackward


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
    op = AttentionBackward(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa, seed)
    result, log_sum = op.results()
    result.derivatives[result.buffer] = op.pullback(result, log_sum)
    return result
