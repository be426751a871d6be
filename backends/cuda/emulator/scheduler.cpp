// Runs a launch on the CPU, one block after another, with a fiber for each thread.
//
// Each warp runs until it blocks before the next one starts, and so does each thread within a warp. A missing barrier
// therefore shows in either the forward or the backward order. This file is appended to shim.h and compiled with it.

#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <ucontext.h>

namespace {

const int WARP = 32, MOST_THREADS = 1024;
const size_t GUARD = 1 << 16;
const int POISON = 0xff;  // NaN in every floating-point type

enum State { AT_SHUFFLE, AT_BARRIER, DONE };

struct Copy {
  void* shared;
  const void* global;
  int width, size, group;
};

struct Fiber {
  jmp_buf resume;
  char* stack;
  size_t room;
  bool parked;  // idle between two GPU threads, so it can be reused
  State state;
  emulator::Position position;
  int line, distance;
  unsigned members;
  unsigned long long sent, received;
  Copy* copies;  // those in flight, oldest first
  int in_flight, capacity, groups;
};

Fiber fibers[MOST_THREADS];
Fiber* current;
jmp_buf scheduler;
void (*kernel)(void**);
void** parameters;
char fault[256];

void report(const char* format, ...) {
  va_list values;
  va_start(values, format);
  vsnprintf(fault, sizeof fault, format, values);
  va_end(values);
}

// Unlike swapcontext, these switches make no system call.
__attribute__((noinline)) void suspend(State state, int line) {
  current->state = state;
  current->line = line;
  if (!_setjmp(current->resume)) _longjmp(scheduler, 1);
}

__attribute__((noinline)) void resume(Fiber* fiber) {
  current = fiber;
  if (!_setjmp(scheduler)) _longjmp(fiber->resume, 1);
}

void serve() {
  for (;;) {
    current->parked = true;
    suspend(DONE, 0);
    current->parked = false;
    current->in_flight = current->groups = 0;
    kernel(parameters);
  }
}

__attribute__((noinline)) bool prepare(Fiber* fiber, size_t room) {
  if (fiber->parked && fiber->room >= room) return true;
  if (fiber->stack) munmap(fiber->stack, GUARD + fiber->room);
  free(fiber->copies);
  *fiber = Fiber();
  void* stack = mmap(0, GUARD + room, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (stack == MAP_FAILED) return false;
  mprotect(stack, GUARD, PROT_NONE);
  fiber->stack = (char*)stack;
  fiber->room = room;
  ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = fiber->stack + GUARD;
  context.uc_stack.ss_size = room;
  context.uc_link = 0;
  makecontext(&context, serve, 0);
  current = fiber;
  if (!_setjmp(scheduler)) setcontext(&context);
  return true;
}

void barrier(int line) { suspend(AT_BARRIER, line); }

unsigned long long shuffle(int line, unsigned members, unsigned long long value, int distance) {
  current->members = members;
  current->sent = value;
  current->distance = distance;
  suspend(AT_SHUFFLE, line);
  return current->received;
}

void stop(const char* format, int value) {
  report(format, value);
  suspend(DONE, 0);
}

// A copy may land at any time until it is awaited, so its place holds neither the old bytes nor the new.
void copy_async(void* shared, const void* global, int width, int size) {
  if (current->in_flight == current->capacity) {
    current->capacity = 2 * current->capacity + 16;
    current->copies = (Copy*)realloc(current->copies, current->capacity * sizeof(Copy));
  }
  current->copies[current->in_flight++] = {memset(shared, POISON, width), global, width, size, current->groups};
}

void commit_copies() { ++current->groups; }

void await_copies(int pending) {
  Copy *copy = current->copies, *end = copy + current->in_flight;
  for (; copy < end && copy->group < current->groups - pending; ++copy) {
    memset(copy->shared, 0, copy->width);
    if (copy->size) memcpy(copy->shared, copy->global, copy->size);
  }
  current->in_flight = end - copy;
  if (copy < end) memmove(current->copies, copy, current->in_flight * sizeof(Copy));
}

float half_to_float(unsigned short bits) {
  const int exponent = bits >> 10 & 31, fraction = bits & 1023;
  const float finite = exponent ? ldexpf(1024 + fraction, exponent - 25) : ldexpf(fraction, -24);
  const float magnitude = exponent < 31 ? finite : fraction ? NAN : INFINITY;
  return bits >> 15 ? -magnitude : magnitude;
}

unsigned short float_to_half(float value) {
  if (value != value) return 0x7fff;
  const int sign = signbit(value) ? 0x8000 : 0;
  const float magnitude = fabsf(value);
  if (magnitude >= 65536) return sign | 0x7c00;
  const int exponent = magnitude < 0x1p-14f ? -14 : ilogbf(magnitude);
  return sign | (((exponent + 14) << 10) + (int)rintf(ldexpf(magnitude, 10 - exponent)));
}

emulator::Host host = {
    {}, {}, 0, 0, barrier, shuffle, stop, half_to_float, float_to_half, copy_async, commit_copies, await_copies};

// Runs a warp until each of its threads is done or at a barrier.
void run_warp(Fiber* lanes, int count, bool backwards) {
  for (;;) {
    Fiber* shuffler = 0;
    for (int turn = 0; turn < count && !*fault; ++turn) {
      Fiber* fiber = &lanes[backwards ? count - 1 - turn : turn];
      host.thread = fiber->position;
      host.lane = fiber - lanes;
      resume(fiber);
      if (fiber->state == AT_SHUFFLE) shuffler = fiber;
    }
    if (!shuffler || *fault) return;
    for (int lane = 0; lane < count; ++lane) {
      Fiber& fiber = lanes[lane];
      const bool is_instruction = shuffler->distance < 0;  // which needs the whole warp, and moves nothing here
      const int source = is_instruction ? WARP - 1 : lane ^ fiber.distance;
      const char* what = is_instruction ? "instruction" : "shuffle";
      if (fiber.state != AT_SHUFFLE || fiber.line != shuffler->line || fiber.members != shuffler->members) {
        return report("only some threads of a warp reach the %s on line %d", what, shuffler->line);
      }
      if (source >= count || !(fiber.members >> lane & 1)) {
        return report("the %s on line %d involves a lane that takes no part", what, fiber.line);
      }
      fiber.received = lanes[source].sent;
    }
  }
}

void run_block(int threads, bool backwards) {
  const int warps = (threads + WARP - 1) / WARP;
  do {
    for (int turn = 0; turn < warps && !*fault; ++turn) {
      const int first = WARP * (backwards ? warps - 1 - turn : turn);
      run_warp(&fibers[first], threads - first < WARP ? threads - first : WARP, backwards);
    }
    for (int thread = 0; thread < threads && !*fault; ++thread) {
      const int line = fibers[thread].line ? fibers[thread].line : fibers[0].line;
      if (fibers[thread].line != fibers[0].line) report("only some threads reach the barrier on line %d", line);
    }
  } while (!*fault && fibers[0].state != DONE);
}

emulator::Position position_of(unsigned long long number, const unsigned* extents) {
  const unsigned long long rest = number / extents[0];
  return {unsigned(number % extents[0]), unsigned(rest % extents[1]), unsigned(rest / extents[1])};
}

}  // namespace

// `extents` holds the three grid dimensions, then the three block dimensions. Returns an error, or an empty string.
extern "C" const char* emulator_launch(void (*attach)(emulator::Host*, char**), void (*entry)(void**), void** values,
                                       const unsigned* extents, size_t shared_bytes, size_t stack_bytes, int backwards) {
  const int threads = extents[3] * extents[4] * extents[5];
  const unsigned long long blocks = 1ull * extents[0] * extents[1] * extents[2];
  for (int thread = 0; thread < threads; ++thread) {
    if (!prepare(&fibers[thread], stack_bytes)) return "there is no memory for its threads' stacks";
    fibers[thread].position = position_of(thread, extents + 3);
  }
  host.dynamic_shared = (unsigned char*)aligned_alloc(16, shared_bytes / 16 * 16 + 16);
  if (!host.dynamic_shared) return "there is no memory for its shared memory";
  char* static_shared[2];
  attach(&host, static_shared);
  kernel = entry;
  parameters = values;
  *fault = 0;
  for (unsigned long long turn = 0; turn < blocks && !*fault; ++turn) {
    host.block = position_of(backwards ? blocks - 1 - turn : turn, extents);
    if (static_shared[0]) memset(static_shared[0], POISON, static_shared[1] - static_shared[0]);
    memset(host.dynamic_shared, POISON, shared_bytes);
    run_block(threads, backwards);
  }
  free(host.dynamic_shared);
  return fault;
}
