"""Joins the stages of a cycle's adjoint under shared loops, which run against the forward ones."""

from __future__ import annotations

from dataclasses import replace
from itertools import pairwise

from cinnpy.autodiff.forward import Placed, SharedLoop, shared_depth
from cinnpy.language.lowering import carried_storage
from cinnpy.language.tensor import Tensor


class ReversedCycle:
    def __init__(self) -> None:
        self._members: list[tuple[Tensor, tuple[SharedLoop, ...]]] = []

    def add(self, tensor: Tensor, place: Placed, depth: int) -> None:
        """Puts a stage inside the first `depth` loops of a forward block, and before the rest of them begin."""
        if depth:
            inner = place.loops[depth : place.depth]
            position = next((k for k, (_, loops) in enumerate(self._members) if inner and inner[0] in loops), None)
            self._members.insert(len(self._members) if position is None else position, (tensor, place.loops[:depth]))

    def close(self) -> None:
        blocks, around = [], []
        for tensor, loops in self._members:
            backwards = [loop.carries and not loop.runs_backwards for loop in loops]
            for block in tensor.blocks:
                turned = [replace(axis, reverse=flag) for axis, flag in zip(block.axes, backwards, strict=False)]
                blocks.append(replace(block, axes=(*turned, *block.axes[len(loops) :])))
                around.append(loops)
        if not carried_storage(blocks):  # with a single step, nothing is passed on
            return
        nesting = (0, *[shared_depth(*pair) for pair in pairwise(around)])
        tensors = [tensor for tensor, _ in self._members]
        owner = min(tensors, key=lambda tensor: tensor.serial)
        requirements = tuple(dict.fromkeys(x for tensor in tensors for x in tensor.requirements))
        for tensor in tensors:
            tensor.blocks, tensor.nesting, tensor.owner, tensor.requirements = (
                tuple(blocks),
                nesting,
                owner,
                requirements,
            )
