"""Rewrites layers with frozen weights into cheaper ones, whose new weights are constants too."""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import fx

from cinnpy.pytorch import quantized, winograd
from cinnpy.pytorch.decompositions import why_not_compiled
from cinnpy.pytorch.freezing import Constants
from cinnpy.pytorch.metadata import hint
from cinnpy.pytorch.partition import OPTIONAL_COPY
from cinnpy.pytorch.report import Fallback
from cinnpy.pytorch.table import RESHAPES
from cinnpy.pytorch.translation import value_of

aten = torch.ops.aten
_SCALES = (aten._native_batch_norm_legit_no_training.default, aten.mul.Tensor)
_QUANTIZED_SAMPLE = 16  # an element of every row would take a quarter as long as the matmul
_EXACT_ENOUGH = (torch.float32, torch.float64)  # a half would be rounded where eager does not round it


@dataclass
class _Layer:
    """A matmul or a convolution of `x` with a constant, plus a constant vector. `axis` is the weight's features."""

    node: fx.Node
    weight: fx.Node
    bias: fx.Node | None
    axis: int

    @property
    def x(self) -> fx.Node:
        return cast(fx.Node, self.node.args[self.node.target is aten.addmm.default])

    @property
    def is_linear(self) -> bool:
        return self.node.target is not aten.convolution.default

    @property
    def features(self) -> int:
        return int(value_of(self.weight).shape[self.axis])

    @property
    def is_packed(self) -> bool:
        """A weight that meets one row is read where it is. Another copy would save nothing."""
        return not self.is_linear or hint(value_of(self.x).shape[0]) > 1

    def update(self, weight: fx.Node, bias: fx.Node | None) -> None:
        self.weight, self.bias, node, x = weight, bias, self.node, self.x
        if not self.is_linear:
            node.args = (x, weight, bias, *node.args[3:])
        else:
            node.target = aten.mm.default if bias is None else aten.addmm.default
            node.args = (x, weight) if bias is None else (bias, x, weight)


class Rewriter:
    def __init__(self, graph: fx.Graph, constants: Constants) -> None:
        self._graph, self._constants = graph, constants
        self.fallbacks: list[Fallback] = []
        with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
            self._start = graph.call_function(operator.pos, (0,))  # new constants go before this. It is dead code

    def rewrite(self, bits: int | None, uses_winograd: bool) -> None:
        layers = [layer for node in self._graph.nodes if (layer := self._as_layer(node))]
        copied = [layer for layer in layers if layer.is_packed or bits]
        for layer in copied:
            while value_of(layer.weight).dtype in _EXACT_ENOUGH and self._fold_next(layer):
                pass
        siblings = defaultdict[object, list[_Layer]](list)
        for layer in copied:
            siblings[_source(layer.x) if layer.is_linear else layer.node].append(layer)
        for layer in map(self._merged, siblings.values()):
            if layer.is_linear and bits:
                self._quantize(layer, bits)
            elif not layer.is_linear and uses_winograd:
                self._transform(layer)

    def _as_layer(self, node: fx.Node) -> _Layer | None:
        args: Any = node.args
        if node in self._constants or node.kwargs:
            return None
        if node.target is aten.mm.default:
            layer = _Layer(node, args[1], None, 1)
        elif node.target is aten.addmm.default:
            layer = _Layer(node, args[2], args[0], 1)
        elif node.target is aten.convolution.default and not args[6]:
            layer = _Layer(node, args[1], args[2], 0)
        else:
            return None
        if layer.weight not in self._constants or not value_of(layer.weight).is_floating_point():
            return None
        if layer.bias and (layer.bias not in self._constants or value_of(layer.bias).shape != (layer.features,)):
            return None
        return layer if _is_accepted(node) and value_of(layer.weight).numel() else None

    def _emit(self, before: fx.Node, function: Callable[..., Any], args: Sequence[Any], fake: Any) -> fx.Node:
        with self._graph.inserting_before(before):
            node = self._graph.call_function(function, tuple(args))
        node.meta["val"] = fake
        self._constants.add(node)
        return node

    def _constant(self, function: Callable[..., Any], args: Sequence[Any], fake: Any) -> fx.Node:
        pending: list[fx.Node] = []
        fx.map_arg(tuple(args), pending.append)
        late = set()
        while pending:
            if (node := pending.pop()) > self._start and node not in late:
                late.add(node)
                pending += node.all_input_nodes
        for node in sorted(late):
            self._start.prepend(node)
        return self._emit(self._start, function, args, fake)

    def _fold_next(self, layer: _Layer) -> bool:
        """Folds the batch norm or the scale that follows the layer, if there is one, into its weights."""
        result, user = layer.node, _only_user(layer.node)
        while layer.is_linear and user and user.target in RESHAPES and value_of(user).shape[-1:] == (layer.features,):
            result, user = user, _only_user(user)
        if user is None or user.target not in _SCALES or not _is_accepted(user):
            return False
        weight, others = value_of(layer.weight), [x for x in user.args if x is not result]
        tensors = [x for x in others if isinstance(x, fx.Node)]
        if len(others) != len(user.args) - 1 or not all(x in self._constants for x in tensors):
            return False
        if any(value_of(x).shape != (layer.features,) or value_of(x).dtype != weight.dtype for x in tensors):
            return False
        vector, shift = _like(weight, [layer.features]), None
        if user.target is aten._native_batch_norm_legit_no_training.default and not layer.is_linear:
            folded, (gain, offset, mean, variance, _, eps) = _only_user(user), others
            if user.args[0] is not result or folded is None or folded.args[1] != 0:
                return False
            scale: Any = self._constant(_normalizing_scale, (gain, variance, eps), vector)
            shift = self._constant(_normalizing_shift, (scale, offset, mean), vector)
        elif user.target is aten.mul.Tensor and (layer.is_linear or not tensors):
            folded, (scale,) = user, others
            if not tensors and not (type(scale) in (int, float) and abs(scale) < 1e9):
                return False
        else:
            return False
        bias = self._constant(_scaled_bias, (layer.bias, scale, shift), vector) if layer.bias else shift
        layer.update(self._constant(_scaled_weight, (layer.weight, scale, layer.axis), weight), bias)
        folded.replace_all_uses_with(result)
        for node in dict.fromkeys([folded, user]):
            self._graph.erase_node(node)
        return True

    def _merged(self, layers: list[_Layer]) -> _Layer:
        """One matmul for all the projections of an input, whose results are slices of its own."""
        first, total = layers[0], sum(layer.features for layer in layers)
        if len(layers) == 1:
            return first
        fake, result = value_of(first.weight), value_of(first.node)
        weights, biases = [x.weight for x in layers], [x.bias for x in layers]
        weight = self._constant(_joined_weights, [weights], _like(fake, [total, fake.shape[0]]).t())
        node = self._emit(first.node, aten.mm.default, (first.x, weight), _like(result, [result.shape[0], total]))
        merged, start = _Layer(node, weight, None, 1), 0
        if any(biases):
            sizes = [x.features for x in layers]
            merged.update(weight, self._constant(_joined_biases, [biases, sizes], _like(fake, [total])))
        for layer in layers:
            # The copy stands for the result that eager has. It is left out where kernels can read the slice itself.
            bounds = (1, start, start := start + layer.features)
            part = self._emit(layer.node, aten.slice.Tensor, (node, *bounds), value_of(node)[:, bounds[1] : start])
            layer.node.target, layer.node.args = aten.clone.default, (part,)
            layer.node.kwargs, layer.node.meta[OPTIONAL_COPY] = {"memory_format": torch.contiguous_format}, True
        return merged

    def _quantize(self, layer: _Layer, bits: int) -> None:
        fake, features = value_of(layer.weight), layer.features
        depth, size = fake.shape[0], quantized.GROUP_SIZE
        if bits == 4 and depth % size:
            self.fallbacks.append(Fallback("quantize", f"{depth} input features do not make groups of {size}"))
            return
        shapes = (
            [[features, depth], [features]] if bits == 8 else [[features, depth // 2], *[[features, depth // size]] * 2]
        )
        dtypes = [torch.int8, torch.float32] if bits == 8 else [torch.uint8, torch.float32, torch.uint8]
        fakes = tuple(_like(fake, shape, dtype) for shape, dtype in zip(shapes, dtypes, strict=True))
        self._constants.sampled = _QUANTIZED_SAMPLE
        rows = self._constant(aten.permute.default, (layer.weight, [1, 0]), fake.t())
        whole = self._constant(quantized.quantized_weights, (rows, bits), fakes)
        parts = [self._constant(operator.getitem, (whole, k), each) for k, each in enumerate(fakes)]
        layer.node.target, layer.node.args = quantized.quantized_linear, (layer.x, layer.bias, *parts, None)[:5]

    def _transform(self, layer: _Layer) -> None:
        fake, settings = value_of(layer.weight), layer.node.args[3:]
        if tile := winograd.tile_for(value_of(layer.node), fake, *settings):
            taps = _like(fake, [tile + 2, tile + 2, fake.shape[1], fake.shape[0]])
            weight = self._constant(winograd.transformed_weights, (layer.weight, tile), taps)
            layer.node.target, layer.node.args = (
                winograd.winograd_convolution,
                (layer.x, weight, layer.bias, settings[1]),
            )


def _like(fake: torch.Tensor, shape: Sequence[Any], dtype: torch.dtype | None = None) -> torch.Tensor:
    return fake.new_empty(shape, dtype=dtype)


def _only_user(node: fx.Node) -> fx.Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def _source(x: fx.Node) -> object:
    """Equal for two reshapes of one tensor to a matrix with as many columns."""
    return (x.args[0], value_of(x).shape[1]) if x.target in RESHAPES else x


def _is_accepted(node: fx.Node) -> bool:
    """An operator that eager would refuse must stay as it is, to raise that error."""
    return not why_not_compiled(node.target, *fx.map_arg((node.args, node.kwargs), value_of))


def _normalizing_scale(gain: torch.Tensor | None, variance: torch.Tensor, eps: float) -> torch.Tensor:
    return (variance + eps).rsqrt() * (1 if gain is None else gain)


def _normalizing_shift(scale: torch.Tensor, offset: torch.Tensor | None, mean: torch.Tensor) -> torch.Tensor:
    return (0 if offset is None else offset) - mean * scale


def _scaled_weight(weight: torch.Tensor, scale: torch.Tensor | float, axis: int) -> torch.Tensor:
    return (weight.movedim(axis, -1) * scale).movedim(-1, axis)


def _scaled_bias(bias: torch.Tensor, scale: torch.Tensor | float, shift: torch.Tensor | None) -> torch.Tensor:
    return bias * scale + (0 if shift is None else shift)


def _joined_weights(weights: Sequence[torch.Tensor]) -> torch.Tensor:
    return torch.cat([x.t() for x in weights]).t()


def _joined_biases(biases: Sequence[torch.Tensor | None], sizes: Sequence[int]) -> torch.Tensor:
    given = next(x for x in biases if x is not None)
    return torch.cat([given.new_zeros(size) if x is None else x for x, size in zip(biases, sizes, strict=True)])
