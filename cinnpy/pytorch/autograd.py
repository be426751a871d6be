"""Connects a function of tensors to PyTorch's autograd."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch

import cinnpy as cn
from cinnpy.autodiff.residuals import read_instead, residuals
from cinnpy.autodiff.stages import tensor_of
from cinnpy.pytorch.kernels import Scheduler
from cinnpy.pytorch.passes import Pass

Needs = tuple[bool, ...]  # for each tensor, whether its gradient is wanted
Forward = Callable[[Sequence[cn.Tensor], Sequence[Any]], list[cn.Tensor]]  # takes the tensors and the floats
# Takes the cotangents, the tensors and the floats, and gives a gradient for each tensor.
Backward = Callable[[Sequence[cn.Tensor], Sequence[cn.Tensor], Sequence[Any]], list[cn.Tensor]]


class Differentiable:
    """A function of `labels` tensors and some floats. Its backward pass is one too, so any order can be derived."""

    def __init__(
        self,
        name: str,
        key: str,
        labels: Sequence[str],
        forward: Forward,
        scheduler: Scheduler | None,
        backward: Backward | None = None,
    ) -> None:
        self._name, self._key, self._labels = name, key, labels
        self._forward, self._scheduler, self._backward = forward, scheduler, backward
        self._count = len(labels)
        self.plain = self._pass("", lambda *args: forward(args[: self._count], args[self._count :]), labels)
        self.saving, self.restoring, self.adjoint = cache(self._saving), cache(self._restoring), cache(self._adjoint)
        self.outputs = 0  # how many results are not residuals, once `saving` has been traced

    def __call__(self, tensors: Sequence[torch.Tensor], numbers: Sequence[float]) -> Sequence[torch.Tensor]:
        if torch.is_grad_enabled() and torch._C._any_requires_grad(*tensors):
            results: Sequence[torch.Tensor] = _Function.apply(self, numbers, *tensors)  # type: ignore[no-untyped-call]
            return results
        return self.plain.run(tensors, numbers)

    def _pass(self, kind: str, define: Callable[..., list[Any]], labels: Sequence[str], needs: Needs = ()) -> Pass:
        return Pass(define, self._name + kind, labels, f"{self._key}{kind}{needs or ''}", self._scheduler)

    def _derived(
        self, outputs: Sequence[cn.Tensor], cotangents: Sequence[cn.Tensor], inputs: Sequence[cn.Tensor], needs: Needs
    ) -> list[cn.Tensor]:
        smooth = [x for x in outputs if x.buffer.dtype.is_float]
        return cn.gradients(smooth, [*itertools.compress(inputs, needs)], cotangents)

    def _saving(self, needs: Needs) -> Pass:
        """Gives the outputs, and then the residuals that are not among them."""

        def define(*args: Any) -> list[cn.Tensor]:
            inputs = args[: self._count]
            outputs = self._forward(inputs, args[self._count :])
            self.outputs = len(outputs)
            cotangents = [cn.placeholder(x.shape, x.dtype) for x in outputs if x.buffer.dtype.is_float]
            kept = residuals(outputs, self._derived(outputs, cotangents, inputs, needs))
            return [*outputs, *[tensor_of(x) for x in kept if x not in {each.buffer for each in outputs}]]

        return self._pass("", define, self._labels, needs)

    def _restoring(self, needs: Needs, saved: int, given: int) -> Pass:
        """Takes the tensors, then what `saving` gave, then `given` cotangents."""

        def define(*args: Any) -> list[cn.Tensor]:
            inputs, results, cotangents, numbers = _split(args, self._count, saved, given)
            outputs = self._forward(inputs, numbers)
            found, own = self._derived(outputs, cotangents, inputs, needs), [x.buffer for x in outputs]
            kept = [*own, *[x for x in residuals(outputs, found) if x not in own]]
            read_instead(found, {x: copy for x, copy in zip(kept, results, strict=True) if x.tensor.blocks})
            return found

        labels = [*self._labels, *_numbered("saved", saved), *_numbered("cotangent", given)]
        return self._pass("_backward", define, labels, needs)

    def _adjoint(self, needs: Needs, given: int) -> Differentiable:
        """Takes the tensors and then `given` cotangents, and computes again what it needs of the forward pass."""

        def define(tensors: Sequence[cn.Tensor], numbers: Sequence[Any]) -> list[cn.Tensor]:
            inputs, cotangents = tensors[: self._count], tensors[self._count :]
            if self._backward is not None:
                return [*itertools.compress(self._backward(cotangents, inputs, numbers), needs)]
            return self._derived(self._forward(inputs, numbers), cotangents, inputs, needs)

        labels = [*self._labels, *_numbered("cotangent", given)]
        return Differentiable(f"{self._name}_backward", f"{self._key}'{needs}", labels, define, self._scheduler)

    def can_save(self, tensors: Sequence[torch.Tensor]) -> bool:
        """Which stages there are may depend on the sizes, so with symbolic ones PyTorch could not be told of them."""
        return self._backward is None and not any(x._has_symbolic_sizes_strides for x in tensors)


def _numbered(name: str, count: int) -> list[str]:
    return [f"{name}{k}" for k in range(count)] if count > 1 else [name] * count


def _split(values: Sequence[Any], *counts: int) -> list[Sequence[Any]]:
    return [values[a:b] for a, b in itertools.pairwise([0, *itertools.accumulate(counts), None])]


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, function: Differentiable, numbers: Sequence[float], *tensors: torch.Tensor) -> Any:
        ctx.function, ctx.numbers = function, numbers
        if function.can_save(tensors):
            saved = function.saving(ctx.needs_input_grad[2:]).run(tensors, numbers)
            outputs = saved[: function.outputs]
        else:
            saved, outputs = [], function.plain.run(tensors, numbers)
        ctx.save_for_backward(*tensors, *saved)
        ctx.is_smooth = [x.is_floating_point() for x in outputs]
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *given: torch.Tensor) -> Any:
        function, needs, saved = ctx.function, ctx.needs_input_grad[2:], ctx.saved_tensors
        cotangents, count = [*itertools.compress(given, ctx.is_smooth)], len(needs)
        # A gradient that is differentiated again has to depend on the inputs, and not on saved results.
        if len(saved) > count and not torch.is_grad_enabled():
            found = function.restoring(needs, len(saved) - count, len(cotangents)).run(
                [*saved, *cotangents], ctx.numbers
            )
        else:
            found = function.adjoint(needs, len(cotangents))([*saved[:count], *cotangents], ctx.numbers)
        gradients = iter(found)
        return None, None, *[next(gradients) if is_needed else None for is_needed in needs]
