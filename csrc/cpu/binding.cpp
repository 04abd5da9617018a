// The C entry point: lends the kernel torch's thread pool and picks the instruction set.
#include <torch/csrc/stable/c/shim.h>

#include <new>

#include "solve.h"

namespace {

void run_on_torch_threads(int n_workers, const std::function<void()>& worker) {
  if (n_workers == 1) return worker();
  auto call = [](int64_t, int64_t, void* context) {
    (*static_cast<const std::function<void()>*>(context))();
  };
  // Allocating is the only thing a worker does that can throw.
  if (torch_parallel_for(0, n_workers, 1, call, const_cast<std::function<void()>*>(&worker))) {
    throw std::bad_alloc();
  }
}

}  // namespace

// Returns false if memory ran out.
SEMKERNEL_EXPORT bool semkernel_solve(const semkernel::Problem* problem, int n_threads,
                                      [[maybe_unused]] bool allow_avx2) {
  auto solve = semkernel::portable::solve;
#ifdef __x86_64__
  if (allow_avx2 && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    solve = semkernel::avx2::solve;
  }
#endif
  try {
    solve(*problem, {n_threads, run_on_torch_threads});
    return true;
  } catch (const std::bad_alloc&) {
    return false;
  }
}
