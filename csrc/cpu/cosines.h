// The fused form's weights: a table of w(v, l) for some tokens, from their embeddings.
#pragma once

#include "dots.h"
#include "vote.h"

namespace semkernel::SEMKERNEL_ISA {

// The labels' tokens without repeats, and the label of each.
struct LabelTokens {
  explicit LabelTokens(const Problem& problem) {
    for (int64_t label = 0; label < problem.n_labels; ++label) {
      const int64_t* ids = problem.label_ids + label * problem.ids_per_label;
      for (int64_t i = 0; i < problem.ids_per_label; ++i) {
        if (is_repeat(ids, i)) continue;
        tokens.push_back(ids[i]);
        labels.push_back(label);
      }
    }
  }

  std::vector<int32_t> tokens;
  std::vector<int64_t> labels;
};

// A row for each of `tokens`, in their order.
class CosineTable {
 public:
  CosineTable(const Problem& problem, const ThreadPool& pool, std::span<const int32_t> tokens,
              const LabelTokens& own)
      : stride_(ceil_div(problem.n_labels, kLabelTile) * kLabelTile),
        weights_(scratch_.reserve(tokens.size() * stride_)),
        log_peaks_(tokens.size()) {
    const Dots dots(problem, pool, tokens, own.tokens);
    const int64_t n_own = own.tokens.size();
    std::vector<double> label_scales(n_own);
    for (int64_t i = 0; i < n_own; ++i) {
      label_scales[i] = inverse_norm(dots.label_squares(i));
      has_zero_label |= label_scales[i] == 0;
    }

    pool.for_each(tokens.size(), 8 * n_own, [&](int64_t row) {
      const double scale = inverse_norm(dots.token_squares(row)), *dot = dots.of_token(row);
      // A label takes the nearest of its tokens; starting from 0 gives the ReLU.
      float *weights = weights_ + row * stride_, peak = 0;
      std::fill_n(weights, stride_, 0.0f);
      for (int64_t i = 0; i < n_own; ++i) {
        const double cosine = std::min(dot[i] * scale * label_scales[i], 1.0);
        const float weight = (own.tokens[i] == tokens[row] ? 1 : cosine) - problem.tau;
        weights[own.labels[i]] = std::max(weights[own.labels[i]], weight);
        peak = std::max(peak, weight);
      }
      log_peaks_[row] = peak > 0 ? 0 : -kInf;  // weights of at most 1 need no scale
    });
  }

  void prefetch_tiles(int32_t) const {}  // they were written a moment ago
  float log_peak(int32_t row) const { return log_peaks_[row]; }
  const float* tile(int32_t row, int64_t tile) const {
    return weights_ + row * stride_ + tile * kLabelTile;
  }

  bool has_zero_label = false;

 private:
  static double inverse_norm(double squares) { return squares > 0 ? 1 / std::sqrt(squares) : 0; }

  int64_t stride_;
  Scratch<float> scratch_;
  float* weights_;
  std::vector<float> log_peaks_;
};

}  // namespace semkernel::SEMKERNEL_ISA
