"""The stand-ins for NumPy's arrays and scalars. Their operators and methods call NumPy, which dispatches back."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from cinnpy.ir.expr import Buffer, Const, Expr, Load, index
from cinnpy.ir.expr.dtypes import BOOL, DType
from cinnpy.ir.expr.evaluate import evaluate
from cinnpy.ir.expr.operators import cast
from cinnpy.ir.expr.walk import substitute
from cinnpy.ir.support.hooks import Hook
from cinnpy.language.traced_call import specialise
from cinnpy.numpy.program import AXES
from cinnpy.numpy.recording import current, refusal

call_function: Hook[[Any, Sequence[Any], dict[str, Any]], Any] = Hook()
call_ufunc: Hook[[np.ufunc, str, Sequence[Any], dict[str, Any]], Any] = Hook()
apply_operator: Hook[[np.ufunc, Sequence[Any]], Any] = Hook()
get_item: Hook[[Array, Any], Any] = Hook()
set_item: Hook[[Array, Any, Any], None] = Hook()
iterate_over: Hook[[Any], Iterator[Any]] = Hook()

_OPERATORS = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "truediv": np.divide, "floordiv": np.floor_divide,
    "mod": np.remainder, "pow": np.power, "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor,
    "lshift": np.left_shift, "rshift": np.right_shift, "matmul": np.matmul, "divmod": np.divmod,
}  # fmt: skip
_OTHER_OPERATORS = {
    "lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal, "eq": np.equal, "ne": np.not_equal,
    "neg": np.negative, "pos": np.positive, "abs": np.absolute, "invert": np.invert,
}  # fmt: skip
# The methods that are NumPy's function of the same name.
METHODS = (
    "all", "any", "argmax", "argmin", "argsort", "clip", "conj", "conjugate", "cumprod", "cumsum", "diagonal", "dot",
    "max", "mean", "min", "nonzero", "prod", "ravel", "repeat", "round", "searchsorted", "squeeze", "std", "sum",
    "swapaxes", "take", "trace", "var",
)  # fmt: skip
_PYTHON_TYPES: dict[str, type] = {"b": bool, "i": int, "f": float}


class Traced:
    """What an array and a scalar have in common."""

    if TYPE_CHECKING:

        @property
        def shape(self) -> tuple[Any, ...]: ...
        @property
        def ndim(self) -> int: ...
        @property
        def element_type(self) -> DType: ...

    def __array_function__(self, function: Any, types: object, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
        return call_function(function, args, keywords)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **keywords: Any) -> Any:
        return call_ufunc(ufunc, method, inputs, keywords)

    def __array__(self, *args: object, **keywords: object) -> NoReturn:
        raise refusal(
            "a NumPy array that the trace does not follow is given a value that only the kernel will know",
            "Pass that array as an argument, or make it in the function or in a helper that it calls by name.",
        )

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.element_type.numpy

    @property
    def itemsize(self) -> int:
        return self.element_type.itemsize

    @property
    def size(self) -> Any:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> Any:
        return self.size * self.itemsize

    @property
    def T(self) -> Any:
        return np.transpose(self)

    @property
    def mT(self) -> Any:
        return np.swapaxes(self, -1, -2)

    @property
    def real(self) -> Any:
        return self

    def astype(self, dtype: Any, **keywords: Any) -> Any:
        return call_function(np.astype, (self, dtype), keywords)

    def copy(self, order: str = "C") -> Any:
        return call_function(np.copy, (self, order), {}) if self.ndim else self.astype(self.dtype)

    def __copy__(self) -> Any:
        return self.copy()

    def __deepcopy__(self, memo: object) -> Any:
        return self.copy()

    def reshape(self, *shape: Any, **keywords: Any) -> Any:
        return call_function(np.reshape, (self, shape[0] if len(shape) == 1 else shape), keywords)

    def transpose(self, *axes: Any) -> Any:
        return call_function(np.transpose, (self, axes[0] if len(axes) == 1 else axes or None), {})

    def flatten(self, order: str = "C") -> Any:
        return call_function(np.ravel, (self.copy(), order), {})

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"'numpy.ndarray' object has no attribute {name!r}")
        raise refusal(f"ndarray.{name} is not supported", "Use it on the function's result, outside the function.")

    def scalar(self) -> Scalar:
        raise NotImplementedError

    def item(self) -> Any:
        own = self.scalar()
        return number(cast(own.node, DType[np.dtype(_PYTHON_TYPES.get(own.dtype.kind, int)).name]), is_weak=True)

    def __bool__(self) -> bool:
        node = cast(self.scalar().node, BOOL)
        known = node.value if isinstance(node, Const) else specialise(node)
        return current().branch(node) if known is None else bool(known)

    def _number(self, kind: str) -> Any:
        node = self.scalar().node
        known = node.value if isinstance(node, Const) else specialise(node)
        if known is None:
            raise current().need_value(
                f"Python needs {kind} here, such as a shape or an index of a list, and only the kernel will know it",
                "Pass a size as an argument, keep values in arrays and not in lists, and use NumPy's own functions.",
                node,
            )
        return known

    def __index__(self) -> int:
        if self.dtype.kind not in "iub":
            raise TypeError(f"'numpy.{self.dtype}' object cannot be interpreted as an integer")
        return int(self._number("an int"))

    def __int__(self) -> int:
        return int(self._number("an int"))

    def __float__(self) -> float:
        return float(self._number("a float"))

    def __format__(self, spec: str) -> str:
        return format(self._number("a number"), spec)

    def __str__(self) -> str:
        return repr(self) if self.ndim else format(self)


def _define_methods() -> None:
    for name, ufunc in (_OPERATORS | _OTHER_OPERATORS).items():
        setattr(Traced, f"__{name}__", lambda *operands, ufunc=ufunc: apply_operator(ufunc, operands))
    for name, ufunc in _OPERATORS.items():
        setattr(Traced, f"__r{name}__", lambda a, b, ufunc=ufunc: apply_operator(ufunc, (b, a)))
        setattr(Array, f"__i{name}__", lambda a, b, ufunc=ufunc: call_ufunc(ufunc, "__call__", (a, b), {"out": (a,)}))
    for name in METHODS:
        setattr(Traced, name, lambda *args, _name=name, **keywords: getattr(np, _name)(*args, **keywords))


class Scalar(Traced):
    """A NumPy scalar or, if `is_weak`, a Python number, which takes the type of what it meets."""

    shape, ndim = (), 0

    def __init__(self, node: Expr, is_weak: bool = False) -> None:
        self.node, self.is_weak = node, is_weak

    @property
    def element_type(self) -> DType:
        return self.node.dtype

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # for the user's `isinstance`
        return _PYTHON_TYPES[self.dtype.kind] if self.is_weak else self.dtype.type

    def scalar(self) -> Scalar:
        return self

    def __hash__(self) -> int:
        return hash(self._number("a number"))

    def __round__(self, digits: int | None = None) -> Any:
        if digits is not None:
            return np.round(self, digits) if not self.is_weak else round(self._number("a number"), digits)
        return (np.rint(self) if self.element_type.is_float else self).astype(int).item()

    def __getitem__(self, key: Any) -> Any:
        return call_function(np.asarray, (self,), {})[key]

    def __setitem__(self, key: Any, value: Any) -> NoReturn:
        raise refusal("a scalar does not support item assignment", "NumPy would raise an error.")

    __iter__ = None

    def __repr__(self) -> str:
        return f"<traced {self.dtype}>"


def number(node: Expr, is_weak: bool = False) -> Any:
    """A scalar, which is a plain one if it is a constant."""
    if isinstance(node, Const):
        return node.value if is_weak else node.dtype.numpy.type(node.value)
    return Scalar(node, is_weak)


@dataclass(frozen=True, eq=False)
class Mask:
    """The points of its leading axes that `x[mask]` took of an array."""

    chosen: Array
    fingerprints: frozenset[object]
    line: str


@dataclass(frozen=True, eq=False, repr=False)
class Array(Traced):
    """A view of a buffer: its element at `AXES` is `element`.

    `layout` has the strides that NumPy would give it, if those are known. With a `mask`, it is the result of `x[mask]`,
    and keeps all the elements of `x`.
    """

    element: Load
    extents: tuple[Expr, ...]
    layout: tuple[int, ...] | None = None
    mask: Mask | None = None
    is_writeable: bool = True

    __hash__ = None  # type: ignore[assignment]

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # for the user's `isinstance`
        return np.ndarray

    @property
    def buffer(self) -> Buffer:
        return self.element.buffer

    @property
    def element_type(self) -> DType:
        return self.element.dtype

    @property
    def ndim(self) -> int:
        return len(self.extents) - (self.mask.chosen.ndim - 1 if self.mask else 0)

    @property
    def shape(self) -> tuple[Any, ...]:
        own = tuple(number(extent, is_weak=True) for extent in self.extents)
        return (self.mask.chosen.sum().item(), *own[self.mask.chosen.ndim :]) if self.mask else own

    @property
    def is_fixed(self) -> bool:
        return self.mask is None and all(isinstance(extent, Const) for extent in self.extents)

    def at(self, point: Sequence[Expr]) -> Load:
        load = substitute(self.element, dict(zip(AXES, point, strict=False)))
        assert isinstance(load, Load)
        return load

    def viewed(self, point: Sequence[Expr], extents: Sequence[Expr], layout: Sequence[int] | None) -> Array:
        """The view whose element at `AXES` is this one's at `point`."""
        own = None if layout is None else tuple(layout)
        return Array(self.at(point), tuple(extents), own, self.mask, self.is_writeable)

    def is_same_view(self, other: Array) -> bool:
        """Equal elements are not enough: `a[:1]` has those of `a`."""
        return self.element is other.element and self.extents == other.extents and self.mask is other.mask

    def but(self, **changes: Any) -> Array:
        """`dataclasses.replace` would be misled by `__class__`."""
        return Array(**vars(self) | changes)

    def folded(self) -> Any:
        """The elements, if they depend on no argument, and else None."""
        whole = current().values_of(self.buffer) if self.is_fixed and self.element.free <= set(AXES) else None
        if whole is None or any(x.has_load for x in self.element.indices):
            return None
        if not self.size:
            return np.empty(self.shape, self.dtype)
        grid = dict(zip(AXES, np.indices(self.shape, sparse=True), strict=False))
        return np.broadcast_to(whole()[tuple(evaluate(x, grid) for x in self.element.indices)], self.shape).copy()

    def scalar(self) -> Scalar:
        if not self.is_fixed or self.size != 1:
            raise refusal("Python needs one value here, and this is an array", "Use .any(), .all() or np.where.")
        known = self.folded()
        if known is not None:
            return Scalar(Const(known.item(), self.element_type))
        return Scalar(current().snapshot(self.buffer.name + "_item", self.at([index.of(0)] * self.ndim)))

    @property
    def flat(self) -> Any:
        """If it has to be a copy, a change to it would be lost."""
        found: Any = np.reshape(self, -1)
        return found.but(is_writeable=self.is_writeable and found.buffer is self.buffer)

    def tolist(self) -> Any:
        return [each.tolist() if each.ndim else each.item() for each in list(self)] if self.ndim else self.item()

    def fill(self, value: Any) -> None:
        self[...] = value

    def sort(self, axis: int = -1, **keywords: Any) -> None:
        self[...] = np.sort(self, axis, **keywords)

    def __getitem__(self, key: Any) -> Any:
        return get_item(self, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        set_item(self, key, value)

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError("len() of unsized object")
        return operator.index(self.shape[0])

    def __iter__(self) -> Iterator[Any]:
        return iterate_over(self)

    def __reversed__(self) -> Any:
        return self[::-1]

    def __contains__(self, value: Any) -> bool:
        return bool(np.any(self == value))

    def __repr__(self) -> str:
        return f"<traced {self.dtype}[{', '.join(map(str, self.extents))}]>"


def row_major(extents: Sequence[Expr]) -> tuple[int, ...] | None:
    sizes = [index.as_int(extent) for extent in extents[1:]]
    return None if None in sizes else tuple(math.prod(x or 1 for x in sizes[k:]) for k in range(len(extents)))


def whole(buffer: Buffer, is_row_major: bool = True) -> Array:
    layout = row_major(buffer.shape) if is_row_major or len(buffer.shape) < 2 else None
    return Array(Load(buffer, AXES[: len(buffer.shape)]), buffer.shape, layout)


_define_methods()
