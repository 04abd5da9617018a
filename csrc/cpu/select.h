// Pass 2, an exact top k in two stages: the k best groups hold the k best tokens.
//
// Bytes, for a row: its V / 64 keys, from cache, and the logits of about k groups, which at the
// default sizes is 2% of what the scan reads.
//
// Nothing is sorted. Each stage bisects for a threshold that k integer keys reach, and walks the
// set bits of a SIMD comparison's mask. Lists stay in order of id, which settles ties.
#pragma once

#include "scan.h"

namespace semkernel::SEMKERNEL_ISA {

inline int64_t count_above(const int32_t* keys, int64_t n, int32_t threshold) {
  int32_t count = 0;
  for (int64_t i = 0; i < n; ++i) count += keys[i] > threshold;
  return count;
}

// The best keys: all above `threshold`, and the first `ties` of those equal to it.
struct Cut {
  int32_t threshold;
  int64_t ties;

  bool admits(int32_t key) { return key > threshold || (key == threshold && ties-- > 0); }
};

// Bisects for a cut that keeps between k and `capacity` of the keys in [low, high], or all of them.
inline Cut find_cut(const int32_t* keys, int64_t n, int32_t low, int32_t high, int64_t k,
                    int64_t capacity) {
  int64_t from_low = count_above(keys, n, low - 1);
  int64_t above_high = 0;
  while (from_low > capacity) {
    if (low == high) return {low, k - above_high};
    const int32_t middle = (int64_t{low} + high + 1) >> 1;
    const int64_t count = count_above(keys, n, middle - 1);
    if (count >= k) {
      low = middle;
      from_low = count;
    } else {
      high = middle - 1;
      above_high = count;
    }
  }
  return {low, from_low};
}

template <typename Visit>
void for_each_bit(uint64_t mask, Visit visit) {
  for (; mask; mask &= mask - 1) visit(std::countr_zero(mask));
}

class Selector {
 public:
  // `maxima` is padded to a multiple of kGroup, and `largest` is the key of a finite logit.
  template <typename T>
  const std::vector<int32_t>& top_tokens(const Row<T>& row, const int32_t* maxima, int64_t n_groups,
                                         int32_t largest, int64_t k) {
    const int32_t threshold = pick_groups<T>(maxima, n_groups, largest, k);
    for (int32_t group : groups_) prefetch_group(row.group(group));

    tokens_.clear();
    keys_.clear();
    int64_t ties = k;  // later tokens that only equal the threshold cannot make the top k
    for (int32_t group : groups_) {
      const T* logits = row.group(group);
      for_each_bit(group_above(logits, ties > 0 ? threshold - 1 : threshold), [&](int i) {
        tokens_.push_back(group * kGroup + i);
        keys_.push_back(key_of(logits[i]));
        ties -= keys_.back() == threshold;
      });
    }

    Cut cut = find_cut(keys_.data(), keys_.size(), threshold, largest, k, k);
    size_t n_kept = 0;
    for (size_t i = 0; i < keys_.size(); ++i) {
      // Branch-free compaction: whether a key is kept cannot be predicted.
      tokens_[n_kept] = tokens_[i];
      n_kept += cut.admits(keys_[i]);
    }
    tokens_.resize(n_kept);
    return tokens_;
  }

 private:
  // Fills `groups_`, and returns a key that every token of the top k reaches, unless it is -inf.
  template <typename T>
  int32_t pick_groups(const int32_t* maxima, int64_t n_groups, int32_t largest, int64_t k) {
    constexpr int32_t kLowestFinite = kKeyOfMinusInf<T> + 1;
    int32_t smallest = largest;
    for (int64_t i = 0; i < n_groups; ++i) smallest = std::min(smallest, maxima[i]);
    const int32_t low = n_groups < k ? kLowestFinite : std::max(smallest, kLowestFinite);
    // An eighth more groups, read once, cost less than the bisection steps that would shed them,
    // each of which reads every maximum.
    Cut cut = find_cut(maxima, n_groups, low, largest, k, k + k / 8);
    groups_.clear();
    for (int64_t base = 0; base < n_groups; base += kGroup) {
      for_each_bit(keys_above(maxima + base, cut.ties > 0 ? cut.threshold - 1 : cut.threshold),
                   [&](int i) {
                     if (cut.admits(maxima[base + i])) groups_.push_back(base + i);
                   });
    }
    return cut.threshold;
  }

  std::vector<int32_t> groups_, tokens_, keys_;
};

}  // namespace semkernel::SEMKERNEL_ISA
