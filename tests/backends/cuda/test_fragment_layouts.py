"""The library's tensor-core instructions beside CuTe's, in NVIDIA's wheel of CUTLASS.

The emulator runs our own layouts, so it would share a misreading of the PTX manual. These come from elsewhere.
"""

import functools
import math
import re
from importlib import metadata

import pytest

from cinnpy.vetting import library

ATOMS = {
    "mma_f16": "SM80_16x8x16_F32F16F16F32_TN",
    "mma_bf16": "SM80_16x8x16_F32BF16BF16F32_TN",
    "mma_tf32": "SM80_16x8x8_F32TF32TF32F32_TN",
    **{f"mma_{name}": f"SM80_16x8x32_S32{a}S32_TN" for name, a in (("s8", "S8S8"), ("u8", "U8U8"))},
    **{f"mma_{a}_{b}": f"SM80_16x8x32_S32{(a + b).upper()}S32_TN" for a, b in (("u8", "s8"), ("s8", "u8"))},
}
COPIES = [name for name in library() if name.startswith("ldmatrix")]


@functools.cache
def header(name):
    try:
        return (
            metadata.distribution("nvidia-cutlass")
            .locate_file(f"cutlass_library/source/include/cute/{name}")
            .read_text()
        )
    except metadata.PackageNotFoundError:
        pytest.skip("needs the nvidia-cutlass wheel")


def layout(text, atom, member):
    """A trait's layout as a list: for each thread and then each of its values, an offset."""
    base, body = re.search(rf"_Traits<{atom}>\s*(?::\s*\w+<(\w+)>\s*)?{{(.*?)}};", text, re.DOTALL).groups()
    found = re.search(rf"using {member}\s*=\s*(.*?);", body, re.DOTALL)
    if not found:
        return layout(text, base, member)
    written = found[1] if "<" in found[1] else re.search(rf"using {found[1]}\s*=\s*(.*?);", text, re.DOTALL)[1]
    numbers = [*map(int, re.findall(r"_(\d+)", written))]
    modes = [*zip(numbers[: len(numbers) // 2], numbers[len(numbers) // 2 :], strict=True)]
    offsets = [0]
    for extent, stride in modes:  # the first mode runs fastest, and the threads come first
        offsets = [offset + k * stride for k in range(extent) for offset in offsets]
    assert len(offsets) == math.prod(extent for extent, _ in modes)
    return [offset for thread in range(32) for offset in offsets[thread::32]]


def assembly(text):
    """The instruction of an asm statement, with its operands by name."""
    statement = re.search(r'asm volatile\s*\(\s*((?:"[^"]*"\s*)+)(.*?)\);', text, re.DOTALL)
    template = "".join(re.findall(r'"([^"]*)"', statement[1])).replace("\\n", "")
    names = [re.sub(r"[][]", "", x) for x in re.findall(r'"[=+]?\w"\s*\(([\w[\]]+)', statement[2])]
    return re.sub(r"\s", "", re.sub(r"%(\d+)", lambda found: names[int(found[1])], template))


def theirs(name, atom):
    text = header(name)
    return assembly(text[text.index(f"struct {atom}\n") :])


def test_every_instruction_of_a_warp_is_compared():
    assert {*ATOMS, *COPIES} == {name for name, x in library().items() if x.cuda}


@pytest.mark.parametrize("name", ATOMS)
def test_an_mma_has_the_layouts_and_the_text_of_cute(name):
    intrinsic, traits = library()[name], header("atom/mma_traits_sm80.hpp")
    (a, b), c = intrinsic.operands, intrinsic.result
    assert [i + 16 * r for i, _, r in a.lanes] == layout(traits, ATOMS[name], "ALayout")
    assert [j + 8 * r for _, j, r in b.lanes] == layout(traits, ATOMS[name], "BLayout")
    assert [i + 16 * j for i, j, _ in c.lanes] == layout(traits, ATOMS[name], "CLayout")
    ours = re.sub(r"\b([xy])(\d)", lambda found: {"x": "a", "y": "b"}[found[1]] + found[2], assembly(intrinsic.cuda))
    assert ours == re.sub(r"\b[cd](\d)", r"acc\1", theirs("arch/mma_sm80.hpp", ATOMS[name]))


@pytest.mark.parametrize("name", COPIES)
def test_an_ldmatrix_moves_each_element_where_cute_does(name):
    intrinsic, atom = library()[name], "SM75_U16x8_LDSM_T" if "trans" in name else "SM75_U32x4_LDSM_N"
    bits, traits = intrinsic.result.value.dtype.bits, header("atom/copy_traits_sm75.hpp")
    source = dict(zip(layout(traits, atom, "SrcLayout")[::bits], intrinsic.operands[0].lanes, strict=True))
    assert tuple(source[bit] for bit in layout(traits, atom, "DstLayout")[::bits]) == intrinsic.result.lanes
    expected = theirs("arch/copy_sm75.hpp", atom).replace("dst", "acc").replace("smem_int_ptr", "a")
    # The qualifiers may come in any order.
    assert sorted(re.split(r"[.{]", assembly(intrinsic.cuda))) == sorted(re.split(r"[.{]", expected))
