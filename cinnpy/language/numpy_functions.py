"""NumPy's functions on a tensor or a symbolic value: nearly all raise an error that names cinnpy's equivalent."""

from __future__ import annotations

from cinnpy.ir.errors import DefinitionError
from cinnpy.ir.support.hooks import Hook

public_names: Hook[[], dict[str, str]] = Hook()  # maps a function's name to its public spelling, such as cn.exp

# NumPy functions that work as they are, since they use only a tensor's shape, subscripts and methods.
TAKE_TENSORS = frozenset([
    "shape", "ndim", "size", "transpose", "swapaxes", "moveaxis", "rollaxis", "squeeze", "flip", "split", "array_split",
    "hsplit", "vsplit", "dsplit",
])  # fmt: skip

# Equivalents whose name differs from NumPy's.
_REPLACEMENTS = {
    "cn.abs": ["absolute", "fabs"],
    "cn.cast": ["astype"],
    "cn.clamp": ["clip"],
    "cn.cumsum": ["cumulative_sum", "add.accumulate"],
    "cn.power": ["float_power"],
    "cn.round": ["rint", "around"],
    "cn.scatter_add": ["add.at", "bincount"],
    "cn.trunc": ["fix"],
    "cn.ops.concatenate": ["hstack", "vstack", "append"],
    "cn.ops.cumprod": ["cumulative_prod", "multiply.accumulate"],
    "cn.ops.einsum": ["inner", "outer", "tensordot", "vecdot", "trace"],
    "cn.ops.logsumexp": ["logaddexp.reduce"],
    "cn.ops.matmul": ["dot"],
    "cn.ops.max": ["amax", "maximum.reduce"],
    "cn.ops.mean": ["average"],
    "cn.ops.min": ["amin", "minimum.reduce"],
    "cn.ops.prod": ["multiply.reduce"],
    "cn.ops.reshape": ["ravel"],
    "cn.ops.sum": ["add.reduce"],
    "cn.ops.topk": ["partition", "argpartition"],
}


def unsupported(name: str, operand: object, advice: str = "") -> DefinitionError:
    """The error for `numpy.<name>` on `operand`."""
    advice = advice or f"Use {_replacement(name)}."
    return DefinitionError(f"np.{name} cannot take `{operand}`, which has no value until the kernel runs. {advice}")


def _replacement(name: str) -> str:
    if name in public_names():
        return public_names()[name]
    others = "the functions of cn and cn.ops, or define the result with cn.compute"
    return next((ours for ours, theirs in _REPLACEMENTS.items() if name in theirs), others)
