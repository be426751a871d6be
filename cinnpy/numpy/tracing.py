"""Traces a NumPy function on given arguments, and makes its module."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from cinnpy.ir.analysis.aliasing import reads_only_its_own_element
from cinnpy.ir.errors import DefinitionError
from cinnpy.ir.expr import Buffer, Const, Var
from cinnpy.ir.expr.evaluate import evaluate
from cinnpy.ir.nodes.module import Module, Storage
from cinnpy.ir.nodes.signature import Argument, Signature
from cinnpy.ir.support.containers import leaves, mapped
from cinnpy.ir.target import Target
from cinnpy.language.lowering import carried_storage, loop_nests, uniquely_named
from cinnpy.language.tensor import Tensor
from cinnpy.numpy.arrays import Array, Scalar, whole
from cinnpy.numpy.fusion import fused
from cinnpy.numpy.lowering import Lowering
from cinnpy.numpy.namespace import adopted
from cinnpy.numpy.objects import check_watched, watched
from cinnpy.numpy.operands import as_array, new_array
from cinnpy.numpy.program import AXES, Loop, Stage, Statement, axes_of, updated, walk
from cinnpy.numpy.recording import Recorder, Site, Unroll, recorder, refusal, users_line
from cinnpy.numpy.vectorizing import vectorized

Arguments = Callable[[], tuple[Any, Any]]


@dataclass(frozen=True)
class Result:
    """One returned array or scalar: a buffer as it is, or a view of it."""

    buffer: Buffer
    is_scalar: bool = False
    is_weak: bool = False
    view: Array | None = None

    def __repr__(self) -> str:
        """Equal only for results that are made in the same way."""
        view = self.view is not None and (self.view.element.indices, self.view.extents, self.view.is_writeable)
        return f"Result({id(self.buffer)}, {self.is_scalar}, {self.is_weak}, {view})"


@dataclass(frozen=True)
class Raised:
    """A path through the function ends in an exception."""

    error: Exception


@dataclass(frozen=True)
class Choice:
    """What is returned differs between the paths through the function. `buffer` says which option it is."""

    buffer: Buffer
    options: Sequence[Any]


@dataclass(frozen=True)
class Trace:
    body: tuple[Statement, ...]
    returned: Any  # with a `Result` in place of each traced value, or a `Choice` of such
    constants: Mapping[Buffer, Any]
    changed: Sequence[Buffer]  # the arguments that it writes to
    outputs: Sequence[Buffer]  # the other buffers that are returned


def traced(function: Callable[..., Any], arguments: Arguments, given: Sequence[Buffer]) -> Trace:
    """`arguments` makes the positional and the keyword arguments, whose arrays are the buffers `given`."""
    unrolled: dict[Site, str] = {}
    while True:
        recorder.set(trace := Recorder(unrolled))
        try:
            returned = _run(trace, function, arguments, given)
            break
        except Unroll as request:
            unrolled[request.site] = request.reason
    for message in trace.warnings:
        warnings.warn(message, stacklevel=1)
    changed = [x for x in given if x in set(updated(trace.scope.body))]
    outputs = _outputs(returned, given)
    body, count = fused(trace.scope.statements(), [*changed, *outputs]), -1
    while count != (count := sum(isinstance(x, Loop) for x in walk(body))) and count:
        body = fused(vectorized(body), [*changed, *outputs])
    read = {load.buffer for each in walk(body) for load in each.loads}
    return Trace(body, returned, {x: values for x, values in trace.constants.items() if x in read}, changed, outputs)


def _run(trace: Recorder, function: Callable[..., Any], arguments: Arguments, given: Sequence[Buffer]) -> Any:
    """Runs each path through the function. If there are several, they share buffers for their results."""
    line = f"{code.co_filename}, line {code.co_firstlineno}" if (code := getattr(function, "__code__", None)) else ""
    homes: dict[object, Buffer] = {}
    options: list[Any] = []

    def stored(key: object, value: Array) -> Buffer:
        if (key := (key, value.extents, value.dtype)) not in homes:
            homes[key] = home = Buffer("result", value.extents, value.element_type)
            trace.scope.body.insert(0, Stage(home, axes_of(home.shape), Const(0, home.dtype)))
            trace.scope.routes.insert(0, ())
        trace.update(whole(homes[key]).element, axes_of(value.extents), value.element)
        return homes[key]

    for _ in trace.paths():
        args, keywords = arguments()
        for each in (*args, *keywords.values()):
            watched(each, line)
        try:
            returned = adopted(function)(*args, **keywords)
        except Exception as error:
            if not trace.scope.guard or isinstance(error, DefinitionError):
                raise
            if trace.scope.outer is not None:
                problem = f"a compiled loop would raise {error!r} in some steps"
                raise refusal(problem, "Test the whole array before the loop.", users_line(error)) from error
            returned = Raised(error)
        check_watched(trace)
        if trace.refused is not None:
            raise trace.refused
        for each in [x for x in leaves(returned) if isinstance(x, Array) and not x.is_fixed]:
            cause = "a mask, np.where or np.nonzero selects it" if each.mask else "it is a slice between such bounds"
            problem = f"the shape of a result depends on data, as {cause}"
            raise refusal(problem, "Return the whole array, and a mask.", each.mask.line if each.mask else line)
        results = _results(returned, given)
        if not trace.scope.guard:
            return results
        moved = {own: stored(k, whole(own)) for k, own in enumerate(_outputs(results, given))}
        option = mapped(partial(_moved, moved), results)
        options += [option] * all(repr(option) != repr(x) for x in options)
        choice = stored("choice", as_array([*map(repr, options)].index(repr(option))))
    return Choice(choice, options) if options[1:] else options[0]


def _moved(homes: Mapping[Buffer, Buffer], _: str, leaf: Any) -> Any:
    return replace(leaf, buffer=homes.get(leaf.buffer, leaf.buffer)) if isinstance(leaf, Result) else leaf


def _outputs(returned: Any, given: Sequence[Buffer]) -> list[Buffer]:
    if isinstance(returned, Choice):
        return [*_outputs(returned.options, given), returned.buffer]
    return [*dict.fromkeys(x.buffer for x in leaves(returned) if isinstance(x, Result) and x.buffer not in given)]


def _results(returned: Any, given: Sequence[Buffer]) -> Any:
    buffers = [x.buffer for x in leaves(returned) if isinstance(x, Array)]

    def result(_: str, value: Any) -> Any:
        if isinstance(value, Scalar):
            return Result(new_array("result", (), value.node).buffer, True, value.is_weak)
        if not isinstance(value, Array):  # an array that the trace did not follow must still be new at each call
            return result("", as_array(value)) if isinstance(value, np.ndarray) else value
        own = whole(value.buffer)
        if value.is_same_view(own):
            return Result(value.buffer)
        is_shared = value.buffer in given or buffers.count(value.buffer) > 1
        if is_shared and not any(x.has_load or not x.free <= set(AXES) for x in value.element.indices) and own.is_fixed:
            return Result(value.buffer, view=value)
        return Result(new_array("result", value.extents, value.element).buffer)

    return mapped(result, returned)


def module_of(name: str, trace: Trace, params: Sequence[tuple[Buffer | Var, Tensor | None]]) -> Module:
    """Its arguments are the `params`, then the constants, then the outputs. A changed array is an in-place output."""
    placeholders = {own: x.buffer for own, x in params if isinstance(own, Buffer) and x is not None}
    requirements = [each for _, x in params if x is not None for each in x.requirements]
    lowering = Lowering({**placeholders, **{x: x for x in trace.constants}})
    lowering.run(trace.body)
    finals: dict[Buffer, Buffer] = {}
    for own in [*trace.changed, *trace.outputs]:
        last = lowering.buffer_of(own)
        first = next(block for block in lowering.blocks if last in block.buffers)
        source = placeholders.get(own)
        # An argument can be overwritten only by a block that reads no other element of it.
        if last.shape != own.shape or (
            source and source in first.reads and not reads_only_its_own_element(first, source)
        ):
            last = lowering.copy(own)
        finals[own] = last
    listed = [
        Argument(finals[own], "output", True)
        if isinstance(own, Buffer) and own in finals
        else Argument(own if x is None else x.buffer)
        for own, x in params
    ]
    listed += [*map(Argument, trace.constants), *[Argument(finals[x], "output") for x in trace.outputs]]
    blocks = uniquely_named(lowering.blocks)
    return Module(
        Signature(name, tuple(listed), (), tuple(requirements), frozenset()),
        Target("cpu"),
        loop_nests(blocks, lowering.nesting),
        storage=carried_storage(blocks) | dict.fromkeys(lowering.mutable, Storage(mutable=True)),
        shares=tuple((placeholders[x], finals[x]) for x in trace.changed),
    )


def view_of(base: Any, view: Array) -> Any:
    """The same view, of a real array."""

    def offset(*point: int) -> int:
        at = dict.fromkeys(AXES, 0) | dict(zip(AXES, point, strict=False))
        return int(sum(evaluate(x, at) * step for x, step in zip(view.element.indices, base.strides, strict=True)))

    if not view.size:
        return np.empty(view.shape, base.dtype)
    corner = base[(*[slice(evaluate(x, dict.fromkeys(AXES, 0)), None) for x in view.element.indices], ...)]
    strides = [offset(*[0] * k, int(size > 1)) - offset() for k, size in enumerate(view.shape)]
    return np.lib.stride_tricks.as_strided(corner, view.shape, strides, writeable=view.is_writeable)
