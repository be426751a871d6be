"""Packs the weights of matmuls and convolutions once, in the order in which register tiles read them."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import fx
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.weak import WeakIdKeyDictionary

import cinnpy as cn
from cinnpy.cost.processor import Processor
from cinnpy.language.stages import compute_one
from cinnpy.language.tensor import Tensor
from cinnpy.pytorch.metadata import Result

aten = torch.ops.aten
# Which argument holds the weights, and which of their axes runs over the output's features.
_WEIGHTS = {aten.mm.default: (1, 1), aten.addmm.default: (2, 1), aten.convolution.default: (1, 0)}
_steps: Any = WeakIdKeyDictionary()  # the number of optimizer steps applied to each packed weight's storage


def packed(weight: torch.Tensor, dim: int, width: int) -> torch.Tensor:
    """`weight` as [feature // width, a window's axes..., the summed axis, feature % width]."""
    last = torch.nn.functional.pad(weight.detach().movedim((1 - dim, dim), (-2, -1)), (0, -weight.shape[dim] % width))
    return torch.unflatten(last, -1, (-1, width)).movedim(-2, 0).contiguous()


def unpacked(panels: torch.Tensor, dim: int, features: int) -> torch.Tensor:
    return panels.movedim(0, -2).flatten(-2)[..., :features].movedim((-2, -1), (1 - dim, dim))


def unpacked_view(out: Result, panels: Tensor, dim: int, features: int) -> Tensor:
    width = panels.shape[-1]
    return compute_one(
        out.shape, lambda *at: panels[at[dim] // width, *at[2:], at[1 - dim], at[dim] % width], "weights"
    )


class Packer:
    """Packs a weight when it first sees it, and again after it has changed.

    In-place operators advance a tensor's version counter, but fused optimizers and writes through `.data` do not. So
    optimizer steps are counted too, and a sample of elements is compared. Comparing all would cost more than it saves.
    """

    def __init__(self, dim: int, width: int, shape: Sequence[int]) -> None:
        self.__name__ = "pack_once"
        self._dim, self._width, self._shape = dim, width, tuple(shape)
        self._known: Any = WeakIdKeyDictionary()  # by storage
        _count_optimizer_steps()

    def __call__(self, weight: torch.Tensor) -> torch.Tensor:
        if weight.is_inference():  # an inference tensor has no version counter
            return packed(weight, self._dim, self._width)
        storage = weight.untyped_storage()
        sample = weight.take(_diagonal(self._shape)).view(torch.uint8)  # as bytes, so that a NaN equals itself
        state = weight.data_ptr(), weight._version, _steps.setdefault(storage, 0)
        known: tuple[object, torch.Tensor, torch.Tensor] | None = self._known.get(storage)
        if known is None or known[0] != state or not known[1].equal(sample):
            known = self._known[storage] = state, sample, packed(weight, self._dim, self._width)
        return known[2]


@cache
def _diagonal(shape: tuple[int, ...]) -> torch.Tensor:
    """Flat indices of a sample that hits every index of every axis: for a matrix, each row and each column."""
    steps = np.arange(max(shape) if all(shape) else 0)
    return torch.from_numpy(np.ravel_multi_index([steps % max(extent, 1) for extent in shape], shape))


@cache
def _count_optimizer_steps() -> None:
    def count(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if torch.compiler.is_compiling():  # a compiled step advances the versions
            return
        for weight in (weight for group in optimizer.param_groups for weight in group["params"]):
            if torch._C._has_storage(weight) and (storage := weight.untyped_storage()) in _steps:
                _steps[storage] += 1

    register_optimizer_step_post_hook(count)


def freeze(graph: fx.Graph, constants: Collection[int]) -> None:
    """Inserts weight packing into the graph. `constants` are the positions of the model's parameters and buffers."""
    weights = {node for position, node in enumerate(graph.find_nodes(op="placeholder")) if position in constants}
    for node in list(graph.nodes):
        if node.target not in _WEIGHTS or (node.target is aten.convolution.default and node.args[8] != 1):
            continue
        position, dim = _WEIGHTS[node.target]
        user, weight = node, node.args[position]
        if weight.target is aten.permute.default:
            dim, weight = weight.args[1][dim] % len(weight.args[1]), weight.args[0]
        fake = weight.meta["val"]
        width = 2 * Processor.of(cn.Target("cpu")).lanes(max(fake.element_size(), 4))
        if (
            weight not in weights
            or not fake.is_cpu
            or not all(type(x) is int for x in fake.shape)
            or fake.shape[dim] < width
        ):
            continue
        with graph.inserting_before(user), fake.fake_mode:
            panels = graph.call_function(Packer(dim, width, fake.shape), (weight,))
            panels.meta["val"] = packed(fake, dim, width)
            whole = graph.call_function(unpacked, (panels, dim, fake.shape[dim]))
            whole.meta["val"] = fake
            if user.args[position] is not weight:
                permute = user.args[position]
                whole = graph.call_function(permute.target, (whole, permute.args[1]))
                whole.meta["val"] = permute.meta["val"]
        user.update_arg(position, whole)
