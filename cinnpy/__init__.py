"""cinnpy: a schedule-primitive tensor compiler. A schedule changes speed, never the answer."""

from cinnpy import ops, views  # noqa: F401 (views defines the hook behind Kernel.profile)
from cinnpy.autodiff import grad, gradients, value_and_grad
from cinnpy.backends.kernel import Kernel
from cinnpy.backends.runtime.thread_count import get_num_threads, set_num_threads
from cinnpy.compiler import build, interpret
from cinnpy.ir.errors import ArgumentError, BackendError, CinnError, DefinitionError, ScheduleError
from cinnpy.ir.nodes.lowered import LoweredFunc
from cinnpy.ir.nodes.module import Module
from cinnpy.ir.printing import functions as _functions  # noqa: F401 (defines the hook behind Module.functions)
from cinnpy.ir.target import Target
from cinnpy.jit import jit
from cinnpy.language.cycles import iterate, recurrence
from cinnpy.language.functions import (
    abs,
    arccos,
    arcsin,
    arctan,
    arctan2,
    bitwise_and,
    bitwise_or,
    bitwise_xor,
    ceil,
    clamp,
    cos,
    cosh,
    erf,
    erfc,
    exp,
    exp2,
    expm1,
    floor,
    floor_divide,
    fma,
    fmod,
    frac,
    invert,
    isfinite,
    isinf,
    isnan,
    left_shift,
    lgamma,
    log,
    log1p,
    log2,
    log10,
    logical_and,
    logical_not,
    logical_or,
    logical_xor,
    maximum,
    minimum,
    negative,
    power,
    reciprocal,
    relu,
    remainder,
    right_shift,
    round,
    rsqrt,
    sigmoid,
    sigmoid_backward,
    sign,
    signbit,
    sin,
    sinh,
    sqrt,
    square,
    tan,
    tanh,
    tanh_backward,
    threshold,
    trunc,
    trunc_divide,
)
from cinnpy.language.group import TensorGroup
from cinnpy.language.instruction import Instruction
from cinnpy.language.lowering import lower
from cinnpy.language.numpy_functions import public_names as _public_names
from cinnpy.language.random import rand, randn
from cinnpy.language.reducers import reducer
from cinnpy.language.reductions import (
    reduce_all,
    reduce_any,
    reduce_argmax,
    reduce_argmin,
    reduce_axis,
    reduce_max,
    reduce_min,
    reduce_prod,
    reduce_sum,
)
from cinnpy.language.stages import compute, cumsum, extern, scan, scatter, scatter_add
from cinnpy.language.tensor import Tensor, placeholder
from cinnpy.language.value import Var, cast, const, where
from cinnpy.schedule import Trace
from cinnpy.scheduling import Schedule, auto_schedule
from cinnpy.tuning import tune

__all__ = [
    "ArgumentError",
    "BackendError",
    "CinnError",
    "DefinitionError",
    "Instruction",
    "Kernel",
    "LoweredFunc",
    "Module",
    "Schedule",
    "ScheduleError",
    "Target",
    "Tensor",
    "TensorGroup",
    "Trace",
    "Var",
    "abs",
    "arccos",
    "arcsin",
    "arctan",
    "arctan2",
    "auto_schedule",
    "bitwise_and",
    "bitwise_or",
    "bitwise_xor",
    "build",
    "cast",
    "ceil",
    "clamp",
    "compute",
    "const",
    "cos",
    "cosh",
    "cumsum",
    "erf",
    "erfc",
    "exp",
    "exp2",
    "expm1",
    "extern",
    "floor",
    "floor_divide",
    "fma",
    "fmod",
    "frac",
    "get_num_threads",
    "grad",
    "gradients",
    "interpret",
    "invert",
    "isfinite",
    "isinf",
    "isnan",
    "iterate",
    "jit",
    "left_shift",
    "lgamma",
    "log",
    "log1p",
    "log2",
    "log10",
    "logical_and",
    "logical_not",
    "logical_or",
    "logical_xor",
    "lower",
    "maximum",
    "minimum",
    "negative",
    "ops",
    "placeholder",
    "power",
    "rand",
    "randn",
    "reciprocal",
    "recurrence",
    "reduce_all",
    "reduce_any",
    "reduce_argmax",
    "reduce_argmin",
    "reduce_axis",
    "reduce_max",
    "reduce_min",
    "reduce_prod",
    "reduce_sum",
    "reducer",
    "relu",
    "remainder",
    "right_shift",
    "round",
    "rsqrt",
    "scan",
    "scatter",
    "scatter_add",
    "set_num_threads",
    "sigmoid",
    "sigmoid_backward",
    "sign",
    "signbit",
    "sin",
    "sinh",
    "sqrt",
    "square",
    "tan",
    "tanh",
    "tanh_backward",
    "threshold",
    "trunc",
    "trunc_divide",
    "tune",
    "value_and_grad",
    "where",
]

_public_names.define(lambda: {x: f"cn.ops.{x}" for x in ops.__all__} | {x: f"cn.{x}" for x in __all__})


def __getattr__(name: str) -> object:
    """`cn.instructions` is declared when it is first used, to keep the import quick."""
    if name != "instructions":
        raise AttributeError(f"module 'cinnpy' has no attribute {name!r}")
    import cinnpy.instructions as library

    return library
