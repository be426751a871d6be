"""`gradients`: visits the tensors from the outputs back to the inputs, and defines the cotangent of each."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from cinnpy.autodiff.blocks import Adjoint, cleaned, has_mask, is_masking, reads_of
from cinnpy.autodiff.cycles import ReversedCycle
from cinnpy.autodiff.expressions import widened
from cinnpy.autodiff.forward import Placed, restated, shared_depth, vary
from cinnpy.autodiff.reads import Gathering, Read
from cinnpy.autodiff.stages import axes_over, declared, define
from cinnpy.ir.errors import DefinitionError
from cinnpy.ir.expr import FALSE, TRUE, Buffer, Const, Expr, Load, Select, index
from cinnpy.ir.expr.operators import all_of, cast, conjuncts
from cinnpy.ir.expr.walk import substituter
from cinnpy.ir.nodes.block import point_of
from cinnpy.ir.nodes.signature import Requirement
from cinnpy.language.cycles import made_since
from cinnpy.language.definition import accumulator_type
from cinnpy.language.stages import checked_tensor
from cinnpy.language.tensor import Pullback, Tensor
from cinnpy.language.value import Value


def gradients(
    outputs: Sequence[Tensor], inputs: Sequence[Tensor], cotangents: Sequence[Tensor | None] | None = None
) -> list[Tensor]:
    """For each input, the gradient of `sum(output * cotangent)` over all the outputs, as an ordinary tensor.

    An input may be any floating-point tensor that the outputs are computed from. One that they do not depend on gets
    zeros. A cotangent has the shape of its output, and is all ones if it is left out or None.
    """
    results, sources = _tensors(outputs, "outputs"), _tensors(inputs, "inputs")
    seeds = [None] * len(results) if cotangents is None else _listed(cotangents, "cotangents")
    if len(seeds) != len(results):
        raise DefinitionError(f"gradients was given {len(seeds)} cotangents for {len(results)} outputs.")
    for source in sources:
        if not source.buffer.dtype.is_float:
            raise DefinitionError(f"{source.name} is {source.dtype}, so it has no gradient. Only floats have one.")
    backward = _Backward(results, sources)
    for result, seed in zip(results, seeds, strict=True):
        backward.seed(result, seed)
    return backward.run()


def _listed(given: object, role: str) -> list[Any]:
    if not isinstance(given, Tensor | list | tuple):
        raise DefinitionError(f"The {role} of gradients must be a list of tensors, not {type(given).__name__}.")
    return [given] if isinstance(given, Tensor) else list(given)


def _tensors(given: object, role: str) -> list[Tensor]:
    return [checked_tensor(each, f"Each of the {role} of gradients") for each in _listed(given, role)]


def _same_shape(output: Tensor, cotangent: Tensor) -> list[Requirement]:
    pairs = list(zip(output.buffer.shape, cotangent.buffer.shape, strict=False))
    is_same = all_of(index.less_equal(*x) for pair in pairs for x in (pair, pair[::-1]))
    message = f"The cotangent {cotangent.name} has shape {cotangent.shape}, but {output.name} has shape {output.shape}"
    if is_same is FALSE or output.ndim != cotangent.ndim:
        raise DefinitionError(f"{message}.")
    return [Requirement(is_same, message)] * (is_same is not TRUE)


class _Backward:
    def __init__(self, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
        self._inputs, self._wanted = inputs, {x.buffer for x in inputs}
        first = min((x.owner for x in inputs), key=lambda x: x.serial, default=None)
        self._owners = [x for x in made_since(first, outputs) if x.owner is x] if first is not None else []
        self._varied = set(self._wanted)
        for owner in self._owners:
            vary(owner, self._varied)
        self._reads: dict[Buffer, list[Read]] = {}
        self._gapped, self._masked = set[Buffer](), set[Buffer]()
        self._adjoints: dict[Buffer, Adjoint] = {}
        # The forward pass's requirements are what keeps the backward one in range, though it may not be computed.
        self._requirements: dict[Buffer, dict[Requirement, None]] = {}

    def seed(self, output: Tensor, cotangent: Tensor | None) -> None:
        buffer, axes = output.buffer, axes_over(output.buffer)
        value: Expr = Const(1, accumulator_type(buffer.dtype))
        needs: dict[Requirement, None] = {}
        if cotangent is not None:
            checked_tensor(cotangent, f"The cotangent of {output.name}")
            needs = dict.fromkeys(_same_shape(output, cotangent))
            value = cast(Load(cotangent.buffer, point_of(axes)), value.dtype)
        if buffer in self._varied:
            self._add(Read("output", tuple(axes), Load(buffer, point_of(axes)), value), needs)

    def run(self) -> list[Tensor]:
        for owner in reversed(self._owners):
            if any(x in self._reads for block in owner.blocks for x in block.buffers):
                self._differentiate(owner)
        found: list[Tensor] = []
        for source in self._inputs:
            if source.buffer not in self._adjoints:
                self._adjoints[source.buffer] = self._gathered(source.buffer)
            found.append(self._result(source, found))
        return found

    def _result(self, source: Tensor, earlier: Sequence[Tensor]) -> Tensor:
        result = self._as_tensor(source.buffer)
        if result in set(earlier) or result.owner is not result or result.name != f"{source.name}_grad":
            result = self._as_tensor(source.buffer, is_new=True)
        result.requirements = tuple(dict.fromkeys([*self._requirements.get(source.buffer, ()), *result.requirements]))
        return result

    def _as_tensor(self, buffer: Buffer, is_new: bool = False) -> Tensor:
        adjoint, axes = self._adjoints[buffer], axes_over(buffer)
        match adjoint.value:
            case Load(own, point) if point == adjoint.point and (own.shape, own.dtype) == (buffer.shape, buffer.dtype):
                if not is_new and own.tensor.buffer is own and own.tensor.blocks:
                    return own.tensor  # type: ignore[no-any-return]
        define(tensor := declared(f"{buffer.name}_grad", axes, buffer.dtype), axes, adjoint.at(point_of(axes)))
        return tensor

    def _add(self, read: Read, needs: dict[Requirement, None], source: Adjoint | None = None) -> None:
        buffer = read.load.buffer
        if buffer not in self._wanted and (inner := _through_padding(read)) is not None:
            return self._add(inner, needs | dict.fromkeys(buffer.tensor.requirements), source)
        self._reads.setdefault(buffer, []).append(read)
        self._requirements.setdefault(buffer, {}).update(needs)
        if source and source.has_gaps:
            self._gapped.add(buffer)
        if source and (source.is_masked or is_masking(read)):
            self._masked.add(buffer)
        return None

    def _differentiate(self, owner: Tensor) -> None:
        needs = dict.fromkeys(owner.requirements)
        for buffer in [x for block in owner.blocks for x in block.buffers]:
            needs |= self._requirements.get(buffer, {})
        rule = owner.derivatives.get(owner.buffer)
        if isinstance(rule, Pullback) and self._varied.isdisjoint(rule.fixed):
            adjoint = self._adjoints[owner.buffer] = self._gathered(owner.buffer)
            for gradient, element in rule.define(self._as_tensor(owner.buffer)):
                axes = axes_over(gradient.buffer)
                load, value = element(*map(Value, point_of(axes))).node, Load(gradient.buffer, point_of(axes))
                if isinstance(load, Load) and load.buffer in self._varied:
                    self._add(Read(owner.name, tuple(axes), load, widened(value)), needs, adjoint)
            return
        placed = restated(owner, self._varied)
        if any(each.depth for each in placed):
            self._reverse_cycle(placed, needs)
            return
        for buffer, writers in reversed(_writers(placed).items()):
            if buffer in self._reads:
                self._adjoints[buffer] = self._gathered(buffer)
                self._pull(buffer, writers, needs, [], ())

    def _pull(
        self,
        buffer: Buffer,
        writers: Sequence[Placed],
        needs: dict[Requirement, None],
        stages: list[Tensor],
        cycle: Iterable[Buffer],
    ) -> list[Read]:
        """Passes a buffer's cotangent on to what it is computed from."""
        adjoint, blocks = self._adjoints[buffer], [each.block for each in writers]
        reads = reads_of(blocks, blocks[-1].buffers.index(buffer), adjoint, self._varied, stages.append)
        for read in reads:
            is_dirty = adjoint.is_masked and read.load.buffer not in cycle
            self._add(
                cleaned(read, adjoint.value.buffer) if is_dirty and isinstance(adjoint.value, Load) else read,
                needs,
                adjoint,
            )
        return reads

    def _gathered(self, buffer: Buffer) -> Adjoint:
        """The cotangent of a buffer that is on no cycle. A constant or a plain copy gets no stage."""
        axes, name = axes_over(buffer), f"{buffer.name}_grad"
        gathering = Gathering(name, axes)
        for read in self._reads.get(buffer, ()):
            gathering.add(read)
        value = gathering.copied(buffer.dtype)
        if value is None:
            gathering.define(tensor := declared(name, axes, buffer.dtype))
            value = Load(tensor.buffer, point_of(axes))
        has_gaps = gathering.has_gaps or buffer in self._gapped
        return Adjoint(tuple(x.var for x in axes), value, has_gaps, buffer in self._masked)

    def _reverse_cycle(self, placed: Sequence[Placed], needs: dict[Requirement, None]) -> None:
        """The adjoint of a cycle is a cycle, with its blocks and its loops in reverse."""
        writers = _writers(placed)
        own: dict[Buffer, list[Tensor]] = {}  # each cotangent, and then the stages that its block's adjoint needs
        readers: dict[int, Placed] = {}  # by the identity of the read
        # A gap or a mask anywhere in the cycle, or after it, can spread to any of its buffers.
        later = [read for buffer in writers for read in self._reads.get(buffer, ())]
        is_masked = not self._masked.isdisjoint(writers) or any(has_mask(x.block, self._varied) for x in placed)
        has_gaps = is_masked or not self._gapped.isdisjoint(writers) or not all(x.takes_whole_steps for x in later)
        while buffer := next((x for x in reversed(writers) if x in self._reads and x not in own), None):
            axes = axes_over(buffer)
            own[buffer] = [declared(f"{buffer.name}_grad", axes, buffer.dtype)]
            element = Load(own[buffer][0].buffer, point_of(axes))
            self._adjoints[buffer] = Adjoint(tuple(x.var for x in axes), element, has_gaps, is_masked)
            reads = self._pull(buffer, writers[buffer], needs, own[buffer], writers)
            readers |= dict.fromkeys(map(id, reads), writers[buffer][-1])
        cycle = ReversedCycle()
        for buffer in [x for x in reversed(writers) if x in own]:
            gathering, place = Gathering(own[buffer][0].name, axes_over(buffer)), writers[buffer][-1]
            for read in self._reads[buffer]:
                gathering.add(read, shared_depth(place.loops, readers[id(read)].loops) if id(read) in readers else 0)
            gathering.define(own[buffer][0], is_in_cycle=True)
            for tensor, depth in [*gathering.stages, *[(x, place.depth) for x in own[buffer]]]:
                cycle.add(tensor, place, depth)
        cycle.close()


def _writers(placed: Sequence[Placed]) -> dict[Buffer, list[Placed]]:
    found: dict[Buffer, list[Placed]] = {}
    for each in placed:
        for buffer in each.block.buffers:
            found.setdefault(buffer, []).append(each)
    return found


def _through_padding(read: Read) -> Read | None:
    """A read of a padded tensor as one of its source, so that no cotangent is computed for the padding."""
    buffer = read.load.buffer
    if buffer.tensor.nesting or len(buffer.tensor.blocks) != 1 or any(x.has_load for x in read.load.indices):
        return None
    (block,) = buffer.tensor.blocks
    match block.values if block.is_elementwise else ():
        case (Select(inside, Load() as source, Const()),) if not inside.has_load and len(source.indices) == len(
            block.axes
        ):
            if all(isinstance(x - axis.var, Const) for x, axis in zip(source.indices, block.axes, strict=True)):
                at = substituter({axis.var: x for axis, x in zip(block.axes, read.load.indices, strict=True)})
                inner = Load(source.buffer, tuple(map(at, source.indices)))
                return replace(read, load=inner, path=(*read.path, *conjuncts(at(inside))))
    return None
