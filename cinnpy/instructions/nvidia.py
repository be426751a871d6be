"""Instructions of NVIDIA's tensor cores, with the fragment layouts of the PTX manual."""

from __future__ import annotations

from collections.abc import Callable

from cinnpy.instructions.definitions import product_of
from cinnpy.language.instruction import Instruction
from cinnpy.language.stages import compute_one
from cinnpy.language.tensor import placeholder

_PTX_TYPES = {"float16": "f16", "bfloat16": "bf16", "int8": "s8", "uint8": "u8", "float32": "tf32"}
_Layout = Callable[[int, int], tuple[int, ...]]


def _fragment(run: int, rows_first: bool = True) -> _Layout:
    """Tiles of 8 rows, in each of which 4 threads share a row, with `run` neighbouring elements each."""

    def place(i: int, k: int) -> tuple[int, ...]:
        tile = k // (4 * run), i // 8
        return i % 8 * 4 + k // run % 4, *tile[:: 1 if rows_first else -1], k % run

    return place


def _operands(constraint: str, name: str, count: int) -> str:
    return ", ".join(f'"{constraint}"({name}[{k}])' for k in range(count))


def _mma(name: str, left: str, right: str) -> Instruction:
    run = 4 // placeholder((), left).buffer.dtype.itemsize
    total, sums, constraint = ("int32", "s32", "+r") if "int" in left else ("float32", "f32", "+f")
    a, b = placeholder((16, 8 * run), left, "a"), placeholder((8, 8 * run), right, "b")
    c, is_tf32 = product_of(a, b, total), left == "float32"
    rounding, x, y = "", "a", "b"
    if is_tf32:  # the instruction itself would truncate
        x, y = "x", "y"
        rounding = """
        unsigned x[4], y[2];
        for (int k = 0; k < 4; ++k) asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(x[k]) : "f"(a[k]));
        for (int k = 0; k < 2; ++k) asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(y[k]) : "f"(b[k]));"""
    cuda = f"""{rounding}
        asm volatile("mma.sync.aligned.m16n8k{8 * run}.row.col.{sums}.{_PTX_TYPES[left]}.{_PTX_TYPES[right]}.{sums} "
                     "{{%0, %1, %2, %3}}, {{%4, %5, %6, %7}}, {{%8, %9}}, {{%0, %1, %2, %3}};"
                     : {_operands(constraint, "acc", 4)}
                     : {_operands("r", x, 4)}, {_operands("r", y, 2)});"""
    layouts = {a: _fragment(run), b: _fragment(run), c: _fragment(2)}
    return Instruction(name, c, cuda=cuda, features=["sm_80"], layouts=layouts, tolerance=2.0**-9 * is_tf32)


def _ldmatrix(name: str, dtype: str, rows_first: bool, is_transposed: bool = False) -> Instruction:
    """Four 8 x 16-byte matrices, in the order of one `a` of an mma, or else of two `b`s. Each thread names one row."""
    run = 4 // placeholder((), dtype).buffer.dtype.itemsize
    a = placeholder((16, 8 * run), dtype, "a")
    c, fragment = compute_one(a.shape, lambda i, k: a[i, k], "c"), _fragment(run, rows_first)

    def source(i: int, k: int) -> tuple[int, ...]:
        return *fragment(i, k)[1:3], *((k % 8, i % 8) if is_transposed else (i % 8, k % (4 * run)))

    cuda = f"""
        asm volatile("ldmatrix.sync.aligned.m8n8.x4{".trans" * is_transposed}.shared.b16 {{%0, %1, %2, %3}}, [%4];"
                     : {_operands("=r", "acc", 4)}
                     : "r"(a)
                     : "memory");"""
    return Instruction(name, c, cuda=cuda, features=["sm_80"], layouts={a: source, c: fragment}, memory={a: "shared"})


mma_f16 = _mma("mma_f16", "float16", "float16")
mma_bf16 = _mma("mma_bf16", "bfloat16", "bfloat16")
mma_tf32 = _mma("mma_tf32", "float32", "float32")
mma_s8 = _mma("mma_s8", "int8", "int8")
mma_u8 = _mma("mma_u8", "uint8", "uint8")
mma_u8_s8 = _mma("mma_u8_s8", "uint8", "int8")
mma_s8_u8 = _mma("mma_s8_u8", "int8", "uint8")

ldmatrix_a = _ldmatrix("ldmatrix_a", "uint16", rows_first=True)
ldmatrix_b = _ldmatrix("ldmatrix_b", "uint16", rows_first=False)
ldmatrix_a_trans = _ldmatrix("ldmatrix_a_trans", "uint16", rows_first=True, is_transposed=True)
ldmatrix_b_trans = _ldmatrix("ldmatrix_b_trans", "uint16", rows_first=False, is_transposed=True)
ldmatrix_a_8bit = _ldmatrix("ldmatrix_a_8bit", "uint8", rows_first=True)
ldmatrix_b_8bit = _ldmatrix("ldmatrix_b_8bit", "uint8", rows_first=False)
