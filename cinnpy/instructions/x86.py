"""Instructions of x86-64."""

from __future__ import annotations

from cinnpy.instructions.definitions import dots, tile_product
from cinnpy.language.instruction import Instruction


def _pairs(name: str, feature: str, lanes: int, intrinsic: str) -> Instruction:
    sums, words = f"<{lanes} x i32>", f"<{2 * lanes} x i16>"
    llvm = f"""
        %pairs = call {sums} @llvm.x86.{intrinsic}({words} %a, {words} %b)
        %total = add {sums} %acc, %pairs
        ret {sums} %total"""
    return Instruction(name, dots(lanes, 2, "int16", "int16"), features=[feature], llvm=llvm)


def _small_quads(name: str, feature: str, lanes: int, narrow: str, limits: tuple[int, int]) -> Instruction:
    """vpmaddubsw saturates each pair of products to an int16, which cannot happen if one operand has only 7 bits."""
    sums, words, octets = f"<{lanes} x i32>", f"<{2 * lanes} x i16>", f"<{4 * lanes} x i8>"
    first, second = {8: ("avx2.pmadd.ub.sw", "avx2.pmadd.wd"), 16: ("avx512.pmaddubs.w.512", "avx512.pmaddw.d.512")}[
        lanes
    ]
    llvm = f"""
        %pairs = call {words} @llvm.x86.{first}({octets} %a, {octets} %b)
        %quads = call {sums} @llvm.x86.{second}({words} %pairs, {words} splat (i16 1))
        %total = add {sums} %acc, %quads
        ret {sums} %total"""
    definition = dots(lanes, 4, "uint8", "int8")
    ranges = {operand: limits for operand in definition.inputs if operand.name == narrow}
    return Instruction(name, definition, features=[feature], llvm=llvm, ranges=ranges)


def _vnni(name: str, feature: str, lanes: int, left: str, right: str) -> Instruction:
    depth, mnemonic = 2 if left == "int16" else 4, name.partition("_")[2]
    sums, terms = f"<{lanes} x i32>", f"<{depth * lanes} x i{32 // depth}>"
    llvm = f"""
        %total = call {sums} @llvm.x86.avx512.{mnemonic}.{32 * lanes}({sums} %acc, {terms} %a, {terms} %b)
        ret {sums} %total"""
    return Instruction(name, dots(lanes, depth, left, right), features=[feature], llvm=llvm)


def _amx(name: str, left: str, right: str) -> Instruction:
    group, total, feature = (2, "float32", "amx-bf16") if left == "bfloat16" else (4, "int32", "amx-int8")
    llvm = f"""
        call void @llvm.x86.{name.partition("_")[2]}(i8 %acc, i8 %a, i8 %b)
        ret void"""
    return Instruction(name, tile_product(group, left, right, total), features=["amx-tile", feature], llvm=llvm)


sse2_pmaddwd = _pairs("sse2_pmaddwd", "sse2", 4, "sse2.pmadd.wd")
avx2_vpmaddwd = _pairs("avx2_vpmaddwd", "avx2", 8, "avx2.pmadd.wd")
avx512_vpmaddwd = _pairs("avx512_vpmaddwd", "avx512bw", 16, "avx512.pmaddw.d.512")

avx2_vpmaddubsw_u7 = _small_quads("avx2_vpmaddubsw_u7", "avx2", 8, "a", (0, 127))
avx2_vpmaddubsw_s7 = _small_quads("avx2_vpmaddubsw_s7", "avx2", 8, "b", (-64, 64))
avx512_vpmaddubsw_u7 = _small_quads("avx512_vpmaddubsw_u7", "avx512bw", 16, "a", (0, 127))
avx512_vpmaddubsw_s7 = _small_quads("avx512_vpmaddubsw_s7", "avx512bw", 16, "b", (-64, 64))

avxvnni_vpdpbusd = _vnni("avxvnni_vpdpbusd", "avxvnni", 8, "uint8", "int8")
avxvnni_vpdpwssd = _vnni("avxvnni_vpdpwssd", "avxvnni", 8, "int16", "int16")
avx512_vpdpbusd = _vnni("avx512_vpdpbusd", "avx512vnni", 16, "uint8", "int8")
avx512_vpdpwssd = _vnni("avx512_vpdpwssd", "avx512vnni", 16, "int16", "int16")

avx512_vdpbf16ps = Instruction(
    "avx512_vdpbf16ps",
    dots(16, 2, "bfloat16", "bfloat16", "float32"),
    features=["avx512bf16"],
    # The fences keep LLVM from building an operand out of single bfloats, which it aborts on.
    llvm="""
        %a.pairs = bitcast <32 x i16> %a to <16 x float>
        %b.pairs = bitcast <32 x i16> %b to <16 x float>
        %a.whole = call <16 x float> @llvm.arithmetic.fence(<16 x float> %a.pairs)
        %b.whole = call <16 x float> @llvm.arithmetic.fence(<16 x float> %b.pairs)
        %x = bitcast <16 x float> %a.whole to <32 x bfloat>
        %y = bitcast <16 x float> %b.whole to <32 x bfloat>
        %total = call <16 x float> @llvm.x86.avx512bf16.dpbf16ps.512(
            <16 x float> %acc, <32 x bfloat> %x, <32 x bfloat> %y)
        ret <16 x float> %total""",
)

amx_tdpbssd = _amx("amx_tdpbssd", "int8", "int8")
amx_tdpbsud = _amx("amx_tdpbsud", "int8", "uint8")
amx_tdpbusd = _amx("amx_tdpbusd", "uint8", "int8")
amx_tdpbuud = _amx("amx_tdpbuud", "uint8", "uint8")
amx_tdpbf16ps = _amx("amx_tdpbf16ps", "bfloat16", "bfloat16")
