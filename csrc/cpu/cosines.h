// The fused form's weights: w(v, l) from the embeddings of a row's top k and of the labels.
//
// Bytes, for a row: k embeddings of d elements, gathered from memory, which is most of this form's
// time. The labels' embeddings are converted once for each call, and then stay in cache.
//
// This is a matrix product as BLAS libraries write it: operands packed as aligned floats, a
// register-tiled microkernel, cache blocking along d, and a software prefetch of the next gather.
#pragma once

#include "vote.h"

namespace semkernel::SEMKERNEL_ISA {

// 4 x 3 sums, three label vectors and one token vector fill the 16 vector registers.
constexpr int kTokenBlock = 4;
constexpr int kLabelBlock = 3;
// Float sums stop after this many vectors and go on in double: longer ones miss the accuracy.
// With AVX2, four tokens' chunks take 16 KB, half of a usual L1.
constexpr int64_t kChunk = 128;

// Rows of the embedding matrix as floats, padded with zeros to whole vectors.
class Gathered {
 public:
  Gathered(const Problem& problem, int64_t n_rows)
      : problem_(problem),
        width_(ceil_div(problem.dim, kLanes)),
        // An odd number of cache lines keeps the rows out of each other's cache sets.
        stride_((ceil_div(problem.dim, 16) | 1) * 16),
        storage_(n_rows * stride_ + 16),
        inverse_norms_(n_rows) {}

  void set(int64_t slot, int64_t token) {
    switch (problem_.embeddings_dtype) {
      case Dtype::kFloat32:
        return copy<Float32>(slot, token);
      case Dtype::kFloat16:
        return copy<Float16>(slot, token);
      case Dtype::kBFloat16:
        return copy<BFloat16>(slot, token);
    }
  }

  int64_t width() const { return width_; }
  double inverse_norm(int64_t slot) const { return inverse_norms_[slot]; }  // 0 for a zero row
  Floats* row(int64_t slot) const {
    const uintptr_t aligned = (reinterpret_cast<uintptr_t>(storage_.data()) + 63) & ~uintptr_t{63};
    return reinterpret_cast<Floats*>(aligned + slot * stride_ * sizeof(float));
  }

 private:
  template <typename E>
  void copy(int64_t slot, int64_t token) {
    const E* source =
        static_cast<const E*>(problem_.embeddings) + token * problem_.embeddings_stride;
    Floats* target = row(slot);
    const int64_t n_whole = problem_.dim / kLanes;
    double squares = 0;
    for (int64_t start = 0; start < n_whole; start += kChunk / 4) {
      Floats sum{};
      for (int64_t i = start; i < std::min(start + kChunk / 4, n_whole); ++i) {
        const Floats x = target[i] = load(source + i * kLanes);
        sum += x * x;
      }
      squares += sum_lanes(sum);
    }
    for (int64_t i = n_whole * kLanes; i < problem_.dim; ++i) {
      const double x = target[n_whole][i % kLanes] = to_float(source[i]);
      squares += x * x;
    }
    inverse_norms_[slot] = squares > 0 ? 1 / std::sqrt(squares) : 0;
  }

  const Problem& problem_;
  int64_t width_, stride_;
  std::vector<float> storage_;
  std::vector<double> inverse_norms_;
};

// The labels' tokens without repeats, gathered once for all rows.
struct LabelRows {
  struct Entry {
    int64_t label, token;
  };

  explicit LabelRows(const Problem& problem)
      : entries(distinct_entries(problem)), rows(problem, entries.size() + kLabelBlock) {
    for (size_t slot = 0; slot < entries.size() && valid; ++slot) {
      const int64_t token = entries[slot].token;
      if (0 <= token && token < problem.vocab) rows.set(slot, token);
      valid = rows.inverse_norm(slot) > 0;
    }
  }

  static std::vector<Entry> distinct_entries(const Problem& problem) {
    std::vector<Entry> entries;
    for (int64_t label = 0; label < problem.n_labels; ++label) {
      const int64_t* ids = problem.label_ids + label * problem.ids_per_label;
      for (int64_t i = 0; i < problem.ids_per_label; ++i) {
        if (!is_repeat(ids, i)) entries.push_back({label, ids[i]});
      }
    }
    return entries;
  }

  std::vector<Entry> entries;
  Gathered rows;
  bool valid = true;  // every id is in range and has a row that is not zero
};

class CosineVote {
 public:
  CosineVote(const Problem& problem, const LabelRows& labels)
      : problem_(problem),
        labels_(labels),
        tokens_(problem, kTokenBlock),
        dots_((labels.entries.size() + kLabelBlock) * kTokenBlock),
        weights_(problem.n_labels) {}

  bool may_vote(int32_t) const { return true; }

  void add(const std::vector<Voter>& voters, Accumulator& accumulator) {
    for (size_t first = 0; first < voters.size(); first += kTokenBlock) {
      const int n = std::min<size_t>(kTokenBlock, voters.size() - first);
      for (int slot = 0; slot < n; ++slot) tokens_.set(slot, voters[first + slot].token);
      std::fill(dots_.begin(), dots_.end(), 0.0);
      const std::span next = std::span(voters).subspan(first + n);
      int64_t share = 0;
      // Chunks outermost: the tokens' chunks stay in L1 while the labels stream past.
      for (int64_t start = 0; start < tokens_.width(); start += kChunk) {
        for (size_t entry = 0; entry < labels_.entries.size(); entry += kLabelBlock) {
          prefetch(next.first(std::min<size_t>(kTokenBlock, next.size())), share++);
          multiply(entry, start, std::min(start + kChunk, tokens_.width()));
        }
      }
      for (int slot = 0; slot < n; ++slot) cast_vote(slot, voters[first + slot], accumulator);
    }
  }

 private:
  // Each multiplication fetches a share of the next tokens' rows, so memory and arithmetic overlap.
  void prefetch(std::span<const Voter> voters, int64_t share) const {
    const int64_t size = problem_.embeddings_dtype == Dtype::kFloat32 ? 4 : 2;
    const int64_t n_shares =
        ceil_div(tokens_.width(), kChunk) * ceil_div(labels_.entries.size(), kLabelBlock);
    const int64_t n_lines = ceil_div(problem_.dim * size, 64), step = ceil_div(n_lines, n_shares);
    for (const Voter& voter : voters) {
      const char* row = static_cast<const char*>(problem_.embeddings) +
                        voter.token * problem_.embeddings_stride * size;
      for (int64_t line = share * step; line < std::min((share + 1) * step, n_lines); ++line) {
        __builtin_prefetch(row + 64 * line, 0, 2);
      }
    }
  }

  // The microkernel: 12 multiply-adds for 7 loads.
  void multiply(int64_t entry, int64_t start, int64_t end) {
    const Floats *tokens[kTokenBlock], *labels[kLabelBlock];
    for (int t = 0; t < kTokenBlock; ++t) tokens[t] = tokens_.row(t);
    for (int l = 0; l < kLabelBlock; ++l) labels[l] = labels_.rows.row(entry + l);
    Floats sums[kLabelBlock * kTokenBlock] = {};
    for (int64_t i = start; i < end; ++i) {
#pragma GCC unroll 12
      for (int pair = 0; pair < kLabelBlock * kTokenBlock; ++pair) {
        sums[pair] += tokens[pair / kLabelBlock][i] * labels[pair % kLabelBlock][i];
      }
    }
#pragma GCC unroll 12
    for (int pair = 0; pair < kLabelBlock * kTokenBlock; ++pair) {
      dots_[(entry + pair % kLabelBlock) * kTokenBlock + pair / kLabelBlock] +=
          sum_lanes(sums[pair]);
    }
  }

  void cast_vote(int slot, const Voter& voter, Accumulator& accumulator) {
    std::fill(weights_.begin(), weights_.end(), 0.0);
    double peak = 0;
    for (size_t entry = 0; entry < labels_.entries.size(); ++entry) {
      const auto [label, token] = labels_.entries[entry];
      const double scale = tokens_.inverse_norm(slot) * labels_.rows.inverse_norm(entry);
      const double dot = dots_[entry * kTokenBlock + slot];
      const double cosine = token == voter.token ? 1 : std::min(dot * scale, 1.0);
      weights_[label] = std::max(weights_[label], cosine - problem_.tau);
      peak = std::max(peak, weights_[label]);
    }
    if (peak == 0) return;
    const double factor = accumulator.admit(voter.gap);
    for (int64_t label = 0; label < problem_.n_labels; ++label) {
      accumulator.votes()[label] += factor * weights_[label];
    }
  }

  const Problem& problem_;
  const LabelRows& labels_;
  Gathered tokens_;
  std::vector<double> dots_, weights_;
};

}  // namespace semkernel::SEMKERNEL_ISA
