"""The index function of `transform_layout`, held as text so that a trace can store it and parse it without `eval`."""

from __future__ import annotations

import ast
import inspect
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from cinnpy.ir.errors import CinnError
from cinnpy.ir.expr import Expr, Var, index
from cinnpy.ir.expr.printer import ExprPrinter
from cinnpy.ir.expr.walk import free_vars
from cinnpy.schedule.refusal import Refusal

_OPERATORS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
}
_MAX_TEXT = 2000
_ADVICE = "Use only +, -, and *, // and % by whole numbers, as in `lambda i, j: (j // 16, i, j % 16)`."


@dataclass(frozen=True, repr=False)
class IndexMap:
    text: str  # a lambda

    @staticmethod
    def of(fn: object, rank: int) -> IndexMap:
        if isinstance(fn, IndexMap):
            return fn
        if not callable(fn):
            raise Refusal(f"expected a function of the indices, but got {fn!r}", _ADVICE)
        try:
            names = [name for name, x in inspect.signature(fn).parameters.items() if x.kind is x.POSITIONAL_OR_KEYWORD]
            axes = [Var(names[k] if k < len(names) else f"i{k}") for k in range(rank)]
            result = fn(*axes)
            indices = [index.combine([(x, 1)]) for x in (result if isinstance(result, tuple | list) else [result])]
        except (TypeError, AttributeError, ValueError, CinnError) as error:
            raise Refusal(f"the function does not map {rank} indices to new ones ({error})", _ADVICE) from None
        return IndexMap.spelling(axes, indices)

    @staticmethod
    def spelling(axes: Sequence[Var], indices: Sequence[Expr]) -> IndexMap:
        printer = ExprPrinter()
        parameters = ", ".join(map(printer.text, axes))
        lines, texts = printer.texts(indices)
        if lines or not free_vars(indices) <= set(axes):
            raise Refusal("the function is too complicated", _ADVICE)
        return IndexMap(f"lambda {parameters}: ({', '.join(texts)}{',' * (len(texts) == 1)})")

    def parsed(self) -> tuple[tuple[Var, ...], tuple[Expr, ...]]:
        """The lambda's parameters, and the indices in terms of them."""
        try:
            tree = ast.parse(self.text, mode="eval").body if len(self.text) <= _MAX_TEXT else None
            match tree:
                case ast.Lambda(ast.arguments([], parameters, None, [], _, None, []), ast.Tuple(elements)):
                    axes = {parameter.arg: Var(parameter.arg) for parameter in parameters}
                    return tuple(axes.values()), tuple(_index(element, axes) for element in elements)
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            pass
        raise Refusal(f"{self.text[:80]!r} is not a function from indices to a tuple of indices", _ADVICE)

    def __repr__(self) -> str:
        return self.text


def _index(node: ast.expr, axes: dict[str, Var]) -> Expr:
    match node:
        case ast.Name(name) if name in axes:
            return axes[name]
        case ast.Constant(int(value)) if value < index.SIZE_LIMIT:
            return index.of(int(value))
        case ast.UnaryOp(ast.USub(), operand):
            return -_index(operand, axes)
        case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
            a, b = _index(left, axes), _index(right, axes)
            if isinstance(op, ast.Add | ast.Sub) or not b.free or (isinstance(op, ast.Mult) and not a.free):
                result: Expr = _OPERATORS[type(op)](a, b)
                if all(abs(weight) < 1 << 20 for weight in index.terms(result)[0].values()):
                    return result
    raise ValueError(node)
