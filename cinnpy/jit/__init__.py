"""`jit`: calls a function of tensors on arrays, through a kernel that is built on first use."""

from __future__ import annotations

import functools
import os
import sys
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from operator import itemgetter
from typing import TYPE_CHECKING, Any, TypeVar, overload

from numpy import ndarray

from cinnpy.backends.kernel import Kernel
from cinnpy.backends.runtime.arrays import Array
from cinnpy.backends.runtime.staging import compiled_copy
from cinnpy.compiler import build
from cinnpy.ir.errors import ArgumentError, DefinitionError
from cinnpy.ir.nodes.module import Module
from cinnpy.ir.support import settings
from cinnpy.ir.support.containers import leaves, mapped
from cinnpy.ir.support.locks import PerProcessLock, collector_paused, critical_section
from cinnpy.jit.arguments import FLOAT, PLAIN_TYPES, bits_of, key_of
from cinnpy.jit.calls import Call, Place, Traced
from cinnpy.jit.equivalence import bindings
from cinnpy.jit.stored import scheduled, scheduled_module
from cinnpy.language.value import Arithmetic, Var
from cinnpy.scheduling import Schedule, auto_schedule
from cinnpy.tuning import tune
from cinnpy.tuning.records import tuned, watchers

if TYPE_CHECKING:
    from cinnpy.jit.numpy_mode import NumpyCall

File = str | os.PathLike[str]
Run = Callable[..., Any]  # takes a call's argument values: the positional ones, then the keyword ones
_Item = TypeVar("_Item")

_MAX_CALLS, _MAX_FAMILIES, _MAX_KERNELS = 4096, 256, 32
# Calls share a kernel with symbolic sizes only within a size class, since a schedule is fast only near the sizes that
# it was made for. Calls with few elements are one class. In others, a short row keeps its length, and each other extent
# is known within a factor of 4.
_FEW_ELEMENTS, _SHORT_ROW = 1 << 12, 32
# Constant sizes make a kernel up to a few times faster. So this many shapes with so many elements get their own first.
_EXACT_SHAPES, _MANY_ELEMENTS = 4, 1 << 15


@dataclass(frozen=True)
class _Built:
    traced: Traced
    kernel: Kernel
    size_class: Hashable


@dataclass
class _Family:
    """The kernels for calls that differ only in the extents of their arrays."""

    first: Mapping[Place, int]
    varying: set[Place] = field(default_factory=set)
    built: list[_Built] = field(default_factory=list)
    exact: int = 0  # how many large shapes have a kernel of their own


class Jitted:
    """A function made by `jit`."""

    _is_jitted, _is_numpy = True, False

    def __init__(self, function: Callable[..., Any], records: File | None = None) -> None:
        if not callable(function):
            raise DefinitionError(f"jit takes a function of tensors, not {type(function).__name__}.")
        if not isinstance(records, str | os.PathLike | None):
            raise ArgumentError(f"records must be the path of a file, not {records!r}.")
        functools.update_wrapper(self, function, updated=())
        self._function, self._records = function, records
        self._found: list[bool] = []  # for each kernel that was looked for among the records
        self._runs: dict[Hashable, Run] = {}
        self._families: dict[Hashable, _Family] = {}
        self._lock = PerProcessLock()

    def __call__(self, /, *args: Any, **keywords: Any) -> Any:
        # The hot path: this runs on every call, so the common cases of key_of are inlined.
        key: tuple[Any, ...] = ()
        values = args
        if keywords:
            key, values = (*keywords,), (*args, *keywords.values())
        for value in values:
            kind = type(value)
            if kind is ndarray:
                key += (value.shape, value.dtype, value.strides)
            elif kind in PLAIN_TYPES:
                key += (kind, value)
            else:
                key += (FLOAT if kind is float else key_of(value),)
        run = self._runs.get(key)
        if run is None:
            if any(isinstance(leaf, Arithmetic) for leaf in leaves(values)):
                return self._function(*args, **keywords)
            run = self._cached_run(self._runs, key, values, tuple(keywords), frozenset())
        return run(*values)

    def lower(self, /, *args: Any, **keywords: Any) -> Module:
        """The module for these arguments, with constant sizes. It takes their arrays and scalar arguments, in order."""
        return self._lowered(Call(self._function, args, keywords))[0]

    def inputs(self, /, *args: Any, **keywords: Any) -> list[Any]:
        """What a kernel of `lower(*args)` is called with. With `numpy=True`, captured arrays follow the arguments."""
        return self._lowered(Call(self._function, args, keywords))[1]

    def _lowered(self, call: Call) -> tuple[Module, list[Any]]:
        traced = _trace_floats(call, frozenset())[0]
        return call.lower(traced), [call.leaves[k] for k in traced.params]

    def schedule(self, /, *args: Any, **keywords: Any) -> Schedule:
        """The tuned or else the automatic schedule of `lower(*args)`, to print, edit or build."""
        module, path = self.lower(*args, **keywords), self._path
        return (path and tuned(module, path)) or auto_schedule(module)

    def tune(self, /, *args: Any, **options: Any) -> Schedule:
        """`cn.tune` of the kernel that `self(*args)` runs, with views read in place. Later calls use its result.

        The options are those of `cn.tune`. The records go to this function's file, which it must have been given.
        """
        if (path := self._path) is None:
            raise ArgumentError(f"{self!r} has no file for what it finds. Make it with jit(function, records=path).")
        module, inputs = self._lowered(Call(self._function, args, {}, in_place=True))
        return tune(module, *inputs, records=path, **options)

    def __repr__(self) -> str:
        found = f"; {sum(self._found)} of {len(self._found)} signatures had a tuned schedule" * bool(self._found)
        return f"jit({self._function!r}{found})"

    def __reduce__(self) -> Any:
        name = getattr(self, "__qualname__", "")
        is_global = getattr(sys.modules.get(self.__module__), name, None) is self
        return name if is_global else (type(self), (self._function, self._records))

    @property
    def _path(self) -> File | None:
        return self._records or settings.folder("CINNPY_RECORDS")

    def _tuned_kernel(self, module: Callable[[], Module]) -> Kernel | None:
        if (path := self._path) is None:
            return None
        watchers.add(weakref.WeakMethod(self._look_again))
        schedule = tuned(module(), path)
        self._found.append(schedule is not None)
        return None if schedule is None else build(schedule)

    def _runner(self, kernel: Kernel, exact: Traced) -> Run:
        """What to call with the kernel's inputs, to get its outputs."""
        return kernel

    def _look_again(self) -> None:
        self._runs, self._found = {}, []

    def _cached_run(
        self,
        runs: dict[Hashable, Run],
        key: Hashable,
        values: tuple[Any, ...],
        names: tuple[str, ...],
        fixed: frozenset[int],
    ) -> Run:
        with self._lock(), collector_paused():
            return runs.get(key) or _insert_bounded(runs, key, self._prepare(values, names, fixed), _MAX_CALLS)

    def _prepare(self, values: tuple[Any, ...], names: tuple[str, ...], known: frozenset[int]) -> Run:
        """Builds the callable for calls with this one's signature and the same values of the scalars at `known`.

        If more scalars have to be compile-time constants, the callable dispatches on their values.
        """
        split = len(values) - len(names)
        call = Call(self._function, values[:split], dict(zip(names, values[split:], strict=True)), in_place=True)
        (run, fixed), is_flat = self._compile(call, known), call.is_flat
        if fixed == known:
            return run
        positions = sorted(fixed - known)

        def key_for(values: tuple[Any, ...]) -> Hashable:
            flat = values if is_flat else leaves(values)
            return tuple([bits_of(flat[position]) for position in positions])

        runs = {key_for(values): run}

        def by_value(*values: Any) -> Any:
            key = key_for(values)
            return (runs.get(key) or self._cached_run(runs, key, values, names, fixed))(*values)

        return by_value

    def _compile(self, call: Call, known: frozenset[int]) -> tuple[Run, frozenset[int]]:
        """The callable for this call, and the positions of the scalars whose values it was built for."""
        traced, fixed = _trace_floats(call, known)
        fixed |= known | traced.specialised
        kernel = self._tuned_kernel(partial(call.lower, traced)) or self._kernel_for(call, traced, fixed)
        return _wrap_kernel(self._runner(kernel, traced), traced, len(call.leaves) if call.is_flat else None), fixed

    def _kernel_for(self, call: Call, exact: Traced, fixed: frozenset[int]) -> Kernel:
        key = call.family(fixed)
        family = self._families.get(key) or _insert_bounded(self._families, key, _Family(call.extents), _MAX_FAMILIES)
        typical = _typical_extents(call)
        size_class = tuple(typical.values()) if call.elements > _FEW_ELEMENTS else None
        for built in reversed(family.built):
            if built.size_class == size_class and bindings(built.traced, exact, call.leaves) is not None:
                return built.kernel
        family.varying.update(place for place, size in call.extents.items() if size != family.first[place])
        # An extent of 1 stays constant, because it broadcasts and a symbol does not. Equal extents share a symbol.
        constant = {1, 0, *[size for place, size in call.extents.items() if size_class and typical[place] == -size]}
        sizes = {
            place: size for place, size in call.extents.items() if place in family.varying and size not in constant
        }
        if call.elements >= _MANY_ELEMENTS and family.exact < _EXACT_SHAPES:
            family.exact, sizes = family.exact + 1, {}
        symbols = {size: Var(f"n{number}") for number, size in enumerate(dict.fromkeys(sizes.values()))}
        general = sizes and _try_generalize(call, exact, fixed, {place: symbols[size] for place, size in sizes.items()})
        traced = general or exact
        hints = {symbols[size].node: abs(typical[place]) for place, size in sizes.items()} if general else {}
        kernel = build(scheduled(call, traced, hints | call.stride_hints(traced)))
        family.built.append(_Built(traced, kernel, size_class))
        del family.built[:-_MAX_KERNELS]
        return kernel


class _NumpyJitted(Jitted):
    _is_numpy = True

    def _lowered(self, call: Call) -> tuple[Module, list[Any]]:
        own = _numpy_call(call)
        return own.module, own.inputs

    def _compile(self, call: Call, known: frozenset[int]) -> tuple[Run, frozenset[int]]:
        own, kernel = _numpy_call(call), None
        if own.has_effects:
            kernel = self._tuned_kernel(lambda: own.module) or build(scheduled_module(own.module, own.stride_hints))
        return own.runner(kernel), known | own.specialised


def _numpy_call(call: Call) -> NumpyCall:
    with critical_section():
        from cinnpy.jit.numpy_mode import NumpyCall

    return NumpyCall(call)


@overload
def jit(function: Callable[..., Any], *, records: File | None = None, numpy: bool = False) -> Jitted: ...
@overload
def jit(*, records: File | None = None, numpy: bool = False) -> Callable[[Callable[..., Any]], Jitted]: ...
def jit(function: Any = None, *, records: File | None = None, numpy: bool | None = None) -> Any:
    """Makes a function of tensors callable on arrays. It is traced, scheduled, built, and cached by type and shape.

    Floats and NumPy scalars are run-time arguments of the kernel. The kernel is specialised on each value of an int,
    bool, string or None, and of any scalar whose value the Python code needs, as in an `if`. Sizes that keep varying
    become symbolic, and views are read in place. The function must depend on its arguments alone: whatever else it
    reads is fixed when it is traced.

    `records` is a file that `tune` writes, whose schedules are used where they fit: `@jit(records=path)`.

    With `numpy=True` it is an ordinary NumPy function, with NumPy's types, views, assignments and `for` loops. It may
    change its arguments. Each shape has a kernel of its own.
    """
    make = partial(_NumpyJitted if numpy else Jitted, records=records)
    return make if function is None and (records or numpy is not None) else make(function)


@jit
def copy(array: Any) -> Any:
    return array


@compiled_copy.define
def _copy_bits(array: Array) -> Array:
    bits: Array = copy(array.view(f"u{array.itemsize}"))
    return bits.view(array.dtype)


def _typical_extents(call: Call) -> dict[Place, int]:
    """The middle of each extent's class. For a short row, whose class is its own length, it is negated."""
    typical = {}
    for (leaf, axis), size in call.extents.items():
        layout = call.arrays[leaf].layout
        is_outermost = (axis,) == (layout.order[-1:] if layout else (0,))
        is_short = size <= _SHORT_ROW and not is_outermost
        # It is odd, so that the cost model sees no conflicts in the cache that other extents would not have.
        typical[leaf, axis] = -size if is_short else (2 << (max(size, 1).bit_length() - 1 & ~1)) + 1
    return typical


def _insert_bounded(table: dict[Hashable, _Item], key: Hashable, item: _Item, limit: int) -> _Item:
    if len(table) >= limit:
        del table[next(iter(table))]
    table[key] = item
    return item


def _try_generalize(call: Call, exact: Traced, fixed: Iterable[int], symbols: Mapping[Place, Var]) -> Traced | None:
    """Retraces with more floats or extents symbolic than in `exact`. None if that fails or changes the program."""
    try:
        traced = call.trace(frozenset(fixed), symbols)
    except Exception:  # the function needs a concrete value, and could raise anything for a symbol
        return None
    is_same = traced.specialised == exact.specialised and bindings(traced, exact, call.leaves) is not None
    return traced if is_same else None


def _trace_floats(call: Call, known: frozenset[int]) -> tuple[Traced, frozenset[int]]:
    """Traces with constant sizes and as many floats symbolic as possible. Also returns the other floats' positions."""
    traced = exact = call.trace(call.floats, {})
    fixed, optional = call.floats, sorted(call.floats - known)
    if optional and (general := _try_generalize(call, exact, known, {})):
        return general, known
    for position in optional if len(optional) > 1 else ():
        if general := _try_generalize(call, exact, fixed - {position}, {}):
            traced, fixed = general, fixed - {position}
    return traced, fixed


def _wrap_kernel(kernel: Run, traced: Traced, count: int | None) -> Run:
    """Wraps the kernel to take the function's arguments and return its structure of results.

    `count` is the number of arguments, or None if any of them is a container.
    """
    positions, form, outputs = list(traced.params), traced.form, len(traced.outputs)
    run = kernel
    if len(positions) != count:
        pick = itemgetter(*positions) if len(positions) > 1 else lambda values: [values[k] for k in positions]
        run = (
            (lambda *values: kernel(*pick(leaves(values)))) if count is None else lambda *values: kernel(*pick(values))
        )
    if form == 0 or (outputs > 1 and type(form) is tuple and form == tuple(range(outputs))):
        return run

    if form == list(range(outputs)):
        return (lambda *values: list(run(*values))) if outputs > 1 else lambda *values: [run(*values)]

    def arranged(*values: Any) -> Any:
        result = run(*values)
        return mapped(lambda _, position: result[position] if outputs > 1 else result, form)

    return arranged
