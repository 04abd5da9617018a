// Runs a grid on fibres: blocks in shuffled order, and within a block whichever thread rng
// picks, favouring one warp at a time so that warps drift as far apart as the barriers allow.
//
// This file is compiled without sanitizers and tells them what happens. ThreadSanitizer sees each
// fibre as a thread that only barriers and atomics order, so it finds a race on any schedule.
#include <sanitizer/common_interface_defs.h>
#include <sanitizer/tsan_interface.h>

#include <cstdio>
#include <cstdlib>
#include <numeric>
#include <random>
#include <vector>

#include "cuda_runtime.h"

// Saves the callee-saved registers on this stack, and resumes the other. swapcontext would spend
// most of its time on the signal mask.
extern "C" void switch_stack(void** save, void* resume);
asm(R"(
.text
switch_stack:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
)");

namespace emulator {
namespace {

constexpr unsigned kWarp = 32, kMaxThreads = 1024;
constexpr size_t kStackBytes = 128 << 10;

struct Context {
  void* stack_pointer = nullptr;
  const void* stack = nullptr;
  size_t stack_bytes = kStackBytes;
  void* tsan_fibre = nullptr;
};

struct Barrier {
  unsigned n_waiting = 0, round = 0;
  char
      clocks[2];  // addresses for ThreadSanitizer; rounds alternate so that none leaks into another
};

struct Warp {
  Barrier barrier;
  uint32_t posted[2][kWarp];
  unsigned runnable[kWarp], n_runnable = 0;
};

Context host, fibres[kMaxThreads];
Warp warps[kMaxThreads / kWarp];
Barrier block_barrier;
Position current;
unsigned n_finished;
char block_start, block_end;
const std::function<void()>* kernel;
std::minstd_rand rng(20260101);

void switch_context(Context& from, Context& to) {
#ifdef WITH_THREAD_SANITIZER
  __tsan_switch_to_fiber(to.tsan_fibre, __tsan_switch_to_fiber_no_sync);
#endif
#ifdef WITH_ADDRESS_SANITIZER
  void* fake_stack;
  __sanitizer_start_switch_fiber(&fake_stack, to.stack, to.stack_bytes);
#endif
  switch_stack(&from.stack_pointer, to.stack_pointer);
#ifdef WITH_ADDRESS_SANITIZER
  __sanitizer_finish_switch_fiber(fake_stack, nullptr, nullptr);
#endif
}

#ifndef WITH_THREAD_SANITIZER
#define __tsan_release(address)
#define __tsan_acquire(address)
#endif

void wake(unsigned first, unsigned count) {
  for (unsigned thread = first; thread < first + count; ++thread) {
    Warp& warp = warps[thread / kWarp];
    warp.runnable[warp.n_runnable++] = thread;
  }
}

void yield() { switch_context(fibres[current.thread.x], host); }

// A thread that has returned never arrives, so a divergent barrier shows as a deadlock.
void wait_at(Barrier& barrier, unsigned first, unsigned count, bool orders_memory) {
  [[maybe_unused]] char* clock = &barrier.clocks[barrier.round % 2];
  if (orders_memory) __tsan_release(clock);
  if (++barrier.n_waiting == count) {
    barrier.n_waiting = 0;
    ++barrier.round;
    wake(first, count);
  }
  yield();
  if (orders_memory) __tsan_acquire(clock);
}

void wait_for_warp(bool orders_memory) {
  const unsigned warp = current.thread.x / kWarp;
  wait_at(warps[warp].barrier, warp * kWarp, kWarp, orders_memory);
}

const uint32_t* post_to_warp(uint32_t value) {
  Warp& warp = warps[current.thread.x / kWarp];
  uint32_t* posted = warp.posted[warp.barrier.round % 2];
  posted[current.thread.x % kWarp] = value;
  wait_for_warp(false);
  return posted;
}

// A fibre lives for the process, and runs one CUDA thread after another.
void fibre_main() {
#ifdef WITH_ADDRESS_SANITIZER
  __sanitizer_finish_switch_fiber(nullptr, &host.stack, &host.stack_bytes);
#endif
  for (;;) {
    __tsan_acquire(&block_start);
    (*kernel)();
    __tsan_release(&block_end);
    ++n_finished;
    yield();
  }
}

void create(Context& fibre) {
  char* stack = static_cast<char*>(aligned_alloc(64, kStackBytes));
  void** top = reinterpret_cast<void**>(stack + kStackBytes);
  top[-2] = reinterpret_cast<void*>(fibre_main);  // returned to, above six registers
  fibre.stack = stack;
  fibre.stack_pointer = top - 8;
#ifdef WITH_THREAD_SANITIZER
  fibre.tsan_fibre = __tsan_create_fiber(0);
#endif
}

void run_block(unsigned n_threads) {
  const unsigned n_warps = n_threads / kWarp;
  n_finished = 0;
  wake(0, n_threads);
  __tsan_release(&block_start);
  while (n_finished < n_threads) {
    unsigned index = rng() % n_warps;
    for (unsigned tried = 0; warps[index].n_runnable == 0; index = (index + 1) % n_warps) {
      if (++tried <= n_warps) continue;
      fprintf(stderr, "emulator: deadlock in block %u\n", current.block.x);
      abort();
    }
    for (Warp& warp = warps[index]; warp.n_runnable > 0;) {
      unsigned& picked = warp.runnable[rng() % warp.n_runnable];
      current.thread = picked;
      picked = warp.runnable[--warp.n_runnable];
      switch_context(host, fibres[current.thread.x]);
    }
  }
  __tsan_acquire(&block_end);
}

}  // namespace

Position position() { return current; }
void sync_block() { wait_at(block_barrier, 0, blockDim.x, true); }
void sync_warp() { wait_for_warp(true); }
uint32_t shuffle(uint32_t value, unsigned source_lane) { return post_to_warp(value)[source_lane]; }

uint32_t ballot(bool vote) {
  const uint32_t* posted = post_to_warp(uint32_t{vote} << current.thread.x % kWarp);
  return std::accumulate(posted, posted + kWarp, 0u);
}

void run_grid(unsigned n_blocks, unsigned n_threads, const std::function<void()>& body) {
#ifdef WITH_THREAD_SANITIZER
  host.tsan_fibre = __tsan_get_current_fiber();
#endif
  for (unsigned thread = 0; thread < n_threads; ++thread) {
    if (!fibres[thread].stack) create(fibres[thread]);
  }
  std::vector<unsigned> order(n_blocks);
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), rng);
  kernel = &body;
  blockDim = n_threads;
  for (unsigned block : order) {
    current.block = block;
    run_block(n_threads);
  }
}

}  // namespace emulator
