// Taking every row through the scan and the selection, on several threads.
//
// One thread does both for a row, so the maxima and the logits that are read again are still in its
// cache. With fewer rows than threads, several take a part of each row, and their lists are merged.
#pragma once

#include "select.h"

namespace semkernel::SEMKERNEL_ISA {

struct RowState {
  double largest;  // +inf if the row holds a NaN or +inf
  double log_sum;  // the logsumexp of (z - largest) / temperature, if totals are wanted

  bool has_distribution() const { return !std::isinf(largest); }
};

// `top` is in order of id. It is empty if k is the whole vocabulary, or there is no distribution.
using Visit = std::function<void(int64_t row, RowState state, std::span<const Candidate> top)>;

// What a row, or a part of one, comes to.
struct Reading {
  float largest = -kInf;
  ExpSum exp_sum;
  std::span<const Candidate> top;  // in the selector's memory
};

template <typename T>
class RowReader {
 public:
  RowReader(const Problem& problem, const Visit& visit) : problem_(problem), visit_(visit) {}

  // Threads take whole rows as they come free.
  void by_row(const ThreadPool& pool, int n_threads) const {
    std::atomic<int64_t> next_row = 0;
    pool.run(n_threads, [&] {
      Selector<T> selector(problem_.vocab, problem_.k);
      for (int64_t row; (row = next_row++) < problem_.batch;) {
        finish(row, read(selector, row, 0, problem_.vocab));
      }
    });
  }

  // The last thread to end its part finishes the row. It reads only the others' short lists, since
  // their logits are in another core's cache.
  void by_part(const ThreadPool& pool, int n_parts) const {
    const int64_t size = ceil_div(problem_.vocab, n_parts * kBlock<T>) * kBlock<T>;
    const int64_t room = problem_.k < problem_.vocab ? problem_.k : 0;
    std::vector<Reading> parts(problem_.batch * n_parts);
    Scratch<Candidate> scratch;
    Candidate* const lists = scratch.reserve(parts.size() * room);
    std::vector<std::atomic<int>> n_done(problem_.batch);
    pool.for_each(parts.size(), size, [&](int task) {
      const int row = task / n_parts;
      const int64_t first = task % n_parts * size, end = std::min(first + size, problem_.vocab);
      if (first < end) {
        Selector<T> selector(end - first, problem_.k);
        const Reading part = parts[task] = read(selector, row, first, end);
        Candidate *const list = lists + task * room, *kept = list;
        for (const auto [token, logit] : part.top) *kept++ = {int32_t(first + token), logit};
        parts[task].top = {list, kept};
      }
      if (++n_done[row] < n_parts) return;
      merge(row, std::span(parts).subspan(row * n_parts, n_parts));
    });
  }

 private:
  Reading read(Selector<T>& selector, int64_t index, int64_t first, int64_t end) const {
    const T* logits = static_cast<const T*>(problem_.logits) + index * problem_.logits_stride;
    Row<T> row(logits + first, end - first);
    Reading found;
    const float scale = problem_.inverse_temperature;
    found.exp_sum = problem_.totals ? scan<T, true>(row, selector.maxima(), scale)
                                    : scan<T, false>(row, selector.maxima(), scale);
    found.largest = value_of<T>(selector.fold());
    if (!std::isinf(found.largest) && problem_.k < problem_.vocab)
      found.top = selector.top_tokens(row);
    return found;
  }

  void merge(int64_t row, std::span<const Reading> parts) const {
    Reading whole;
    std::vector<Candidate> candidates;
    for (const Reading& part : parts) {
      whole.largest = std::max(whole.largest, part.largest);
      whole.exp_sum.add(part.exp_sum, problem_.inverse_temperature);
      candidates.insert(candidates.end(), part.top.begin(), part.top.end());
    }
    std::vector<int32_t> keys(candidates.size() + kGroup);
    int32_t low = kMagnitude<Float32>, high = kKeyOfMinusInf<Float32>;
    for (size_t i = 0; i < candidates.size(); ++i) {
      keys[i] = key_of(std::bit_cast<Float32>(candidates[i].logit));
      low = std::min(low, keys[i]);
      high = std::max(high, keys[i]);
    }
    if (whole.largest < kInf)
      whole.top = keep_best<Float32>(candidates, keys.data(), low, high, problem_.k);
    finish(row, whole);
  }

  void finish(int64_t row, const Reading& found) const {
    RowState state{found.largest, 0};
    if (problem_.totals) {
      const double gap = found.exp_sum.shift - state.largest;
      state.log_sum = std::log(found.exp_sum.sum) + gap * problem_.inverse_temperature;
    }
    visit_(row, state, found.top);
  }

  const Problem& problem_;
  const Visit& visit_;
};

// `visit_work` is what `visit` adds for a row.
inline void for_each_row(const Problem& problem, const ThreadPool& pool, int64_t visit_work,
                         const Visit& visit) {
  const int n_threads = pool.threads_for(problem.batch * (problem.vocab + visit_work));
  const int n_parts = std::min<int>(n_threads / problem.batch, pool.threads_for(problem.vocab));
  with_type(problem.logits_dtype, [&]<typename T>(T) {
    const RowReader<T> reader(problem, visit);
    if (n_parts > 1) return reader.by_part(pool, n_parts);
    reader.by_row(pool, std::min<int64_t>(n_threads, problem.batch));
  });
}

}  // namespace semkernel::SEMKERNEL_ISA
