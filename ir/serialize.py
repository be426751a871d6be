"""A module as JSON text, which every later version of cinnpy must go on reading.

The text is `{"format": "cinnpy.module", "version": 1, "records": [...], "root": value}`. A record is
`[class name, {field: value}]` and refers only to earlier ones, so nothing recurses, and shared nodes are stored once. A
value is null, a bool, an integer, a string, a list (a tuple), or an object with one key that says what it is. Loading
makes instances of the classes listed here and runs nothing else.

A field that is added to one of these classes needs a default, and goes in `_ADDED`.
Renaming or removing a field needs a new version. A class that is renamed keeps its old name in the text, through
`stored_name`.
"""

from __future__ import annotations

import copyreg
import dataclasses
import functools
import json
import struct
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from cinnpy.ir.errors import ArgumentError, BackendError, DefinitionError, ScheduleError
from cinnpy.ir.expr import (
    Buffer,
    Cast,
    Const,
    Expr,
    Fault,
    FusedIndex,
    IndexOp,
    Load,
    NonNegative,
    Op,
    Select,
    SkewIndex,
    SplitIndex,
    Sum,
    Var,
)
from cinnpy.ir.expr.dtypes import DType
from cinnpy.ir.expr.formula import Formula, Inlined
from cinnpy.ir.expr.nodes import Combiner
from cinnpy.ir.expr.order import canonical, stored_name
from cinnpy.ir.expr.reducers import Reducer
from cinnpy.ir.nodes.block import Axis, Block
from cinnpy.ir.nodes.intrinsic import Intrinsic, Register, Tensorized
from cinnpy.ir.nodes.module import Layout, Module, PrefetchHint, Storage
from cinnpy.ir.nodes.program import Failure
from cinnpy.ir.nodes.signature import Argument, Requirement, Signature, SizeRule
from cinnpy.ir.nodes.stmt import Call, ExternFunction, For, walk
from cinnpy.ir.target import Target

VERSION = 1
_FORMAT = "cinnpy.module"

# The arguments of each node's constructor, which are also attributes of the node.
_NODE_FIELDS: dict[type, tuple[str, ...]] = {
    Var: ("name", "dtype"),
    Const: ("value", "dtype"),
    Op: ("name", "operands", "dtype"),
    Cast: ("value", "dtype", "bits"),
    Select: ("condition", "then", "otherwise"),
    Load: ("buffer", "indices", "mask"),
    Fault: ("message", "dtype"),
    Sum: ("operands", "coefficients", "offset"),
    IndexOp: ("name", "operands"),
    NonNegative: ("value",),
    SplitIndex: ("high", "low", "stride", "extent"),
    SkewIndex: ("high", "low", "stride", "extent"),
    FusedIndex: ("whole", "stride", "extent", "is_high"),
}
_DATACLASSES = (
    *(Module, Target, Storage, Layout, PrefetchHint, Signature, Argument, SizeRule, Requirement),
    *(Buffer, For, Block, Axis, Formula, Inlined, Reducer, Combiner, Call, Failure),
    *(Tensorized, Intrinsic, Register),
)
_TRANSIENT = {(Buffer, "tensor")}
# These are left out where they have their default, so that the fingerprints in stored tuning records still match.
_ADDED = {
    *[(Storage, name) for name in ("carried", "stages", "swizzled", "mutable")],
    *[(Buffer, name) for name in ("folded", "stages", "swizzle")],
    *[(Axis, "reverse"), (Reducer, "combiner"), (Module, "tensorized"), (Intrinsic, "cuda")],
    (PrefetchHint, "spread"),
}
_CLASSES = {stored_name(cls): cls for cls in (*_NODE_FIELDS, *_DATACLASSES)}
_ERRORS = {cls.__name__: cls for cls in (ArgumentError, ScheduleError, DefinitionError, BackendError, MemoryError)}


_PLAIN = (int, str, float, DType, type, type(None))


def dumps(module: Module) -> str:
    parts = _parts([module])
    for part in parts:
        if isinstance(part, ExternFunction):
            raise BackendError(
                f"{module.name} cannot be pickled: its extern stage {part.name} calls a C function at an address in "
                "this process. Build the kernel in the process that will run it."
            )
    # Canonical forms are sorted by when their variables were made, so loading has to make them in the same order.
    variables = sorted((part for part in parts if isinstance(part, Var)), key=canonical)
    return _encode(module, _parts([*variables, module]))


def loads(text: str) -> Module:
    """Reads what `dumps` wrote. Stored pickles refer to this function by name, so it must never be moved or renamed."""
    module = _load(text, [])
    if not isinstance(module, Module):
        raise DefinitionError("This stored module is damaged: it holds something other than a module.")
    return module


copyreg.pickle(Module, lambda module: (loads, (dumps(module),)))


def fingerprint(value: Module | Intrinsic | tuple[object, ...]) -> str:
    """Text that is the same for values of the same structure. It leaves out the addresses of externs."""
    return _encode(value, _parts(list(_children(value))))


def pack(value: object, module: Module) -> str:
    """Serializes data about `module` for the cache.

    `value` holds tuples, dicts and sets of expressions, buffers, requirements and failures.
    """
    known = _interface(module)
    return _encode(value, _parts(list(_children(value)), known), known)


def unpack(text: str, module: Module) -> Any:
    """Reverses `pack`, using the scalars, arguments and externs of `module`, which must have the same fingerprint."""
    return _load(text, _interface(module))


def error_named(name: str) -> type[Exception]:
    """One of the classes that a requirement or a failure may raise."""
    return _ERRORS[name]


def _interface(module: Module) -> list[Any]:
    externs = [stmt.call.function for stmt in walk(module.body) if isinstance(stmt, Block) and stmt.call]
    return [*module.signature.scalars, *module.signature.buffers, *externs]


def _rank(part: object) -> tuple[int, Any]:
    return canonical(part) if isinstance(part, Expr) else (-1, 0)


@functools.cache
def _field_names(cls: type) -> tuple[str, ...]:
    if cls in _NODE_FIELDS:
        return _NODE_FIELDS[cls]
    if cls is ExternFunction:
        return ("name",)
    if cls not in _DATACLASSES:
        raise TypeError(f"{cls.__name__} is not part of a stored module")
    return tuple(field.name for field in dataclasses.fields(cls) if (cls, field.name) not in _TRANSIENT)


def _fields(part: object) -> dict[str, Any]:
    cls: type = type(part)
    return {name: getattr(part, name) for name in _field_names(cls) if (cls, name) not in _ADDED or getattr(part, name)}


def _children(value: Any) -> Iterator[Any]:
    """The objects in `value` that are stored as records of their own."""
    if isinstance(value, tuple):
        for item in value:
            if not isinstance(item, _PLAIN):
                yield from _children(item)
    elif isinstance(value, frozenset):
        yield from _children(tuple(sorted(value, key=_rank)))
    elif isinstance(value, Mapping):
        yield from _children(tuple(value.items()))
    elif not isinstance(value, _PLAIN):
        yield value


def _parts(roots: Sequence[Any], known: Sequence[Any] = ()) -> list[Any]:
    """Every object that needs a record, in dependency order."""
    parts = []
    seen = {id(part) for part in known}
    stack = [(root, False) for root in reversed(roots)]
    while stack:
        part, entered = stack.pop()
        if entered:
            parts.append(part)
        elif id(part) not in seen:
            seen.add(id(part))
            stack.append((part, True))
            stack += [(child, False) for child in _children(tuple(_fields(part).values()))][::-1]
    return parts


def _encode(root: object, parts: list[Any], known: Sequence[Any] = ()) -> str:
    numbers = {id(part): number for number, part in enumerate([*known, *parts])}

    def encode(value: Any) -> Any:
        if id(value) in numbers:
            return {"record": numbers[id(value)]}
        match value:
            case str() | int() | None:
                return value
            case tuple():
                return [encode(item) for item in value]
            case DType():
                return {"dtype": value.name}
            case float():
                return {"float": struct.pack(">d", value).hex()}
            case frozenset():
                return {"set": sorted(map(encode, value), key=json.dumps)}
            case Mapping():
                return {"mapping": encode(tuple(value.items()))}
        return {"error": error_named(value.__name__).__name__}

    records = [[stored_name(type(part)), {name: encode(x) for name, x in _fields(part).items()}] for part in parts]
    document = {"format": _FORMAT, "version": VERSION, "records": records, "root": encode(root)}
    return json.dumps(document, separators=(",", ":"))


def _load(text: str, made: list[Any]) -> Any:
    try:
        document = json.loads(text)
        if document["format"] != _FORMAT:
            raise ValueError(f"its format is {document['format']!r}")
        if document["version"] > VERSION:
            raise DefinitionError(
                f"This module is stored in version {document['version']} of the format, and this cinnpy reads up to "
                f"{VERSION}. Upgrade cinnpy."
            )
        for name, fields in document["records"]:
            made.append(_CLASSES[name](**{field: _decode(value, made) for field, value in fields.items()}))
        return _decode(document["root"], made)
    except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError, struct.error) as error:
        raise DefinitionError(f"This stored module is damaged, or from a newer cinnpy: {error!r}.") from error


def _decode(value: Any, made: list[Any]) -> Any:
    match value:
        case {"record": int(number)} if number >= 0:
            return made[number]
        case list():
            return tuple([_decode(item, made) for item in value])
        case {"dtype": name}:
            return DType[name]
        case {"float": bits}:
            return struct.unpack(">d", bytes.fromhex(bits))[0]
        case {"set": items}:
            return frozenset(_decode(items, made))
        case {"mapping": items}:
            return dict(_decode(items, made))
        case {"error": name}:
            return error_named(name)
        case dict():
            raise ValueError(f"{value} is not a value")
    return value
