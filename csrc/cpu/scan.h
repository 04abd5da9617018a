// Pass 1, the scan: the maximum of each group of 64 logits and, if wanted, their logsumexp.
//
// Bytes, for a row: all V logits are read, once, and V / 64 keys are written. Unless k is the whole
// vocabulary, nothing else reads a whole row. The pass is bound by memory bandwidth, and at large
// batches is most of either form's time.
//
// Maxima are taken on integer keys, so half types are never converted. The logsumexp is an online
// softmax in the same loop, where its arithmetic hides behind the loads.
#pragma once

#include "simd.h"

namespace semkernel::SEMKERNEL_ISA {

// A block is as many groups as make one vector of maxima.
template <typename T>
constexpr int kBlock = kLanesOf<T> * kGroup;

// A row of logits, or a part of one, in whole blocks: the last one is a copy, padded with -inf.
template <typename T>
class Row {
 public:
  Row(const T* logits, int64_t size)
      : logits_(logits), n_whole_(size / kBlock<T> * kBlock<T>), n_left_(size - n_whole_) {}

  int64_t n_blocks() const { return ceil_div(n_whole_ + n_left_, kBlock<T>); }

  // The logits from `token` to the end of its block.
  const T* from(int64_t token) {
    if (token < n_whole_) [[likely]]
      return logits_ + token;
    if (!has_tail_) copy_tail();
    return tail_ + (token - n_whole_);
  }

  T operator[](int64_t token) const { return logits_[token]; }

 private:
  // Not before it is needed, or the scan would begin with a cache miss at the far end of the row.
  void copy_tail() {
    const T minus_inf{static_cast<typename T::Bits>(T::kInfinity | ~kMagnitude<T>)};
    std::fill(std::copy_n(logits_ + n_whole_, n_left_, tail_), std::end(tail_), minus_inf);
    has_tail_ = true;
  }

  const T* logits_;
  int64_t n_whole_, n_left_;
  bool has_tail_ = false;
  T tail_[kBlock<T>];
};

// The online softmax's state: sum * exp(shift * scale), for sums that would leave the range of a
// double. The shift is a logit, and the scale the inverse temperature. An empty one has a finite
// shift, since -inf less -inf is NaN.
struct ExpSum {
  float shift = std::numeric_limits<float>::lowest();
  double sum = 0;

  void add(ExpSum other, float scale) {
    if (other.shift > shift) std::swap(*this, other);
    if (other.sum > 0) sum += other.sum * std::exp((double{other.shift} - shift) * scale);
  }
};

// Stores a block's maxima. If it is wanted, the lanes of the result add up to
// sum(exp((z - shift) * scale)).
template <typename T, bool kSumExp>
Floats scan_block(const T* block, typename T::Bits* maxima, float shift, float scale) {
  decltype(load_keys(block)) lane_maxima[kLanesOf<T>];
  Floats terms[2] = {};
  // Unrolled, the loads would leave their order, and the hardware's prefetcher lose the stream.
#pragma GCC unroll 1
  for (auto& largest : lane_maxima) {
    // A hardware prefetcher stops at the end of a page. One line for each group starts it on the
    // next, and measures faster than fetching every line.
    __builtin_prefetch(reinterpret_cast<const char*>(block) + 4096, 0, 2);
    auto best = load_keys(block);
#pragma GCC unroll 16
    for (int i = kLanesOf<T>; i < kGroup; i += kLanesOf<T>)
      best = Max()(best, load_keys(block + i));
    largest = best;
    if constexpr (kSumExp) {
#pragma GCC unroll 16
      for (int i = 0; i < kGroup / kLanes; ++i)
        terms[i % 2] += exp_lanes((load(block + i * kLanes) - shift) * scale);
    }
    block += kGroup;
  }
  store(maxima, reduce_each<Max>(lane_maxima));
  return terms[0] + terms[1];
}

template <typename T, bool kSumExp>
ExpSum scan(Row<T>& row, typename T::Bits* maxima, float scale) {
  // The shift may trail the largest logit by this much, once scaled, so a block is seldom summed
  // twice.
  constexpr float kHeadroom = 16;
  constexpr int kBlocksInFloat = 16;  // then the sum goes on in double
  typename T::Bits largest = kKeyOfMinusInf<T>;
  ExpSum total;
  Floats pending = {};
  const auto flush = [&] {
    total.sum += reduce<Sum>(pending);
    pending = Floats{};
  };
  for (int64_t index = 0; index < row.n_blocks(); ++index) {
    const T* block = row.from(index * kBlock<T>);
    auto* block_maxima = maxima + index * kLanesOf<T>;
    Floats terms = scan_block<T, kSumExp>(block, block_maxima, total.shift, scale);
    if constexpr (kSumExp) {
      if (lanes_above(load(block_maxima), largest)) {
        largest = reduce<Max>(load(block_maxima));
        if ((value_of<T>(largest) - total.shift) * scale > kHeadroom) {
          flush();
          total.add({value_of<T>(largest), 0}, scale);
          terms = scan_block<T, true>(block, block_maxima, total.shift, scale);
        }
      }
      pending += terms;
      if (index % kBlocksInFloat == 0) flush();
    }
  }
  flush();
  return total;
}

}  // namespace semkernel::SEMKERNEL_ISA
