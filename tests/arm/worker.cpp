// Solves problems from standard input with the NEON kernel, for tests/arm/__init__.py.
#include <cstddef>
#include <cstdio>
#include <thread>

#include "cpu/solve.h"

using namespace semkernel;

extern "C" Status semkernel_solve(const Problem*, int isa, ThreadPool::ParallelFor, int n_threads);

namespace {

constexpr int kNeon = 3, kThreads = 3;

int32_t parallel_for(int64_t begin, int64_t end, int64_t, ThreadPool::Callback call,
                     void* context) {
  std::vector<std::jthread> threads;
  for (int64_t i = begin; i < end; ++i) threads.emplace_back(call, i, i + 1, context);
  return 0;
}

// A length, and then as many bytes.
std::vector<char> receive() {
  int64_t size = 0;
  if (std::fread(&size, sizeof size, 1, stdin) != 1) std::exit(0);
  std::vector<char> bytes(size);
  if (size > 0 && std::fread(bytes.data(), size, 1, stdin) != 1) std::exit(1);
  return bytes;
}

template <typename Item>
std::vector<char> receive_for(const Item*& pointer) {
  std::vector<char> bytes = receive();
  pointer = reinterpret_cast<const Item*>(bytes.data());  // null if there are none
  return bytes;
}

}  // namespace

int main() {
  for (;;) {
    Problem problem{};
    std::memcpy(&problem, receive().data(), offsetof(Problem, logits));
    const auto logits = receive_for(problem.logits), label_ids = receive_for(problem.label_ids);
    const auto log_peak = receive_for(problem.log_peak), index = receive_for(problem.tile_index);
    const auto tiles = receive_for(problem.tiles), embeddings = receive_for(problem.embeddings);
    problem.logits_stride = problem.vocab;
    problem.embeddings_stride = problem.dim;

    std::vector<float> results(problem.batch * (problem.n_labels + 2));
    problem.probs = results.data();
    if (problem.with_totals) problem.totals = problem.probs + problem.batch * problem.n_labels;
    const Status status = semkernel_solve(&problem, kNeon, parallel_for, kThreads);
    std::fputc(static_cast<int>(status), stdout);
    std::fwrite(results.data(), sizeof(float), results.size(), stdout);
    std::fflush(stdout);
  }
}
