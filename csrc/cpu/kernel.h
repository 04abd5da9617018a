// The whole operator on a CPU: scan, select and vote, shared out among threads.
//
// One thread takes a row through all three passes, so the maxima and the logits that are read again
// are still in its cache. Rows are scheduled dynamically, by an atomic counter. With fewer rows
// than threads, several share each row's scan.
//
// avx2.cpp and portable.cpp each include this after defining `Floats`, `Ints`, `load`, `max`,
// `sum_lanes`, `group_max`, `group_above` and `keys_above`.
#pragma once

#include "cosines.h"
#include "select.h"

namespace semkernel::SEMKERNEL_ISA {

// Fewer logits than this are not worth waking another thread for. It is ATen's grain size.
constexpr int64_t kLogitsPerThread = 32768;

template <typename T>
std::vector<int32_t> blank_maxima(const Problem& problem) {
  return std::vector<int32_t>(ceil_div(problem.vocab, kGroup * kGroup) * kGroup, kKeyOfMinusInf<T>);
}

// Scans the `part`-th of `n_parts` stretches of a row.
template <typename T>
ExpSum scan_part(const Problem& problem, const Row<T>& row, int part, int n_parts,
                 int32_t* maxima) {
  const int64_t n_groups = ceil_div(problem.vocab, kGroup);
  const int64_t first = n_groups * part / n_parts, end = n_groups * (part + 1) / n_parts;
  return problem.totals ? scan<T, true>(row, first, end, maxima)
                        : scan<T, false>(row, first, end, maxima);
}

// One thread's working memory, and all that follows the scan of a row.
template <typename T, typename Vote>
class RowFinisher {
 public:
  RowFinisher(const Problem& problem, Vote vote)
      : problem_(problem), vote_(std::move(vote)), accumulator_(problem) {}

  void finish(int64_t index, const Row<T>& row, const int32_t* maxima, ExpSum exp_sum) {
    const int64_t n_groups = ceil_div(problem_.vocab, kGroup);
    int32_t largest_key = kKeyOfMinusInf<T>;
    for (int64_t i = 0; i < n_groups; ++i) largest_key = std::max(largest_key, maxima[i]);
    const double largest = value_of<T>(largest_key);
    float* probs = problem_.probs + index * problem_.n_labels;

    double log_total = largest == kInf ? kNaN : -kInf, logsumexp = log_total;
    if (std::isinf(largest)) {
      std::fill_n(probs, problem_.n_labels, kNaN);
    } else {
      voters_.clear();
      const auto enrol = [&](int32_t token) {
        const double gap = row[token] - largest;
        if (vote_.may_vote(token) && gap >= -kMaxGap) voters_.push_back({token, gap});
      };
      if (problem_.k == problem_.vocab) {
        for (int32_t token = 0; token < problem_.vocab; ++token) enrol(token);
      } else {
        for (int32_t token : selector_.top_tokens(row, maxima, n_groups, largest_key, problem_.k)) {
          enrol(token);
        }
      }
      accumulator_.clear();
      vote_.add(voters_, accumulator_);
      const bool nobody_votes = accumulator_.empty();
      if (nobody_votes) accumulator_.add_own_tokens(row);
      const double log_votes = accumulator_.write(probs);
      const double log_sum = std::log(exp_sum.sum) + (exp_sum.shift - largest);
      logsumexp = largest + log_sum;
      if (!nobody_votes) log_total = log_votes - log_sum;
    }
    if (problem_.totals) {
      problem_.totals[2 * index] = log_total;
      problem_.totals[2 * index + 1] = logsumexp;
    }
  }

 private:
  const Problem& problem_;
  Vote vote_;
  Accumulator accumulator_;
  Selector selector_;
  std::vector<Voter> voters_;
};

// Threads take whole rows as they come free.
template <typename T, typename MakeVote>
void solve_by_row(const Problem& problem, const ThreadPool& pool, int n_threads,
                  MakeVote make_vote) {
  std::atomic<int64_t> next_row = 0;
  pool.run(n_threads, [&] {
    RowFinisher<T, decltype(make_vote())> finisher(problem, make_vote());
    std::vector<int32_t> maxima = blank_maxima<T>(problem);
    for (int64_t index; (index = next_row++) < problem.batch;) {
      const Row<T> row(problem, index);
      finisher.finish(index, row, maxima.data(), scan_part(problem, row, 0, 1, maxima.data()));
    }
  });
}

// Fewer rows than threads: several scan each row, and the last to end finishes it.
template <typename T, typename MakeVote>
void solve_by_part(const Problem& problem, const ThreadPool& pool, int n_parts,
                   MakeVote make_vote) {
  const int n_tasks = problem.batch * n_parts;
  std::vector<std::vector<int32_t>> maxima(problem.batch, blank_maxima<T>(problem));
  std::vector<ExpSum> exp_sums(n_tasks);
  std::vector<std::atomic<int>> parts_done(problem.batch);
  std::atomic<int> next_task = 0;
  pool.run(n_tasks, [&] {
    for (int task; (task = next_task++) < n_tasks;) {
      const int index = task / n_parts;
      const Row<T> row(problem, index);
      exp_sums[task] = scan_part(problem, row, task % n_parts, n_parts, maxima[index].data());
      if (++parts_done[index] < n_parts) continue;
      ExpSum exp_sum;
      for (int part = 0; part < n_parts; ++part) exp_sum.add(exp_sums[index * n_parts + part]);
      RowFinisher<T, decltype(make_vote())>(problem, make_vote())
          .finish(index, row, maxima[index].data(), exp_sum);
    }
  });
}

template <typename MakeVote>
void solve_with(const Problem& problem, const ThreadPool& pool, MakeVote make_vote) {
  const int64_t work = problem.batch * (problem.vocab + problem.k * problem.dim);
  const int n_threads = std::clamp<int64_t>(work / kLogitsPerThread, 1, pool.size);
  const int n_parts = std::min(n_threads / problem.batch, problem.vocab / kLogitsPerThread);
  with_type(problem.logits_dtype, [&]<typename T>(T) {
    if (n_parts > 1) return solve_by_part<T>(problem, pool, n_parts, make_vote);
    solve_by_row<T>(problem, pool, std::min<int64_t>(n_threads, problem.batch), make_vote);
  });
}

void solve(const Problem& problem, const ThreadPool& pool) {
  if (!problem.embeddings) return solve_with(problem, pool, [&] { return TableVote(problem); });
  const LabelRows labels(problem);
  if (labels.valid) return solve_with(problem, pool, [&] { return CosineVote(problem, labels); });
  std::fill_n(problem.probs, problem.batch * problem.n_labels, kNaN);
}

}  // namespace semkernel::SEMKERNEL_ISA
