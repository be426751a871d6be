"""The table of NumPy's functions, and the one way into it from NumPy's dispatch protocols."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np

from cinnpy.ir.errors import DefinitionError
from cinnpy.ir.support.containers import leaves, mapped
from cinnpy.numpy import arrays
from cinnpy.numpy.arrays import Array, Traced
from cinnpy.numpy.operands import constant_array
from cinnpy.numpy.recording import Refused, current, refusal
from cinnpy.numpy.ufuncs import apply_ufunc, stored

_F = TypeVar("_F", bound=Callable[..., Any])
_MAX_FOLDED = 1 << 12  # elements: the values of a small constant array are followed through the functions on it

IMPLEMENTATIONS: dict[Any, Callable[..., Any]] = {}
UFUNC_METHODS: dict[str, Callable[..., Any]] = {"__call__": apply_ufunc}
_SHAPED_BY_DATA = "Its result's shape depends on data. Use a mask with np.where, or call it outside the function."
_ADVICE = {
    **dict.fromkeys(["argwhere", "unique", "compress", "extract"], _SHAPED_BY_DATA),
    **dict.fromkeys(["solve", "inv", "cholesky", "lstsq"], "Write it as `for` loops, or call it outside the function."),
    **dict.fromkeys(["partition", "argpartition"], "Use np.sort or np.argsort."),
}


def implements(*functions: Any) -> Callable[[_F], _F]:
    def register(implementation: _F) -> _F:
        IMPLEMENTATIONS.update(dict.fromkeys(functions, implementation))
        return implementation

    return register


def name_of(function: Any) -> str:
    module = getattr(function, "__module__", None) or "numpy"
    return f"{module}.{function.__name__}".replace("numpy", "np", 1)


@arrays.call_function.define
def call_function(function: Any, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
    return _call(name_of(function), function, IMPLEMENTATIONS.get(function), args, keywords)


@arrays.call_ufunc.define
def _call_ufunc(ufunc: np.ufunc, method: str, inputs: Sequence[Any], keywords: dict[str, Any]) -> Any:
    name = f"np.{ufunc.__name__}.{method}".removesuffix(".__call__")
    general = partial(UFUNC_METHODS[method], ufunc) if method in UFUNC_METHODS else None
    own = IMPLEMENTATIONS.get(ufunc) if method == "__call__" else None
    return _call(name, getattr(ufunc, method), own or general, inputs, keywords, may_fold=method != "at")


def _call(
    name: str,
    real: Any,
    ours: Callable[..., Any] | None,
    args: Sequence[Any],
    keywords: dict[str, Any],
    may_fold: bool = True,
) -> Any:
    trace = current()
    refused = trace.refused
    may_fold &= keywords.get("out") is None and real not in (np.copyto, np.fill_diagonal, np.put, np.putmask, np.place)
    fold = _folding(real, args, keywords, _MAX_FOLDED if ours else None) if may_fold else None
    if ours is None:
        if fold is None:
            advice = _ADVICE.get(real.__name__, "Write it with other functions, or call it outside the function.")
            raise refusal(f"{name} is not supported", advice)
        return adopted_result(fold())
    try:
        if "out" in keywords and "out" not in _parameters(ours):
            out, keywords = keywords["out"], {key: x for key, x in keywords.items() if key != "out"}
            return ours(*args, **keywords) if out is None else stored(ours(*args, **keywords), out)
        result = ours(*args, **keywords)
    except (TypeError, ValueError, IndexError, DefinitionError) as error:
        if fold is not None:
            trace.refused = refused
            return adopted_result(fold())
        if isinstance(error, Refused):
            raise Refused(str(error).replace(": this needs", f": {name} needs", 1)) from None
        problem = str(error).partition("() ")[2] if isinstance(error, TypeError) and "() " in str(error) else error
        raise refusal(f"{name}: {problem}", "docs/numpy.md lists what is supported.") from error
    if fold is not None and isinstance(result, Traced):
        if not isinstance(result, Array):
            return fold()
        if result.buffer in trace.scope.created and result.is_same_view(arrays.whole(result.buffer)):
            is_new = not any(isinstance(x, Array) and x.buffer is result.buffer for x in leaves((args, keywords)))
            trace.logged(lambda: trace.known.update({result.buffer: fold} if is_new else {}))
    return result


def _parameters(function: Callable[..., Any]) -> Any:
    return inspect.signature(function).parameters


def _folding(real: Any, args: Sequence[Any], keywords: dict[str, Any], limit: int | None) -> Callable[[], Any] | None:
    """The call on NumPy's own arrays, if no argument depends on data."""
    values = {}
    for leaf in [x for x in leaves((args, keywords)) if isinstance(x, Traced) or callable(x)]:
        if not isinstance(leaf, Traced):
            if isinstance(leaf, type):
                continue
            return None  # the user's function may use traced arrays
        is_small = isinstance(leaf, Array) and leaf.is_fixed and (limit is None or leaf.size <= limit)
        values[id(leaf)] = leaf.folded() if isinstance(leaf, Array) and is_small else None
        if values[id(leaf)] is None:
            return None
    plain, named = mapped(lambda _, leaf: values.get(id(leaf), leaf), (list(args), keywords))
    results: list[Any] = []

    def fold() -> Any:
        with np.errstate(all="ignore"):
            results[:] = results or [real(*plain, **named)]
        return results[0]

    return fold


def adopted_result(result: Any) -> Any:
    """NumPy's own arrays become traced ones, so that the function can assign to them and index them by data."""

    def adopt(_: str, leaf: Any) -> Any:
        if not isinstance(leaf, np.ndarray) or isinstance(leaf, Traced) or leaf.dtype.kind not in "biufc":
            return leaf
        return constant_array(leaf, "" if leaf.base is None else "NumPy may have made it as a view of another")

    return mapped(adopt, result)
