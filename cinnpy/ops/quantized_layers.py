"""Linear layers and convolutions on quantized weights."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from cinnpy.ir.expr import ZERO, Const, Expr, index
from cinnpy.ir.expr.dtypes import FLOAT32, INT32, DType, as_dtype
from cinnpy.language.reductions import reduce_axis, reduce_sum
from cinnpy.language.tensor import Tensor
from cinnpy.language.traced_call import expected
from cinnpy.language.value import Value, call, cast
from cinnpy.ops.quantization import Codes, Grid, Point, last_extent
from cinnpy.ops.shapes import Definition, Extents, running_over
from cinnpy.ops.windows import Pair, correlation, of_images

# With so few rows a layer is bound by reading its weights, so it must read them once, and store none.
FEW_ROWS = 8
_EXACT_TERMS = 33025  # 255 * 255 times this fits an int32


def quantized_linear(
    input: Tensor,
    weight: Tensor,
    input_scale: Any,
    weight_scale: Any,
    bias: Tensor | None = None,
    *,
    input_zero_point: Any = 0,
    weight_zero_point: Any = 0,
    output_scale: Any = None,
    output_zero_point: Any = 0,
    dtype: object = None,
) -> Tensor:
    """`input @ weight.T + bias` on int8 or uint8 tensors, summed exactly in int32.

    The weight's scale and zero point may be vectors, with an element for each output feature. `bias` is a float, or an
    int32 in units of the two scales. The result is float32, or with `output_scale` is quantized to the input's type.
    `dtype` asks for another.
    """
    op = Definition("quantized_linear", input, weight)
    depth = _depth(op, input, weight.buffer.shape)
    layer = _IntegerLayer(op, input, weight, input_scale, weight_scale, input_zero_point, weight_zero_point)
    shape, r = (*input.buffer.shape[:-1], weight.buffer.shape[0]), reduce_axis(Value(depth), "r")
    x, correction = layer.prepared_input(_has_few_rows(input))

    def element(*at: Value) -> Value:
        w = layer.weights.centred(cast(weight[at[-1], r], INT32), at[-1:])
        return reduce_sum(cast(x[*at[:-1], r], INT32) * w, r, dtype=INT32)

    return layer.result(op.stage(shape, element, "sum"), -1, correction, bias, output_scale, output_zero_point, dtype)


def quantized_conv2d(
    input: Tensor,
    weight: Tensor,
    input_scale: Any,
    weight_scale: Any,
    bias: Tensor | None = None,
    stride: Pair = 1,
    padding: Pair | str = 0,
    dilation: Pair = 1,
    groups: int = 1,
    *,
    input_zero_point: Any = 0,
    weight_zero_point: Any = 0,
    output_scale: Any = None,
    output_zero_point: Any = 0,
    dtype: object = None,
) -> Tensor:
    """`conv2d` on int8 or uint8 tensors, with the arguments of `quantized_linear`. The padding stands for 0.0."""
    op = of_images("quantized_conv2d", input)
    layer = _IntegerLayer(op, input, op.tensor(weight), input_scale, weight_scale, input_zero_point, weight_zero_point)
    x, correction = layer.prepared_input(has_few_rows=False)
    w = weight if layer.weights.is_symmetric else layer.centred(weight, layer.weights, "weight")
    fill = layer.inputs.zero() if x is input else 0
    total = op.stage(*correlation(op, x, w, stride, padding, dilation, groups, INT32, fill), "sum")
    return layer.result(total, -3, correction, bias, output_scale, output_zero_point, dtype)


def weight_only_linear(
    input: Tensor,
    weight: Tensor,
    scale: Any,
    zero_point: Any = 0,
    bias: Tensor | None = None,
    *,
    group_size: int | None = None,
    bits: int | None = None,
) -> Tensor:
    """`input @ dequantize(weight).T + bias` for a float `input`, in its type. The weights are never stored as floats.

    `scale` and `zero_point` are each a number, a vector with an element for each output feature, or with `group_size`
    a matrix with one for each group of input features. `bits=4` takes weights as `quantize` packs them.
    """
    op = Definition("weight_only_linear", input, weight)
    work, codes = op.floating(input), Codes(op, weight.buffer.dtype, bits)
    whole = codes.shape_of(weight)
    depth, shape = _depth(op, input, whole), (*input.buffer.shape[:-1], *whole[:1])
    grid = Grid(op, whole, codes, scale, zero_point, 0 if group_size is None else 1, group_size, work)
    if bias is not None:
        op.match(bias, whole[:1], "bias")

    def weight_at(code: Value, at: Point) -> Value:
        """A scale for the whole row is applied to the sum."""
        return cast(grid.centred(code, at), work) if group_size is None else grid.decoded(code, at)

    size, known = depth if group_size is None else Const(group_size), expected(depth)
    has_whole_groups = group_size is None or (
        known is not None and known % group_size == group_size % (1 + codes.is_packed) == 0
    )
    if _has_few_rows(input) and has_whole_groups:
        op.same(depth % size if group_size else ZERO, ZERO, f"{depth} features do not make whole groups")
        element = _decoding_sum(op, input, weight, codes, grid, work, depth // size if group_size else None, size)
    else:
        r, decoded = (
            reduce_axis(Value(depth), "r"),
            op.stage(whole, lambda *at: weight_at(codes.element(weight, at), at), "weight"),
        )

        def element(*at: Value) -> Value:
            return reduce_sum(cast(input[*at[:-1], r], work) * decoded[at[-1], r], r)

    total = op.stage(shape, element, "sum")

    def finished(*at: Value) -> Value:
        value: Value = total[at] if group_size else total[at] * grid.scale(at[-1:])
        return cast(value if bias is None else value + cast(bias[at[-1]], work), input.dtype)

    return op.stage(shape, finished)


def _decoding_sum(
    op: Definition,
    input: Tensor,
    weight: Tensor,
    codes: Codes,
    grid: Grid,
    work: DType,
    groups: Expr | None,
    size: Expr,
) -> Callable[..., Value]:
    """A sum over the weights' bytes, group by group, that decodes each where it is used."""
    per_byte, (*rows, depth) = 1 + codes.is_packed, input.buffer.shape
    # The inputs that meet the low halves, and those that meet the high ones, are each made adjacent.
    parts = op.stage(
        (*rows, Const(per_byte), depth // per_byte),
        lambda *at: cast(input[*at[:-2], at[-1] * per_byte + at[-2]], work),
        "input",
    )
    *outer, inner = over = running_over([*filter(None, [groups]), size // per_byte])
    first = outer[0].node * size if outer else ZERO
    byte = Value(first // per_byte + inner.node)

    def element(*at: Value) -> Value:
        place, stored = (at[-1], Value(first)), weight[at[-1], byte]
        held = codes.halves(stored) if codes.is_packed else (cast(stored, INT32),)
        pairs = [(parts[*at[:-1], k, byte], cast(grid.centred(x, place), work)) for k, x in enumerate(held)]
        term: Value = pairs[0][0] * pairs[0][1]
        for x, w in pairs[1:]:
            term = call("multiply_add", x, w, term)
        return reduce_sum(term * grid.scale(place) if outer else term, over)

    return element


def _depth(op: Definition, input: Tensor, weights: Extents) -> Expr:
    if len(weights) != 2:
        raise op.error(f"weight must be (output features, input features), not of shape {weights}")
    features = last_extent(op, input.buffer.shape)
    return op.same(features, weights[1], f"the input has {features} features, but the weight takes {weights[1]}")


def _has_few_rows(input: Tensor) -> bool:
    rows = expected(index.product(input.buffer.shape[:-1]))
    return rows is not None and rows <= FEW_ROWS


class _IntegerLayer:
    """What a linear layer and a convolution on integers share. The weight's first axis is the output feature."""

    def __init__(
        self,
        op: Definition,
        input: Tensor,
        weight: Tensor,
        input_scale: Any,
        weight_scale: Any,
        input_zero: Any,
        weight_zero: Any,
    ) -> None:
        for role, tensor in (("input", input), ("weight", weight)):
            if tensor.buffer.dtype not in (DType.int8, DType.uint8):
                raise op.error(f"{role} must be int8 or uint8, not {tensor.dtype}")
        terms = index.product(weight.buffer.shape[1:])
        op.require(
            index.less_equal(terms, _EXACT_TERMS), f"a sum of more than {_EXACT_TERMS} terms might overflow int32"
        )
        self._op, self._input, self._weight = op, input, weight
        self.inputs = Grid(
            op, input.buffer.shape, Codes(op, input.buffer.dtype), input_scale, input_zero, prefix="input_"
        )
        self.weights = Grid(
            op, weight.buffer.shape, Codes(op, weight.buffer.dtype), weight_scale, weight_zero, 0, prefix="weight_"
        )

    def centred(self, tensor: Tensor, grid: Grid, part: str) -> Tensor:
        return self._op.stage(
            tensor.buffer.shape, lambda *at: cast(grid.centred(cast(tensor[at], INT32), at), "int16"), part
        )

    def prepared_input(self, has_few_rows: bool) -> tuple[Tensor, Tensor | None]:
        """The input to multiply, and what its zero point then adds to each output feature, if anything.

        Bytes have the fastest instructions, so they are left as they are where another pass over the weights pays.
        """
        if self.inputs.is_symmetric:
            return self._input, None
        if has_few_rows or not self.weights.is_symmetric:
            return self.centred(self._input, self.inputs, "input"), None
        features, *others = self._weight.buffer.shape
        over = running_over(others)
        return self._input, self._op.stage(
            [features],
            lambda f: reduce_sum(cast(self._weight[f, *over], INT32) * self.inputs.zero(), over, dtype=INT32),
            "offset",
        )

    def result(
        self,
        total: Tensor,
        axis: int,
        correction: Tensor | None,
        bias: Tensor | None,
        scale: Any,
        zero: Any,
        dtype: object,
    ) -> Tensor:
        op, shape = self._op, total.buffer.shape
        result = as_dtype(dtype or (FLOAT32 if scale is None else self._input.dtype))
        if result.is_float != (scale is None):
            raise op.error(f"a result of type {result} {'takes no' if result.is_float else 'needs an'} output_scale")
        outputs = None if scale is None else Grid(op, shape, Codes(op, result), scale, zero, prefix="output_")
        if bias is not None:
            op.match(bias, (shape[axis],), "bias")
            if not bias.buffer.dtype.is_float and bias.buffer.dtype is not INT32:
                raise op.error(f"bias must be a float or int32, not {bias.dtype}")

        def element(*at: Value) -> Value:
            feature = at[axis]
            exact: Value = total[at] if correction is None else total[at] - correction[feature]
            steps, offset = cast(exact, FLOAT32), None if bias is None else cast(bias[feature], FLOAT32)
            if bias is not None and bias.buffer.dtype is INT32:
                steps, offset = steps + offset, None
            value = steps * (self.inputs.scale() * self.weights.scale([feature]))
            value = value if offset is None else value + offset
            return outputs.encoded(value) if outputs else cast(value, result)

        return op.stage(shape, element)
