"""PyTorch's rules that rewrite other operators in terms of those in our table."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch._decomp import core_aten_decompositions, get_decompositions

from cinnpy.pytorch.table import TABLE
from cinnpy.pytorch.validation import eager_error

aten = torch.ops.aten
# Decompositions outside PyTorch's core ATen set, whose results are operators in our table.
_ALSO_DECOMPOSED = (
    "_native_batch_norm_legit _native_batch_norm_legit_functional arange clamp_max clamp_min "
    "linalg_vector_norm native_batch_norm native_group_norm _batch_norm_with_update_functional"
)
# Eager checks the values in these operators' tensors, and their decompositions do not.
_NEVER_DECOMPOSED = "bernoulli binary_cross_entropy max_unpool2d max_unpool3d"
# Eager rounds these operators' operands to a half type first, and their decompositions do not.
_ROUND_OPERANDS = "addcdiv addcmul logaddexp logaddexp2 logit special_xlog1py xlogy"


@cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    more = get_decompositions([getattr(aten, name) for name in _ALSO_DECOMPOSED.split()])
    kept = {*TABLE, *[getattr(aten, name).default for name in _NEVER_DECOMPOSED.split()]}
    rules = {**core_aten_decompositions(), **more}
    return {op: partial(_decomposed, op, rule) for op, rule in rules.items() if op not in kept}


def _decomposed(op: Any, rule: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return NotImplemented if why_not_compiled(op, args, kwargs) else rule(*args, **kwargs)


def why_not_compiled(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> str | None:
    """Why an operator that is in the table, or has a decomposition, must be left to eager with these arguments."""
    if error := eager_error(op, args, kwargs):
        return f"PyTorch may raise an error: {error}"
    is_fill = op in (aten.masked_fill.Tensor, aten.index_fill.int_Tensor) and isinstance(args[-1], torch.Tensor)
    if is_fill and torch.promote_types(args[0].dtype, args[-1].dtype) != args[0].dtype:
        return "PyTorch checks that the tensor's type can hold the value"
    if op.__name__.partition(".")[0] in _ROUND_OPERANDS.split():
        types = {getattr(x, "dtype", float) for x in args if x is not None}
        if len(types) > 1 and types & {torch.float16, torch.bfloat16}:
            return "PyTorch rounds its other operands to the half type"
    return None
