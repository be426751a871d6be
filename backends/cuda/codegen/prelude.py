"""The types and small functions that stand in for headers. A source file gets only those that it mentions."""

from __future__ import annotations

import re

from cinnpy.ir.expr.dtypes import DType

C_TYPES = {
    DType.bool: "bool",
    DType.int8: "i8",
    DType.int16: "i16",
    DType.int32: "int",
    DType.int64: "i64",
    DType.uint8: "u8",
    DType.uint16: "u16",
    DType.uint32: "u32",
    DType.uint64: "u64",
    DType.float16: "f16",
    DType.bfloat16: "bf16",
    DType.float32: "float",
    DType.float64: "double",
}

_TYPEDEFS = {
    "i8": "typedef signed char i8;",
    "i16": "typedef short i16;",
    "i64": "typedef long long i64;",
    "u8": "typedef unsigned char u8;",
    "u16": "typedef unsigned short u16;",
    "u32": "typedef unsigned int u32;",
    "u64": "typedef unsigned long long u64;",
    "f16": "typedef unsigned short f16;  // the bits of a float16",
    "bf16": "typedef unsigned short bf16;  // the bits of a bfloat16",
}

# Definitions that only a GPU can run. The emulator's shim has its own version of each.
_HARDWARE = {
    "half_to_float": """
__device__ inline float half_to_float(f16 x) {
  float y;
  asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x));
  return y;
}""",
    "float_to_half": """
__device__ inline f16 float_to_half(float x) {
  f16 y;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y) : "f"(x));
  return y;
}""",
    "float_to_bfloat": """
__device__ inline bf16 float_to_bfloat(float x) {
  bf16 y;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(y) : "f"(x));
  return y;
}""",
    **{
        f"{name}imumf": f"""
__device__ inline float {name}imumf(float a, float b) {{  // passes NaN on, and orders -0 below +0
  float y;
  asm("{name}.NaN.f32 %0, %1, %2;" : "=f"(y) : "f"(a), "f"(b));
  return y;
}}"""
        for name in ("min", "max")
    },
    "prefetch": """
__device__ inline void prefetch(const void* place) {
  asm volatile("prefetch.global.L2 [%0];" : : "l"(__cvta_generic_to_global(place)));
}""",
    "stop_at_bad_index": """
__device__ inline void stop_at_bad_index() { assert(!"cinnpy: an index from a tensor is out of range"); }""",
    "shared_memory": """
extern __shared__ __align__(16) u8 shared_memory[];""",
    "aligned_as": """
template <class Word> __device__ inline Word* aligned_as(const void* place) { return (Word*)place; }""",
    # Inline PTX, because NVRTC splits and rejoins a vector load written in C++, and sometimes reads part of it twice.
    "load_shared": """
template <class T> __device__ inline void load_shared(T* registers, const T* memory) {  // 16 bytes
  uint4 word;
  asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(word.x), "=r"(word.y), "=r"(word.z), "=r"(word.w)
               : "r"((u32)__cvta_generic_to_shared(memory))
               : "memory");
  memcpy(registers, &word, sizeof word);
}""",
    "copy_async": """
// Starts a copy of the first `size` of `width` bytes, and fills the rest with zeros.
template <int width> __device__ inline void copy_async(void* shared, const void* global, int size) {
  const u32 to = (u32)__cvta_generic_to_shared(shared);
  const u64 from = __cvta_generic_to_global(global);
  if constexpr (width == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" : : "r"(to), "l"(from), "r"(size) : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;"
                 :
                 : "r"(to), "l"(from), "n"(width), "r"(size)
                 : "memory");
  }
}""",
    "commit_copies": """
__device__ inline void commit_copies() { asm volatile("cp.async.commit_group;" : : : "memory"); }""",
    "await_copies": """
template <int pending> __device__ inline void await_copies() {
  asm volatile("cp.async.wait_group %0;" : : "n"(pending) : "memory");
}""",
}

# Each may use those before it.
_PORTABLE = {
    "bit_cast": """
template <class To, class From> __device__ inline To bit_cast(From x) {
  To y;
  memcpy(&y, &x, sizeof y);
  return y;
}""",
    "swizzle": """
template <int shift, int mask> __device__ inline int swizzle(int x) { return x ^ (x >> shift & mask); }""",
    "least": """
template <class T> __device__ inline T least(T a, T b) { return a < b ? a : b; }""",
    "greatest": """
template <class T> __device__ inline T greatest(T a, T b) { return a < b ? b : a; }""",
    "minimum": """
__device__ inline double minimum(double a, double b) {  // passes NaN on, and orders -0 below +0
  return a == b ? bit_cast<double>(bit_cast<u64>(a) | bit_cast<u64>(b)) : a < b || a != a ? a : b;
}""",
    "maximum": """
__device__ inline double maximum(double a, double b) {  // passes NaN on, and orders -0 below +0
  return a == b ? bit_cast<double>(bit_cast<u64>(a) & bit_cast<u64>(b)) : a > b || a != a ? a : b;
}""",
    "magnitude": """
template <class T> __device__ inline T magnitude(T a) { return a < 0 ? (T)(0 - (u64)a) : a; }""",
    "quotient": """
template <class T> __device__ inline T quotient(T a, T b) {
  return b == 0 ? 0 : (T)-1 < 0 && b == (T)-1 ? (T)(0 - (u64)a) : a / b;
}""",
    "residue": """
template <class T> __device__ inline T residue(T a, T b) { return b == 0 || ((T)-1 < 0 && b == (T)-1) ? 0 : a % b; }""",
    "floor_div": """
template <class T> __device__ inline T floor_div(T a, T b) {
  return b == 0 ? 0 : a / b - (a % b != 0 && (a < 0) != (b < 0));
}""",
    "floor_mod": """
template <class T> __device__ inline T floor_mod(T a, T b) { return b == 0 ? 0 : a - floor_div(a, b) * b; }""",
    "shift_left": """
template <class T> __device__ inline T shift_left(T a, T count) {
  return (u64)count < 8 * sizeof(T) ? (T)((u64)a << count) : 0;
}""",
    "shift_right": """
template <class T> __device__ inline T shift_right(T a, T count) {
  return (u64)count < 8 * sizeof(T) ? a >> count : (T)-1 < 0 && (i64)a < 0 ? (T)-1 : 0;
}""",
    "saturate": """
template <class T, class F> __device__ inline T saturate(F x, T low, T high) {
  return x != x ? 0 : x <= (F)low ? low : x >= (F)high ? high : (T)x;
}""",
    "load_vector": """
template <class Word, class T> __device__ inline void load_vector(T* registers, const T* memory) {
  const Word word = *aligned_as<const Word>(memory);
  memcpy(registers, &word, sizeof word);
}""",
    "store_vector": """
template <class Word, class T> __device__ inline void store_vector(T* memory, const T* registers) {
  Word word;
  memcpy(&word, registers, sizeof word);
  *aligned_as<Word>(memory) = word;
}""",
    "atomic_update": """
// Replaces a value of up to four bytes by update(value), through the word that holds it.
template <class Bits, class F> __device__ inline void atomic_update(Bits* place, F update) {
  u32* word = (u32*)((u64)place & ~3ull);
  const int shift = 8 * ((u64)place & 3);
  for (u32 seen = *(volatile u32*)word;;) {
    const Bits old = (Bits)(seen >> shift);
    const u32 expected = seen, wanted = seen ^ ((u32)(old ^ (Bits)update(old)) << shift);
    if (wanted == expected || (seen = atomicCAS(word, expected, wanted)) == expected) return;
  }
}""",
    "atomic_addf": """
// The hardware's addition flushes subnormals to zero, which can only show when the addend is tiny.
__device__ inline void atomic_addf(float* place, float value) {
  if (fabsf(value) < 0x1p-100f) {
    atomic_update((u32*)place, [=](u32 old) { return bit_cast<u32>(bit_cast<float>(old) + value); });
  } else {
    atomicAdd(place, value);
  }
}""",
}

DEFINED = frozenset([*_TYPEDEFS, *_HARDWARE, *_PORTABLE])


def storage_type(dtype: DType) -> str:
    """A bool is stored as a byte, since an array of them may hold any bits."""
    return "u8" if dtype is DType.bool else C_TYPES[dtype]


def prelude_for(code: str) -> str:
    mentioned = _words(code)
    sections: list[list[str]] = []
    for table in (_PORTABLE, _HARDWARE, _TYPEDEFS):
        sections.append([])
        for name, text in reversed(table.items()):
            if name in mentioned:
                mentioned |= _words(text)
                sections[-1].insert(0, text.removeprefix("\n"))
    portable, hardware, typedefs = sections
    parts = ["\n".join(typedefs), "#ifdef __CUDACC__\n" + "\n\n".join(hardware) + "\n#endif" if hardware else ""]
    return "".join(f"{part}\n\n" for part in (*parts, *portable) if part)


def _words(code: str) -> set[str]:
    return set(re.findall(r"\w+", code))
