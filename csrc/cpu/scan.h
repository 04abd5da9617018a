// Pass 1, the scan: the maximum of each group of 64 logits and, if wanted, their logsumexp.
//
// Bytes, for a row: all V logits are read, once, and V / 64 keys are written. Unless k is the whole
// vocabulary, nothing else reads a whole row. The pass is bound by memory bandwidth, and at large
// batches is most of the prepared form's time.
//
// Maxima are taken with SIMD on integer keys, so half types are never converted, behind a software
// prefetch. The logsumexp is an online softmax that skips groups too far down to matter.
#pragma once

namespace semkernel::SEMKERNEL_ISA {

constexpr int kLanes = sizeof(Floats) / sizeof(float);

// exp(x) for x up to 80, to a relative 3e-6; anything below -80 counts as -80.
// Range reduction to 2^n * 2^f, then a polynomial of degree 4 for f in [-0.5, 0.5].
inline Floats exp_lanes(Floats x) {
  constexpr float kRounder = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
  constexpr float kLog2e = 1.44269504f;
  x = max(x, Floats{} - 80.0f);
  const Floats rounded = x * kLog2e + kRounder;
  const Floats f = x * kLog2e - (rounded - kRounder);
  const Floats two_to_f =
      1.0f + f * (0.693124193f + f * (0.240240986f + f * (0.0559064248f + f * 0.00958285322f)));
  return (Floats)((Ints)two_to_f + ((Ints)rounded << 23));
}

// A row of logits in whole groups: the last one is a copy, padded with -inf.
template <typename T>
class Row {
 public:
  Row(const Problem& problem, int64_t row)
      : logits_(static_cast<const T*>(problem.logits) + row * problem.logits_stride),
        n_whole_(problem.vocab / kGroup) {
    std::fill_n(tail_, kGroup, T{static_cast<typename T::Bits>(T::kInfinity | ~kMagnitude<T>)});
    std::copy_n(logits_ + n_whole_ * kGroup, problem.vocab % kGroup, tail_);
  }

  const T* group(int64_t index) const {
    return index < n_whole_ ? logits_ + index * kGroup : tail_;
  }
  float operator[](int64_t token) const { return to_float(logits_[token]); }

 private:
  const T* logits_;
  int64_t n_whole_;
  T tail_[kGroup];
};

// The online softmax's state: sum * exp(shift), for sums that would leave the range of a double.
struct ExpSum {
  float shift = -kInf;
  double sum = 0;

  void add(ExpSum other) {
    if (other.shift > shift) std::swap(*this, other);
    if (other.sum > 0) sum += other.sum * std::exp(double{other.shift} - shift);
  }
};

template <typename T>
void prefetch_group(const T* group, int bytes_ahead = 0) {
  const uintptr_t address = reinterpret_cast<uintptr_t>(group) + bytes_ahead;
  for (size_t line = 0; line < kGroup * sizeof(T); line += 64) {
    __builtin_prefetch(reinterpret_cast<const void*>(address + line));
  }
}

template <typename T, bool kSumExp>
ExpSum scan(const Row<T>& row, int64_t first_group, int64_t end_group, int32_t* maxima) {
  constexpr int kPrefetchBytes = 4096;  // one page, where the hardware's prefetcher stops
  constexpr float kHeadroom = 4;        // spares an ascending row a rescaling for each group
  constexpr float kNegligible = -36;    // 2^30 such terms add up to less than 1e-6
  ExpSum total;
  for (int64_t index = first_group; index < end_group; ++index) {
    const T* group = row.group(index);
    prefetch_group(group, kPrefetchBytes);
    maxima[index] = group_max(group);
    if constexpr (kSumExp) {
      const float largest = value_of<T>(maxima[index]);
      if (largest - total.shift > kHeadroom) total.add({largest, 0});
      if (largest - total.shift > kNegligible) {
        Floats terms{};
        for (int i = 0; i < kGroup; i += kLanes) terms += exp_lanes(load(group + i) - total.shift);
        total.sum += sum_lanes(terms);
      }
    }
  }
  return total;
}

}  // namespace semkernel::SEMKERNEL_ISA
