// What the binding sees of the CPU kernel, which is compiled once for each instruction set.
#pragma once

// Every standard header that the kernel uses comes in here, before a file changes the target.
// Otherwise the linker could hand the portable path an AVX2 copy of a shared template.
#include <algorithm>
#include <atomic>
#include <bit>
#include <cmath>
#include <cstring>
#include <functional>
#include <limits>
#include <memory>
#include <new>
#include <span>
#include <utility>
#include <vector>

#include "../problem.h"

namespace semkernel {

// Mirrored in semkernel/backends/cpu.py.
enum class Status { kDone, kOutOfMemory, kBadLabelId, kBadTileIndex };

// Threads are borrowed from the caller, through a function shaped like `torch_parallel_for`. So the
// library links to nothing of torch, and one build serves every release.
struct ThreadPool {
  using Callback = void (*)(int64_t begin, int64_t end, void* context);
  using ParallelFor = int32_t (*)(int64_t begin, int64_t end, int64_t grain, Callback, void*);
  ParallelFor parallel_for;
  int size;

  // How many threads are worth waking. A unit of work is about the time to read one logit, and
  // ATen's grain size is the least for a thread.
  int threads_for(int64_t work) const { return std::clamp<int64_t>(work / 32768, 1, size); }

  void run(int n_workers, std::function<void()> worker) const {
    if (n_workers == 1) return worker();
    const Callback call = [](int64_t, int64_t, void* context) {
      (*static_cast<std::function<void()>*>(context))();
    };
    // Allocating is the only thing a worker does that can throw.
    if (parallel_for(0, n_workers, 1, call, &worker)) throw std::bad_alloc();
  }

  // Threads take runs of tasks as they come free. `work` is that of one task.
  template <typename Task>
  void for_each(int64_t n_tasks, int64_t work, Task task) const {
    const int64_t step = ceil_div(4096, work);
    std::atomic<int64_t> next = 0;
    run(std::min<int64_t>(threads_for(n_tasks * work), std::max<int64_t>(n_tasks, 1)), [&] {
      for (int64_t first; (first = next.fetch_add(step)) < n_tasks;) {
        for (int64_t i = first; i < std::min(first + step, n_tasks); ++i) task(i);
      }
    });
  }
};

using Solve = Status(const Problem& problem, const ThreadPool& pool);
// clang-format off
namespace portable { Solve solve; }
namespace avx2 { Solve solve; }
namespace avx512 { Solve solve; }
namespace neon { Solve solve; }
// clang-format on

}  // namespace semkernel
