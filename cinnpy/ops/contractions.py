"""Sums of products: matmul and einsum."""

from __future__ import annotations

import itertools
import operator
import re
from collections import Counter
from collections.abc import Sequence
from functools import reduce

from cinnpy.ir.expr import Expr
from cinnpy.ir.expr.dtypes import FLOAT32, DType
from cinnpy.language.reductions import reduce_axis, reduce_sum
from cinnpy.language.tensor import Tensor
from cinnpy.language.value import Value, cast
from cinnpy.ops.shapes import Definition, broadcast_indices, promoted

Labelled = tuple[Tensor, str]  # a tensor, with one character for each axis


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b`: products of the matrices in the last two axes.

    Leading axes broadcast, and a vector has no batch axes.
    """
    op = Definition("matmul", a, b)
    left, right = a.buffer.shape, b.buffer.shape
    if not left or not right:
        raise op.error("a tensor with no axes is not a matrix. To scale by it, use *")
    rows, columns = left[-2:-1], right[-1:] if b.ndim > 1 else ()
    depth = op.same(left[-1], right[-2:][0], f"the inner extents of the shapes {left} and {right} differ")
    batch = op.broadcast([left[:-2], right[:-2]])
    r = reduce_axis(Value(depth), "r")

    def element(*point: Value) -> Value:
        outer, inner = point[: len(batch)], point[len(batch) :]
        x = a[*broadcast_indices(left[:-2], batch, outer), *inner[: len(rows)], r]
        y = b[*broadcast_indices(right[:-2], batch, outer), r, *inner[len(rows) :]]
        product = x * y
        return reduce_sum(product, r, dtype=product.dtype)

    return op.stage((*batch, *rows, *columns), element)


def einsum(subscripts: str, *operands: Tensor) -> Tensor:
    """The sum of products that `subscripts` describes, as in "ij,jk->ik". Operands are contracted two at a time."""
    op = Definition("einsum", *operands)
    terms, output = _parsed(op, subscripts, operands)
    extents: dict[str, Expr] = {}
    for tensor, labels in terms:
        own: dict[str, Expr] = {}
        for label, extent in zip(labels, tensor.buffer.shape, strict=True):
            own[label] = op.same(own.get(label, extent), extent, f"the axes {label} of {tensor.name} differ in extent")
        for label, extent in own.items():
            (extents[label],) = op.broadcast([(extents.get(label, extent),), (extent,)])
    dtype = promoted(operands)

    def needed(pair: Sequence[int]) -> str:
        later = output + "".join(labels for k, (_, labels) in enumerate(terms) if k not in pair)
        return "".join(dict.fromkeys(label for k in pair for label in terms[k][1] if label in later))

    def cost(pair: Sequence[int]) -> tuple[int, int]:
        # Count axes rather than elements, so that symbolic sizes get the same contraction order.
        return len({label for k in pair for label in terms[k][1]}), len(needed(pair))

    while len(terms) > 2:
        pair = min(itertools.combinations(range(len(terms)), 2), key=cost)
        work, kept = FLOAT32 if dtype.is_half else dtype, needed(pair)
        partial = _contracted(op, [terms[k] for k in pair], kept, extents, work, "partial")
        terms = [(partial, kept), *[term for k, term in enumerate(terms) if k not in pair]]
    return _contracted(op, terms, output, extents, dtype)


def _contracted(
    op: Definition, terms: list[Labelled], output: str, extents: dict[str, Expr], dtype: DType, part: str = ""
) -> Tensor:
    summed = dict.fromkeys(label for _, labels in terms for label in labels if label not in output)
    over = {label: reduce_axis(Value(extents[label]), label if label.isascii() else "r") for label in summed}

    def element(*point: Value) -> Value:
        at = dict(zip(output, point, strict=True)) | over
        factors = [
            tensor[broadcast_indices(tensor.buffer.shape, tuple(extents[x] for x in labels), [at[x] for x in labels])]
            for tensor, labels in terms
        ]
        product = reduce(operator.mul, [x if dtype.is_half else cast(x, dtype) for x in factors])
        return reduce_sum(product, list(over.values()), dtype=dtype) if over else cast(product, dtype)

    return op.stage([extents[label] for label in output], element, part)


def _parsed(op: Definition, subscripts: str, operands: Sequence[Tensor]) -> tuple[list[Labelled], str]:
    """The labels of each operand and of the result. The axes under `...` get internal, non-ASCII labels."""
    term = r"[a-zA-Z]*(\.\.\.[a-zA-Z]*)?"
    if not isinstance(subscripts, str) or not re.fullmatch(f"{term}(,{term})*(->{term})?", subscripts.replace(" ", "")):
        raise op.error(f'the subscripts must be like "ij,jk->ik", not {subscripts!r}')
    left, arrow, output = subscripts.replace(" ", "").partition("->")
    if len(inputs := left.split(",")) != len(operands):
        raise op.error(f"{subscripts!r} describes {len(inputs)} operands, but {len(operands)} were given")
    terms, batch = [], ""
    for tensor, text in zip(operands, inputs, strict=True):
        unnamed = tensor.ndim - len(text.replace("...", ""))
        if unnamed < 0 or (unnamed and "..." not in text):
            raise op.error(f"{text!r} does not describe the {tensor.ndim} axes of {tensor.name}")
        hidden = "".join(chr(0x100 + k) for k in range(unnamed))[::-1]
        batch = max(batch, hidden, key=len)
        terms.append((tensor, text.replace("...", hidden)))
    uses = Counter(filter(str.isalpha, left))
    if not arrow:
        output = "..." + "".join(sorted(label for label in uses if uses[label] == 1))
    for label in filter(str.isalpha, output):
        if label not in uses or output.count(label) > 1:
            raise op.error(f"{label} must be in an operand, and only once in the result")
    if batch and "..." not in output:
        raise op.error("the result needs `...` too")
    return terms, output.replace("...", batch)
