"""Converts the arguments of a step to the form that a trace stores, which is independent of any one schedule."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from cinnpy.ir.analysis.tree import Path
from cinnpy.ir.errors import DefinitionError
from cinnpy.ir.expr.dtypes import DType, as_dtype
from cinnpy.ir.nodes.intrinsic import Intrinsic
from cinnpy.ir.support.hooks import Hook
from cinnpy.schedule.handles import Declared, Loop
from cinnpy.schedule.index_map import IndexMap
from cinnpy.schedule.refusal import Refusal, suggestion
from cinnpy.schedule.state import State, read_labels
from cinnpy.schedule.trace import LoopRef

declared_intrinsics: Hook[[], dict[str, Intrinsic]] = Hook()  # by name: the library's, and the user's so far


def recorded(arguments: dict[str, Any], state: State, path_of: Callable[[object], Path]) -> dict[str, Any]:
    """Converts each argument by its parameter's name: `loop`, `a` and `b` are loops, `block` is a block, and so on."""

    def reference(loop: Loop) -> LoopRef:
        path = path_of(loop)
        return LoopRef(state.tree.sites_under(path)[-1].name, len(path) - 1, loop.name, loop.var)

    def converted(key: str, value: Any) -> Any:
        match key:
            case "loop" | "a" | "b" | "outer" | "inner":
                return reference(value)
            case "loops":
                if not isinstance(value, Sequence) or isinstance(value, str):
                    raise Refusal(f"expected a list of loops, but got {value!r}")
                return [reference(loop) for loop in value]
            case "block":
                return state.site(value).name
            case "tensor":
                site = state.site(arguments["block"])
                buffer = state.read_by(site, value)
                return next(label for label, read in read_labels(site).items() if read is buffer)
            case "instruction":
                return intrinsic_of(value).name
            case "dtype" if value is not None:
                return dtype_of(value).name
            case "fn":
                return IndexMap.of(value, len(state.site(arguments["block"]).block.buffer.shape))
        return _plain_data(value)

    return {key: converted(key, value) for key, value in arguments.items()}


def intrinsic_of(instruction: object) -> Intrinsic:
    if isinstance(instruction, Declared):
        return instruction._intrinsic
    if not isinstance(instruction, str):
        raise Refusal(f"expected an Instruction or its name, but got {instruction!r}")
    known = declared_intrinsics()
    if instruction not in known:
        advice = f"{suggestion(instruction, known)} A trace holds only the name of your own: declare it first."
        raise Refusal(f"no instruction is called {instruction!r}", advice)
    return known[instruction]


def dtype_of(spec: object) -> DType:
    try:
        return as_dtype(spec)
    except DefinitionError as error:
        raise Refusal(str(error).removesuffix(".")) from None


def replayable(value: object, stored: object) -> object:
    """The argument in a form that the caller cannot change afterwards. `stored` is its form in the trace."""
    if isinstance(stored, LoopRef) or isinstance(value, Declared):  # its name may be declared again
        return value
    if isinstance(value, Sequence) and loops_among([value]):
        return list(value)
    return stored


def loops_among(values: Iterable[object]) -> list[Loop]:
    return [
        x for value in values for x in (value if isinstance(value, list | tuple) else [value]) if isinstance(x, Loop)
    ]


def _plain_data(value: Any) -> Any:
    if isinstance(value, list | tuple) or (getattr(value, "ndim", 0) == 1 and hasattr(value, "tolist")):
        return [_plain_data(each) for each in value]
    return value.item() if getattr(value, "ndim", 1) == 0 and hasattr(value, "item") else value
