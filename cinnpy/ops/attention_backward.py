"""Attention's backward pass. It computes the scores again, a block of keys at a time, and so never stores them."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from cinnpy.ir.expr import index
from cinnpy.ir.expr.walk import loads
from cinnpy.language.cycles import iterate
from cinnpy.language.functions import exp
from cinnpy.language.reductions import reduce_axis, reduce_sum
from cinnpy.language.tensor import Pullback, Tensor
from cinnpy.language.value import Value, cast, where
from cinnpy.ops.attention_forward import Attention, Keys, Point
from cinnpy.ops.shapes import broadcast_indices, flat_index

_Gradients = tuple[Tensor, Tensor, Tensor]  # of the queries, the keys and the values, for each head of the queries


class AttentionBackward(Attention):
    def pullback(self, result: Tensor, log_sum: Tensor) -> Pullback:
        """A mask or a scale that is learned needs the gradient of each score, so it is left to the general rules."""
        fixed = [x.buffer for x in (*loads([self._scale.node]), self._mask) if x is not None]

        def define(gradient: Tensor) -> list[tuple[Tensor, Callable[..., Value]]]:
            places = [self._query_at, *[partial(self._shared_at, x) for x in (self._key, self._value)]]
            return list(zip(self.gradients(gradient, result, log_sum), places, strict=True))

        return Pullback(tuple(fixed), define)

    def _query_at(self, *at: Value) -> Any:
        return self._query[*broadcast_indices(self._query.buffer.shape[:-1], self._rows, at[:-1]), at[-1]]

    def _shared_at(self, of: Tensor, *at: Value) -> Any:
        return of[*self._head(of, at), *at[-2:]]

    def gradients(self, gradient: Tensor, result: Tensor, log_sum: Tensor) -> _Gradients:
        e = reduce_axis(Value(self._result[-1]), "e")
        # For each query, the mean of its weights' gradients under those weights.
        mean = self.stage(
            self._rows, lambda *row: reduce_sum(gradient[*row, e] * result[*row, e], e, dtype=self._work), "grad_mean"
        )
        if self._is_small:
            return self._of_block(Keys(self._keys), gradient, mean, log_sum)
        size, blocks = self._blocks()

        def step(t: Value, state: _Gradients) -> _Gradients:
            queries, keys, values = self._of_block(Keys(self._keys, t, size), gradient, mean, log_sum)

            def added(*at: Value) -> Any:
                new = state[0][at] + queries[at]
                return where(t * size <= at[-2], new, state[0][at]) if self._is_causal else new

            return self.stage(queries.buffer.shape, added, "query_grad_sum"), keys, values

        batch, widths = self._rows[:-1], (self._depth, self._result[-1])
        shapes = [(*self._rows, self._depth), *[(*batch, index.of(size), width) for width in widths]]
        start = tuple(self.stage(shape, lambda *at: cast(0, self._work), "first_grad") for shape in shapes)
        sums, *parts = iterate(step, start, blocks, history=True, name="attention_grads")
        keys, values = (
            self.stage((*batch, self._keys, x.buffer.shape[-1]), partial(_from_blocks, x, size), f"{name}_grad")
            for x, name in zip(parts, ("key", "value"), strict=True)
        )
        return self.stage(shapes[0], lambda *at: sums[blocks - 1, *at], "query_grad"), keys, values

    def _of_block(self, keys: Keys, gradient: Tensor, mean: Tensor, log_sum: Tensor) -> _Gradients:
        scores, work, dtype = self._scores(keys), self._work, self._value.dtype
        shape, rows = scores.buffer.shape, self._rows[-1]
        j, e = reduce_axis(Value(keys.extent), "j"), reduce_axis(Value(self._result[-1]), "e")
        first = index.minimum(keys.position(0).node, rows) if self._is_causal else index.of(0)
        i = reduce_axis(Value(rows - first), "i")  # earlier queries see none of these keys
        query = Value(first + i.node)

        def element(of: Tensor, at: Point, key: Value, feature: Value) -> Value:
            return keys.or_else(key, of[*self._head(of, at), keys.position(key), feature], 0)

        def dropped(value: Value, at: Point) -> Value:
            position = flat_index((*at[:-1], keys.position(at[-1])), self._pairs)
            return self._drop(value, position) if self._drop else value

        weights = self.stage(shape, lambda *at: exp(scores[at] - log_sum[at[:-1]]), "weights")
        kept = weights
        if self._drop or kept.dtype != dtype:
            kept = self.stage(shape, lambda *at: cast(dropped(weights[at], at), dtype), "kept")
        spread = self.stage(
            shape,
            lambda *at: reduce_sum(gradient[*at[:-1], e] * element(self._value, at, at[-1], e), e, dtype=work),
            "weights_grad",
        )
        slopes = self.stage(
            shape,
            lambda *at: cast(weights[at] * (dropped(spread[at], at) - mean[at[:-1]]) * self._scale, dtype),
            "scores_grad",
        )

        def of_query(*at: Value) -> Value:
            return reduce_sum(slopes[*at[:-1], j] * element(self._key, at, j, at[-1]), j, dtype=work)

        def of_key(*at: Value) -> Value:
            return reduce_sum(slopes[*at[:-2], query, at[-2]] * self._query_at(*at[:-2], query, at[-1]), i, dtype=work)

        def of_value(*at: Value) -> Value:
            return reduce_sum(kept[*at[:-2], query, at[-2]] * gradient[*at[:-2], query, at[-1]], i, dtype=work)

        return (
            self.stage((*self._rows, self._depth), of_query, "query_grad"),
            self.stage((*self._rows[:-1], keys.extent, self._depth), of_key, "key_grad"),
            self.stage((*self._rows[:-1], keys.extent, self._result[-1]), of_value, "value_grad"),
        )


def _from_blocks(history: Tensor, size: int, *at: Value) -> Any:
    return history[at[-2] // size, *at[:-2], at[-2] % size, at[-1]]
