"""Translates a group of FX nodes into cinnpy tensors, ready to be lowered to a module."""

from __future__ import annotations

import operator
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from types import FunctionType
from typing import Any

import torch
from torch import fx

import cinnpy as cn
from cinnpy import ops
from cinnpy.auto.layouts import ArgumentLayout
from cinnpy.ir.support.caching import cached_property
from cinnpy.language.stages import compute_one
from cinnpy.language.tensor import Tensor
from cinnpy.pytorch.metadata import Result, Symbols, Unsupported, described, memory_order, value_with
from cinnpy.pytorch.table import RESHAPES, TABLE

aten = torch.ops.aten
IN_PLACE = "cinnpy_in_place"  # in the `meta` of a scatter whose result may take the memory of its base


def value_of(node: fx.Node) -> Any:
    """The node's traced value: a fake tensor or a symbolic number."""
    return node.meta.get("val")


def is_number(node: fx.Node) -> bool:
    return isinstance(value_of(node), torch.SymInt | torch.SymFloat | int | float)


def operator_name(node: fx.Node) -> str:
    return str(getattr(node.target, "__name__", node.target)).partition(".")[0].strip("_")


def qualified_name(node: fx.Node) -> str:
    """Unlike a Python function's repr, it is the same in every process."""
    return operator_name(node) if isinstance(node.target, FunctionType) else str(node.target)


class Subgraph:
    """`nodes` in topological order, seen as a function from the outside tensors that they use to `outputs`.

    `layouts` are for the inputs and outputs that are not to have the strides that PyTorch traced.
    """

    def __init__(self, nodes: Sequence[fx.Node], outputs: Sequence[fx.Node]) -> None:
        self.layouts: dict[fx.Node, ArgumentLayout] = {}
        self.nodes, self.outputs, own = nodes, outputs, set(nodes)
        used = [x for node in nodes for x in node.all_input_nodes if x not in own and not is_number(x)]
        self.inputs = list(dict.fromkeys(used))

    @property
    def arguments(self) -> list[fx.Node]:
        return [*self.inputs, *self.outputs]

    @property
    def key(self) -> str:
        """A cache key, equal for subgraphs that compile to the same code."""
        return f"{self._operations}{[self.layouts.get(node) for node in self.arguments]}"

    @cached_property
    def _operations(self) -> str:
        names = {node: f"%{number}" for number, node in enumerate([*self.inputs, *self.nodes])}
        parts = [described(value_of(node)) for node in self.inputs]
        for node in self.nodes:
            arguments = fx.map_arg((node.args, node.kwargs), lambda x: names.get(x) or value_of(x))
            parts.append(f"{qualified_name(node)}{arguments}{described(value_of(node))}{IN_PLACE in node.meta}")
        return repr([parts, [names[node] for node in self.outputs]])

    def unnamed_key(self, symbols: Mapping[str, Any]) -> tuple[str, list[Any]]:
        """The key with the names in `symbols` replaced by serial numbers, and the symbols in that order."""
        met: dict[Any, int] = {}

        def renamed(word: re.Match[str]) -> str:
            return f"#{met.setdefault(symbols[word[0]], len(met))}" if word[0] in symbols else word[0]

        return re.sub(r"\w+", renamed, self.key) if symbols else self.key, list(met)

    def in_eager(self, inputs: Sequence[Any], sizes: Mapping[Any, Any]) -> list[Any]:
        """Runs it in eager PyTorch. `sizes` has the values of its symbolic numbers."""
        values = dict(zip(self.inputs, inputs, strict=True))

        def given(node: fx.Node) -> Any:
            value = value_of(node)
            if not is_number(node):
                return values[node]
            return value_with(value.node.expr, sizes) if isinstance(value, torch.SymInt | torch.SymFloat) else value

        for node in self.nodes:
            args, kwargs = fx.map_arg((node.args, node.kwargs), given)
            assert callable(node.target)
            values[node] = node.target(*args, **kwargs)
        return [values[node] for node in self.outputs]


class Translation:
    """The cinnpy tensors of a subgraph. Each kernel argument has its axes in memory order, as `layouts` says."""

    def __init__(self, subgraph: Subgraph) -> None:
        self.symbols = Symbols()
        self.arguments: list[Tensor] = []
        self.layouts: list[ArgumentLayout] = []
        self._chosen = subgraph.layouts
        self._values: dict[fx.Node, Any] = {}
        for number, node in enumerate(subgraph.inputs):
            self._values[node] = self._input(node, f"in{number}")
        for node in subgraph.nodes:
            self._values[node] = self._lowered(node)
        for node in subgraph.outputs:
            self._output(node)

    def _input(self, node: fx.Node, name: str) -> Tensor:
        fake = value_of(node)
        if not isinstance(fake, torch.Tensor):
            raise Unsupported(f"an argument is a {type(fake).__name__}")
        result, dense = self.symbols.result(fake), memory_order(fake)
        layout = self._chosen.get(node) or ArgumentLayout(tuple(range(fake.ndim)) if dense is None else dense)
        is_strided = dense is None and node not in self._chosen
        tensor = cn.placeholder(layout.shape(result.shape), result.dtype, name, strided=is_strided)
        self.arguments.append(tensor)
        self.layouts.append(layout)
        if layout.width:
            return compute_one(result.shape, lambda *point: tensor[layout.indices(point)], "weights")
        return _permuted(tensor, [layout.order.index(axis) for axis in range(fake.ndim)])

    def _lowered(self, node: fx.Node) -> Any:
        args: Any
        args, kwargs = fx.map_arg(
            (node.args, node.kwargs), lambda x: self._values[x] if x in self._values else self.symbols.size(value_of(x))
        )
        if node.target is operator.getitem:
            if args[1] >= len(args[0]):
                raise Unsupported(f"its result number {args[1]} is used, which cinnpy does not compute")
            return _conformed(args[0][args[1]], self.symbols.result(value_of(node)))
        fake = value_of(node)
        if isinstance(fake, torch.Tensor):
            out = replace(self.symbols.result(fake), is_in_place=IN_PLACE in node.meta)
            if shape := self._unflattened(node):
                args = (*args[:-2], ops.reshape(args[-2], (*shape[:-1], -1)), args[-1])
                whole = replace(out, shape=shape)
                return ops.reshape(_conformed(TABLE[node.target](whole, *args, **kwargs), whole), out.shape)
            return _conformed(TABLE[node.target](out, *args, **kwargs), out)
        used = _used_results(node)
        outs = [
            replace(self.symbols.result(x), is_used=k in used)
            if isinstance(x, torch.Tensor) and not x.is_meta
            else None
            for k, x in enumerate(fake)
        ]
        return TABLE[node.target](outs, *args, **kwargs)

    def _unflattened(self, node: fx.Node) -> tuple[int, ...] | None:
        """The shape that the model gives a packed linear layer's result. In it, a tile of rows maps to its epilogue."""
        if node.target not in (aten.mm.default, aten.addmm.default) or len(node.users) != 1:
            return None
        (user,), fake, is_packed = node.users, value_of(node), any(x.width for x in self._chosen.values())
        is_plain = node.target is aten.mm.default or value_of(node.all_input_nodes[0]).ndim < 2
        shape = tuple(value_of(user).shape) if user.target in RESHAPES and is_packed and is_plain else ()
        is_fixed = shape and all(type(x) is int and x for x in (*shape, *fake.shape))
        return shape if is_fixed and shape[-1] == fake.shape[1] and shape[0] < fake.shape[0] else None

    def _output(self, node: fx.Node) -> None:
        # An output that is not dense is filled through a copy.
        fake = value_of(node)
        layout = self._chosen.get(node) or ArgumentLayout(memory_order(fake) or tuple(range(fake.ndim)))
        tensor = _permuted(self._values[node], layout.order)
        if not tensor.blocks or any(tensor is other for other in self.arguments):
            tensor = _copy(tensor, tensor.shape, tensor.dtype)
        self.arguments.append(tensor)
        self.layouts.append(layout)

    def module(self, name: str, device: str) -> cn.Module:
        return cn.lower(name, [*self.symbols.variables.values(), *self.arguments], device)


def _used_results(node: fx.Node) -> set[Any]:
    return {user.args[1] for user in node.users if user.target is operator.getitem}


def _permuted(tensor: Tensor, order: Sequence[int]) -> Tensor:
    return tensor if list(order) == sorted(order) else ops.transpose(tensor, order)


def _copy(tensor: Tensor, shape: Sequence[Any], dtype: str) -> Tensor:
    return compute_one(shape, lambda *point: cn.cast(tensor[point], dtype), "copy")


def _conformed(tensor: Tensor, out: Result) -> Tensor:
    """The tensor with the dtype that PyTorch expects, and with PyTorch's expression for each symbolic extent."""
    if tensor.ndim != len(out.shape):
        raise Unsupported(f"cinnpy's result has {tensor.ndim} axes, and PyTorch's {len(out.shape)}")
    is_same = tensor.buffer.shape == cn.placeholder(out.shape).buffer.shape and tensor.dtype == out.dtype
    return tensor if is_same else _copy(tensor, out.shape, out.dtype)
