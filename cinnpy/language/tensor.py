"""Tensors: placeholders, and the results of stages."""

from __future__ import annotations

import itertools
import numbers
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NoReturn

from cinnpy.ir import expr
from cinnpy.ir.errors import DefinitionError
from cinnpy.ir.expr import Buffer, Const, Expr, Load, index, operators
from cinnpy.ir.expr.dtypes import INT64, UINT64, DType, as_dtype
from cinnpy.ir.expr.walk import free_vars, ordered
from cinnpy.ir.nodes.block import Block
from cinnpy.ir.nodes.signature import Requirement
from cinnpy.language.indexing import Indexer
from cinnpy.language.numpy_functions import unsupported
from cinnpy.language.steps import steps_in
from cinnpy.language.traced_call import scalar_arguments, tracing
from cinnpy.language.value import (
    Arithmetic,
    Value,
    as_node,
    as_size,
    cast,
    checked_name,
    operate,
    python_number,
    scalar_vars,
    tensor_operator,
)

Shape = Sequence[int | Value] | int | Value
MAX_RANK = 32
_serials = itertools.count()
_VIEWS = ("slice", "transpose", "reshape", "squeeze", "expand_dims")  # the operators that return a view in NumPy


def _method(name: str) -> Callable[..., Tensor]:
    def method(self: Tensor, /, *args: Any, **keywords: Any) -> Tensor:
        result: Tensor = tensor_operator(name)(self, *args, **keywords)
        return result

    method.__name__, method.__doc__ = name, f"`cn.ops.{name}` of this tensor."
    return method


def _in_place(name: str, symbol: str) -> Callable[[Tensor, Any], Tensor]:
    def method(self: Tensor, other: object) -> Tensor:
        result: Tensor = getattr(self, f"__{name}__")(other)
        source = self
        while source.name in _VIEWS and len(source.inputs) == 1:
            source = source.inputs[0]
        if tracing.get() and not source.blocks:
            warnings.warn(
                f"`{symbol}=` does not change the caller's array {source.name}: under jit it makes a new tensor. "
                f"Write `a = a {symbol} b`, and return the result.",
                stacklevel=2,
            )
        return result

    return method


@dataclass(frozen=True)
class Equivalent:
    """Tells `gradients` to differentiate `define(source)` in place of a stage. Without a source it is a constant.

    `define` takes any number of extra leading axes. It gives one block, which reads no floats but the source's.
    """

    source: Buffer | None = None
    define: Callable[[Tensor], Tensor] = lambda source: source


@dataclass(frozen=True)
class Pullback:
    """A backward pass for `gradients` to use in place of its own, unless something in `fixed` is differentiated.

    `define` takes the stage's cotangent. For each source it gives a tensor, and the element that each point adds to.
    """

    fixed: tuple[Buffer, ...]
    define: Callable[[Tensor], Sequence[tuple[Tensor, Callable[..., Value]]]]


class Tensor(Arithmetic):
    """An n-dimensional value. `T[i, j]` is one element, for use in the definition of another tensor.

    Tensors are made by `placeholder`, `compute` and their like, and never change. Operators, slices and the methods
    that NumPy's arrays have make new ones, as `cn.ops` does.
    """

    # Set on the result of `a == b` or `a != b` on two tensors: the answer by identity, so that `a in some_list` works.
    _truth: bool | None = None

    def __init__(self, name: str, shape: object, dtype: DType, strided: bool = False) -> None:
        extents, requirements = extents_of(shape, name)
        strides = tuple(expr.Var(f"{name}_stride{axis}") for axis in range(len(extents))) if strided else None
        self.buffer = Buffer(name, extents, dtype, strides, tensor=self)
        self.blocks: tuple[Block, ...] = ()  # the blocks that compute it, with each axis bound to its own variable
        # In a cycle: for each block, how many of its leading axes share their loops with the block before.
        self.nesting: tuple[int, ...] = ()
        self.serial = next(_serials)  # numbers the tensors by creation
        self.owner = self  # the tensor that stands for its blocks in the graph, if they compute several
        self.requirements: tuple[Requirement, ...] = requirements
        self.derivatives: dict[Buffer, Equivalent | Pullback] = {}  # for the buffers of its blocks that have a rule

    @property
    def name(self) -> str:
        return self.buffer.name

    @property
    def dtype(self) -> str:
        return self.buffer.dtype.name

    @property
    def shape(self) -> tuple[Any, ...]:
        """An int or a symbolic value for each axis."""
        return tuple(map(as_size, self.buffer.shape))

    @property
    def ndim(self) -> int:
        return len(self.buffer.shape)

    @property
    def size(self) -> Any:
        """The number of elements: an int or a symbolic value."""
        return as_size(self.buffer.size)

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        """The tensors that this one is computed from."""
        if self.owner is not self:
            return (self.owner,)
        own = {buffer for block in self.blocks for buffer in block.buffers}
        return tuple(dict.fromkeys(x.tensor for block in self.blocks for x in block.reads if x not in own))

    def __getitem__(self, key: Any) -> Any:
        indices = key if isinstance(key, tuple) else (key,)
        is_slicing = any(x is None or x is Ellipsis or isinstance(x, slice | Tensor) for x in indices)
        are_numbers = all(not isinstance(x, Value) or scalar_arguments(x.node) for x in indices)
        is_step = any(isinstance(x, Value) and steps_in([x.node]) for x in indices)
        if is_slicing or (0 < len(indices) < self.ndim and (are_numbers or is_step)):
            return tensor_operator("subscript")(self, indices)
        if len(indices) != self.ndim:
            example = ", ".join("ijklmnop"[: self.ndim]) or "()"
            raise DefinitionError(
                f"{self.name} has {self.ndim} axes, but was given {len(indices)} "
                f"{'index' if len(indices) == 1 else 'indices'}. Give one for each axis, as in {self.name}[{example}]."
            )
        nodes = [as_index(value, f"An index of {self.name}") for value in indices]
        if tracing.get() and are_numbers:  # under jit, a negative index counts from the end, as in NumPy
            if all(isinstance(x, Const) for x in nodes) and any(Value(x) < 0 for x in nodes):
                return tensor_operator("subscript")(self, tuple(map(python_number, indices)))[()]
            nodes = list(map(_wrap_negative, nodes, self.buffer.shape))
        return Value(Load(self.buffer, tuple(nodes)))

    def __setitem__(self, key: object, value: object) -> NoReturn:
        raise DefinitionError(f"{self.name} cannot be assigned to. Define a new tensor with cn.compute or cn.scatter.")

    def __deepcopy__(self, memo: object) -> Tensor:
        return self

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError(f"{self.name} has no axes, so it has no length.")
        return self.shape[0].__index__()  # type: ignore[no-any-return]

    def __iter__(self) -> NoReturn:
        raise DefinitionError(f"{self.name} cannot be iterated over. To add its elements up, use cn.reduce_sum.")

    def __array__(self, *args: object, **keywords: object) -> NoReturn:
        raise unsupported("asarray", self, "Use the functions of cn and cn.ops, or call NumPy on the kernel's result.")

    def __bool__(self) -> bool:
        if self._truth is None or tracing.get():
            raise DefinitionError(
                f"The elements of {self!r} are known only when the kernel runs, so Python cannot branch on them. "
                "Write cn.where(condition, a, b), or `is` to ask which tensor it is."
            )
        return self._truth

    def _operate(self, name: str, operands: tuple[Any, ...]) -> Any:
        return tensor_operator("apply")(name, partial(operate, name), *operands)

    def _compare(self, name: str, other: object) -> Any:
        if not isinstance(other, Tensor):
            is_operand = isinstance(other, Value | int | float) or hasattr(other, "__array__")
            return self._operate(name, (self, other)) if is_operand else NotImplemented
        truth = (self is other) == (name == "equal")
        try:
            result = self._operate(name, (self, other))
        except DefinitionError as error:
            if tracing.get():
                raise
            return _Incomparable(truth, error)
        result._truth = truth
        return result

    def __eq__(self, other: object) -> Any:
        return self._compare("equal", other)

    def __ne__(self, other: object) -> Any:
        return self._compare("not_equal", other)

    __hash__ = object.__hash__
    __matmul__ = _method("matmul")
    __iadd__, __isub__, __imul__ = _in_place("add", "+"), _in_place("sub", "-"), _in_place("mul", "*")
    __itruediv__, __ifloordiv__ = _in_place("truediv", "/"), _in_place("floordiv", "//")
    __imod__, __ipow__, __imatmul__ = _in_place("mod", "%"), _in_place("pow", "**"), _in_place("matmul", "@")
    __iand__, __ior__, __ixor__ = _in_place("and", "&"), _in_place("or", "|"), _in_place("xor", "^")
    __ilshift__, __irshift__ = _in_place("lshift", "<<"), _in_place("rshift", ">>")
    sum, prod, max, min = (_method(name) for name in ("sum", "prod", "max", "min"))
    mean, var, std = (_method(name) for name in ("mean", "var", "std"))
    argmax, argmin, any, all = (_method(name) for name in ("argmax", "argmin", "any", "all"))
    cumsum, cumprod, argsort = (_method(name) for name in ("cumsum", "cumprod", "argsort"))
    squeeze, swapaxes, take = _method("squeeze"), _method("swapaxes"), _method("take")

    def astype(self, dtype: object) -> Tensor:
        """`cn.cast` of this tensor."""
        return self if as_dtype(dtype) is self.buffer.dtype else cast(self, dtype)

    def reshape(self, *shape: Any) -> Tensor:
        """`cn.ops.reshape`, with the shape as one argument or several."""
        return _method("reshape")(self, shape[0] if len(shape) == 1 else shape)

    def ravel(self) -> Tensor:
        """The tensor flattened to one axis, in row-major order."""
        return self.reshape(-1)

    def transpose(self, *axes: Any) -> Tensor:
        """`cn.ops.transpose`, with the axes as one argument or several."""
        return _method("transpose")(self, axes[0] if len(axes) == 1 else axes or None)

    @property
    def T(self) -> Tensor:
        """The tensor with its axes reversed."""
        return self.transpose()

    @property
    def mT(self) -> Tensor:
        """The tensor with its last two axes swapped."""
        return self.swapaxes(-2, -1)

    def __repr__(self) -> str:
        return f"Tensor({self.name!r}, {self.dtype}[{', '.join(map(str, self.shape))}])"


class _Incomparable(Arithmetic):
    """The result of `a == b` on tensors whose elements cannot be compared.

    It works as a bool, for list searches, and any other use raises the error.
    """

    def __init__(self, truth: bool, error: DefinitionError) -> None:
        self._truth, self._error = truth, error

    def __bool__(self) -> bool:
        return self._truth

    def _operate(self, name: str, operands: tuple[Any, ...]) -> NoReturn:
        raise self._error

    def __repr__(self) -> str:
        return f"<{self._error}>"


def placeholder(shape: Shape, dtype: object = "float32", name: str | None = None, strided: bool = False) -> Tensor:
    """An input. With `strided=True` the kernel reads a transposed, sliced or broadcast view in place."""
    return Tensor(name_or(name, "input"), shape, as_dtype(dtype), bool(strided))


def fix_strides(view: Tensor, known: tuple[Expr, ...]) -> None:
    """Compiles a new strided placeholder for these strides, which each call then has to have."""
    view.buffer = replace(view.buffer, known_strides=known)
    view.requirements += tuple(
        Requirement(
            operators.apply("equal", var, value), f"{view.name} has other strides than the kernel was built for"
        )
        for var, value in zip(view.buffer.strides or (), known, strict=True)
        if var is not value
    )


def name_or(name: str | None, default: str) -> str:
    return default if name is None else checked_name(name)


def as_index(value: object, role: str) -> Expr:
    node = as_node(value)
    if not node.dtype.is_integer:
        raise DefinitionError(
            f"{role} must be an integer, but `{node}` is {node.dtype}. "
            'Divide with // rather than /, or convert it with cn.cast(x, "int64").'
        )
    if node.dtype is UINT64:  # clamp, or a huge index would wrap to a negative one and count from the end
        node = operators.apply("minimum", node, Const(INT64.limits[1], UINT64))
    return operators.cast(node, INT64)


def _wrap_negative(position: Expr, extent: Expr) -> Expr:
    is_negative = operators.apply("less", position, expr.ZERO)
    return operators.select(is_negative, operators.apply("add", position, extent), position)


def for_shape(value: object) -> object:
    """Specialises `jit`'s scalar arguments to their values if one is negative or too large to be a size in a shape."""
    scalars = scalar_arguments(value.node) if isinstance(value, Value) else {}
    return value if all(0 <= each < index.SIZE_LIMIT for each in scalars.values()) else python_number(value)


def extents_of(shape: object, owner: str) -> tuple[tuple[Expr, ...], tuple[Requirement, ...]]:
    """A shape as index arithmetic on sizes, and the requirements that those sizes must meet."""
    given = list(shape) if isinstance(shape, Sequence) and not isinstance(shape, str) else [shape]
    fixed: list[Any] = [x.node.value if isinstance(x, Value) and isinstance(x.node, Const) else x for x in given]
    if len(fixed) <= MAX_RANK and all(type(x) is int and 0 <= x < index.SIZE_LIMIT for x in fixed):
        return tuple(index.of(x) for x in fixed), ()  # a model's thousands of shapes are nearly all such
    given = list(map(for_shape, given))
    if len(given) > MAX_RANK:
        raise DefinitionError(f"{owner} has {len(given)} axes, and the limit is {MAX_RANK}.")
    for size in given:
        if isinstance(size, numbers.Integral) and int(size) >= index.SIZE_LIMIT:  # `as_index` would clamp a huge one
            raise DefinitionError(f"{owner} would have an axis of {size} elements, which is too many.")
    nodes = [as_index(extent, f"An extent of {owner}") for extent in given]
    for node in nodes:
        if node.has_load or not all(var in scalar_vars for var in node.free):
            raise DefinitionError(f"The shape of {owner} may depend on Vars only, not on indices or data: `{node}`.")
    indexer = Indexer(sizes_in(nodes))
    extents = tuple(indexer.index(node) for node in nodes)
    for extent in extents:
        message = f"{owner} would have an axis of {extent} elements"
        if isinstance(extent, Const) and not 0 <= extent.value < index.SIZE_LIMIT:
            raise DefinitionError(f"{message}, which is {'negative' if extent.value < 0 else 'too many'}.")
        if not isinstance(extent, Const | expr.Var):
            indexer.requirements[Requirement(index.non_negative(extent), f"{message}, which is negative")] = None
    return extents, tuple(indexer.requirements)


def sizes_in(extents: Iterable[Expr]) -> list[expr.Var]:
    return [var for var in ordered(free_vars(extents)) if var.dtype is INT64]
