"""Lowers a group of tensors to a module, with one unscheduled loop nest for each block or cycle of blocks."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from cinnpy.ir import expr
from cinnpy.ir.analysis.aliasing import homes
from cinnpy.ir.errors import DefinitionError
from cinnpy.ir.expr import Buffer, Expr, index
from cinnpy.ir.expr.dtypes import INT64
from cinnpy.ir.expr.walk import free_vars, ordered, substitute
from cinnpy.ir.nodes.block import Block
from cinnpy.ir.nodes.module import Module, Storage
from cinnpy.ir.nodes.signature import Argument, Signature, SizeRule
from cinnpy.ir.nodes.stmt import Body, For, Stmt
from cinnpy.ir.support.dump import dump, start_clock
from cinnpy.ir.target import Target
from cinnpy.language.group import TensorGroup, constraints_of, with_outputs
from cinnpy.language.tensor import Tensor, sizes_in
from cinnpy.language.value import Var, checked_name, scalar_vars


def lower(
    name: str, args: Sequence[Tensor | Var], target: str | Target = "cpu", group: TensorGroup | None = None
) -> Module:
    """The module that computes the outputs among `args`.

    `args` lists placeholders, scalar `Var`s and outputs in calling order. `target` is "cpu", "x86", "cuda" or a
    `Target`. `group` supplies control dependences and shared buffers.
    """
    start_clock()
    target = _as_target(target)
    listed = _checked_args(checked_name(name), args)
    outputs = [each for each in listed if isinstance(each, Tensor) and each.blocks]
    if not outputs:
        raise DefinitionError(f"{name} has no output. List the tensors to compute among its arguments.")
    if group is not None and not isinstance(group, TensorGroup):
        raise DefinitionError(f"group must be a TensorGroup, not {type(group).__name__}.")
    group = TensorGroup(outputs) if group is None else with_outputs(group, outputs)
    tensors = group.topo_order()
    orderings, overwrites = constraints_of(group)
    shares = tuple((old.buffer, new.buffer) for old, new in overwrites)
    owners = [tensor for tensor in tensors if tensor.owner is tensor]
    blocks = uniquely_named([block for tensor in owners for block in tensor.blocks])
    if target.is_gpu and (extern := next((block for block in blocks if block.call), None)):
        raise DefinitionError(f"{extern.name} calls a C function, which only the CPU target can do.")
    module = Module(
        _signature(name, listed, tensors, blocks, homes(shares)),
        target,
        loop_nests(blocks, [depth for tensor in owners for depth in nesting_of(tensor)]),
        storage=carried_storage(blocks),
        orderings=tuple((first.buffer, second.buffer) for first, second in orderings if first.blocks),
        shares=shares,
    )
    dump(name, "lower", lambda: repr(module))
    return module


def _as_target(target: object) -> Target:
    if isinstance(target, Target):
        return target
    if not isinstance(target, str) or target not in ("cpu", "x86", "cuda"):
        raise DefinitionError(f'{target!r} is not a target. Use "cpu", "x86", "cuda" or a cn.Target.')
    return Target(target)


def _checked_args(name: str, args: object) -> list[Tensor | Var]:
    if not isinstance(args, Sequence) or isinstance(args, str):
        raise DefinitionError(f"The arguments of {name} must be a list of tensors and Vars, not {args!r}.")
    for each in args:
        if not isinstance(each, Tensor | Var):
            raise DefinitionError(f"An argument of {name} must be a tensor or a Var, not {each!r}.")
    for repeated, count in Counter(each.node if isinstance(each, Var) else each.buffer for each in args).items():
        if count > 1:
            raise DefinitionError(f"{repeated.name} is listed {count} times among the arguments of {name}.")
    return list(args)


def uniquely_named(blocks: list[Block]) -> list[Block]:
    taken = {block.name for block in blocks}
    uses: Counter[str] = Counter()
    renamed = []
    for block in blocks:
        name = block.name
        while uses[block.name] and name in taken:
            name = f"{block.name}_{uses[block.name]}"
            uses[block.name] += name in taken
        uses[block.name] += 1
        taken.add(name)
        renamed.append(replace(block, name=name))
    return renamed


def nesting_of(tensor: Tensor) -> tuple[int, ...]:
    return tensor.nesting or (0,) * len(tensor.blocks)


def loop_nests(blocks: Sequence[Block], nesting: Sequence[int]) -> Body:
    """One loop for each axis of each block, but for the first `nesting[k]`, which it shares with the block before."""
    top: list[Stmt] = []
    around: list[tuple[For, list[Stmt]]] = []

    def leave(depth: int) -> None:
        while len(around) > depth:
            loop, body = around.pop()
            (around[-1][1] if around else top).append(replace(loop, body=tuple(body)))

    for block, shared in zip(blocks, nesting, strict=True):
        leave(shared)
        point: dict[expr.Var, Expr] = {}
        for depth, axis in enumerate(block.axes):
            if depth >= shared:
                around.append((For(expr.Var(axis.var.name), substitute(axis.extent, point), ()), []))
            point[axis.var] = axis.at(around[depth][0].var, axis.extent)
        (around[-1][1] if around else top).append(replace(block, bindings=tuple(point.values())))
    leave(0)
    return tuple(top)


def carried_storage(blocks: Sequence[Block]) -> dict[Buffer, Storage]:
    """Marks the buffers that are read before their writer in the program's text, and so in a later iteration."""
    read: set[Buffer] = set()
    carried: dict[Buffer, Storage] = {}
    for block in blocks:
        read.update(block.reads)
        carried |= {buffer: Storage(carried=True) for buffer in block.buffers if buffer in read}
    return carried


def _signature(
    name: str, listed: list[Tensor | Var], tensors: list[Tensor], blocks: list[Block], home: dict[Buffer, Buffer]
) -> Signature:
    passed = {each.buffer for each in listed if isinstance(each, Tensor)}
    in_place = set()
    for tensor in tensors:
        if tensor.blocks:
            continue
        if tensor.buffer in home:
            last = home[tensor.buffer]
            if last not in passed:
                raise DefinitionError(f"{last.name} would overwrite the input {tensor.name}, but is not an output.")
            if tensor.buffer in passed:
                raise DefinitionError(
                    f"{last.name} shares the buffer of {tensor.name}, so they are one argument. List only {last.name}."
                )
            in_place.add(last)
        elif tensor.buffer not in passed:
            raise DefinitionError(f"{name} needs the placeholder {tensor.name}. Add it to the list of arguments.")
    params = tuple(
        Argument(each.node)
        if isinstance(each, Var)
        else Argument(each.buffer, "output" if each.blocks else "input", each.buffer in in_place)
        for each in listed
    )
    every = list(dict.fromkeys([*tensors, *[each for each in listed if isinstance(each, Tensor)]]))
    extents = [extent for tensor in every for extent in tensor.buffer.shape]
    extents += [extent for tensor in tensors if tensor.nesting for x in tensor.blocks for extent in x.buffer.shape]
    scattered = [axis.extent for block in blocks if block.updates_in_place for axis in block.axes]
    extents += [x for x in scattered if not x.has_load and all(var in scalar_vars for var in x.free)]  # not ragged
    requirements = tuple(dict.fromkeys(each for tensor in every for each in tensor.requirements))
    signature = Signature(name, params, _size_rules(params), requirements, frozenset(sizes_in(extents)))

    used = free_vars([*extents, *[each.condition for each in requirements]])
    for block in blocks:
        exprs = [*block.formula.exprs, *[axis.extent for axis in block.axes], *(block.call.exprs if block.call else ())]
        used |= free_vars(exprs) - {axis.var for axis in block.axes}
    if missing := ordered(used - set(signature.scalars)):
        advice = _advice_for(missing[0], signature)
        raise DefinitionError(f"{name} uses {missing[0].name}, which no input's shape determines. {advice}")
    return signature


def _advice_for(missing: expr.Var, signature: Signature) -> str:
    if any(var.name == missing.name for var in signature.scalars):
        return "It is not the other Var of that name: make one Var, and use it in both places."
    if missing not in scalar_vars:
        return "It counts the steps of an iterate, and a stage of the step is used outside. Return it in the state."
    if missing.dtype is not INT64 and any(missing in x.free for buffer in signature.buffers for x in buffer.shape):
        return "Only an int64 Var is read off a shape. Make it one, or add it to the list of arguments."
    return "Add it to the list of arguments."


def _size_rules(params: tuple[Argument, ...]) -> tuple[SizeRule, ...]:
    """Solves for each size that is not listed, from the first extent of an input in which it is the only unknown."""
    known = {param.value for param in params if isinstance(param.value, expr.Var)}
    given = [x.value for x in params if isinstance(x.value, Buffer) and (x.io == "input" or x.in_place)]
    extents = [(buffer, axis, extent) for buffer in given for axis, extent in enumerate(buffer.shape)]
    extents.sort(key=lambda entry: not isinstance(entry[2], expr.Var))
    rules: list[SizeRule] = []
    solved = True
    while solved:
        solved = False
        for buffer, axis, extent in extents:
            if len(unknown := extent.free - known) == 1:
                (var,) = unknown
                scale = index.terms(extent)[0].get(var, 0)
                if scale and var not in (offset := extent - var * scale).free:
                    rules.append(SizeRule(var, buffer, axis, scale, offset))
                    known.add(var)
                    solved = True
    return tuple(rules)
