// The fused form: every row selects, each distinct token's weights are computed once, and every
// row votes. Real rows share most of their top tokens, so the middle step is short.
#pragma once

#include "cosines.h"

namespace semkernel::SEMKERNEL_ISA {

// Bounds each kind of working memory, in elements. Past it, rows and tokens are taken in slices.
constexpr int64_t kSliceElements = 1 << 20;

// A bitmap over the vocabulary, which then ranks its members by counting bits.
class TokenSet {
 public:
  explicit TokenSet(int64_t vocab) : words_(ceil_div(vocab, 64)), before_(words_.size()) {}

  // From any thread. Most tokens are in already, and looking first keeps the cache line shared.
  void insert(int32_t token) {
    const uint64_t bit = uint64_t{1} << token % 64;
    uint64_t* word = &words_[token / 64];
    if (!(__atomic_load_n(word, __ATOMIC_RELAXED) & bit))
      __atomic_fetch_or(word, bit, __ATOMIC_RELAXED);
  }

  // The members in order. `rank` is then a token's place among them.
  std::vector<int32_t> list() {
    std::vector<int32_t> tokens;
    for (size_t i = 0; i < words_.size(); ++i) {
      before_[i] = tokens.size();
      for (uint64_t bits = words_[i]; bits; bits &= bits - 1) {
        tokens.push_back(i * 64 + std::countr_zero(bits));
      }
    }
    return tokens;
  }

  int32_t rank(uint32_t token) const {
    const uint64_t lower = (uint64_t{1} << token % 64) - 1;
    return before_[token / 64] + std::popcount(words_[token / 64] & lower);
  }

 private:
  std::vector<uint64_t> words_;
  std::vector<int32_t> before_;
};

class FusedRows {
 public:
  FusedRows(const Problem& problem, const ThreadPool& pool)
      : problem_(problem), pool_(pool), in_use_(problem.vocab), rows_(problem.batch) {}

  // Returns false if a label's embedding is zero.
  bool solve(const LabelTokens& own) {
    select();
    const std::vector<int32_t> tokens = in_use_.list();
    const size_t step = std::max<size_t>(kSliceElements / own.tokens.size(), kTokenPanel);
    std::vector<Accumulator> accumulators(problem_.batch, Accumulator(problem_));
    for (size_t first = 0; first < tokens.size(); first += step) {
      const std::span slice =
          std::span(tokens).subspan(first, std::min(step, tokens.size() - first));
      const CosineTable table(problem_, pool_, slice, own);
      if (table.has_zero_label) return false;
      const int64_t n_voters = std::min<int64_t>(problem_.k, slice.size());
      pool_.for_each(problem_.batch, n_voters * (problem_.n_labels + kLabelTile) / 4,
                     [&](int64_t row) { vote(row, table, slice, first, accumulators[row]); });
    }
    pool_.for_each(problem_.batch, 8 * problem_.n_labels,
                   [&](int64_t row) { accumulators[row].write(row, rows_[row].state); });
    return true;
  }

 private:
  struct Selected {
    RowState state;
    std::span<const Candidate> top;
  };

  void select() {
    const bool every_token = problem_.k == problem_.vocab;
    Candidate* const lists = scratch_.reserve(every_token ? 0 : problem_.batch * problem_.k);
    for_each_row(problem_, pool_, problem_.k,
                 [&](int64_t row, RowState state, std::span<const Candidate> top) {
                   rows_[row].state = state;
                   if (!every_token) {
                     Candidate* list = lists + row * problem_.k;
                     rows_[row].top = {list, std::copy(top.begin(), top.end(), list)};
                     for (const Candidate& each : top) in_use_.insert(each.token);
                   } else if (state.has_distribution()) {
                     for (int32_t token = 0; token < problem_.vocab; ++token) {
                       if (logit_at(problem_, row, token) - state.largest >= -problem_.reach)
                         in_use_.insert(token);
                     }
                   }
                 });
  }

  // The table is that of `slice`, whose first token has rank `first`.
  void vote(int64_t row, const CosineTable& table, std::span<const int32_t> slice, int32_t first,
            Accumulator& accumulator) const {
    const RowState state = rows_[row].state;
    if (problem_.k < problem_.vocab) {
      const std::span all = rows_[row].top;
      const std::span top(std::ranges::lower_bound(all, slice.front(), {}, &Candidate::token),
                          std::ranges::upper_bound(all, slice.back(), {}, &Candidate::token));
      accumulator.add(
          table, top.size(), [&](int64_t i) { return in_use_.rank(top[i].token) - first; },
          [&](int64_t i) { return top[i].logit - state.largest; });
    } else if (state.has_distribution()) {
      accumulator.add(
          table, slice.size(), [](int64_t i) { return i; },
          [&](int64_t i) { return logit_at(problem_, row, slice[i]) - state.largest; });
    }
  }

  const Problem& problem_;
  const ThreadPool& pool_;
  TokenSet in_use_;
  std::vector<Selected> rows_;
  Scratch<Candidate> scratch_;
};

inline Problem rows_of(Problem problem, int64_t first, int64_t end) {
  const int64_t size = problem.logits_dtype == Dtype::kFloat32 ? 4 : 2;
  problem.batch = end - first;
  problem.logits = static_cast<const char*>(problem.logits) + first * problem.logits_stride * size;
  problem.probs += first * problem.n_labels;
  if (problem.totals) problem.totals += 2 * first;
  return problem;
}

// Returns false if a label's embedding is zero.
inline bool solve_fused(const Problem& problem, const ThreadPool& pool) {
  const LabelTokens own(problem);
  const int64_t held = (problem.k < problem.vocab ? problem.k : 0) + problem.n_labels + kLabelTile;
  const int64_t step = std::max<int64_t>(kSliceElements / held, pool.size);
  for (int64_t first = 0; first < problem.batch; first += step) {
    const Problem slice = rows_of(problem, first, std::min(first + step, problem.batch));
    if (!FusedRows(slice, pool).solve(own)) return false;
  }
  return true;
}

}  // namespace semkernel::SEMKERNEL_ISA
