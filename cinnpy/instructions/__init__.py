"""Machine instructions for `Schedule.tensorize`. Each is declared with `cn.Instruction`, as your own would be."""

from cinnpy.instructions.aarch64 import (
    neon_bfdot,
    neon_bfmmla,
    neon_sdot,
    neon_smmla,
    neon_udot,
    neon_ummla,
    neon_usdot,
    neon_usmmla,
)
from cinnpy.instructions.x86 import (
    avx2_vpmaddubsw_s7,
    avx2_vpmaddubsw_u7,
    avx2_vpmaddwd,
    avx512_vdpbf16ps,
    avx512_vpdpbusd,
    avx512_vpdpwssd,
    avx512_vpmaddubsw_s7,
    avx512_vpmaddubsw_u7,
    avx512_vpmaddwd,
    avxvnni_vpdpbusd,
    avxvnni_vpdpwssd,
    sse2_pmaddwd,
)

__all__ = [
    "avx2_vpmaddubsw_s7",
    "avx2_vpmaddubsw_u7",
    "avx2_vpmaddwd",
    "avx512_vdpbf16ps",
    "avx512_vpdpbusd",
    "avx512_vpdpwssd",
    "avx512_vpmaddubsw_s7",
    "avx512_vpmaddubsw_u7",
    "avx512_vpmaddwd",
    "avxvnni_vpdpbusd",
    "avxvnni_vpdpwssd",
    "neon_bfdot",
    "neon_bfmmla",
    "neon_sdot",
    "neon_smmla",
    "neon_udot",
    "neon_ummla",
    "neon_usdot",
    "neon_usmmla",
    "sse2_pmaddwd",
]
