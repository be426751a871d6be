"""Instructions of AArch64."""

from __future__ import annotations

from cinnpy.instructions.definitions import dots, matrix_product
from cinnpy.language.instruction import Instruction
from cinnpy.language.tensor import Tensor


def _neon(mnemonic: str, feature: str, definition: Tensor) -> Instruction:
    is_float = definition.dtype == "float32"
    sums, bits, terms = ("<4 x float>", "<8 x i16>", "<8 x bfloat>") if is_float else ("<4 x i32>", *["<16 x i8>"] * 2)
    llvm = f"""
        %x = bitcast {bits} %a to {terms}
        %y = bitcast {bits} %b to {terms}
        %total = call {sums} @llvm.aarch64.neon.{mnemonic}({sums} %acc, {terms} %x, {terms} %y)
        ret {sums} %total"""
    return Instruction(f"neon_{mnemonic}", definition, features=[feature], llvm=llvm)


neon_sdot = _neon("sdot", "dotprod", dots(4, 4, "int8", "int8"))
neon_udot = _neon("udot", "dotprod", dots(4, 4, "uint8", "uint8"))
neon_usdot = _neon("usdot", "i8mm", dots(4, 4, "uint8", "int8"))
neon_bfdot = _neon("bfdot", "bf16", dots(4, 2, "bfloat16", "bfloat16", "float32"))

neon_smmla = _neon("smmla", "i8mm", matrix_product(8, "int8", "int8"))
neon_ummla = _neon("ummla", "i8mm", matrix_product(8, "uint8", "uint8"))
neon_usmmla = _neon("usmmla", "i8mm", matrix_product(8, "uint8", "int8"))
neon_bfmmla = _neon("bfmmla", "bf16", matrix_product(4, "bfloat16", "bfloat16", "float32"))
