// Pass 2, an exact top k in two stages: the k best groups hold the k best tokens.
//
// Bytes, for a row: its V / 64 keys and the logits of about k groups, all from cache. At the
// default sizes that is 4% of what the scan reads.
//
// Nothing is sorted. Each stage bisects for a threshold that k integer keys reach, and walks the
// set bits of a SIMD comparison's mask. Lists stay in order of id, which settles ties.
#pragma once

#include "scan.h"

namespace semkernel::SEMKERNEL_ISA {

struct Candidate {
  int32_t token;
  float logit;
};

// Memory that is written before it is read, and so is not cleared. Growing it drops its contents.
template <typename Item>
class Scratch {
 public:
  Item* reserve(int64_t size) {
    if (size > capacity_) items_.reset(new Item[capacity_ = size]);
    return items_.get();
  }

 private:
  std::unique_ptr<Item[]> items_;
  int64_t capacity_ = 0;
};

// The best keys: all above `threshold`, and the first `ties` of those equal to it.
struct Cut {
  int32_t threshold;
  int64_t ties;
};

// Bisects for a cut that keeps k to `capacity` keys. There are `n` in [low, high], none is higher,
// and `keys` is whole groups.
template <typename Key>
Cut find_cut(std::span<const Key> keys, int32_t low, int32_t high, int64_t n, int64_t k,
             int64_t capacity) {
  int64_t above_high = 0;
  while (n > capacity) {
    if (low == high) return {low, k - above_high};
    const int32_t middle = (int64_t{low} + high) >> 1;
    int64_t count = 0;
    for (size_t i = 0; i < keys.size(); i += kGroup) {
      count += std::popcount(group_above(&keys[i], Key(middle)));
    }
    if (count >= k) {
      low = middle + 1;
      n = count;
    } else {
      high = middle;
      above_high = count;
    }
  }
  return {low, n};
}

// Appends `base` plus the position of each set bit, and may overwrite kUnroll places more.
// How many bits are set cannot be predicted, but it is seldom more than kUnroll.
template <int kUnroll>
SEMKERNEL_INLINE int32_t* append_bits(int32_t* list, uint64_t mask, int32_t base) {
  int32_t* const end = list + std::popcount(mask);
  do {
    for (int i = 0; i < kUnroll; ++i, mask &= mask - 1) *list++ = base + std::countr_zero(mask);
  } while (mask);
  return end;
}

// Moves the best k candidates to the front, in their order, and returns them. Their keys lie in
// [low, high], and `keys` has room for whole groups.
template <typename T>
std::span<Candidate> keep_best(std::span<Candidate> candidates, typename T::Bits* keys, int32_t low,
                               int32_t high, int64_t k) {
  const int64_t n = candidates.size(), n_keys = ceil_div(n, kGroup) * kGroup;
  std::fill(keys + n, keys + n_keys, kKeyOfMinusInf<T>);
  Cut cut = find_cut<typename T::Bits>({keys, keys + n_keys}, low, high, n, k, k);
  int64_t n_kept = 0;
  for (int64_t i = 0; i < n; ++i) {
    // Branch-free compaction: whether a key is kept cannot be predicted.
    candidates[n_kept] = candidates[i];
    const bool ties = keys[i] == cut.threshold;
    n_kept += (keys[i] > cut.threshold) | (ties & (cut.ties > 0));
    cut.ties -= ties;
  }
  return candidates.first(n_kept);
}

// One thread's working memory, for rows of `size` logits.
template <typename T>
class Selector {
 public:
  using Key = typename T::Bits;
  static constexpr Key kMinusInf = kKeyOfMinusInf<T>;

  Selector(int64_t size, int64_t k)
      : k_(k),
        n_maxima_(ceil_div(size, kGroup * kGroup) * kGroup),
        n_columns_(std::min(n_maxima_, ceil_div(4 * k_, kGroup) * kGroup)),
        maxima_(scratch_.reserve(n_maxima_ + n_columns_)),
        columns_(maxima_ + n_maxima_) {
    std::fill(maxima_ + n_maxima_ - kGroup, columns_, kMinusInf);  // the scan may not reach them
  }

  // For the scan to fill.
  Key* maxima() { return maxima_; }

  // Folds the maxima into about 4 k columns, and returns the row's largest key. A threshold that k
  // columns reach is reached by k groups and seldom many more, and is far quicker to find.
  Key fold() {
    auto largest = load(maxima_), smallest = decltype(largest){} + kMagnitude<T>;
    for (int64_t i = 0; i < n_columns_; i += kLanesOf<Key>) {
      auto column = load(maxima_ + i);
      for (int64_t j = i + n_columns_; j < n_maxima_; j += n_columns_) {
        column = Max()(column, load(maxima_ + j));
      }
      store(columns_ + i, column);
      largest = Max()(largest, column);
      smallest = Min()(smallest, column == kMinusInf ? smallest : column);
    }
    smallest_ = reduce<Min>(smallest);
    return largest_ = reduce<Max>(largest);
  }

  // The top k, less any at -inf. It follows `fold`, for a row whose largest logit is finite.
  std::span<const Candidate> top_tokens(Row<T>& row) {
    const Key threshold = find_threshold();
    const std::span groups = list_reaching<4>(
        groups_, threshold, n_maxima_ / kGroup, [](int64_t i) { return i * kGroup; },
        [&](int64_t group) { return maxima_ + group; });
    const std::span tokens = list_reaching<2>(
        tokens_, threshold, groups.size(), [&](int64_t i) { return groups[i] * kGroup; },
        [&](int64_t token) { return row.from(token); });

    const size_t n = tokens.size();
    Key* keys = keys_.reserve(n + kGroup);
    Candidate* candidates = candidates_.reserve(n);
    for (size_t i = 0; i < n; ++i) {
      keys[i] = key_of(row[tokens[i]]);
      candidates[i] = {tokens[i], to_float(row[tokens[i]])};
    }
    return keep_best<T>({candidates, n}, keys, threshold, largest_, k_);
  }

 private:
  // A key that every token of the top k reaches, unless it is -inf.
  Key find_threshold() const {
    const std::span<const Key> columns(columns_, n_columns_);
    int64_t n_finite = 0;
    for (int64_t i = 0; i < n_columns_; i += kGroup) {
      n_finite += std::popcount(group_above(&columns[i], kMinusInf));
    }
    if (n_finite < k_) return kMinusInf + 1;
    // A few more groups, read once, cost less than the bisection steps that would shed them.
    return find_cut(columns, smallest_, largest_, n_finite, k_, k_ + k_ / 16).threshold;
  }

  // The positions whose keys reach the threshold, in `n_runs` runs of 64.
  template <int kUnroll, typename Start, typename At>
  std::span<const int32_t> list_reaching(Scratch<int32_t>& scratch, Key threshold, int64_t n_runs,
                                         Start start, At at) const {
    int32_t *const list = scratch.reserve(n_runs * kGroup + kUnroll), *end = list;
    int64_t i = 0;
    for (; i < n_runs && end - list < k_; ++i) {
      end = append_bits<kUnroll>(end, group_above(at(start(i)), Key(threshold - 1)), start(i));
    }
    // Once k are listed, a later one that only equals the threshold has lost the tie.
    for (; i < n_runs; ++i) {
      end = append_bits<kUnroll>(end, group_above(at(start(i)), threshold), start(i));
    }
    return {list, end};
  }

  int64_t k_, n_maxima_, n_columns_;
  Scratch<Key> scratch_, keys_;
  Key *maxima_, *columns_;
  Key smallest_, largest_;  // no finite column is outside them
  Scratch<int32_t> groups_, tokens_;
  Scratch<Candidate> candidates_;
};

}  // namespace semkernel::SEMKERNEL_ISA
