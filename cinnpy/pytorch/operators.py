"""`custom_op`: registers a function of tensors with PyTorch's dispatcher."""

from __future__ import annotations

import inspect
import itertools
import re
import secrets
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

import cinnpy as cn
from cinnpy.ir.support.containers import children, leaves, mapped
from cinnpy.jit.arguments import structure
from cinnpy.language.stages import compute_one
from cinnpy.language.value import Value
from cinnpy.ops.shapes import Definition
from cinnpy.pytorch.autograd import Differentiable
from cinnpy.pytorch.kernels import Scheduler
from cinnpy.pytorch.passes import LIBRARY, PLAIN_TENSORS

_SPARE_ARGUMENTS = 16  # for `*args`, which a schema cannot have
_SCHEMA_TYPES = {"int": "Scalar", "float": "Scalar", "bool": "Scalar", "str": "str"}
_TENSOR, _FLOAT = "Tensor", "float"
_SPECIALISED: dict[type, Callable[[Any], Any]] = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}


def custom_op(
    fn: Callable[..., Any], schedule: Scheduler | None = None, backward: Callable[..., Any] | None = None
) -> Any:
    """A function of tensors as a PyTorch operator: tensors in and out, with autograd, under any `torch.compile`.

    Other arguments are treated as by `jit`. `schedule(module)` returns a `Schedule` or None. It sees the backward
    module too, whose name ends in `_backward`. `backward(*cotangents, *args)` replaces the derived backward pass. It is
    a function of tensors, which returns a gradient or None for each tensor among the arguments.
    """
    for role, given in {"fn": fn, "schedule": schedule, "backward": backward}.items():
        if not callable(given) and (given is not None or role == "fn"):
            raise cn.DefinitionError(f"custom_op needs a function for {role}, not {given!r}.")
    label = re.sub(r"\W", "_", getattr(fn, "__name__", "").strip("<>_"), flags=re.ASCII) or "function"
    # PyTorch's schemas reserve some words, such as `lambda`, and a digit cannot come first.
    name = next(x for k in itertools.count() if not hasattr(torch.ops.cinnpy, x := f"op{k}_{label}"))
    operator = _Operator(fn, label, name, schedule, backward)
    # AOTAutograd's disk cache knows an operator only by name. A hit would skip tracing it, even if it had been edited.
    own = f"run_{secrets.token_hex(6)}"
    LIBRARY.define(f"{name}.{own}{operator.schema}", tags=torch.Tag.pt2_compliant_tag)  # type: ignore[no-untyped-call]
    LIBRARY.impl(f"{name}.{own}", operator, "CompositeImplicitAutograd")  # type: ignore[no-untyped-call]
    overload = getattr(getattr(torch.ops.cinnpy, name), own)
    overload.__doc__ = fn.__doc__
    return overload


class _Operator:
    def __init__(
        self,
        fn: Callable[..., Any],
        label: str,
        name: str,
        scheduler: Scheduler | None,
        backward: Callable[..., Any] | None,
    ) -> None:
        self._fn, self._label, self._name, self._scheduler, self._backward = fn, label, name, scheduler, backward
        self._parameters = list(inspect.signature(fn).parameters.values())
        self._variants: dict[Hashable, _Variant] = {}

    @property
    def schema(self) -> str:
        """Only the first tensor is declared as one, which is enough for the dispatcher."""
        parts: list[str] = []
        for each in self._parameters:
            if each.kind is each.VAR_POSITIONAL:
                spare = [f"Any? {each.name}{k}=None" for k in range(_SPARE_ARGUMENTS)]
                parts += spare if parts else [f"Any {each.name}", *spare[1:]]
            elif each.kind is not each.VAR_KEYWORD:
                parts += ["*"] * (each.kind is each.KEYWORD_ONLY and "*" not in parts)
                parts.append(_declared(each))
        first = next((k for k, x in enumerate(parts) if x.startswith("Any ") and "=" not in x), None)
        if first is None:
            raise cn.DefinitionError(f"{self._label} needs a parameter with no default, for a tensor.")
        parts[first] = parts[first].replace("Any", "Tensor", 1)
        return f"({', '.join(parts)}) -> Any"

    def __call__(self, /, *args: Any, **keywords: Any) -> Any:
        # The common case, a call on tensors alone, has their number for its key.
        if not keywords and PLAIN_TENSORS.issuperset(map(type, args)) and (variant := self._variants.get(len(args))):
            return variant(args, ())
        tensors: list[torch.Tensor] = []
        numbers: list[float] = []

        def kind_of(leaf: Any) -> Any:
            if isinstance(leaf, torch.Tensor):
                tensors.append(leaf)
                return _TENSOR
            if isinstance(leaf := _specialised(leaf), float):
                numbers.append(leaf)
                return _FLOAT
            return type(leaf), leaf

        key: Hashable = tuple([kind_of(x) if children(x) is None else structure(x, kind_of) for x in args])
        key = (key, structure(keywords, kind_of)) if keywords else len(args) if key == (_TENSOR,) * len(args) else key
        if (variant := self._variants.get(key)) is None:
            variant = self._variants[key] = self._variant(args, keywords, f"{self._name}({key})")
        return variant(tensors, numbers)

    def _variant(self, args: Sequence[Any], keywords: dict[str, Any], key: str) -> _Variant:
        named = [x for x in self._parameters if x.kind <= x.POSITIONAL_OR_KEYWORD]
        names = [*[x.name for x in named], *[f"arg{k}" for k in range(len(named), len(args))]]
        labels: list[str] = []

        def slot(name: str, leaf: Any) -> Any:
            labels.extend([name] * isinstance(leaf, torch.Tensor))
            is_slot = isinstance(leaf, torch.Tensor | float | torch.SymFloat)
            return _Slot(isinstance(leaf, torch.Tensor)) if is_slot else _specialised(leaf)

        own = [mapped(slot, x, name) for x, name in zip(args, names, strict=False)]
        for k, each in enumerate(named[: len(own)]):
            if own[k] is None and _declared(each).endswith("=None"):
                own[k] = each.default
        slots = own, {name: mapped(slot, x, name) for name, x in keywords.items()}
        return _Variant(self._fn, self._label, key, labels, slots, self._scheduler, self._backward)


def _declared(parameter: inspect.Parameter) -> str:
    """A parameter in a schema. A default that a schema cannot state is None there, and stands for the real one."""
    default, name = parameter.default, parameter.name
    if default is parameter.empty:
        annotation = getattr(parameter.annotation, "__name__", str(parameter.annotation))
        return f"{_SCHEMA_TYPES.get(annotation, 'Any')} {name}"
    kind = _SCHEMA_TYPES.get(type(default).__name__)
    if kind is None or not re.fullmatch(r"-?[\d.]+(e-?\d+)?|True|False|'\w*'", repr(default), re.ASCII):
        return f"Any? {name}=None"
    return f"{kind}? {name}={default!r}"


def _specialised(leaf: Any) -> Any:
    """A symbolic number as a plain one, on which PyTorch then guards."""
    return _SPECIALISED[type(leaf)](leaf) if type(leaf) in _SPECIALISED else leaf


class _Slot:
    """The place of a tensor or a float among the arguments."""

    def __init__(self, is_tensor: bool) -> None:
        self.is_tensor = is_tensor


class _Variant:
    """The operator for one arrangement of its arguments, and one value of each that is no tensor and no float."""

    def __init__(
        self,
        fn: Callable[..., Any],
        name: str,
        key: str,
        labels: Sequence[str],
        slots: tuple[list[Any], dict[str, Any]],
        scheduler: Scheduler | None,
        backward: Callable[..., Any] | None,
    ) -> None:
        self._fn, self._name, self._slots, self._own = fn, name, slots, backward
        self._form: Any = None  # what the function returns, with each tensor replaced by its position
        self._function = Differentiable(name, key, labels, self._forward, scheduler, backward and self._backward)

    def __call__(self, tensors: Sequence[torch.Tensor], numbers: Sequence[float]) -> Any:
        results = self._function(tensors, numbers)
        return results[0] if self._form == 0 else mapped(lambda _, position: results[position], self._form)

    def _arguments(self, tensors: Sequence[cn.Tensor], numbers: Sequence[Any]) -> Any:
        sources = {True: iter(tensors), False: iter(numbers)}
        return mapped(lambda _, x: next(sources[x.is_tensor]) if isinstance(x, _Slot) else x, self._slots)

    def _forward(self, tensors: Sequence[cn.Tensor], numbers: Sequence[Any]) -> list[cn.Tensor]:
        args, keywords = self._arguments(tensors, numbers)
        returned, positions = self._fn(*args, **keywords), itertools.count()
        self._form = mapped(lambda _name, _leaf: next(positions), returned)
        outputs = [compute_one((), lambda x=x: x, "result") if isinstance(x, Value) else x for x in leaves(returned)]
        if not outputs or not all(isinstance(x, cn.Tensor) for x in outputs):
            raise cn.DefinitionError(
                f"{self._name} must return tensors, alone or in tuples and lists, not {returned!r}."
            )
        return outputs

    def _backward(
        self, cotangents: Sequence[cn.Tensor], tensors: Sequence[cn.Tensor], numbers: Sequence[Any]
    ) -> list[cn.Tensor]:
        assert self._own is not None
        args, keywords = self._arguments(tensors, numbers)
        found = leaves(self._own(*cotangents, *args, **keywords))
        if len(found) < len(tensors) or any(x is not None for x in found[len(tensors) :]):
            raise cn.DefinitionError(
                f"The backward of {self._name} must return a gradient or None for each of its {len(tensors)} tensors, "
                f"not {len(found)} results."
            )
        gradients = []
        for tensor, gradient in zip(tensors, found, strict=False):
            if gradient is None:
                gradient = compute_one(tensor.shape, lambda *_: 0, f"{tensor.name}_grad")
            op = Definition(f"The backward of {self._name}")
            op.match(gradient, tensor.buffer.shape, f"the gradient of {tensor.name}")
            gradients.append(gradient.astype(tensor.dtype))
        return gradients
