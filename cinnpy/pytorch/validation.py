"""Asks eager PyTorch whether it accepts an operator's arguments.

Fake tensors and decompositions skip many of eager's checks of types, scalars and sizes. So each operator is run once on
small tensors of zeros. One that raises is left in the graph for eager, and the model sees PyTorch's own error.
"""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from torch._dispatch.python import no_python_dispatcher
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes

_SMALL = 8  # longer axes are shortened for the first trial
_SYMBOLIC = torch.SymInt | torch.SymFloat | torch.SymBool


@dataclass(frozen=True)
class _Zeros:
    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device


class _CannotRun(Exception):
    """No real argument can be made: its value is data-dependent, or its layout or device is unavailable."""


def eager_error(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> str | None:
    """The first line of the data-independent error that eager raises for these fake arguments, or None."""
    # Skip backward operators: autograd makes their arguments, so their kernels may not check the sizes.
    if not isinstance(op, torch._ops.OpOverload) or op.namespace != "aten" or "backward" in str(op):
        return None
    named = dict(zip([each.name for each in op._schema.arguments], args, strict=False)) | dict(kwargs)
    try:
        arguments = tuple((name, _stand_in(value)) for name, value in named.items())
    except _CannotRun:
        return None
    _guard_scalars(op, named)
    # An error in the small trial may be caused by the shrinking, so it is confirmed at the true sizes.
    return _trial(op, shrunk := _shrunk(arguments), repr(shrunk)) and _trial(op, arguments, repr(arguments))


def _stand_in(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return tuple(map(_stand_in, value))
    if isinstance(value, _SYMBOLIC):
        if value.node.hint is None:
            raise _CannotRun
        return value.node.pytype(value.node.hint)
    if isinstance(value, torch.Tensor):
        if value.layout is not torch.strided or value.is_nested or value.is_quantized:
            raise _CannotRun
        return _Zeros(_stand_in(value.shape), value.dtype, _stand_in(value.device))
    if isinstance(value, torch.device) and not {"cpu": True, "cuda": torch.cuda.is_available()}.get(value.type):
        raise _CannotRun
    return value


def _shrunk(arguments: tuple[tuple[str, Any], ...]) -> tuple[tuple[str, Any], ...]:
    """The arguments with their long axes shortened, preserving the order and equality of the extents."""
    shapes = [x.shape for x in pytree.tree_leaves(arguments) if isinstance(x, _Zeros)]
    shapes += [value for name, value in arguments if name == "size" and isinstance(value, tuple)]
    long = sorted({extent for shape in shapes for extent in shape if extent > _SMALL})
    short = {extent: _SMALL + 1 + rank for rank, extent in enumerate(long)}

    def shrink(value: Any) -> Any:
        if isinstance(value, _Zeros):
            return _Zeros(shrink(value.shape), value.dtype, value.device)
        if isinstance(value, tuple):
            return tuple(short.get(x, x) if type(x) is int else shrink(x) for x in value)
        return value

    return tuple((name, shrink(value)) for name, value in arguments)


@lru_cache(4096)
def _trial(op: Any, arguments: tuple[tuple[str, Any], ...], text: str) -> str | None:
    """Runs the operator in eager, and returns its error or None. `text` keeps 1, 1.0 and True apart in the cache."""
    with (
        _disable_current_modes(),
        no_python_dispatcher(),
        torch._C._DisableAutocast(),
        torch._C.DisableTorchFunction(),
        warnings.catch_warnings(action="ignore"),
    ):
        named = pytree.tree_map_only(
            _Zeros, lambda x: torch.zeros(x.shape, dtype=x.dtype, device=x.device), dict(arguments)
        )
        gpus = {x.device for x in named.values() if isinstance(x, torch.Tensor) and x.is_cuda}
        try:
            with torch.random.fork_rng(list(gpus), enabled=torch.Tag.nondeterministic_seeded in op.tags):
                op(**named)
        except (RuntimeError, IndexError, ValueError, TypeError, OverflowError) as error:
            return str(error).partition("\n")[0].removesuffix(".") or type(error).__name__
    return None


def _guard_scalars(op: Any, named: Mapping[str, Any]) -> None:
    """Installs guards, so that the graph is recompiled when a symbolic scalar crosses a limit that eager may check."""
    dtypes = {x.dtype for x in named.values() if isinstance(x, torch.Tensor)} | {named.get("dtype") or torch.int64}
    for parameter in op._schema.arguments:
        value = named.get(parameter.name)
        if "number" not in str(parameter.type) or not isinstance(value, torch.SymInt | torch.SymFloat):
            continue
        is_negative = bool(value < 0)  # `bool` installs the guard
        for dtype in dtypes - {torch.bool, torch.int64, torch.uint64, torch.float64, torch.complex128}:
            limits = torch.finfo(dtype) if dtype.is_floating_point or dtype.is_complex else torch.iinfo(dtype)
            if isinstance(value, torch.SymFloat) or limits.max < 2**63:
                bool(value < (limits.min or -limits.max) if is_negative else value > limits.max)
