"""`recurrence` and `iterate`. Each makes a cycle: blocks under shared loops that read what earlier iterations wrote."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from cinnpy.ir.analysis.dependences import breach
from cinnpy.ir.analysis.tree import Tree
from cinnpy.ir.arith.ranges import Ranges
from cinnpy.ir.errors import DefinitionError
from cinnpy.ir.expr import TRUE, Expr, Load, Var, index
from cinnpy.ir.expr.dtypes import as_dtype
from cinnpy.ir.expr.formula import Formula
from cinnpy.ir.expr.operators import select
from cinnpy.ir.expr.walk import free_vars, load_rewriter, ordered
from cinnpy.ir.nodes.block import Axis, Block
from cinnpy.ir.nodes.module import Module
from cinnpy.ir.nodes.signature import Argument, Signature
from cinnpy.ir.target import Target
from cinnpy.language.definition import Lifter
from cinnpy.language.lowering import loop_nests, nesting_of, uniquely_named
from cinnpy.language.stages import axes_for, checked_axis, checked_tensor, compute, own_axes, returned
from cinnpy.language.steps import stepping
from cinnpy.language.tensor import Equivalent, Shape, Tensor, extents_of, name_or, sizes_in
from cinnpy.language.value import Operand, Value, common_type, converted, unwrap


def recurrence(
    shape: Shape, dtype: object, fn: Callable[..., Operand], reverse: int | Sequence[int] = (), name: str | None = None
) -> Tensor:
    """The tensor `Y` whose element at `(i, j, ...)` is `fn(Y, i, j, ...)`.

    `fn` may read the elements of `Y` that come earlier in row-major order, also inside a reduction. The axes in
    `reverse` run backwards. Guard the reads at the edges with `where`.
    """
    tensor = Tensor(name_or(name, "recurrence"), shape, as_dtype(dtype))
    name, own = tensor.name, tensor.buffer
    element = partial(fn, tensor) if callable(fn) else fn
    if isinstance(reverse, bool):
        raise DefinitionError(
            f"`reverse` lists the axes of {name} that run backwards, as in reverse=[0], not {reverse}."
        )
    backwards = {checked_axis(x, tensor.ndim) for x in (reverse if isinstance(reverse, Sequence) else [reverse])}
    axes = [replace(axis, reverse=k in backwards) for k, axis in enumerate(axes_for(element, own.shape, name))]
    result = returned(element(*[Value(axis.var) for axis in axes]), name)
    if isinstance(result, tuple):
        raise DefinitionError(f"{name} has one value for each element, not a tuple. For a tuple, use cn.iterate.")
    value = unwrap(result)
    if common_type([value]).is_float and not own.dtype.is_float:
        raise DefinitionError(f"{name} is {own.dtype}, but its function gave a float. Convert it with cn.cast.")
    body = converted(value, own.dtype)
    lifter = Lifter(name, axes, own)
    lifter.check_variables([body])
    lifter.elementwise(tensor, [axis.var for axis in axes], body)
    # Each reduction that reads the tensor runs just before the elements that share its leading indices.
    stages = [*sorted(lifter.cyclic, key=lambda each: each[1]), (tensor, len(axes))]
    tensor.blocks = tuple(stage.blocks[0] for stage, _ in stages)
    tensor.nesting = (0, *[depth for _, depth in stages[:-1]])
    tensor.requirements = tuple(dict.fromkeys(x for stage, _ in stages for x in stage.requirements))
    for part in [buffer.tensor for block in tensor.blocks for buffer in block.buffers]:  # a gradient may read them
        part.blocks, part.nesting, part.owner = tensor.blocks, tensor.nesting, tensor
    _require_earlier_reads(tensor)
    return tensor


def _require_earlier_reads(tensor: Tensor) -> None:
    for other in tensor.inputs:
        if tensor in set(made_since(tensor, [other])):
            raise DefinitionError(
                f"{other.name} is a whole tensor that is made from {tensor.name}, so {tensor.name} cannot read it.\n\n"
                "Read single elements of the recurrence, or use cn.iterate, whose step may define whole tensors."
            )
    blocks = uniquely_named(list(tensor.blocks))
    exprs = [x for block in blocks for x in (*block.formula.exprs, *[axis.extent for axis in block.axes])]
    scalars = ordered(free_vars(exprs) - {axis.var for block in blocks for axis in block.axes})
    signature = Signature(tensor.name, tuple(map(Argument, scalars)), (), (), frozenset(sizes_in(tensor.buffer.shape)))
    tree = Tree(Module(signature, Target("cpu"), loop_nests(blocks, tensor.nesting)))
    writer = tree.sites[blocks[-1].name]
    for reader in tree.consumers(writer):
        if found := breach(tree, writer, reader):
            problem = (
                "reads {}, which does not come earlier" if found.is_certain else "may read {}, as far as can be proved"
            )
            raise DefinitionError(
                f"{found.reader} {problem.format(found.read)}{found.setting}.\n\n"
                "A recurrence reads only earlier elements of itself, in row-major order. Guard the read with cn.where, "
                "or list an axis that runs backwards in `reverse`."
            )


def made_since(first: Tensor, roots: Sequence[Tensor]) -> list[Tensor]:
    """The roots and what they are computed from, inputs first, as far back as `first`: a long chain costs nothing."""
    done: dict[Tensor, None] = {}
    seen, stack = set[Tensor](), [(root, False) for root in reversed(roots)]
    while stack:
        tensor, entered = stack.pop()
        if entered:
            done[tensor] = None
        elif tensor not in seen and tensor.serial >= first.serial:
            seen.add(tensor)
            stack += [(tensor, True), *[(x, False) for x in reversed(tensor.inputs)]]
    return list(done)


def iterate(
    step: Callable[[Any, Any], Any], state: Any, count: int | Value, history: bool = False, name: str | None = None
) -> Any:
    """The state after `count` steps, in each of which `step(t, state)` defines the next from any stages.

    `state` is a tensor or a tuple of them, and keeps its shapes and types. `count` may be symbolic. With `history`, the
    result is the state after each step, along a new first axis.
    """
    name, is_tuple = name_or(name, "iterate"), isinstance(state, tuple | list)
    initial = [checked_tensor(each, f"The state of {name}") for each in (state if is_tuple else [state])]
    names = [f"{name}_{k}" if is_tuple else name for k in range(len(initial))]
    if not initial:
        raise DefinitionError(f"The state of {name} has no tensors. Give one, or a tuple of them.")
    time = Axis(Var(_counter_name(step, name)), _checked_count(count, name))
    labels = names if history else [f"{label}_steps" for label in names]
    histories = [Tensor(label, (count, *x.shape), x.buffer.dtype) for label, x in zip(labels, initial, strict=True)]
    before = [*map(partial(_state_before, time.var), histories, initial, [f"{label}_before" for label in names])]
    with stepping(time):
        result = returned(step(Value(time.var), tuple(before) if is_tuple else before[0]), name)
    after = _next_state(name, before, result, is_tuple)
    inside = _stages_of_step(name, before, after, time.var)
    # Where a stage only gives the next state, it is the history itself.
    read = {x for stage in inside for x in stage.inputs}
    for k, stage in enumerate(after):
        is_plain = stage in set(inside) - read - set(before) and sum(x is stage for x in after) == 1
        if not (is_plain and len(stage.blocks) == 1 and stage.blocks[0].is_elementwise and not stage.nesting):
            after[k] = compute(stage.shape, _element_of(stage), "next")
            inside.append(after[k])
    _make_cycle(histories, time, inside, after)
    results = histories if history else [*map(partial(_state_before, time.extent), histories, initial, names)]
    return tuple(results) if is_tuple else results[0]


def _checked_count(count: int | Value, name: str) -> Expr:
    try:
        return extents_of([count], name)[0][0]
    except DefinitionError:
        raise DefinitionError(
            f"The count of {name} must be a whole number that is not negative, or an expression of Vars, not {count}."
            "\n\nTo stop early, let the step keep the state as it is, with cn.where."
        ) from None


def _element_of(tensor: Tensor) -> Callable[..., Value]:
    return lambda *point: Value(Load(tensor.buffer, tuple(x.node for x in point)))


def _counter_name(step: Callable[..., object], name: str) -> str:
    try:
        return next(iter(inspect.signature(step).bind("t", "state").arguments))
    except (TypeError, ValueError):
        raise DefinitionError(f"{name} needs a function of the step's number and the state, not {step!r}.") from None


def _next_state(name: str, before: Sequence[Tensor], result: Any, is_tuple: bool) -> list[Tensor]:
    after = list(result) if isinstance(result, tuple | list) else [result]
    if len(after) != len(before) or isinstance(result, tuple | list) != is_tuple:
        wanted = f"a tuple of {len(before)} tensors" if is_tuple else "one tensor"
        raise DefinitionError(f"The step of {name} must return {wanted}, like its state, not {result!r}.")
    for k, (old, new) in enumerate(zip(before, after, strict=True)):
        checked_tensor(new, f"What the step of {name} returns")
        if new.buffer.shape != old.buffer.shape or new.dtype != old.dtype:
            was, now = (f"{x.dtype}[{', '.join(map(str, x.shape))}]" for x in (old, new))
            advice = f'Convert it with .astype("{old.dtype}").' if new.dtype != old.dtype else "Pad or slice it."
            raise DefinitionError(
                f"The step of {name} changes {f'part {k} of ' * is_tuple}its state from {was} to {now}. "
                f"A state keeps its shape and its type. {advice}"
            )
    return after


def _stages_of_step(name: str, before: Sequence[Tensor], after: Sequence[Tensor], counter: Var) -> list[Tensor]:
    """The stages that depend on the state or on the counter, in order. The others are computed once, outside."""
    inside: dict[Tensor, None] = {}
    for stage in made_since(before[0], after):
        exprs = [x for block in stage.blocks for x in (*block.formula.exprs, *[axis.extent for axis in block.axes])]
        if counter in free_vars(exprs) or not inside.keys().isdisjoint(stage.inputs):
            inside[stage] = None
            if any(block.is_call for block in stage.blocks):
                raise DefinitionError(f"{stage.name} calls a C function, which cannot be a part of the step of {name}.")
    return list(inside)


def _make_cycle(histories: Sequence[Tensor], time: Axis, inside: Sequence[Tensor], after: Sequence[Tensor]) -> None:
    """Gives every stage of the step a first axis for the time, and all their blocks to `histories`."""
    owner, stages = histories[0], [stage for stage in inside if stage.owner is stage]
    lifted = {
        buffer: replace(buffer, shape=(time.extent, *buffer.shape), tensor=owner)
        for stage in stages
        for block in stage.blocks
        for buffer in block.buffers
    } | {stage.buffer: history.buffer for stage, history in zip(after, histories, strict=True)}
    at_step = load_rewriter(lambda x: Load(lifted[x.buffer], (time.var, *x.indices)) if x.buffer in lifted else x)

    def lift(block: Block) -> Block:
        axes = (time, *[replace(axis, extent=at_step(axis.extent)) for axis in block.axes])
        point, exprs = tuple(axis.var for axis in axes), [*map(at_step, block.formula.exprs)]
        buffers = tuple(lifted[buffer] for buffer in block.buffers)
        name = block.name if buffers[0].name == block.buffer.name else buffers[0].name
        return replace(
            block, name=name, axes=axes, bindings=point, buffers=buffers, formula=Formula.of(time.var, *exprs)
        )

    blocks = tuple(lift(block) for stage in stages for block in stage.blocks)
    nesting = (0, *[1 + depth for stage in stages for depth in nesting_of(stage)][1:])
    requirements = tuple(dict.fromkeys(x for tensor in (*inside, *histories) for x in tensor.requirements))
    for buffer, rule in [x for stage in stages for x in stage.derivatives.items()]:
        if isinstance(rule, Equivalent):  # a pullback defines whole stages, which could not join the reversed cycle
            owner.derivatives[lifted[buffer]] = replace(rule, source=rule.source and lifted[rule.source])
    for history in histories:
        history.blocks, history.nesting, history.owner, history.requirements = blocks, nesting, owner, requirements


def _state_before(step: Expr, history: Tensor, initial: Tensor, name: str) -> Tensor:
    state, axes = Tensor(name, initial.shape, initial.buffer.dtype), tuple(own_axes(initial))
    point = tuple(axis.var for axis in axes)
    has_stepped = TRUE if Ranges().proves(step - 1) else index.less(0, step)
    value = select(has_stepped, Load(history.buffer, (step - 1, *point)), Load(initial.buffer, point))
    state.blocks = (Block(name, "assign", axes, point, (state.buffer,), Formula.of(*point, value)),)
    return state
