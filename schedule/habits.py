"""What users of TVM, Halide and CINN type from habit: the forms that are accepted, and hints for the others."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

from cinnpy.schedule.handles import Loop

VIRTUAL_THREADS = (
    "There are no virtual threads. For the same effect, split the loop by [count, threads], bind the inner part to the "
    "threads, and reorder the outer part innermost and unroll it."
)
_KEYWORDS = {
    ("split", "factor"): "split(loop, [-1, factor])",
    ("split", "nparts"): "split(loop, [nparts, -1])",
    ("bind", "thread_axis"): "bind(loop, axis)",
}
_METHODS = {
    "compute_root": "Every block starts in a nest of its own, so there is nothing to do.",
    "decompose_reduction": "The compiler places a reduction's initial value.",
    "sync_threads": "The compiler places the barriers.",
    "get_sblock": "Use get_block.",
    "set_scope": "Use set_buffer.",
    "store_in": "Use set_buffer.",
    "reorder_storage": "Use transform_layout.",
    "rolling_buffer": "Use store_at.",
    "fold_storage": "Use store_at.",
    "compute_with": "Use simple_compute_at.",
    "merge": "Use simple_compute_at.",
    "gpu_blocks": 'Use bind(loop, "blockIdx.x").',
    "gpu_threads": 'Use bind(loop, "threadIdx.x").',
    "gpu_tile": "Use tile, and then bind each of its loops.",
    "sample_perfect_tile": "Use cn.tune(module, *args, schedule=fn), whose fn chooses the sizes.",
}


def bound(
    name: str, signature: inspect.Signature, args: tuple[Any, ...], keywords: Mapping[str, Any]
) -> dict[str, Any]:
    """A primitive's arguments by name. A list of loops may be given as the loops themselves."""
    if "loops" in signature.parameters and (len(args) > 1 or (args and isinstance(args[0], Loop))):
        args = (list(args),)
    try:
        return dict(signature.bind(*args, **keywords).arguments)
    except TypeError as error:
        forms = [_KEYWORDS[name, key] for key in keywords if (name, key) in _KEYWORDS]
        forms.append(f"{name}({', '.join(signature.parameters)})")
        raise TypeError(f"{name}: {error}. Call it as {forms[0]}.") from None


def missing_method(name: str) -> AttributeError:
    return AttributeError(f"A Schedule has no {name!r}. {_METHODS.get(name, '')}".strip())
