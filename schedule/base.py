"""The base class of all primitives: it runs each step as a transaction, and records it."""

from __future__ import annotations

import functools
import inspect
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Concatenate, NoReturn, ParamSpec, Self, TypeVar

from cinnpy.ir.analysis.tree import Path, Site, Tree
from cinnpy.ir.errors import ScheduleError
from cinnpy.ir.expr import Var
from cinnpy.ir.nodes.module import Module
from cinnpy.ir.nodes.stmt import Body
from cinnpy.ir.planning.hints import UnmetHint
from cinnpy.ir.support.dump import dump, start_clock
from cinnpy.ir.verify.structure import is_verifying, verify_module
from cinnpy.schedule import habits, legality
from cinnpy.schedule.deferred import DeferredGpuBindings
from cinnpy.schedule.editing import in_dependency_order
from cinnpy.schedule.handles import BlockHandle, BlockLike, Loop
from cinnpy.schedule.hints import check_hints
from cinnpy.schedule.ordering import BrokenDependence
from cinnpy.schedule.recording import loops_among, recorded, replayable
from cinnpy.schedule.refusal import Refusal, shown
from cinnpy.schedule.state import State
from cinnpy.schedule.trace import PRIMITIVES, LoopRef, Step, Trace

_LONGEST_NAME = 40

P = ParamSpec("P")
R = TypeVar("R")
S = TypeVar("S", bound="ScheduleBase")


@dataclass(frozen=True)
class _Call:
    method: Callable[..., object]
    arguments: dict[str, Any]
    step: Step


def primitive(method: Callable[Concatenate[S, P], R]) -> Callable[Concatenate[S, P], R]:
    """Makes a method a step: recorded in the trace if it succeeds, and without effect if it does not.

    The name of each parameter determines how it is recorded (see `recording.recorded`).
    """
    signature = inspect.signature(method)
    PRIMITIVES[method.__name__] = signature.replace(parameters=list(signature.parameters.values())[1:])

    @functools.wraps(method)
    def step(self: S, /, *args: P.args, **kwargs: P.kwargs) -> R:
        if self._in_step:
            return method(self, *args, **kwargs)
        arguments = habits.bound(method.__name__, PRIMITIVES[method.__name__], args, kwargs)
        result: R = self._run(method, arguments)
        return result

    return step


class ScheduleBase:
    def __init__(self, module: Module) -> None:
        if not isinstance(module, Module):
            raise ScheduleError(f"Schedule takes the Module that cn.lower returns, not {type(module).__name__}.")
        tree = Tree(module)
        self._state = State(tree, initial=tree)
        self._history: list[_Call] = []
        self._deferred = DeferredGpuBindings()
        self._in_step = False
        # A replayed step reuses the variables of its first run, so that loop handles stay valid after a replay.
        self._variables: dict[tuple[int, str, int], Var] = {}
        self._made_in_step: Counter[str] = Counter()

    @property
    def module(self) -> Module:
        """The module after the steps so far."""
        return self._tree.module

    @property
    def trace(self) -> Trace:
        """The steps so far."""
        return Trace([call.step for call in self._history])

    def copy(self) -> Self:
        """An independent schedule in the same state. Existing handles are valid in both."""
        other = object.__new__(type(self))
        other.__dict__.update(self.__dict__)
        other._history, other._variables = list(self._history), dict(self._variables)
        return other

    def rewind(self, steps: int) -> None:
        """Takes back all but the first `steps` steps."""
        if not isinstance(steps, int) or not 0 <= steps <= len(self._history):
            raise ScheduleError(f"rewind takes a number of steps from 0 to {len(self._history)}, not {steps!r}.")
        vars(self).update(vars(self._rewound(steps)))

    def __copy__(self) -> Self:
        return self.copy()

    def __deepcopy__(self, memo: object) -> Self:
        return self.copy()

    def __reduce__(self) -> NoReturn:
        raise ScheduleError("A Schedule cannot be pickled. Pickle its module, or keep its trace as JSON.")

    def __repr__(self) -> str:
        return repr(self.module)

    if not TYPE_CHECKING:  # which would then allow any name

        def __getattr__(self, name: str) -> NoReturn:
            raise habits.missing_method(name)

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
        """The blocks whose results `block` reads."""
        return _handles(self._tree.producers(self._look_up("get_producers", block)))

    def get_consumers(self, block: BlockLike) -> list[BlockHandle]:
        """The blocks that read the result of `block`."""
        return _handles(self._tree.consumers(self._look_up("get_consumers", block)))

    def _look_up(self, caller: str, block: object) -> Site:
        try:
            return self._site(block)
        except Refusal as refusal:
            raise refusal.as_error(f"{caller}({shown(block)})", self._tree) from None

    @property
    def _tree(self) -> Tree:
        return self._state.tree

    def _site(self, block: object) -> Site:
        return self._state.site(block)

    def _path(self, loop: object) -> Path:
        """The loops that enclose `loop`, outermost first, and then `loop` itself."""
        if not isinstance(loop, Loop):
            raise Refusal(f"expected a loop, but got {loop!r}", "Take loops from s.get_loops(block) or s.split(...).")
        if loop.var in self._tree.paths:
            return self._tree.paths[loop.var]
        users = [call.step.name for call in self._history if loop in loops_among(call.arguments.values())]
        cause = (
            f"{users[-1]} consumed it"
            if users[-1:] in (["split"], ["fuse"], ["tile"], ["vectorize"], ["unroll"], ["skew"])
            else None
        )
        raise Refusal(
            f"the loop {loop.name} no longer exists: {cause or 'its block was moved, or it is of another schedule'}",
            "Use the loops that the step returned, or call s.get_loops(block) again.",
        )

    def _new_var(self, name: str) -> Var:
        if len(name) > _LONGEST_NAME:  # names are made of earlier names, and would double with each split and fuse
            start, end = name[: _LONGEST_NAME // 2].rstrip("_"), name.rpartition("_")[2][:8]
            name = f"{start}_step{self._state.step_count}_{end}"
        self._made_in_step[name] += 1
        key = self._state.step_count, name, self._made_in_step[name]
        return self._variables.setdefault(key, Var(name))

    def _new_name(self, wanted: str) -> str:
        self._state, name = self._state.with_new_name(wanted)
        return name

    def _commit(
        self,
        body: Body | None = None,
        moved: Sequence[str] = (),
        sort: bool = False,
        reorders: Var | bool = True,
        **changes: Any,
    ) -> None:
        """Replaces the module's body, and any other fields in `changes`. Raises Refusal if the result is illegal."""
        tree = self._tree.updated(replace(self.module, body=self.module.body if body is None else body, **changes))
        if sort and any(
            tree.position(x) > tree.position(tree.sites[y]) for y in moved for x in tree.producers(tree.sites[y])
        ):
            tree = self._tree.updated(replace(tree.module, body=in_dependency_order(tree)))
        legality.check(tree, self._tree, moved, reorders)
        self._state = replace(self._state, tree=tree)

    def _commit_first(self, bodies: Iterable[Body], moved: Sequence[str], **changes: Any) -> None:
        """Commits the first legal one of `bodies`. If none is legal, raises the refusal of the first."""
        refusals = []
        for body in bodies:
            try:
                return self._commit(body, moved, sort=True, **changes)
            except Refusal as refusal:
                refusals.append(refusal)
        raise refusals[0]

    def _run(self, method: Callable[..., Any], arguments: dict[str, Any]) -> Any:
        start_clock()
        name, before, variables, steps = method.__name__, self._state, dict(self._variables), len(self._history)
        call = f"{name}({', '.join(map(shown, arguments.values()))})"
        try:
            stored = recorded(arguments, self._state, self._path)
            arguments = {key: replayable(value, stored[key]) for key, value in arguments.items()}
            result = self._apply(method, arguments)
            if is_verifying():
                verify_module(self.module, call)
            dump(self.module.name, name, lambda: f"# {call}\n{self.module!r}")
            made = [LoopRef("", 0, x.name, x.var) for x in loops_among([result])]
            self._record(_Call(method, arguments, Step(name, stored, tuple(made), isinstance(result, Loop))))
        except BaseException as error:
            self._state, self._variables, self._history = before, variables, self._history[:steps]
            if isinstance(error, BrokenDependence):
                error.advice = self._remedy(method, arguments) or error.advice
            if isinstance(error, Refusal):
                raise error.as_error(call, before.tree) from None
            raise
        return result

    def _remedy(self, method: Callable[..., Any], arguments: dict[str, Any]) -> str | None:
        """Steps after which a step that breaks a dependence would be legal."""
        raise NotImplementedError

    def _rewound(self, steps: int) -> Self:
        """A copy that has taken only the first `steps` steps."""
        other = self.copy()
        other._state, other._deferred = State(self._state.initial, self._state.initial), DeferredGpuBindings()
        other._history, other._variables = [], {key: x for key, x in self._variables.items() if key[0] < steps}
        for call in self._history[:steps]:
            other._apply(call.method, call.arguments)
            other._record(call)
        return other

    def _record(self, call: _Call) -> None:
        self._history.append(call)
        if call.step.name in ("bind", "set_buffer"):
            self._widen_shared_tiles()

    def _apply(self, method: Callable[..., Any], arguments: dict[str, Any]) -> Any:
        self._in_step, self._made_in_step = True, Counter()
        try:
            result = method(self, **arguments)
        except UnmetHint as unmet:
            raise Refusal(unmet.problem, unmet.advice, unmet.culprit) from None
        finally:
            self._in_step = False
        check_hints(self._tree)
        self._state = replace(self._state, step_count=self._state.step_count + 1)
        return result

    def _widen_shared_tiles(self) -> None:
        """Replays the schedule, so that a shared tile placed before its threads were bound covers all of them.

        If a later step is refused with the larger tile, each thread keeps its own slice, which is still correct.
        """
        state, earlier, deferred = self._state, self._deferred, self._deferred.including(self._tree)
        if deferred == earlier:
            return
        self._state, self._deferred = State(state.initial, state.initial), deferred
        try:
            for call in self._history:
                self._apply(call.method, call.arguments)
        except BaseException as error:
            self._state, self._deferred = state, earlier
            if not isinstance(error, Refusal):
                raise


def _handles(sites: Iterable[Site]) -> list[BlockHandle]:
    return [BlockHandle(site.name) for site in sites]
