// Pass 3, the vote: s(l) = sum of exp(z_v - max z) * w(v, l), and each label's share of it.
//
// Bytes, for each top token: 4 of the prepared table to learn whether it votes, and if so an index
// and at most 128 bytes for each tile of labels. For each row, L probabilities are written.
//
// The sum is an online softmax, in double.
#pragma once

#include "scan.h"

namespace semkernel::SEMKERNEL_ISA {

inline bool is_repeat(const int64_t* ids, int64_t position) {
  return std::find(ids, ids + position, ids[position]) != ids + position;
}

// Each label's votes, held relative to the best voter so far, so that none underflows.
class Accumulator {
 public:
  explicit Accumulator(const Problem& problem)
      : problem_(problem), votes_(ceil_div(problem.n_labels, kLabelTile) * kLabelTile) {}

  void clear() {
    std::fill(votes_.begin(), votes_.end(), 0.0);
    shift_ = -kInf;
  }

  // Admits a voter of strength exp(score), and returns the factor for its weights.
  double admit(double score) {
    if (score > shift_) {
      const double rescale = std::exp(shift_ - score);
      for (double& vote : votes_) vote *= rescale;
      shift_ = score;
    }
    return std::exp(score - shift_);
  }

  double* votes() { return votes_.data(); }
  bool empty() const { return shift_ == -kInf; }

  // The constrained softmax, for a row where nobody votes.
  template <typename T>
  void add_own_tokens(const Row<T>& row) {
    for (int64_t label = 0; label < problem_.n_labels; ++label) {
      const int64_t* ids = problem_.label_ids + label * problem_.ids_per_label;
      for (int64_t i = 0; i < problem_.ids_per_label; ++i) {
        if (row[ids[i]] == -kInf || is_repeat(ids, i)) continue;
        const double share = admit(row[ids[i]]);
        votes_[label] += share;
      }
    }
  }

  // Writes the probabilities, NaN if the accumulator is empty, and returns the log of the total.
  double write(float* probs) const {
    double total = 0;
    for (int64_t label = 0; label < problem_.n_labels; ++label) total += votes_[label];
    for (int64_t label = 0; label < problem_.n_labels; ++label)
      probs[label] = votes_[label] / total;
    return shift_ + std::log(total);
  }

 private:
  const Problem& problem_;
  std::vector<double> votes_;
  double shift_ = -kInf;
};

struct Voter {
  int32_t token;
  double gap;  // its logit less the row's largest
};

// The prepared form: weights come from the table.
class TableVote {
 public:
  explicit TableVote(const Problem& problem) : problem_(problem) {}

  bool may_vote(int32_t token) const { return problem_.log_peak[token] > -kInf; }

  void add(const std::vector<Voter>& voters, Accumulator& accumulator) const {
    const int64_t n_tiles = ceil_div(problem_.n_labels, kLabelTile);
    for (const Voter& voter : voters) {
      const double factor = accumulator.admit(voter.gap + problem_.log_peak[voter.token]);
      for (int64_t tile = 0; tile < n_tiles; ++tile) {
        const int64_t index = problem_.tile_index[voter.token * n_tiles + tile];
        if (index == 0) continue;
        const float* weights = problem_.tiles + index * kLabelTile;
        double* votes = accumulator.votes() + tile * kLabelTile;
        for (int i = 0; i < kLabelTile; ++i) votes[i] += factor * weights[i];
      }
    }
  }

 private:
  const Problem& problem_;
};

}  // namespace semkernel::SEMKERNEL_ISA
