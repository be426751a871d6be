"""Instructions in plain LLVM, which any processor runs. They reach what the library's cannot on this one."""

from functools import cache

import cinnpy as cn
from cinnpy.instructions.definitions import dots, matrix_product

_LLVM = {"float32": "float", "int8": "i8", "uint8": "i8", "int32": "i32", "int64": "i64"}


def _widened(tensor, total):
    name, wide, words = tensor.name, f"<{tensor.size} x {_LLVM[total]}>", f"<{tensor.size} x i32>"
    if tensor.dtype == "bfloat16":
        return f"""
            %{name}.low = zext <{tensor.size} x i16> %{name} to {words}
            %{name}.high = shl {words} %{name}.low, splat (i32 16)
            %{name}.wide = bitcast {words} %{name}.high to {wide}"""
    step = "bitcast" if tensor.dtype == total else "zext" if tensor.dtype == "uint8" else "sext"
    return f"%{name}.wide = {step} <{tensor.size} x {_LLVM[tensor.dtype]}> %{name} to {wide}"


def _products(definition, left, right):
    """Adds up `a[left[k]] * b[right[k]]`, for as many adjacent `k` as there are terms in a result."""
    lanes, total, lines = definition.size, _LLVM[definition.dtype], []
    is_float, depth = total == "float", len(left) // lanes
    for tensor, picks in zip(sorted(definition.inputs, key=lambda x: x.name), (left, right), strict=True):
        name, wide = tensor.name, f"<{tensor.size} x {total}>"
        lines.append(_widened(tensor, definition.dtype))
        for r in range(depth):
            mask = ", ".join(f"i32 {k}" for k in picks[r::depth])
            lines.append(f"%{name}{r} = shufflevector {wide} %{name}.wide, {wide} poison, <{lanes} x i32> <{mask}>")
    sums, prefix = f"<{lanes} x {total}>", "f" * is_float
    for r in range(depth):
        lines += [
            f"%p{r} = {prefix}mul {sums} %a{r}, %b{r}",
            f"%s{r} = {prefix}add {sums} {f'%s{r - 1}' if r else '%acc'}, %p{r}",
        ]
    return "\n".join([*lines, f"ret {sums} %s{depth - 1}"])


def plain_dots(name, lanes, depth, *types):
    definition = dots(lanes, depth, *types)
    return cn.Instruction(name, definition, llvm=_products(definition, *[range(lanes * depth)] * 2))


def plain_product(name, depth, *types):
    """Its result and `b` are stored by columns."""
    c = matrix_product(depth, *types)
    points = [(i, j, r) for j in range(2) for i in range(2) for r in range(depth)]
    llvm = _products(c, [i * depth + r for i, _, r in points], [r * 2 + j for _, j, r in points])
    layouts = {x: lambda i, j: (j, i) for x in (c, *c.inputs) if x.name != "a"}
    return cn.Instruction(name, c, llvm=llvm, layouts=layouts)


def _horizontal(kind, dtype, llvm):
    a, r = cn.placeholder((3,), dtype, "a"), cn.reduce_axis(3)
    total = cn.compute((), lambda: getattr(cn, f"reduce_{kind}")(a[r], r))
    return cn.Instruction(f"{kind}_of_3", total, llvm=llvm, memory={a: "local"})


def _copy():
    a = cn.placeholder((4,), name="a")
    llvm = """
        %c = shufflevector <4 x float> %a, <4 x float> poison, <4 x i32> <i32 3, i32 2, i32 1, i32 0>
        ret <4 x float> %c"""
    return cn.Instruction("reversed_4", cn.compute((4,), lambda i: a[3 - i]), llvm=llvm)


@cache
def portable():
    across = """
        %terms = load <3 x {0}>, ptr %a, align 4
        %all = call {0} @llvm.vector.reduce.{1}<3 x {0}> %terms)
        %one = bitcast {0} %all to <1 x {0}>
        %c = {2}
        ret <1 x {0}> %c"""
    found = [
        plain_dots("float_pairs", 3, 2, *["float32"] * 3),
        plain_dots("long_pairs", 2, 2, *["int64"] * 3),
        plain_dots("byte_quads", 4, 4, "uint8", "int8"),
        plain_product("float_square", 2, *["float32"] * 3),
        plain_product("long_square", 3, *["int64"] * 3),
        _horizontal("sum", "float32", across.format("float", "fadd(float 0.0, ", "fadd <1 x float> %one, %acc")),
        _horizontal(
            "max", "int32", across.format("i32", "smax(", "call <1 x i32> @llvm.smax(<1 x i32> %one, <1 x i32> %acc)")
        ),
        _copy(),
    ]
    return {each.name: each for each in found}
