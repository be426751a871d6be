"""What every primitive stands on: the state, look-ups, and making a step all or nothing."""

from __future__ import annotations

import functools
import inspect
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Concatenate, NoReturn, ParamSpec, Self, TypeVar

from cinnpy.ir import gpu
from cinnpy.ir.dump import dump, start_clock
from cinnpy.ir.errors import ScheduleError
from cinnpy.ir.expr import Buffer, Var
from cinnpy.ir.module import Module
from cinnpy.ir.stmt import THREAD_AXES, Body
from cinnpy.ir.tree import Path, Site, Tree
from cinnpy.ir.verify import is_verifying, verify_module
from cinnpy.schedule import legality
from cinnpy.schedule.editing import in_dependency_order
from cinnpy.schedule.handles import BlockHandle, BlockLike, Loop
from cinnpy.schedule.index_map import IndexMap
from cinnpy.schedule.refusal import Refusal, suggestion
from cinnpy.schedule.trace import PRIMITIVES, LoopRef, Step, Trace

_LONGEST_NAME = 40

P = ParamSpec("P")
R = TypeVar("R")
S = TypeVar("S", bound="ScheduleBase")


@dataclass(frozen=True)
class Foresight:
    """Loops that a later step binds to threads, and blocks that a later step puts in shared memory."""

    threads: frozenset[Var] = frozenset()
    shared: frozenset[str] = frozenset()


@dataclass(frozen=True)
class State:
    tree: Tree
    step_count: int = 0
    aliases: Mapping[str, str] = field(default_factory=dict)  # for a block folded into its producer
    made: frozenset[str] = frozenset()  # names given to new blocks, never to be given again


@dataclass(frozen=True)
class _Call:
    method: Callable[..., object]
    arguments: dict[str, Any]
    step: Step


def primitive(method: Callable[Concatenate[S, P], R]) -> Callable[Concatenate[S, P], R]:
    """Makes a method a step: recorded in the trace if it succeeds, and without effect if it does not.

    Its parameters' names say how they are recorded: `loop`, `a` and `b` are loops, and so on (see `_recorded`).
    """
    signature = inspect.signature(method)
    PRIMITIVES[method.__name__] = signature.replace(parameters=list(signature.parameters.values())[1:])

    @functools.wraps(method)
    def step(self: S, /, *args: P.args, **kwargs: P.kwargs) -> R:
        if self._in_step:
            return method(self, *args, **kwargs)
        arguments = dict(PRIMITIVES[method.__name__].bind(*args, **kwargs).arguments)
        result: R = self._run(method, arguments)
        return result

    return step


class ScheduleBase:
    def __init__(self, module: Module) -> None:
        if not isinstance(module, Module):
            raise ScheduleError(f"Schedule takes the Module that cn.lower returns, not {type(module).__name__}.")
        self._initial = self._state = State(Tree(module))
        self._history: list[_Call] = []
        self._foresight = Foresight()
        self._in_step = False
        # The same step makes the same variables each time it is run, so that handles outlive a replay.
        self._variables: dict[tuple[int, str, int], Var] = {}
        self._made_in_step: Counter[str] = Counter()

    @property
    def module(self) -> Module:
        """The module as it stands."""
        return self._tree.module

    @property
    def trace(self) -> Trace:
        """The steps so far."""
        return Trace([call.step for call in self._history])

    def copy(self) -> Self:
        """An independent schedule in the same state. Handles that are valid here are valid there."""
        other = object.__new__(type(self))
        other.__dict__.update(self.__dict__)
        other._history, other._variables = list(self._history), dict(self._variables)
        return other

    def __copy__(self) -> Self:
        return self.copy()

    def __deepcopy__(self, memo: object) -> Self:
        return self.copy()

    def __reduce__(self) -> NoReturn:
        raise ScheduleError("A Schedule cannot be pickled. Pickle its module, or keep its trace as JSON.")

    def __repr__(self) -> str:
        return repr(self.module)

    def get_block(self, name: BlockLike) -> BlockHandle:
        """The block that computes a tensor."""
        return BlockHandle(self._look_up("get_block", name).name)

    def get_all_blocks(self) -> list[BlockHandle]:
        """Every block, in the order of the program."""
        return _handles(self._tree.all_sites())

    def get_loops(self, block: BlockLike) -> list[Loop]:
        """The loops around a block, outermost first."""
        return [Loop(loop.var) for loop in self._look_up("get_loops", block).loops]

    def get_producers(self, block: BlockLike) -> list[BlockHandle]:
        """The blocks whose results it reads."""
        return _handles(self._tree.producers(self._look_up("get_producers", block)))

    def get_consumers(self, block: BlockLike) -> list[BlockHandle]:
        """The blocks that read its result."""
        return _handles(self._tree.consumers(self._look_up("get_consumers", block)))

    def _look_up(self, caller: str, block: object) -> Site:
        try:
            return self._site(block)
        except Refusal as refusal:
            raise refusal.as_error(f"{caller}({_shown(block)})", self._tree) from None

    @property
    def _tree(self) -> Tree:
        return self._state.tree

    def _site(self, block: object) -> Site:
        name = block.name if isinstance(block, BlockHandle) else block
        buffer = getattr(block, "buffer", None)
        if isinstance(buffer, Buffer):
            writers = self._initial.tree.writers(buffer)
            if not writers:
                raise Refusal(f"no block computes {buffer.name}: it is a placeholder, or not part of this module")
            name = writers[-1].name
        if not isinstance(name, str):
            raise Refusal(f"expected a block, as its handle, name or tensor, but got {block!r}")
        while name in self._state.aliases:
            name = self._state.aliases[name]
        if name in self._tree.sites:
            return self._tree.sites[name]
        if name in self._initial.tree.sites or name in self._state.made:
            raise Refusal(f"the block {name} has been inlined", "Schedule the block that it is now part of.")
        raise Refusal(f"there is no block called {name!r}", suggestion(name, self._tree.sites))

    def _path(self, loop: object) -> Path:
        """The loops around a loop, and then itself."""
        if not isinstance(loop, Loop):
            raise Refusal(f"expected a loop, but got {loop!r}", "Take loops from s.get_loops(block) or s.split(...).")
        if loop.var in self._tree.paths:
            return self._tree.paths[loop.var]
        users = [call.step.name for call in self._history if loop in _loops_among(call.arguments.values())]
        cause = f"{users[-1]} consumed it" if users[-1:] in (["split"], ["fuse"], ["tile"], ["vectorize"]) else None
        raise Refusal(
            f"the loop {loop.name} no longer exists: {cause or 'its block was moved, or it is of another schedule'}",
            "Use the loops that the step returned, or call s.get_loops(block) again.",
        )

    def _read_by(self, site: Site, tensor: object) -> Buffer:
        """Which of the buffers that a block reads is meant."""
        labels = _read_labels(site)
        buffer = labels.get(tensor) if isinstance(tensor, str) else getattr(tensor, "buffer", None)
        if buffer is None and (not isinstance(tensor, str) or tensor in self._tree.sites):
            buffer = self._site(tensor).block.buffer
        if not isinstance(buffer, Buffer) or buffer not in site.block.reads:
            raise Refusal(f"{site.name} does not read {_shown(tensor)}", f"It reads {', '.join(labels) or 'nothing'}.")
        return buffer

    def _new_var(self, name: str) -> Var:
        if len(name) > _LONGEST_NAME:  # names are made of earlier names, and would double with each split and fuse
            start, end = name[: _LONGEST_NAME // 2].rstrip("_"), name.rpartition("_")[2][:8]
            name = f"{start}_step{self._state.step_count}_{end}"
        self._made_in_step[name] += 1
        key = self._state.step_count, name, self._made_in_step[name]
        return self._variables.setdefault(key, Var(name))

    def _new_name(self, wanted: str) -> str:
        name, suffix = wanted, 0
        while name in self._initial.tree.sites or name in self._state.made:
            suffix += 1
            name = f"{wanted}_{suffix}"
        self._state = replace(self._state, made=self._state.made | {name})
        return name

    def _commit(self, body: Body | None = None, moved: Sequence[str] = (), sort: bool = False, **changes: Any) -> None:
        """Takes on a new body, and other fields of the module, if the result is legal."""
        old = self.module.body
        tree = self._tree.updated(replace(self.module, body=old if body is None else body, **changes))
        if sort and any(
            tree.position(x) > tree.position(tree.sites[y]) for y in moved for x in tree.producers(tree.sites[y])
        ):
            tree = tree.updated(replace(tree.module, body=in_dependency_order(tree)))
        legality.check(tree, sorted(set(tree.module.body) - set(old), key=tree.module.body.index), moved)
        self._state = replace(self._state, tree=tree)

    def _commit_first(self, bodies: Iterable[Body], moved: Sequence[str]) -> None:
        """Commits the first of some alternatives that is legal. If none is, the reason is the first one's."""
        refusals = []
        for body in bodies:
            try:
                return self._commit(body, moved, sort=True)
            except Refusal as refusal:
                refusals.append(refusal)
        raise refusals[0]

    def _run(self, method: Callable[..., Any], arguments: dict[str, Any]) -> Any:
        start_clock()
        name, before, variables = method.__name__, self._state, dict(self._variables)
        shown = f"{name}({', '.join(map(_shown, arguments.values()))})"
        try:
            recorded = {key: self._recorded(key, arguments) for key in arguments}
            arguments = {key: _replayable(value, recorded[key]) for key, value in arguments.items()}
            result = self._apply(method, arguments)
            if is_verifying():
                verify_module(self.module, shown)
            dump(self.module.name, name, lambda: f"# {shown}\n{self.module!r}")
        except BaseException as error:
            self._state, self._variables = before, variables
            if isinstance(error, Refusal):
                raise error.as_error(shown, before.tree) from None
            raise
        made = [LoopRef("", 0, x.name, x.var) for x in _loops_among([result])]
        self._history.append(_Call(method, arguments, Step(name, recorded, tuple(made), isinstance(result, Loop))))
        if name in ("bind", "set_buffer"):
            self._widen_shared_tiles()
        return result

    def _apply(self, method: Callable[..., Any], arguments: dict[str, Any]) -> Any:
        self._in_step, self._made_in_step = True, Counter()
        try:
            result = method(self, **arguments)
        finally:
            self._in_step = False
        self._state = replace(self._state, step_count=self._state.step_count + 1)
        return result

    def _recorded(self, key: str, arguments: dict[str, Any]) -> Any:
        """An argument as the trace holds it: in terms that mean the same to another schedule of a like module."""
        value = arguments[key]
        match key:
            case "loop" | "a" | "b":
                return self._loop_ref(value)
            case "loops":
                if not isinstance(value, Sequence) or isinstance(value, str):
                    raise Refusal(f"expected a list of loops, but got {value!r}")
                return [self._loop_ref(loop) for loop in value]
            case "block":
                return self._site(value).name
            case "tensor":
                site = self._site(arguments["block"])
                buffer = self._read_by(site, value)
                return next(label for label, read in _read_labels(site).items() if read is buffer)
            case "fn":
                return IndexMap.of(value, len(self._site(arguments["block"]).block.buffer.shape))
        return _plain_data(value)

    def _loop_ref(self, loop: Loop) -> LoopRef:
        path = self._path(loop)
        return LoopRef(self._tree.sites_under(path)[-1].name, len(path) - 1, loop.name, loop.var)

    def _widen_shared_tiles(self) -> None:
        """Makes a shared tile that was placed before its threads were bound cover all of them, by starting over.

        If a later step does not fit the larger tile, each thread keeps a slice of its own, which is as correct.
        """
        threads, shared = set(self._foresight.threads), set(self._foresight.shared)
        for buffer, storage in self.module.storage.items():
            for site in self._tree.writers(buffer) if storage.memory == "shared" else ():
                used = gpu.loops_used(site)
                if own := {x.var for x in self._tree.scope(buffer) if x.kind in THREAD_AXES and x.var in used}:
                    threads |= own
                    shared.add(site.name)
        foresight, state = Foresight(frozenset(threads), frozenset(shared)), self._state
        if foresight == self._foresight:
            return
        self._state, self._foresight, earlier = self._initial, foresight, self._foresight
        try:
            for call in self._history:
                self._apply(call.method, call.arguments)
        except BaseException as error:
            self._state, self._foresight = state, earlier
            if not isinstance(error, Refusal):
                raise


def _handles(sites: Iterable[Site]) -> list[BlockHandle]:
    return [BlockHandle(site.name) for site in sites]


def _read_labels(site: Site) -> dict[str, Buffer]:
    labels: dict[str, Buffer] = {}
    for buffer in site.block.reads:
        label = buffer.name
        while label in labels:
            label += "'"
        labels[label] = buffer
    return labels


def _loops_among(values: Iterable[object]) -> list[Loop]:
    return [
        x for value in values for x in (value if isinstance(value, list | tuple) else [value]) if isinstance(x, Loop)
    ]


def _plain_data(value: Any) -> Any:
    if isinstance(value, list | tuple) or (getattr(value, "ndim", 0) == 1 and hasattr(value, "tolist")):
        return [_plain_data(each) for each in value]
    return value.item() if getattr(value, "ndim", 1) == 0 and hasattr(value, "item") else value


def _replayable(value: object, recorded: object) -> object:
    """The argument in a form that its owner cannot change afterwards."""
    if isinstance(recorded, LoopRef):
        return value
    if isinstance(value, Sequence) and _loops_among([value]):
        return list(value)
    return recorded


def _shown(value: object) -> str:
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_shown, value))}]"
    name = getattr(value, "name", None)
    return name if isinstance(name, str) else "..." if callable(value) else repr(value)
