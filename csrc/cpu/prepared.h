// The prepared form: each row votes as soon as its top k is known, with weights from the table.
#pragma once

#include "vote.h"

namespace semkernel::SEMKERNEL_ISA {

// A row for each token. An index past the stored tiles is noted, and not followed.
class SparseTable {
 public:
  explicit SparseTable(const Problem& problem)
      : problem_(problem), n_tiles_(ceil_div(problem.n_labels, kLabelTile)) {}

  void prefetch(int32_t token) const {
    __builtin_prefetch(problem_.log_peak + token);
    __builtin_prefetch(problem_.tile_index + token * n_tiles_);
  }

  // A dense table is larger than the cache, and the votes would wait for each tile in turn.
  void prefetch_tiles(int32_t token) {
    for (int64_t index = 0; index < std::min(n_tiles_, kTilesAhead); ++index) {
      const float* weights = tile(token, index);
      __builtin_prefetch(weights, 0, 2);
      __builtin_prefetch(weights + kLabelTile / 2, 0, 2);
    }
  }

  float log_peak(int32_t token) const { return problem_.log_peak[token]; }

  const float* tile(int32_t token, int64_t tile) {
    int64_t index = uint32_t(problem_.tile_index[token * n_tiles_ + tile]);
    if (index >= problem_.stored_tiles) [[unlikely]] {
      is_damaged = true;
      index = 0;
    }
    return problem_.tiles + index * kLabelTile;
  }

  bool is_damaged = false;

 private:
  static constexpr int64_t kTilesAhead = 8;  // a longer run is the hardware prefetcher's

  const Problem& problem_;
  int64_t n_tiles_;
};

inline Status solve_prepared(const Problem& problem, const ThreadPool& pool) {
  std::atomic<bool> is_damaged = false;
  const auto vote = [&](int64_t row, RowState state, std::span<const Candidate> top) {
    SparseTable table(problem);
    Accumulator accumulator(problem);
    if (problem.k < problem.vocab) {
      for (const Candidate& each : top) table.prefetch(each.token);
      accumulator.add(
          table, top.size(), [&](int64_t i) { return top[i].token; },
          [&](int64_t i) { return top[i].logit - state.largest; });
    } else if (state.has_distribution()) {
      accumulator.add(
          table, problem.vocab, [](int64_t token) { return token; },
          [&](int64_t token) { return logit_at(problem, row, token) - state.largest; });
    }
    accumulator.write(row, state);
    if (table.is_damaged) is_damaged = true;
  };
  for_each_row(problem, pool, problem.k * problem.n_labels, vote);
  return is_damaged ? Status::kBadTileIndex : Status::kDone;
}

}  // namespace semkernel::SEMKERNEL_ISA
