// Taking every row through the scan and the selection, on several threads.
//
// One thread does both for a row, so the maxima and the logits that are read again are still in its
// cache. With fewer rows than threads, several share each row's scan.
#pragma once

#include "select.h"

namespace semkernel::SEMKERNEL_ISA {

struct RowState {
  double largest;  // +inf if the row holds a NaN or +inf
  double log_sum;  // logsumexp less `largest`, if totals are wanted

  bool has_distribution() const { return !std::isinf(largest); }
};

// `top` is in order of id. It is empty if k is the whole vocabulary, or there is no distribution.
using Visit = std::function<void(int64_t row, RowState state, std::span<const Candidate> top)>;

template <typename T>
class RowReader {
 public:
  using Key = typename T::Bits;

  RowReader(const Problem& problem, const Visit& visit) : problem_(problem), visit_(visit) {}

  // Threads take whole rows as they come free.
  void by_row(const ThreadPool& pool, int n_threads) const {
    std::atomic<int64_t> next_row = 0;
    pool.run(n_threads, [&] {
      Selector<T> selector(problem_);
      Scratch<Key> scratch;
      Key* maxima = scratch.reserve(n_maxima_);
      for (int64_t index; (index = next_row++) < problem_.batch;) {
        Row<T> row(problem_, index);
        finish(selector, index, row, maxima, scan_part(row, 0, 1, maxima));
      }
    });
  }

  // Several threads scan each row, and the last to end finishes it.
  void by_part(const ThreadPool& pool, int n_parts) const {
    const int n_tasks = problem_.batch * n_parts;
    Scratch<Key> scratch;
    Key* const all_maxima = scratch.reserve(problem_.batch * n_maxima_);
    std::vector<ExpSum> exp_sums(n_tasks);
    std::vector<std::atomic<int>> parts_done(problem_.batch);
    pool.for_each(n_tasks, problem_.vocab / n_parts, [&](int task) {
      const int index = task / n_parts;
      Row<T> row(problem_, index);
      Key* maxima = all_maxima + index * n_maxima_;
      exp_sums[task] = scan_part(row, task % n_parts, n_parts, maxima);
      if (++parts_done[index] < n_parts) return;
      ExpSum exp_sum;
      for (int part = 0; part < n_parts; ++part) exp_sum.add(exp_sums[index * n_parts + part]);
      Selector<T> selector(problem_);
      finish(selector, index, row, maxima, exp_sum);
    });
  }

 private:
  ExpSum scan_part(Row<T>& row, int part, int n_parts, Key* maxima) const {
    const int64_t first = n_blocks_ * part / n_parts, end = n_blocks_ * (part + 1) / n_parts;
    return problem_.totals ? scan<T, true>(row, first, end, maxima)
                           : scan<T, false>(row, first, end, maxima);
  }

  void finish(Selector<T>& selector, int64_t index, Row<T>& row, Key* maxima, ExpSum sum) const {
    std::fill(maxima + n_blocks_ * kLanesOf<T>, maxima + n_maxima_, kKeyOfMinusInf<T>);
    RowState state{value_of<T>(selector.fold(maxima)), 0};
    if (problem_.totals) state.log_sum = std::log(sum.sum) + (sum.shift - state.largest);
    const bool selects = state.has_distribution() && problem_.k < problem_.vocab;
    visit_(index, state, selects ? selector.top_tokens(row, maxima) : std::span<const Candidate>());
  }

  const Problem& problem_;
  const Visit& visit_;
  const int64_t n_blocks_ = ceil_div(problem_.vocab, kBlock<T>);
  const int64_t n_maxima_ = Selector<T>::count_maxima(problem_);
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
