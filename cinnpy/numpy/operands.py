"""Turns what users pass into traced arrays, and makes new arrays from expressions of their elements."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cinnpy.ir.arith.simplify import simplify
from cinnpy.ir.expr import ONE, TRUE, ZERO, Buffer, Const, Expr, Fault, Load, index
from cinnpy.ir.expr.dtypes import INT32, INT64, UINT64, DType
from cinnpy.ir.expr.operators import all_of, cast, constant, select
from cinnpy.ir.expr.walk import load_rewriter
from cinnpy.language.cycles import made_since
from cinnpy.language.lowering import nesting_of
from cinnpy.language.tensor import MAX_RANK, Tensor, as_index, placeholder
from cinnpy.language.traced_call import specialise
from cinnpy.language.value import Value
from cinnpy.numpy.arrays import Array, Mask, Scalar, Traced, number, whole
from cinnpy.numpy.program import AXES, Operator
from cinnpy.numpy.recording import current, refusal, users_line

Extents = tuple[Expr, ...]
_MAX_EMBEDDED = 16  # elements: a constant array up to this size is written into the code


def element_type(dtype: Any) -> DType:
    name = np.dtype(dtype).name
    if name not in DType.__members__:
        advice = (
            "Keep the real and imaginary parts in two arrays." if "complex" in name else "Use bools, ints or floats."
        )
        raise refusal(f"arrays of {name} are not supported", advice)
    return DType[name]


def is_weak(value: Any) -> bool:
    return value.is_weak if isinstance(value, Scalar) else type(value) in (bool, int, float)


def has_traced(value: Any) -> bool:
    if isinstance(value, Traced):
        return True
    return isinstance(value, list | tuple) and any(map(has_traced, value))


def as_array(value: Any) -> Array:
    if isinstance(value, Array):
        return value
    if isinstance(value, Scalar):
        return new_array("scalar", (), value.node)
    if has_traced(value):
        return np.stack([as_array(each) for each in value])  # type: ignore[return-value]
    return constant_array(np.asarray(value))


def constant_array(values: Any, frozen: str = "") -> Array:
    """A copy of a NumPy array. With the reason `frozen`, it cannot be changed."""
    trace, dtype = current(), element_type(values.dtype)
    if type(values) is not np.ndarray:
        raise refusal(f"{type(values).__name__} is not supported", "Use a plain array.")
    copy, extents = np.array(values, dtype.numpy, order="C"), tuple(map(index.of, values.shape))
    flat = copy.reshape(-1)
    bits = flat.view(f"u{flat.itemsize}")
    if copy.size <= _MAX_EMBEDDED or np.all(bits == bits[0]):
        items = flat[:_MAX_EMBEDDED].tolist() or [0]
        value: Expr = Const(items[-1], dtype)
        for k in reversed(range(len(items) - 1)):
            value = select(index.less_equal(flat_position(extents), k), Const(items[k], dtype), value)
    else:
        key = dtype, extents, hashlib.sha256(bits.data).digest()
        source = trace.sources.setdefault(key, Buffer("constant", extents, dtype))
        trace.constants[source], value = copy, Load(source, AXES[: copy.ndim])
    array = new_array("constant", extents, value, values.flags.c_contiguous)
    trace.logged(lambda: trace.known.update({array.buffer: lambda: copy}))
    if frozen:
        trace.frozen[array.buffer] = frozen
        trace.captured.add(array.buffer)
    return array


def flat_position(extents: Sequence[Expr], point: Sequence[Expr] = AXES) -> Expr:
    position: Expr = ZERO
    for at, extent in zip(point, extents, strict=False):
        position = position * extent + at
    return position


def new_array(name: str, extents: Sequence[Expr], value: Expr, is_row_major: bool = True) -> Array:
    if len(extents) > MAX_RANK:
        raise refusal(f"the array would have {len(extents)} axes", f"The limit is {MAX_RANK}.")
    return whole(current().stage(name, extents, value), is_row_major)


def is_row_major(*operands: Any) -> bool:
    """Whether NumPy would make a result of these operands row-major. It follows their order in memory."""
    for each in [x for x in operands if isinstance(x, Array) and x.ndim > 1]:
        steps = [abs(x) for x, extent in zip(each.layout or (), each.extents, strict=False) if x and extent is not ONE]
        if each.layout is None or steps != sorted(steps, reverse=True):
            return False
    return True


def result_of(name: str, extents: Sequence[Expr], value: Expr, *operands: Any) -> Any:
    """What a NumPy function returns: an array, or a scalar if there are no axes."""
    if extents:
        return new_array(name, extents, value, is_row_major(*operands)).but(mask=common_mask(operands))
    return number(current().snapshot(name, value))


def common_mask(operands: Sequence[Any]) -> Mask | None:
    masks = [x.mask for x in operands if isinstance(x, Array) and x.mask]
    for each in [x for x in operands if isinstance(x, Array)] if masks else ():
        is_same = each.mask is not None and bool(each.mask.fingerprints & masks[0].fingerprints)
        rank = max(x.ndim for x in operands if isinstance(x, Array))
        if (each.ndim < rank or not is_same) if each.mask else (each.ndim == rank and each.extents[0] is not ONE):
            raise data_shaped("an array that a mask selected meets one that another mask, or none, did")
    return masks[0] if masks else None


def data_shaped(problem: str) -> Exception:
    return refusal(
        f"{problem}, and a shape that depends on data is not supported",
        "Keep the whole array, and use np.where(mask, x, fill) or a reduction's where=.",
    )


def dense(value: Any) -> Array:
    """An array that no mask has selected."""
    if (array := as_array(value)).mask:
        raise data_shaped("this needs the positions of the elements that a mask selected")
    return array


def fixed(value: Any) -> Array:
    """An array of a constant shape."""
    if not (array := dense(value)).is_fixed:
        raise current().need_value(
            "this needs an array of a constant shape, and the length of a slice varies",
            "Take a slice of constant length, or use np.where on the whole array.",
        )
    return array


def extents_of(value: Any) -> Extents:
    return value.extents if isinstance(value, Array) else ()


def same_extent(a: Expr, b: Expr) -> bool:
    ranges = current().scope.ranges
    return a is b or simplify(all_of([index.less_equal(a, b), index.less_equal(b, a)]), ranges) is TRUE


def broadcast(*shapes: Extents) -> Extents:
    result = [ONE] * max(map(len, shapes), default=0)
    found: list[Expr] = list(result)
    for shape in shapes:
        for axis, extent in enumerate(shape, len(found) - len(shape)):
            if found[axis] is ONE:
                found[axis] = extent
            elif extent is not ONE and not same_extent(extent, found[axis]):
                raise mismatch(f"the shapes {' and '.join(map(str, shapes))} do not broadcast", extent - found[axis])
    return tuple(found)


def mismatch(problem: str, difference: Expr) -> Exception:
    if isinstance(difference, Const):
        return refusal(problem, "NumPy would raise a ValueError.")
    advice = "Give the slices the same bounds, and keep those within the arrays."
    return current().need_value(f"{problem}, as far as can be proved", advice, difference)


def spread(value: Any, to: Extents, dtype: DType | None = None, point: Sequence[Expr] = AXES) -> Expr:
    """The element at `point` of an operand that is broadcast to the shape `to`."""
    if isinstance(value, Array):
        own = point[len(to) - len(value.extents) : len(to)]
        node: Expr = value.at([ZERO if extent is ONE else at for extent, at in zip(value.extents, own, strict=True)])
    elif isinstance(value, Scalar):
        node = value.node
        if value.is_weak and node.dtype is INT64 and dtype is not None and dtype.is_integer:
            node = _fitting(node, dtype)
    elif is_weak(value):
        wanted = dtype or element_type(type(value))
        if wanted.is_integer and type(value) is int and not wanted.limits[0] <= value <= wanted.limits[1]:
            raise refusal(f"the Python integer {value} is out of bounds for {wanted}", "NumPy would raise an error.")
        node = constant(value, wanted)
    else:
        node = Const(value.item(), element_type(value.dtype))
    return node if dtype is None else converted(node, dtype)


def _fitting(node: Expr, dtype: DType) -> Expr:
    low, high = dtype.limits[0], min(dtype.limits[1], INT64.limits[1])
    least, most = current().scope.ranges.interval(node) if is_index(node) else INT64.limits
    if low <= least and most <= high:
        return node
    return checked(((Value(node) >= low) & (Value(node) <= high)).node, node, f"a Python int does not fit {dtype}")


def converted(node: Expr, dtype: DType) -> Expr:
    """NumPy converts a float to a wide integer first, so that 256.0 and -1.0 wrap round in a narrower one."""
    if not (node.dtype.is_float and dtype.is_integer):
        return cast(node, dtype)
    if dtype is UINT64:
        return select((Value(node) < 0).node, cast(cast(node, INT64), dtype), cast(node, dtype))
    return cast(cast(node, INT32 if dtype.limits[1] <= INT32.limits[1] else INT64), dtype)


def operand(value: Any) -> Any:
    """An array or a scalar, traced or not."""
    if isinstance(value, Traced | np.generic) or is_weak(value):
        return value
    if isinstance(value, complex):
        element_type(complex)
    return as_array(value)


def dtype_of(value: Any) -> Any:
    """For NumPy's promotion: a dtype, or a Python number that stands for its kind."""
    if isinstance(value, Scalar) and value.is_weak:
        return value.__class__()
    return value if is_weak(value) else value.dtype


def map_elements(name: str, fn: Callable[..., Any], *operands: Any) -> Any:
    """`fn` of the broadcast operands, as `Value`s of their own types."""
    given = [*map(operand, operands)]
    extents = broadcast(*map(extents_of, given))
    return result_of(name, extents, fn(*[Value(spread(x, extents)) for x in given]).node, *given)


def position(value: Any) -> Expr:
    """An integer as an index. An argument's value is compiled in, so that loops and shapes are known."""
    if not isinstance(value, Traced):
        return index.of(max(-index.SIZE_LIMIT, min(value.__index__(), index.SIZE_LIMIT)))
    if value.dtype.kind not in "iu":
        raise TypeError(f"an integer is needed here, not a {value.dtype}")
    node = value.scalar().node
    given = specialise(node)
    return as_index(Value(node), "An index") if given is None else position(given)


def is_index(node: Expr) -> bool:
    """Whether it is index arithmetic on the counters of loops, and so cannot overflow."""
    scope = current().scope
    is_small = node.dtype is INT64 and not node.has_load and node.free <= scope.counters
    return is_small and all(abs(bound) <= index.SIZE_LIMIT for bound in scope.ranges.interval(node))


def checked(condition: Expr, value: Expr, problem: str) -> Expr:
    """`value`. The call raises an ArgumentError if it is needed where `condition` is false."""
    return select(condition, value, Fault(f"{users_line()}: {problem}", value.dtype))


def required(condition: Any, value: Any, problem: str) -> Any:
    """`checked`, for arrays and scalars."""
    return map_elements("checked", lambda test, x: Value(checked(test.node, x.node, problem)), condition, value)


def known(value: Any, role: str) -> Any:
    """The plain value of something that the code is specialised on."""
    if isinstance(value, Scalar):
        return int(value) if value.dtype.kind in "iu" else float(value)
    if not has_traced(value):
        return value
    if isinstance(value, list | tuple):
        return [known(each, role) for each in value]
    if (values := value.folded()) is None:
        raise ValueError(f"{role} must not depend on the function's arrays")
    return values


def through_operator(function: Callable[..., Tensor], *arrays: Any) -> Array:
    """Calls a function of tensors, such as one of `cn.ops`."""
    trace, given = current(), [*map(fixed, arrays)]
    copies = [new_array("operand", x.extents, x.element).buffer for x in given]

    def make() -> Buffer:
        inputs = [placeholder(x.shape, x.element_type) for x in given]
        result = function(*inputs)
        sources = {tensor.buffer: copy for tensor, copy in zip(inputs, copies, strict=True)}
        owners = [x for x in made_since(inputs[0], [result]) if x.owner is x and x.blocks]
        blocks, nesting = [y for x in owners for y in x.blocks], [y for x in owners for y in nesting_of(x)]
        rule = load_rewriter(lambda x: Load(sources.get(x.buffer, x.buffer), x.indices))
        trace.append(Operator(tuple(blocks), tuple(nesting)).rewritten(rule))
        return sources.get(result.buffer, result.buffer)

    source = whole(trace.logged(make))
    return new_array(source.buffer.name, source.extents, source.element, is_row_major(*given))
