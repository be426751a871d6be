"""The stages of scaled dot-product attention."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from cinnpy.ir.expr import ZERO, Const, Expr, index
from cinnpy.ir.expr.dtypes import BOOL, FLOAT64
from cinnpy.language.cycles import iterate
from cinnpy.language.functions import exp, log, maximum, sqrt
from cinnpy.language.reductions import reduce_axis, reduce_max, reduce_sum
from cinnpy.language.tensor import Tensor
from cinnpy.language.traced_call import expected
from cinnpy.language.value import Value, as_node, cast, where
from cinnpy.ops.elementwise import dropping
from cinnpy.ops.reductions import Rows
from cinnpy.ops.shapes import Definition, broadcast_indices, count, flat_index

KEY_BLOCK = 128
# With so few keys or queries, all the scores take memory that is linear in the other length, and nothing is rescaled.
FEW_KEYS, FEW_QUERIES = 256, 16
_EVEN_BLOCKS, _BLOCK_UNIT = 4, 16  # up to so many blocks are made smaller, by these units, so that few keys are padding

Point = tuple[Value, ...]
# For each query: its greatest score, the sum of its weights relative to that, and the values summed with those weights.
_State = tuple[Tensor, Tensor, Tensor]


class Attention(Definition):
    """One call of `attention`. A point `at` is the batch's indices, a query, and then a key or a feature."""

    def __init__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        is_grouped: bool = False,
        seed: Any = None,
    ) -> None:
        super().__init__("attention", query, key, value)
        self._query, self._key, self._value, self._mask = query, key, value, mask
        self._is_causal, self._is_grouped = bool(is_causal), bool(is_grouped)
        if min(query.ndim, key.ndim, value.ndim) < 2 + self._is_grouped:
            raise self.error(f"query, key and value need at least {2 + self._is_grouped} axes each")
        if not query.dtype == key.dtype == value.dtype:
            types = f"{query.dtype}, {key.dtype} and {value.dtype}"
            raise self.error(f"query, key and value must have one type, not {types}")
        self._work = work = self.floating(query)
        q, k, v = query.buffer.shape, key.buffer.shape, value.buffer.shape
        self._depth = self.same(q[-1], k[-1], f"a query has {q[-1]} features, but a key has {k[-1]}")
        self._keys = self.same(k[-2], v[-2], f"there are {k[-2]} keys, but {v[-2]} values")
        for heads in (k[-3], v[-3]) if is_grouped else ():
            self.require(index.less(0, heads), "there are no heads")
            self.same(q[-3] % heads, ZERO, f"{q[-3]} query heads cannot be shared evenly among {heads}")
        batch = self.broadcast([(*each[:-3], q[-3]) if is_grouped else each[:-2] for each in (q, k, v)])
        self._rows = (*batch, q[-2])
        self._pairs, self._result = (*self._rows, self._keys), (*self._rows, v[-1])
        if mask is not None:
            self.fit(self.tensor(mask).buffer.shape, self._pairs, "attn_mask")
            if mask.buffer.dtype.is_integer:
                raise self.error(f"attn_mask must hold bools or floats, not {mask.dtype}")
        self._scale = cast(1 / sqrt(count([index.maximum(self._depth, 1)], FLOAT64)) if scale is None else scale, work)
        self._drop = dropping(dropout_p, seed)
        # The least maximum that is subtracted: where every score is masked, -inf - (-inf) would be NaN.
        self._lowest = cast(float(np.finfo(work.numpy).min), work)

    def results(self) -> tuple[Tensor, Tensor]:
        """The attention, and for each query the log of its softmax's denominator, or 0 if it sees no key."""
        top, total, mixed = self._at_once() if self._is_small else self._by_blocks()
        inverse = self.stage(self._rows, lambda *row: where(total[row] == 0, 0, 1 / total[row]), "scale")
        return (
            self.stage(self._result, lambda *at: cast(mixed[at] * inverse[at[:-1]], self._query.dtype)),
            self.stage(self._rows, lambda *row: where(total[row] == 0, 0, top[row] + log(total[row])), "log_sum"),
        )

    @property
    def _is_small(self) -> bool:
        limits = [(expected(self._keys), FEW_KEYS), (expected(self._rows[-1]), FEW_QUERIES)]
        return any(length is not None and length <= limit for length, limit in limits)

    def _at_once(self) -> _State:
        keys = Span(self._keys)
        scores = self._scores(keys)
        greatest = Rows(self.name, scores, -1).greatest(scores, self._work)
        top = self.stage(self._rows, lambda *row: maximum(greatest[row], self._lowest), "top")
        return top, *self._sums(keys, scores, top)

    def _by_blocks(self) -> _State:
        """The online softmax: each block of keys may raise the maximum, and then the earlier sums are scaled down."""
        size, blocks = self._blocks(self._keys)

        def step(t: Value, state: _State) -> _State:
            old_top, old_total, old_mixed = state
            keys = Span(self._keys, t, size)
            scores, j = self._scores(keys), reduce_axis(size, "j")
            greatest = self.stage(self._rows, lambda *row: reduce_max(scores[*row, j], j), "max")

            def updated(old: Tensor, new: Callable[[Point], Value], part: str) -> Tensor:
                def element(*at: Value) -> Value:
                    # A condition on indices alone, so that a tile of queries skips the blocks that none of them sees.
                    sees_block = keys.position(0) <= at[len(self._rows) - 1]
                    return where(sees_block, new(at), old[at]) if self._is_causal else new(at)

                return self.stage(old.buffer.shape, element, part)

            top = updated(old_top, lambda row: maximum(old_top[row], greatest[row]), "top")
            total, mixed = self._sums(keys, scores, top)
            decay = self.stage(self._rows, lambda *row: exp(old_top[row] - top[row]), "decay")
            return (
                top,
                updated(old_total, lambda row: old_total[row] * decay[row] + total[row], "new_sum"),
                updated(old_mixed, lambda at: old_mixed[at] * decay[at[:-1]] + mixed[at], "new_mix"),
            )

        start = (
            self.stage(self._rows, lambda *row: self._lowest, "first_top"),
            self.stage(self._rows, lambda *row: cast(0, self._work), "first_sum"),
            self.stage(self._result, lambda *at: cast(0, self._work), "first_mix"),
        )
        last: _State = iterate(step, start, blocks, name="attention_state")
        return last

    @staticmethod
    def _blocks(extent: Expr) -> tuple[int, Value]:
        """The number of keys or queries in a block, and that of blocks."""
        length = max(expected(extent) or 0, 1)
        needed = math.ceil(length / KEY_BLOCK)
        size = math.ceil(length / needed / _BLOCK_UNIT) * _BLOCK_UNIT if 1 < needed <= _EVEN_BLOCKS else KEY_BLOCK
        # At least one, so that a symbolic length gives the same stages as a constant one, and `jit` can share kernels.
        return size, Value(index.maximum(index.ceildiv(extent, size), 1))

    def _head(self, of: Tensor, at: Point) -> tuple[Any, ...]:
        """The leading indices of the key or value tensor `of`."""
        shape, batch = of.buffer.shape, self._rows[:-1]
        if not self._is_grouped:
            return broadcast_indices(shape[:-2], batch, at[:-2])
        return *broadcast_indices(shape[:-3], batch[:-1], at[:-3]), Value(at[-3].node // (batch[-1] // shape[-3]))

    def _query_at(self, *at: Value) -> Any:
        return self._query[*broadcast_indices(self._query.buffer.shape[:-1], self._rows, at[:-1]), at[-1]]

    def _scores(self, keys: Span, queries: Span | None = None) -> Tensor:
        key, mask, queries = self._key, self._mask, queries or Span(self._rows[-1])
        shape, d = (*self._rows[:-1], queries.extent, keys.extent), reduce_axis(Value(self._depth), "d")

        def dot(*at: Value) -> Value:
            own = queries.or_else(at[-2], self._query_at(*at[:-2], queries.position(at[-2]), d), 0)
            other = keys.or_else(at[-1], key[*self._head(key, at), keys.position(at[-1]), d], 0)
            return reduce_sum(own * other, d, dtype=self._work)

        def score(*at: Value) -> Value:
            result, pair = dots[at] * self._scale, (queries.position(at[-2]), keys.position(at[-1]))
            if mask is not None:
                entry = mask[broadcast_indices(mask.buffer.shape, self._pairs, (*at[:-2], *pair))]
                is_bool = mask.buffer.dtype is BOOL
                result = where(entry, result, -math.inf) if is_bool else result + cast(entry, self._work)
            result = where(pair[1] <= pair[0], result, -math.inf) if self._is_causal else result
            return queries.or_else(at[-2], keys.or_else(at[-1], result, -math.inf), -math.inf)

        dots = self.stage(shape, dot, "dots")
        return self.stage(shape, score, "scores")

    def _sums(self, keys: Span, scores: Tensor, top: Tensor) -> tuple[Tensor, Tensor]:
        """The sum of the weights, and that of the weighted values. Dropout applies only to the second."""
        shape, j, value = scores.buffer.shape, reduce_axis(Value(keys.extent), "j"), self._value
        kept = weights = self.stage(shape, lambda *at: exp(scores[at] - top[at[:-1]]), "exp")
        if drop := self._drop:

            def dropped(*at: Value) -> Value:
                return drop(weights[at], flat_index((*at[:-1], keys.position(at[-1])), self._pairs))

            kept = self.stage(shape, dropped, "dropout")

        # As in PyTorch's fused kernels, halves are multiplied by halves, which lets instructions for those do it.
        shares = (
            kept if kept.dtype == value.dtype else self.stage(shape, lambda *at: cast(kept[at], value.dtype), "half")
        )

        def mix(*at: Value) -> Value:
            feature = keys.or_else(j, value[*self._head(value, at), keys.position(j), at[-1]], 0)
            return reduce_sum(shares[*at[:-1], j] * feature, j, dtype=self._work)

        total = self.stage(self._rows, lambda *row: reduce_sum(weights[*row, j], j), "sum")
        return total, self.stage(self._result, mix, "mix")


class Span:
    """All the `length` keys or queries, or one block of `size` of them."""

    def __init__(self, length: Expr, block: Value | None = None, size: int = 0) -> None:
        self.extent = length if block is None else Const(size)
        self._length, self._first = length, ZERO if block is None else block.node * size
        self._may_overhang = block is not None

    def position(self, j: Value | int) -> Value:
        return Value(self._first + as_node(j))

    def or_else(self, j: Value, value: Value, padding: float) -> Value:
        """`value`, or `padding` if `j` is past the end."""
        if not self._may_overhang:
            return value
        return where(self.position(j) < Value(self._length), value, cast(padding, value.dtype))
