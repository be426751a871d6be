"""Expressions as text that reads like Python."""

from __future__ import annotations

import keyword
import re
from collections import Counter
from collections.abc import Sequence

from cinnpy.ir.expr import index
from cinnpy.ir.expr.dtypes import FLOAT32
from cinnpy.ir.expr.nodes import (
    Buffer,
    Cast,
    Const,
    Expr,
    Fault,
    IndexOp,
    Load,
    NonNegative,
    Op,
    Reduce,
    Select,
    Sum,
    Var,
    expression_text,
)
from cinnpy.ir.expr.operators import OPERATORS, to_numpy
from cinnpy.ir.expr.walk import plain_rule, postorder

_COMPARE, _SUM, _PRODUCT, _UNARY, _ATOM = 1, 6, 7, 8, 10
_PRECEDENCE = {"|": 2, "^": 3, "&": 4, "<<": 5, ">>": 5, "+": _SUM, "-": _SUM, "**": 9}
_PRECEDENCE |= dict.fromkeys(("*", "/", "//", "%"), _PRODUCT) | dict.fromkeys(("<", "<=", "==", "!="), _COMPARE)
_INDEX_SYMBOLS = {"mul": "*", "floordiv": "//", "div": "//", "mod": "%", "rem": "%"}
_LONG_SHARED, _LONG = 40, 400  # a shared, or any, subexpression longer than this is assigned to a temporary

Text = tuple[str, int]  # the text, and the precedence of its outermost operator


def identifier(name: str) -> str:
    """`name`, changed as little as possible to be a valid Python identifier."""
    word = name if name.isidentifier() else re.sub(r"\W", "_", name, flags=re.ASCII)
    return f"_{word}" if keyword.iskeyword(word) or not word.isidentifier() else word


class Names:
    """Gives distinct names to the variables and buffers that are in scope together."""

    def __init__(self) -> None:
        self._names: dict[object, str] = {}
        self._taken: set[str] = set()
        self._suffixes: Counter[str] = Counter()

    def of(self, thing: Var | Buffer) -> str:
        if thing not in self._names:
            is_gpu_axis = re.fullmatch(r"(block|thread)Idx\.[xyz]", thing.name)
            self._names[thing] = self.fresh(thing.name if is_gpu_axis else identifier(thing.name))
        return self._names[thing]

    def fresh(self, word: str) -> str:
        name = word
        while name in self._taken:
            self._suffixes[word] += 1
            name = f"{word}_{self._suffixes[word]}"
        self._taken.add(name)
        return name

    def release(self, var: Var) -> None:
        self._taken.discard(self._names.pop(var, ""))
        del self._suffixes[identifier(var.name)]


class ExprPrinter:
    def __init__(self, names: Names | None = None) -> None:
        self.names = names or Names()

    def text(self, root: Expr) -> str:
        lines, (text,) = self.texts([root])
        return "; ".join([*lines, text])

    def texts(self, roots: Sequence[Expr]) -> tuple[list[str], list[str]]:
        """Assignments of the long or shared subexpressions to temporaries, and the text of each root.

        The temporaries keep the text linear in the size of the graph.
        """
        nodes = list(postorder(roots))
        uses = Counter(operand for node in nodes for operand in node.operands)
        lines: list[str] = []
        done: dict[Expr, Text] = {}
        for node in nodes:
            done[node] = self._node(node, done)
            if uses[node] and len(done[node][0]) > (_LONG_SHARED if uses[node] > 1 else _LONG):
                name = self.names.fresh("t")
                lines.append(f"{name} = {done[node][0]}")
                done[node] = name, _ATOM
        # A load may be the place of a store, which a temporary cannot stand for.
        return lines, [(self._node(x, done) if isinstance(x, Load) else done[x])[0] for x in roots]

    def _node(self, node: Expr, done: dict[Expr, Text]) -> Text:
        parts = [done[operand] for operand in node.operands]
        match node:
            case Var():
                return self.names.of(node), _ATOM
            case Const(value):
                text = str(to_numpy(node)) if node.dtype is FLOAT32 else repr(value)
                return text, _UNARY if text.startswith("-") else _ATOM
            case Load(buffer, indices):
                element = f"{self.names.of(buffer)}[{', '.join(text for text, _ in parts[: len(indices)]) or '()'}]"
                return (element, _ATOM) if node.mask is None else (f"{element} if {parts[-1][0]} else 0", 0)
            case Op(name) if (symbol := OPERATORS[name].symbol) is not None:
                return _infix(symbol, parts) if len(parts) > 1 else (symbol + _parenthesised(parts[0], _UNARY), _UNARY)
            case IndexOp(name) if name in _INDEX_SYMBOLS:
                return _infix(_INDEX_SYMBOLS[name], parts)
            case Op(name) | IndexOp(name):
                return _call(name, parts)
            case Sum():
                return _sum(index.terms(node)[0], node.offset, done)
            case NonNegative(value):
                return _comparison(value, done)
            case Cast():
                return _call(f"bits_as_{node.dtype}" if node.bits else node.dtype.name, parts)
            case Select():
                return _call("where", parts)
            case Fault():
                return "out_of_range()", _ATOM
            case Reduce():
                axes = [(self.names.of(x), _ATOM) for x in node.axes]
                return _call(node.kind if node.combiner else f"reduce_{node.kind}", parts[: len(node.values)] + axes)
        return self.text(plain_rule(node)), _SUM


@expression_text.define
def _text(root: Expr) -> str:
    return ExprPrinter().text(root)


def _parenthesised(part: Text, least: int) -> str:
    return part[0] if part[1] >= least else f"({part[0]})"


def _call(name: str, parts: Sequence[Text]) -> Text:
    return f"{name}({', '.join(text for text, _ in parts)})", _ATOM


def _infix(symbol: str, parts: Sequence[Text]) -> Text:
    level = _PRECEDENCE.get(symbol, 0)
    first = _parenthesised(parts[0], level + (level == _COMPARE or symbol == "**"))
    return f" {symbol} ".join([first, *[_parenthesised(part, level + 1) for part in parts[1:]]]), level


def _sum(coefficients: dict[Expr, int], offset: int, done: dict[Expr, Text]) -> Text:
    terms = sorted(coefficients.items(), key=lambda term: (term[1] < 0, -abs(term[1]), -len(index.factors(term[0]))))
    signed = [
        (weight < 0, _parenthesised(done[atom], _PRODUCT) + ("" if abs(weight) == 1 else f" * {abs(weight)}"))
        for atom, weight in terms
    ]
    if offset or not signed:
        signed.insert(0 if offset > 0 and signed and signed[0][0] else len(signed), (offset < 0, str(abs(offset))))
    first = signed[0][1]
    if signed[0][0]:
        first = f"-({first})" if "//" in first or "%" in first else f"-{first}"
    rest = "".join(f" {'-' if negative else '+'} {text}" for negative, text in signed[1:])
    return first + rest, _SUM if rest else _PRODUCT


def _comparison(value: Expr, done: dict[Expr, Text]) -> Text:
    """`value >= 0`, with each term on the side where it is positive."""
    coefficients, offset = index.terms(value)
    small = {atom: -weight for atom, weight in coefficients.items() if weight < 0}
    large = {atom: weight for atom, weight in coefficients.items() if weight > 0}
    if not small:
        return f"{_sum(large, 0, done)[0]} >= {-offset}", _COMPARE
    if large and offset == 0:
        return f"{_sum(small, 0, done)[0]} <= {_sum(large, 0, done)[0]}", _COMPARE
    left, right = (-offset - 1, 0) if large and offset < 0 else (0, offset + 1)
    return f"{_sum(small, left, done)[0]} < {_sum(large, right, done)[0]}", _COMPARE
