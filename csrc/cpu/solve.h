// What the binding sees of the CPU kernel, which is compiled once for each instruction set.
#pragma once

// Every standard header that the kernel uses comes in here, before avx2.cpp changes the target.
// Otherwise the linker could hand the portable path an AVX2 copy of a shared template.
#include <algorithm>
#include <atomic>
#include <bit>
#include <cmath>
#include <cstring>
#include <functional>
#include <limits>
#include <span>
#include <vector>

#include "../problem.h"

namespace semkernel {

struct ThreadPool {
  int size;
  void (*run)(int n_workers, const std::function<void()>& worker);
};

namespace portable {
void solve(const Problem& problem, const ThreadPool& pool);
}
namespace avx2 {
void solve(const Problem& problem, const ThreadPool& pool);
}

}  // namespace semkernel
