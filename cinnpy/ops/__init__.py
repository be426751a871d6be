"""Operators on whole tensors, written with `compute`. Signatures are NumPy's, or else `torch.nn.functional`'s."""

from cinnpy.language.value import tensor_operator as _tensor_operator
from cinnpy.ops import elementwise as _elementwise
from cinnpy.ops import slicing as _slicing
from cinnpy.ops.contractions import einsum, matmul
from cinnpy.ops.convolutions import conv_transpose2d
from cinnpy.ops.cumulative import cumprod, cumsum
from cinnpy.ops.dot_attention import attention
from cinnpy.ops.elementwise import dropout, gelu
from cinnpy.ops.layout import broadcast_to, concatenate, expand_dims, pad, reshape, squeeze, stack, swapaxes, transpose
from cinnpy.ops.normalization import layer_norm, log_softmax, rms_norm, softmax
from cinnpy.ops.pooling import avg_pool2d, max_pool2d
from cinnpy.ops.quantization import dequantize, quantize
from cinnpy.ops.quantized_layers import quantized_conv2d, quantized_linear, weight_only_linear
from cinnpy.ops.reductions import all, any, argmax, argmin, logsumexp, max, mean, min, prod, std, sum, var
from cinnpy.ops.slicing import split, take
from cinnpy.ops.sorting import argsort, sort, topk
from cinnpy.ops.windows import conv2d

__all__ = [
    "all", "any", "argmax", "argmin", "argsort", "attention", "avg_pool2d", "broadcast_to", "concatenate", "conv2d",
    "conv_transpose2d", "cumprod", "cumsum", "dequantize", "dropout", "einsum", "expand_dims", "gelu", "layer_norm",
    "log_softmax", "logsumexp", "matmul", "max", "max_pool2d", "mean", "min", "pad", "prod", "quantize",
    "quantized_conv2d", "quantized_linear", "reshape", "rms_norm", "softmax", "sort", "split", "squeeze", "stack",
    "std", "sum", "swapaxes", "take", "topk", "transpose", "var", "weight_only_linear",
]  # fmt: skip

_tensor_operator.define({**globals(), "apply": _elementwise.apply, "subscript": _slicing.subscript}.__getitem__)
