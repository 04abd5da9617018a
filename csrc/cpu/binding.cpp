// The C entry points. They pick the instruction set at run time.
#include "solve.h"

namespace semkernel {

// `ISAS` in semkernel/backends/cpu.py.
enum class Isa { kPortable, kAvx2, kAvx512, kNeon };

namespace {

// Null if this processor lacks the instructions.
Solve* solver_for(Isa isa) {
#if defined(__x86_64__)
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
                        __builtin_cpu_supports("bmi");
  const bool has_avx512 = has_avx2 && __builtin_cpu_supports("avx512bw") &&
                          __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  if (isa == Isa::kAvx2 && has_avx2) return avx2::solve;
  if (isa == Isa::kAvx512 && has_avx512) return avx512::solve;
#elif defined(__aarch64__)
  if (isa == Isa::kNeon) return neon::solve;
#endif
  return isa == Isa::kPortable ? portable::solve : nullptr;
}

}  // namespace

SEMKERNEL_EXPORT int semkernel_supports(Isa isa) { return solver_for(isa) != nullptr; }

// `isa` is one that is supported.
SEMKERNEL_EXPORT Status semkernel_solve(const Problem* problem, Isa isa,
                                        ThreadPool::ParallelFor parallel_for, int n_threads) {
  try {
    return solver_for(isa)(*problem, {parallel_for, n_threads});
  } catch (const std::exception&) {
    return Status::kOutOfMemory;
  }
}

}  // namespace semkernel
