// The rest of `generate`'s voting step, after the vote. It does what `Ballot` does in
// semkernel/generation/ballots.py, whose thirty small PyTorch ops take longer than the vote itself
// once a forward pass has emptied the caches.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>
#include <vector>

namespace semkernel {

// Mirrored in semkernel/generation/native_ballot.py. The columns are N labels and then P paths.
struct Ballot {
  // The same at every step.
  int64_t n_labels;
  int64_t ids_per_label;
  int64_t n_paths;
  double own_weight;  // the kernel's for an own token, 1 - tau
  double log_cap;     // infinite for none
  int64_t is_centred;
  double floor;
  const int64_t* own_ids;   // [N, T], padded with -1
  const int64_t* path_ids;  // [P]
  const float* discounts;   // [P]
  const int64_t* targets;   // [N + P], the token that each column counts for; -1 for none. Null:
                            // a label's likeliest own token, and a path's first

  int64_t batch;
  int64_t vocab;
  const float* scores;   // [B, V]
  const float* shares;   // [B, N], the vote's probabilities
  const float* totals;   // [B, 2], its log_total and logsumexp
  const bool* is_meant;  // [B], the rows to steer; null for all
  float* own;            // out: [B, N]
  float* path_starts;    // out: [B, P]
  float* steered;        // [B, V], all -inf in the rows to steer
};

namespace ballot {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

inline double log_add(double a, double b) {
  if (a == -kInfinity) return b;
  const double high = std::max(a, b);
  return a == b ? a + std::log(2.0) : high + std::log1p(std::exp(-std::abs(a - b)));
}

// Own tokens and neighbours: `Scorer.first_token_scores`.
inline double label_score(const Ballot& b, double own, double share, double scale) {
  if (scale == -kInfinity) return own;  // nobody votes
  double votes = std::log(share / b.own_weight) + scale;
  if (b.log_cap < kInfinity) votes = std::min(votes, own + b.log_cap);
  return b.is_centred ? log_add(votes, own) : votes;
}

// The misses overlap here. Behind each token's arithmetic they would come one at a time.
inline void prefetch(const Ballot& b, const float* row) {
  for (int64_t i = 0; i < b.n_labels * b.ids_per_label; ++i) {
    __builtin_prefetch(row + std::max<int64_t>(b.own_ids[i], 0));
  }
  for (int64_t i = 0; i < b.n_paths; ++i) __builtin_prefetch(row + b.path_ids[i]);
}

inline void cast(const Ballot& b) {
  const int64_t n_columns = b.n_labels + b.n_paths;
  std::vector<double> weights(n_columns);
  std::vector<int64_t> tokens(n_columns);
  for (int64_t row = 0; row < b.batch; ++row) {
    const float* scores = b.scores + row * b.vocab;
    prefetch(b, scores);
    const double scale = double{b.totals[2 * row]} + b.totals[2 * row + 1];
    for (int64_t label = 0; label < b.n_labels; ++label) {
      const int64_t* ids = b.own_ids + label * b.ids_per_label;
      int64_t likeliest = ids[0];
      double own = scores[likeliest];
      for (int64_t i = 1; i < b.ids_per_label && ids[i] >= 0; ++i) {
        own = log_add(own, scores[ids[i]]);
        if (scores[ids[i]] > scores[likeliest]) likeliest = ids[i];
      }
      const int64_t at = row * b.n_labels + label;
      b.own[at] = static_cast<float>(own);
      weights[label] = label_score(b, own, b.shares[at], scale);
      tokens[label] = likeliest;
    }
    for (int64_t path = 0; path < b.n_paths; ++path) {
      const float logit = b.path_starts[row * b.n_paths + path] = scores[b.path_ids[path]];
      weights[b.n_labels + path] = logit + b.discounts[path];
      tokens[b.n_labels + path] = b.path_ids[path];
    }
    if (b.is_meant && !b.is_meant[row]) continue;

    const int64_t* targets = b.targets ? b.targets : tokens.data();
    double high = -kInfinity, sum = 0;
    for (int64_t i = 0; i < n_columns; ++i) {
      if (!std::isfinite(weights[i])) weights[i] = weights[i] > 0 ? 0.0 : b.floor;
      if (targets[i] < 0) continue;
      high = std::max(high, weights[i]);
      __builtin_prefetch(b.steered + row * b.vocab + targets[i]);
    }
    for (int64_t i = 0; i < n_columns; ++i) {
      if (targets[i] >= 0) sum += std::exp(weights[i] - high);
    }
    const double total = high + std::log(sum);
    for (int64_t i = 0; i < n_columns; ++i) {
      if (targets[i] < 0) continue;
      float& steered = b.steered[row * b.vocab + targets[i]];
      steered = static_cast<float>(log_add(steered, weights[i] - total));
    }
  }
}

}  // namespace ballot
}  // namespace semkernel
