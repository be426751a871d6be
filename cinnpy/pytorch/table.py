"""The ATen operators that cinnpy compiles. A new one is a row here.

Each row takes the `Result` that PyTorch expects, or a list of them, and then the operator's own arguments. It may raise
`Unsupported`, and may omit trailing results that it cannot compute.
"""

from __future__ import annotations

import operator
from functools import partial
from typing import Any

import torch
from torch._inductor import inductor_prims

import cinnpy as cn
from cinnpy import ops
from cinnpy.pytorch import attention, layers, movement, pointwise, pooling, quantized, scans, sorting, windows, winograd
from cinnpy.pytorch.pointwise import Lowering, as_given, compared, dividing, promoted

_SAME_NAME = (
    "abs ceil cos cosh erf erfc exp exp2 expm1 floor lgamma log log10 log1p log2 maximum minimum reciprocal relu round "
    "rsqrt sigmoid sigmoid_backward sin sinh sqrt tan tanh tanh_backward trunc"
)
_OTHER_NAME = {"neg": "negative", "bitwise_not": "invert", "asin": "arcsin", "acos": "arccos", "atan": "arctan"}
_OWN_TYPES = "isinf isnan logical_and logical_not logical_or logical_xor"

# Views are folded into the kernels that read them. If a caller or an eager operator needs one, PyTorch makes it.
_VIEWS: dict[str, Lowering] = {
    "view _unsafe_view unsqueeze squeeze squeeze.dim squeeze.dims": lambda out, x, *_: ops.reshape(x, out.shape),
    "alias detach": lambda out, x: x,
    "permute": lambda out, x, dims: ops.transpose(x, dims),
    "expand": lambda out, x, size, implicit=False: pointwise.mapped(out, lambda value: value, x),
    "slice.Tensor": movement.sliced,
    "select.int": movement.selected,
    "split_with_sizes": movement.split,
}

# Each of these starts a new kernel, into which the operators that follow are fused as an epilogue.
_CONTRACTIONS: dict[str, Lowering] = {
    "mm bmm mv dot": lambda out, a, b: ops.matmul(a, b),
    "addmm baddbmm": layers.addmm,
    "convolution": windows.convolution,
    "convolution_backward": windows.convolution_backward,
    "_scaled_dot_product_flash_attention_for_cpu": attention.on_cpu,
    "_scaled_dot_product_flash_attention_for_cpu_backward": attention.backward_on_cpu,
    "_scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention": attention.on_gpu,
    "_scaled_dot_product_flash_attention": attention.flash_on_gpu,
}

# These take indices from a tensor, so their kernels may meet one that is out of range.
_INDEXED_BY_DATA: dict[str, Lowering] = {
    "embedding": movement.embedding,
    "index_select": movement.index_select,
    "gather": movement.gather,
    "index.Tensor _unsafe_index.Tensor": movement.indexed,
    "index_put _unsafe_index_put": movement.index_put,
    "index_add": partial(movement.scattered_slices, adds=True),
    "index_copy": movement.scattered_slices,
    "index_fill.int_Scalar index_fill.int_Tensor": movement.index_fill,
    "scatter.src scatter.value": movement.scattered,
    "scatter_add": partial(movement.scattered, adds=True),
    **{
        f"max_pool{n}d_with_indices_backward adaptive_max_pool{n}d_backward": partial(pooling.to_maxima, n)
        for n in (2, 3)
    },
}

_POOLS: dict[str, Lowering] = {
    "max_pool{}d_with_indices": pooling.maximum,
    "avg_pool{}d": pooling.average,
    "avg_pool{}d_backward": pooling.average_backward,
    "adaptive_max_pool{}d": pooling.adaptive_maximum,
    "_adaptive_avg_pool{}d": pooling.adaptive_average,
    "_adaptive_avg_pool{}d_backward": pooling.adaptive_average_backward,
}

_OTHERS: dict[str, Lowering] = {
    **{name: promoted(getattr(cn, name)) for name in _SAME_NAME.split()},
    **{name: promoted(getattr(cn, ours)) for name, ours in _OTHER_NAME.items()},
    **{name: as_given(getattr(cn, name)) for name in _OWN_TYPES.split()},
    **{f"{x}.Tensor {x}.Scalar": compared(getattr(operator, x)) for x in ("eq", "ne", "lt", "le", "gt", "ge")},
    **{f"{x}.Tensor {x}.Scalar": promoted(getattr(cn, x)) for x in ("bitwise_and", "bitwise_or", "bitwise_xor")},
    "add.Tensor add.Scalar": pointwise.added(operator.add),
    "sub.Tensor sub.Scalar": pointwise.added(operator.sub),
    "mul.Tensor mul.Scalar": promoted(operator.mul, unrounded=[1]),
    "div.Tensor div.Scalar div.Tensor_mode div.Scalar_mode true_divide.Tensor": pointwise.divide,
    "remainder.Tensor remainder.Scalar": dividing(cn.remainder),
    "fmod.Tensor fmod.Scalar": dividing(cn.fmod),
    "pow.Tensor_Tensor pow.Tensor_Scalar pow.Scalar": pointwise.power,
    "atan2": promoted(cn.arctan2),
    "sign": promoted(lambda x: cn.cast(x > 0, x.dtype) if x.dtype == "bool" else cn.cast(x > 0, "int8") - (x < 0)),
    "clamp clamp.Tensor": lambda out, x, min=None, max=None: promoted(pointwise.clamp)(out, x, min, max),
    "hardtanh": lambda out, x, min_val=-1, max_val=1: promoted(pointwise.clamp)(out, x, min_val, max_val),
    "leaky_relu": promoted(lambda x, negative_slope=0.01: cn.where(x > 0, x, x * negative_slope), [1]),
    "threshold": promoted(cn.threshold, unrounded=[1]),
    "gelu": promoted(ops.gelu),
    "where.self": pointwise.chosen,
    "clone lift_fresh_copy _to_copy": pointwise.converted,
    "copy": lambda out, x, src, non_blocking=False: pointwise.converted(out, src),
    "full": lambda out, size, value, **_: pointwise.converted(out, value),
    "full_like fill.Scalar": lambda out, x, value, **_: pointwise.converted(out, value),
    "scalar_tensor": lambda out, value, **_: pointwise.converted(out, value),
    "arange.start_step": pointwise.arange,
    "cat": movement.concatenated,
    "repeat": movement.repeated,
    "flip": movement.flipped,
    "constant_pad_nd": movement.padded,
    "slice_scatter": movement.slice_scatter,
    "select_scatter": movement.select_scatter,
    "sum.dim_IntList": layers.reduction(ops.sum, converts=True),
    "prod prod.dim_int": layers.reduction(ops.prod, converts=True),
    "mean mean.dim": layers.mean,
    "amax max": layers.reduction(ops.max),
    "amin min": layers.reduction(ops.min),
    "argmax": layers.reduction(ops.argmax),
    "argmin": layers.reduction(ops.argmin),
    "max.dim": layers.with_position(ops.max, ops.argmax),
    "min.dim": layers.with_position(ops.min, ops.argmin),
    "any any.dim any.dims": layers.any_of,
    "var.correction": layers.spread(ops.var),
    "std.correction": layers.spread(ops.std),
    "var_mean.correction": layers.with_mean(layers.spread(ops.var)),
    "std_mean.correction": layers.with_mean(layers.spread(ops.std)),
    "logsumexp": layers.logsumexp,
    "cumsum": scans.running(ops.cumsum),
    "cumprod": scans.running(ops.cumprod),
    "logcumsumexp": scans.running(scans.logcumsumexp),
    "cummax": scans.running_extreme(is_max=True),
    "cummin": scans.running_extreme(is_max=False),
    "sort sort.stable": sorting.sort,
    "topk": lambda outs, *args, **keywords: ops.topk(*args, **keywords),
    "_softmax": lambda out, x, dim, half_to_float: ops.softmax(x, dim, out.dtype),
    "_log_softmax": lambda out, x, dim, half_to_float: ops.log_softmax(x, dim, out.dtype),
    "native_layer_norm": layers.layer_norm,
    "_native_batch_norm_legit_no_training": layers.batch_norm,
    **{name.format(n): partial(lowering, n) for name, lowering in _POOLS.items() for n in (2, 3)},
}


def _by_overload(rows: dict[str, Lowering]) -> dict[Any, Lowering]:
    found = {}
    for names, lowering in rows.items():
        for name in names.split():
            packet, _, overload = name.partition(".")
            found[getattr(getattr(torch.ops.aten, packet), overload or "default")] = lowering
    return found


VIEWS = _by_overload(_VIEWS)
_FROZEN: dict[Any, Lowering] = {
    quantized.quantized_linear: quantized.lowered,
    winograd.winograd_convolution: winograd.lowered,
}
CONTRACTIONS = _by_overload(_CONTRACTIONS) | _FROZEN
RESHAPES = (torch.ops.aten.view.default, torch.ops.aten._unsafe_view.default)
ATTENTION = [op for op in CONTRACTIONS if "attention" in str(op)]
INDEXED_BY_DATA = _by_overload(_INDEXED_BY_DATA)
# In PyTorch these copy the whole storage of their first argument. cinnpy computes only the tensor's own elements.
COPY_STORAGE = [
    torch.ops.aten.copy.default,
    torch.ops.aten.slice_scatter.default,
    torch.ops.aten.select_scatter.default,
]
_PRIMITIVES: dict[Any, Lowering] = {
    torch.ops.prims.convert_element_type.default: pointwise.converted,
    inductor_prims.fma: promoted(lambda a, b, c: a * b + c),  # TorchDynamo's form of an optimizer's step
}
TABLE = VIEWS | CONTRACTIONS | INDEXED_BY_DATA | _by_overload(_OTHERS) | _PRIMITIVES
