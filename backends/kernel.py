"""What every built kernel offers, whatever its target."""

from __future__ import annotations

import os
import statistics
import timeit
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self

from cinnpy.backends.runtime.binding import Binding, Viewer, bind, check_disjoint, host_view, passed_params
from cinnpy.ir.errors import ArgumentError, BackendError
from cinnpy.ir.expr import Number, Var
from cinnpy.ir.nodes.module import Module
from cinnpy.ir.nodes.signature import Signature
from cinnpy.ir.serialize import dumps, loads
from cinnpy.ir.support.hooks import Hook

build_kernel: Hook[..., Kernel] = Hook()  # set by a higher layer, which knows all the back ends
profile_of: Hook[[Module, Timing], Any] = Hook()  # set by a higher layer: measuring limits needs the language

_ROUNDS = 7
_ROUND_SECONDS = 0.02


@dataclass(frozen=True)
class Timing:
    """The time in seconds of a call, and of each group of blocks in it.

    If the groups were sampled, `samples` is the number of samples and `overhead` the instrumented kernel's time divided
    by the original's.
    """

    seconds: float
    stages: dict[tuple[str, ...], float]
    scalars: dict[Var, Number]
    samples: int | None = None
    overhead: float | None = None


class Kernel:
    """A compiled module, made by `build`.

    Call it with the arguments that `lower` listed, in that order. Leave out all the outputs to have them allocated.
    It returns the output, or a tuple of them.
    """

    def __init__(self, module: Module, **options: object) -> None:
        self.module = module
        self._options = options  # what `build` needs besides the module to make this kernel again

    @abstractmethod
    def __call__(self, *args: Any) -> Any: ...

    @abstractmethod
    def map(self, *args: Any) -> list[Any]:
        """Solves many problems in one launch, and lists their results.

        An argument that is a list holds one item for each problem, with sizes of its own. Others are shared.
        """

    @property
    @abstractmethod
    def source(self) -> str:
        """The emitted LLVM IR or CUDA C."""

    @property
    @abstractmethod
    def asm(self) -> str:
        """The assembly or PTX."""

    @abstractmethod
    def export(self, path: str | os.PathLike[str]) -> list[Path]:
        """Writes files that run the kernel without Python, named after `path`, and lists them."""

    def benchmark(self, *args: Any) -> float:
        """The median time of `kernel(*args)` in seconds. It is called many times, so in-place outputs keep changing."""
        timer = timeit.Timer(partial(self, *args))
        timer.timeit(1)
        calls = 1
        while (seconds := timer.timeit(calls)) < _ROUND_SECONDS:
            calls *= 4
        return statistics.median([seconds, *timer.repeat(_ROUNDS - 1, calls)]) / calls

    def profile(self, *args: Any) -> Any:
        """The time of each stage of `kernel(*args)`, with its GFLOP/s and GB/s against this machine's measured limits.

        Like `benchmark`, it calls the kernel many times. The result prints as a table, and has a `roofline()`.
        """
        return profile_of(self.module, self._time_stages(args))

    def _time_stages(self, args: Sequence[Any]) -> Timing:
        raise BackendError(f"{self.module.name} is emulated, so its times say nothing of a GPU. Profile it on one.")

    def __repr__(self) -> str:
        params = ", ".join(param.name for param in self.module.signature.params)
        return f"<Kernel {self.module.name}({params}) for {self.module.target}>"

    def __reduce__(self) -> tuple[Callable[..., Kernel], tuple[object, ...]]:
        return rebuild, (dumps(self.module), self._options)

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self


def rebuild(encoded: str, options: dict[str, object]) -> Kernel:
    """Builds a pickled kernel for this machine. Pickles name this function, so it can never move."""
    return build_kernel(loads(encoded), **options)


def flatten_items(signature: Signature, args: Sequence[Any]) -> list[Any]:
    """The arguments of `map`, as those of its first problem, then those of its second, and so on."""
    params = passed_params(signature, len(args))
    lengths = {index: len(value) for index, value in enumerate(args) if isinstance(value, list | tuple)}
    if not lengths:
        raise ArgumentError(f"{signature.name}.map needs a list, with one item for each problem, among its arguments.")
    count = max(lengths.values())
    if min(lengths.values()) < count:
        found = ", ".join(f"{params[index].name} has {length}" for index, length in lengths.items())
        raise ArgumentError(f"The lists given to {signature.name}.map must be of one length, but {found}.")
    flat: list[Any] = [None] * (count * len(args))
    for index, (param, value) in enumerate(zip(params, args, strict=True)):
        if index not in lengths and param.io == "output" and count > 1:
            raise ArgumentError(f"{param.name} is an output, so {signature.name}.map needs a list of them.")
        flat[index :: len(args)] = value if index in lengths else [value] * count
    return flat


def bind_items(signature: Signature, args: Sequence[Any], viewer: Viewer = host_view) -> list[Binding]:
    """Checks each problem given to `map`, and that no two write the same memory."""
    flat, width = flatten_items(signature, args), len(args)
    bindings = []
    for item in range(len(flat) // width):
        with naming_item(item):
            bindings.append(bind(signature, flat[item * width : (item + 1) * width], viewer))
    check_disjoint(
        (f"{buffer.name} of item {item}", view)
        for item, binding in enumerate(bindings)
        for buffer, view in binding.views.items()
        if buffer in signature.outputs
    )
    return bindings


@contextmanager
def naming_item(item: int) -> Iterator[None]:
    """Prefixes an ArgumentError with the index of the `map` item that caused it."""
    try:
        yield
    except ArgumentError as error:
        raise ArgumentError(f"Item {item}: {error}") from error.__cause__
