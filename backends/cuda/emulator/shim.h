// Lets a host C++ compiler build emitted CUDA C. It includes nothing, as parsing headers would cost more than the rest.

namespace emulator {

struct Position {
  unsigned x, y, z;
};

// The scheduler's side, in scheduler.cpp.
struct Host {
  Position thread, block;
  int lane;
  unsigned char* dynamic_shared;
  void (*barrier)(int line);
  unsigned long long (*shuffle)(int line, unsigned members, unsigned long long value, int distance);
  void (*stop)(const char* format, int value);
  float (*half_to_float)(unsigned short);
  unsigned short (*float_to_half)(float);
  void (*copy_async)(void* shared, const void* global, int width, int size);
  void (*commit_copies)();
  void (*await_copies)(int pending);
};

}  // namespace emulator

#ifndef EMULATOR_SCHEDULER

#define __global__
#define __device__
#define __launch_bounds__(threads)
#define __align__(bytes) __attribute__((aligned(bytes)))
// Shared variables get their own section, so that the scheduler can find and poison them.
#define __shared__ static __attribute__((section("emulator_shared")))
#define __syncthreads() emulator::host->barrier(__LINE__)
#define __shfl_xor_sync(members, value, distance) emulator::shuffle(__LINE__, members, value, distance)
#define threadIdx (emulator::host->thread)
#define blockIdx (emulator::host->block)
#define shared_memory (emulator::host->dynamic_shared)
#define half_to_float emulator::host->half_to_float
#define float_to_half emulator::host->float_to_half
#define memcpy __builtin_memcpy

extern "C" __attribute__((weak, visibility("hidden"))) char __start_emulator_shared[], __stop_emulator_shared[];

namespace emulator {

static Host* host;

extern "C" void emulator_attach(Host* scheduler, char** static_shared) {
  host = scheduler;
  static_shared[0] = __start_emulator_shared;
  static_shared[1] = __stop_emulator_shared;
}

// Reads a launch parameter as whatever type the kernel declares.
struct Parameter {
  void* slot;
  template <class T> operator T() const { return *(T*)slot; }
};

template <class T> T shuffle(int line, unsigned members, T value, int distance) {
  unsigned long long bits = 0;
  memcpy(&bits, &value, sizeof value);
  bits = host->shuffle(line, members, bits, distance);
  memcpy(&value, &bits, sizeof value);
  return value;
}

inline int lane() { return host->lane; }

// Waits for all the threads of the warp.
inline void meet(int line) { host->shuffle(line, ~0u, 0, -1); }

}  // namespace emulator

struct uint2 {
  unsigned x, y;
};
struct uint4 {
  unsigned x, y, z, w;
};
// These types are only copied, never computed with.
typedef uint2 float2;
typedef uint4 float4, double2;

template <class Word> Word* aligned_as(const void* place) {
  if ((unsigned long long)place % sizeof(Word)) emulator::host->stop("a %d-byte access is misaligned", sizeof(Word));
  return (Word*)place;
}

inline void load_shared(void* registers, const void* memory) { memcpy(registers, aligned_as<uint4>(memory), 16); }

template <int width> void copy_async(void* shared, const void* global, int size) {
  emulator::host->copy_async(aligned_as<char[width]>(shared), size ? aligned_as<char[width]>(global) : 0, width, size);
}
inline void commit_copies() { emulator::host->commit_copies(); }
template <int pending> void await_copies() { emulator::host->await_copies(pending); }

inline unsigned short float_to_bfloat(float x) {
  unsigned bits;
  memcpy(&bits, &x, sizeof bits);
  return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// Only one fiber runs at a time.
template <class T, class Value> void atomicAdd(T* place, Value value) { *place += value; }
inline unsigned atomicCAS(unsigned* place, unsigned expected, unsigned wanted) {
  const unsigned seen = *place;
  if (seen == expected) *place = wanted;
  return seen;
}

inline void stop_at_bad_index() { emulator::host->stop("an index from a tensor is out of range", 0); }
inline void prefetch(const void*) {}
inline float minimumf(float a, float b) { return a == b ? (__builtin_signbit(a) ? a : b) : a < b || a != a ? a : b; }
inline float maximumf(float a, float b) { return a == b ? (__builtin_signbit(a) ? b : a) : a > b || a != a ? a : b; }

#endif
