// Pass 3, the vote: s(l) = sum of exp((z_v - max z) / temperature) * w(v, l), and each label's
// share of it.
//
// Bytes, for each top token: 4 of the table to learn whether it votes, and if so an index and at
// most 128 bytes for each tile of labels. For each row, L probabilities are written.
//
// Voters are summed in batches, in float registers, and the batches by an online softmax in double.
#pragma once

#include "rows.h"

namespace semkernel::SEMKERNEL_ISA {

inline bool is_repeat(const int64_t* ids, int64_t position) {
  return std::find(ids, ids + position, ids[position]) != ids + position;
}

inline float logit_at(const Problem& problem, int64_t row, int64_t token) {
  return with_type(problem.logits_dtype, [&]<typename T>(T) {
    return to_float(static_cast<const T*>(problem.logits)[row * problem.logits_stride + token]);
  });
}

// One row's votes for each label, held relative to the best voter so far, so that none underflows.
class Accumulator {
 public:
  explicit Accumulator(const Problem& problem)
      : problem_(problem), votes_(ceil_div(problem.n_labels, kLabelTile) * kLabelTile) {}

  // Adds the votes of `n` tokens. The i-th has row `row_of(i)` of the table, and a logit that is
  // `gap_of(i)` above the largest. `Table` has `log_peak(row)`, `tile(row, tile)` and
  // `prefetch_tiles(row)`.
  template <typename Table, typename RowOf, typename GapOf>
  void add(Table& table, int64_t n, RowOf row_of, GapOf gap_of) {
    int32_t rows[kBatch];
    double scores[kBatch];
    for (int64_t i = 0; i < n;) {
      int n_voters = 0;
      double best = -kInf;
      for (; i < n && n_voters < kBatch; ++i) {
        const int32_t row = row_of(i);
        const float log_peak = table.log_peak(row);
        if (log_peak == -kInf) continue;
        const double gap = gap_of(i);
        if (gap < -problem_.reach) continue;
        table.prefetch_tiles(row);
        rows[n_voters] = row;
        best = std::max(best, scores[n_voters++] = gap * problem_.inverse_temperature + log_peak);
      }
      if (n_voters > 0) add_batch(table, rows, scores, n_voters, best);
    }
  }

  void write(int64_t row, RowState state) {
    const bool nobody_votes = shift_ == -kInf;
    if (nobody_votes && state.largest < kInf) add_own_tokens(row);
    double total = 0;
    for (int64_t label = 0; label < problem_.n_labels; ++label) total += votes_[label];
    // 0 times infinity gives the NaN of a row where no label has any probability.
    const double scale = 1 / total;
    float* probs = problem_.probs + row * problem_.n_labels;
    for (int64_t label = 0; label < problem_.n_labels; ++label)
      probs[label] = votes_[label] * scale;

    if (!problem_.totals) return;
    float* totals = problem_.totals + 2 * row;
    if (state.has_distribution()) {
      totals[0] = nobody_votes ? -kInf : shift_ + std::log(total) - state.log_sum;
      totals[1] = state.largest * problem_.inverse_temperature + state.log_sum;
    } else {
      totals[0] = totals[1] = state.largest > 0 ? kNaN : -kInf;
    }
  }

 private:
  static constexpr int kBatch = 128;  // short enough for a float sum
  static constexpr int kVectorsInTile = kLabelTile / kLanes;

  // Admits a voter of strength exp(score * scale), and returns the factor for its weights.
  double admit(double score, double scale = 1) {
    if (score <= shift_) return std::exp((score - shift_) * scale);
    if (shift_ > -kInf) {
      const double rescale = std::exp((shift_ - score) * scale);
      for (double& vote : votes_) vote *= rescale;
    }
    shift_ = score;
    return 1;
  }

  template <typename Table>
  void add_batch(Table& table, const int32_t* rows, const double* scores, int n, double best) {
    float factors[kBatch] = {};
    for (int i = 0; i < n; ++i) factors[i] = scores[i] - best;
    for (int i = 0; i < n; i += kLanes) {
      const Floats x = load_as<Floats>(factors + i);
      store(factors + i, x < kLeastExponent ? Floats{} : exp_lanes(x));
    }
    const double scale = admit(best);
    for (size_t first = 0; first < votes_.size(); first += kLabelTile) {
      Floats sums[kVectorsInTile] = {};
      for (int i = 0; i < n; ++i) {
        const float* weights = table.tile(rows[i], first / kLabelTile);
#pragma GCC unroll 8
        for (int j = 0; j < kVectorsInTile; ++j) {
          sums[j] += factors[i] * load_as<Floats>(weights + j * kLanes);
        }
      }
      float added[kLabelTile];
      for (int j = 0; j < kVectorsInTile; ++j) store(added + j * kLanes, sums[j]);
      for (int j = 0; j < kLabelTile; ++j) votes_[first + j] += scale * added[j];
    }
  }

  // The constrained softmax, for a row where nobody votes. Labels without tokens share evenly.
  void add_own_tokens(int64_t row) {
    if (problem_.ids_per_label == 0) std::fill_n(votes_.begin(), problem_.n_labels, 1.0);
    for (int64_t label = 0; label < problem_.n_labels; ++label) {
      const int64_t* ids = problem_.label_ids + label * problem_.ids_per_label;
      for (int64_t i = 0; i < problem_.ids_per_label; ++i) {
        const float logit = logit_at(problem_, row, ids[i]);
        if (logit == -kInf || is_repeat(ids, i)) continue;
        const double share = admit(logit, problem_.inverse_temperature);
        votes_[label] += share;
      }
    }
  }

  const Problem& problem_;
  std::vector<double> votes_;
  double shift_ = -kInf;
};

}  // namespace semkernel::SEMKERNEL_ISA
