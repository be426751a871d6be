"""Evaluates expressions one element at a time.

An int64 is held as a Python int, and any other value as a NumPy scalar. NumPy's warnings must be off.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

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
    SplitIndex,
    Sum,
    operators,
    values,
)
from cinnpy.ir.expr.dtypes import INT64, DType
from cinnpy.ir.expr.evaluate import index_value

Element = tuple[int, ...]
Known = dict[Expr, Any]
Step = Callable[[Known], Any]
# Nodes in evaluation order. An entry with no step marks where a lazy node's selected operands are evaluated.
Tape = list[tuple[Expr, Step | None]]

# On scalars these give what the table's ufuncs do, in a twentieth of the time.
_SCALAR_FORMS: dict[object, Callable[..., Any]] = {
    np.add: operator.add,
    np.subtract: operator.sub,
    np.multiply: operator.mul,
    np.divide: operator.truediv,
    np.equal: operator.eq,
    np.not_equal: operator.ne,
    np.less: operator.lt,
    np.less_equal: operator.le,
    np.bitwise_and: operator.and_,
    np.bitwise_or: operator.or_,
    np.invert: operator.invert,
}


def held(value: Any, dtype: DType) -> Any:
    """A number that `dtype` holds exactly, in the evaluator's form."""
    return int(value) if dtype is INT64 else dtype.numpy.type(value)


def _int64(value: int) -> np.int64:
    return np.int64((value + (1 << 63)) % (1 << 64) - (1 << 63))


def _on_held_values(function: Callable[..., Any], source: DType, result: DType) -> Callable[..., Any]:
    takes: Callable[..., Any] = (lambda *operands: function(*map(_int64, operands))) if source is INT64 else function
    return (lambda *operands: int(takes(*operands))) if result is INT64 else takes


def operation(name: str, dtype: DType) -> Callable[..., Any]:
    """A row of the operator table, on held values of `dtype`."""
    row = operators.OPERATORS[name]
    if dtype.is_half:
        return lambda *operands: operators.compute(name, dtype, operands)
    function = _SCALAR_FORMS.get(row.reference, row.reference)
    return _on_held_values(function, dtype, DType.bool if row.is_test else dtype)


def _conversion(node: Cast) -> Callable[..., Any]:
    dtype = node.dtype
    if node.bits:
        return _on_held_values(lambda x: np.asarray(x).view(dtype.numpy)[()], node.value.dtype, dtype)
    return _on_held_values(lambda x: values.convert(x, dtype), node.value.dtype, dtype)


def _is_lazy(node: Expr) -> bool:
    """Whether `node` must skip its unselected operands, because evaluating them could load or fault."""
    if isinstance(node, Select):
        return any(side.has_load or side.has_fault for side in node.operands[1:])
    return isinstance(node, Load) and node.mask is not None


def _condition_of(node: Expr) -> Expr:
    return node.operands[0 if isinstance(node, Select) else -1]


def _selected_operands(node: Expr, known: Known) -> tuple[Expr, ...]:
    if isinstance(node, Select):
        return (node.then if known[node.condition] else node.otherwise,)
    return node.operands[:-1] if known[_condition_of(node)] else ()


class Evaluator:
    """Turns each node into a closure once. `read` gives an element of a buffer, and `fault` a `Fault`'s value."""

    def __init__(self, read: Callable[[Buffer, Element], Any], fault: Callable[[Fault], Any]) -> None:
        self._read = read
        self._fault = fault
        self._steps: dict[Expr, Step] = {}
        self._tapes: dict[tuple[Expr, ...], Tape] = {}

    def __call__(self, roots: tuple[Expr, ...], known: Known) -> tuple[Any, ...]:
        """The values of `roots`. `known` holds those of the variables, and gains those of the nodes on the way."""
        pending = [self._tape(roots)]
        while pending:
            for node, step in pending[-1]:
                if node in known:
                    continue
                if step is None:
                    pending.append(self._tape(_selected_operands(node, known)))
                    break
                known[node] = step(known)
            else:
                pending.pop()
        return tuple([known[root] for root in roots])

    def _tape(self, roots: tuple[Expr, ...]) -> Iterator[tuple[Expr, Step | None]]:
        tape = self._tapes.get(roots)
        if tape is None:
            tape = self._tapes[roots] = self._record(roots)
        return iter(tape)

    def _record(self, roots: tuple[Expr, ...]) -> Tape:
        tape: Tape = []
        seen: set[Expr] = set()
        stack = [(root, False) for root in reversed(roots)]
        while stack:
            node, entered = stack.pop()
            if entered:
                if node not in self._steps:
                    self._steps[node] = self._step(node)
                if _is_lazy(node):
                    tape.append((node, None))
                tape.append((node, self._steps[node]))
            elif node not in seen:
                seen.add(node)
                needed = (_condition_of(node),) if _is_lazy(node) else node.operands
                stack += [(node, True), *[(operand, False) for operand in reversed(needed)]]
        return tape

    def _step(self, node: Expr) -> Step:
        match node:
            case Const(value):
                constant = held(value, node.dtype)
                return lambda known: constant
            case Load():
                return self._load(node)
            case Fault():
                return lambda known: self._fault(node)
            case Select(condition, then, otherwise):
                return lambda known: known[then if known[condition] else otherwise]
            case Op(name, operands):
                return _calling(operation(name, operands[0].dtype), operands)
            case Cast(value):
                return _calling(_conversion(node), (value,))
            case Sum():
                terms, offset = list(zip(node.operands, node.coefficients, strict=True)), node.offset
                return lambda known: sum([known[x] * weight for x, weight in terms], offset)
            case IndexOp(name, operands):
                return lambda known: index_value(name, [known[x] for x in operands])
            case NonNegative(value):
                return lambda known: np.True_ if known[value] >= 0 else np.False_
            case SplitIndex():
                return lambda known: known[node.high] * known[node.stride] + known[node.low]
            case FusedIndex():
                part = "floordiv" if node.is_high else "mod"
                return lambda known: index_value(part, [known[node.whole], known[node.stride]])
        return lambda known: known[node]  # an unbound variable: this raises KeyError

    def _load(self, node: Load) -> Step:
        read, buffer, indices, mask = self._read, node.buffer, node.indices, node.mask
        if mask is None:
            return lambda known: read(buffer, tuple([known[x] for x in indices]))
        zero = held(0, node.dtype)
        return lambda known: read(buffer, tuple([known[x] for x in indices])) if known[mask] else zero


def _calling(function: Callable[..., Any], operands: tuple[Expr, ...]) -> Step:
    if len(operands) == 2:
        a, b = operands
        return lambda known: function(known[a], known[b])
    return lambda known: function(*[known[x] for x in operands])
