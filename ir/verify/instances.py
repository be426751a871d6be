"""Evaluates expressions for all dynamic instances of a statement at once, as arrays with one element per instance."""

from __future__ import annotations

import zlib
from collections.abc import Mapping
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cinnpy.ir.expr import Cast, Const, Expr, IndexOp, Load, NonNegative, Op, Select, Sum, Var, operators, values
from cinnpy.ir.expr.walk import postorder

Indices = NDArray[np.int64]


class BadAccess(Exception):
    """An invalid access by some instance. The message is a phrase, which callers put in a sentence."""


class Instances:
    """The dynamic executions of one body. Instance `k` runs inside the instance `inside[k]` of `parent`.

    Memory is not modelled: a load gives a small hash of its address, which is often out of range as an index.
    """

    def __init__(self, known: Mapping[Expr, Any], parent: Instances | None = None, inside: Indices | None = None):
        self._known, self._parent = dict(known), parent
        self._inside = np.zeros(1, np.int64) if inside is None else inside
        self.count = len(self._inside)
        self.delay: Any = 0  # from the start of the parent's instance, in statements
        self._start: Indices | None = None

    def where(self, holds: Any) -> Instances:
        return Instances({}, self, np.flatnonzero(self.each(holds)))

    def each(self, value: Any) -> NDArray[Any]:
        return value if value.ndim else np.full(self.count, value)

    def number(self, name: str) -> Var:
        """A new variable whose value is the number of the instance."""
        var = Var(name)
        self._known[var] = np.arange(self.count)
        return var

    @property
    def start(self) -> Indices:
        """The start time of each instance. It is cached, so read it only after every `delay` is set."""
        if self._start is None:
            self._start = self._inside if self._parent is None else self._parent.start[self._inside] + self.delay
        return self._start

    def __call__(self, root: Expr) -> Any:
        """An array, or a scalar if the value is the same in all instances."""
        known = self._known
        if root not in known:
            for node in postorder([root], known.__contains__):
                known[node] = self._inherited(node) if isinstance(node, Var) else _value(node, known)
        return known[root]

    def _inherited(self, var: Var) -> Any:
        assert self._parent is not None, "the structure is verified first"
        value = self._parent(var)
        return value[self._inside] if value.ndim else value


def _value(node: Expr, known: Mapping[Expr, Any]) -> Any:
    operands = [known[operand] for operand in node.operands]
    match node:
        case Const():
            return operators.to_numpy(node)
        case Sum():
            terms = zip(operands, node.coefficients, strict=True)
            return sum((x if weight == 1 else x * _int64(weight) for x, weight in terms), _int64(node.offset))
        case IndexOp("div" | "rem") if np.any(operands[0] < 0) or np.any(operands[1] < 1):
            raise BadAccess(f"{node} is computed as if neither operand could be negative, nor the divisor 0")
        case IndexOp(name):
            return reduce(_INDEX_OPS[name], operands)
        case NonNegative():
            return operands[0] >= 0
        case Select():
            return values.where(*operands)
        case Op(name, (first, *_)):
            return operators.compute(name, first.dtype, np.broadcast_arrays(*operands))[()]
        case Cast():
            return operands[0].view(node.dtype.numpy) if node.bits else values.convert(operands[0], node.dtype)
    assert isinstance(node, Load), f"a {type(node).__name__} is left"
    loaded = (operands[0] * 7 + zlib.crc32(node.buffer.name.encode(errors="replace"))) % 13 - 2
    loaded = loaded if node.mask is None else loaded * operands[-1]
    return values.convert(np.abs(loaded) if node.dtype.kind == "u" else loaded, node.dtype)


def _int64(value: int) -> np.int64:
    return np.int64((value + (1 << 63)) % (1 << 64) - (1 << 63))


_INDEX_OPS: dict[str, Any] = {
    "mul": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "floordiv": np.floor_divide,
    "div": np.floor_divide,
    "mod": np.remainder,
    "rem": np.remainder,
}
