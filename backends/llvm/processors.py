"""The processors that a target may name. They are listed because LLVM aborts the process on an unknown name."""

from __future__ import annotations

_V1 = "sse sse2"
_V2 = f"{_V1} sse3 ssse3 sse4.1 sse4.2 popcnt"
_V3 = f"{_V2} avx avx2 fma f16c bmi bmi2 lzcnt movbe"
_V4 = f"{_V3} avx512f avx512bw avx512cd avx512dq avx512vl"

_FAMILIES = [
    ("x86_64", _V1, "x86-64"),
    ("x86_64", _V2, "x86-64-v2 nehalem westmere"),
    ("x86_64", f"{_V2} avx", "sandybridge"),
    ("x86_64", f"{_V2} avx f16c", "ivybridge"),
    ("x86_64", _V3, "x86-64-v3 haswell broadwell skylake znver1 znver2 znver3"),
    ("x86_64", f"{_V3} avxvnni", "alderlake raptorlake meteorlake arrowlake sierraforest"),
    ("x86_64", _V4, "x86-64-v4 skylake-avx512"),
    ("x86_64", f"{_V4} avx512vnni", "cascadelake cooperlake"),
    (
        "x86_64",
        f"{_V4} avx512vnni avx512vbmi avx512vbmi2",
        "icelake-client icelake-server tigerlake sapphirerapids emeraldrapids graniterapids znver4 znver5",
    ),
    ("aarch64", "neon", "aarch64 cortex-a53 cortex-a72 cortex-a76 cortex-a78 ampere1"),
    ("aarch64", "neon", "neoverse-n1 neoverse-n2 neoverse-v1 neoverse-v2 apple-m1 apple-m2 apple-m3 apple-m4"),
]

# For each name, its architecture and the features that code for it uses.
PROCESSORS = {
    name: (architecture, features.split()) for architecture, features, names in _FAMILIES for name in names.split()
}

# Disabling these, and with them every feature that depends on them, leaves the baseline. Code then uses only the
# features listed above, so whether the host can run it is known exactly.
OPTIONAL_FEATURES = {
    "x86_64": ["sse3", "gfni", "popcnt", "bmi", "bmi2", "lzcnt", "movbe", "adx", "prfchw", "amx-tile"],
    "aarch64": ["sve", "sme", "lse", "rcpc", "rdm", "dotprod", "fullfp16", "i8mm", "bf16", "sha3", "complxnum"],
}

# What a processor has beyond that. A kernel uses one only if it was tensorized with an instruction that needs it.
_EXTENSIONS = [
    ("avx512bf16 avxvnni amx-tile amx-int8 amx-bf16", "sapphirerapids emeraldrapids graniterapids"),
    ("avx512bf16 avxvnni", "znver5"),
    ("avx512bf16", "cooperlake znver4"),
    ("dotprod", "cortex-a76 cortex-a78 neoverse-n1 apple-m1"),
    ("dotprod i8mm bf16", "ampere1 neoverse-n2 neoverse-v1 neoverse-v2 apple-m2 apple-m3 apple-m4"),
]
EXTENSIONS = {name: features.split() for features, names in _EXTENSIONS for name in names.split()}

# Where Linux reports those of AArch64, which LLVM does not read: the entry of the auxiliary vector, and its bit.
HWCAPS = {"dotprod": (16, 20), "i8mm": (26, 13), "bf16": (26, 14)}

# Linux kills a process that uses AMX's registers without this system call: arch_prctl(ARCH_REQ_XCOMP_PERM, XTILEDATA).
TILE_PERMIT = (158, 0x1023, 18)
