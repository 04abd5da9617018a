// Pass 2, an exact top k in two stages: the k best groups hold the k best tokens.
//
// Bytes, for a row: its maxima, and the logits of k to 1.25 k groups, which at the default sizes is
// 4% of what the scan reads. Each step of a bisection reads them again, from cache.
//
// No row is sorted. One block bisects for a threshold that k values reach, on order-preserving
// integer keys as a radix select does, and compacts those into shared memory with a prefix sum, in
// an order that is the same on every run. Only the last few candidates are ranked, pair by pair.
#pragma once

#include <climits>
#include <type_traits>

#include "scan.cuh"

namespace semkernel {

constexpr int kSelectWarps = kSelectThreads / kWarp;

// Reductions over the block, at one barrier each. They are double-buffered, so that a fast warp
// cannot overwrite what a slow one has yet to read.
class Block {
 public:
  using Buffers = int[2][kSelectWarps];
  struct Count {
    int own, in_lower_warps, total;
  };

  __device__ explicit Block(Buffers& buffers) : buffers_(buffers) {}

  __device__ Count count(int own) {
    const int* of_warp = exchange(warp_sum(own));
    Count count{own, 0, 0};
#pragma unroll
    for (unsigned warp = 0; warp < kSelectWarps; ++warp) {
      count.total += of_warp[warp];
      if (warp < threadIdx.x / kWarp) count.in_lower_warps += of_warp[warp];
    }
    return count;
  }

  __device__ float max(float x) {
    const int* of_warp = exchange(__float_as_int(warp_max(x)));
#pragma unroll
    for (int warp = 0; warp < kSelectWarps; ++warp) x = fmaxf(x, __int_as_float(of_warp[warp]));
    return x;
  }

 private:
  __device__ const int* exchange(int warp_value) {
    turn_ ^= 1;
    if (lane_index() == 0) buffers_[turn_][threadIdx.x / kWarp] = warp_value;
    __syncthreads();  // every warp has posted its value
    return buffers_[turn_];
  }

  Buffers& buffers_;
  int turn_ = 0;
};

// Integers that sort as logits do, and step by one between neighbouring values of T.
template <typename T>
struct Keys {
  // The low bits of a float32 that T leaves zero. Dropping them shortens the bisection.
  static constexpr int kSpareBits = sizeof(T) == 4 ? 0 : std::is_same_v<T, Float16> ? 13 : 16;

  __device__ static int of(float value) {
    const int magnitude = (__float_as_int(value) & INT_MAX) >> kSpareBits;
    return value < 0 ? -magnitude : magnitude;
  }
  __device__ static float value(int key) {
    return key < 0 ? -__int_as_float(-key << kSpareBits) : __int_as_float(key << kSpareBits);
  }
};

struct Threshold {
  float value;
  int last_id;  // of the entries that equal `value`, those up to this id clear the threshold

  __device__ bool cleared_by(float x, int id) const {
    return x > value || (x == value && id <= last_id);
  }
};

struct Kept {
  int count;
  float threshold;  // every kept value reaches it
};

// Keeps the best entries in [low, high]: between k and `capacity` of them, or all.
// `for_each(visit)` calls visit(value, id) for this thread's entries; ids are below `id_limit`.
template <typename T, typename ForEach, typename Store>
__device__ Kept keep_best(Block& block, ForEach for_each, float low, float high, int id_limit,
                          int k, int capacity, Store store) {
  // Halving the values converges fastest, except near 0; halving their keys always ends. Twelve
  // halvings narrow the widest range, a voter's reach, to under 0.2 times the temperature.
  constexpr int kValueSteps = 12;
  int low_key = Keys<T>::of(low), high_key = Keys<T>::of(high);
  int first_id = 0;
  Threshold threshold{Keys<T>::value(low_key), id_limit}, trial = threshold;
  Block::Count kept{};
  for (int step = 0;; ++step) {
    int own = 0;
    if (trial.last_id == id_limit) {
      for_each([&](float x, int) { own += x >= trial.value; });
    } else {
      for_each([&](float x, int id) { own += trial.cleared_by(x, id); });
    }
    const Block::Count count = block.count(own);
    if (step == 0 || count.total >= k) {
      threshold = trial, kept = count, low_key = Keys<T>::of(trial.value);
      if (count.total <= capacity) break;
    } else if (low_key < high_key) {
      high_key = Keys<T>::of(trial.value) - 1;
    } else {
      first_id = trial.last_id + 1;
    }

    if (low_key < high_key) {
      const int middle = step < kValueSteps
                             ? Keys<T>::of(0.5f * threshold.value + 0.5f * Keys<T>::value(high_key))
                             : (low_key >> 1) + (high_key >> 1);
      trial.value = Keys<T>::value(min(max(middle, low_key + 1), high_key));
    } else {  // the rest tie, so the bisection goes on over their ids
      trial = {threshold.value, (first_id + threshold.last_id) / 2};
    }
  }

  // Stream compaction: the last counts give each thread its place in the list.
  int slot = kept.in_lower_warps + sum_of_lower_lanes(kept.own);
  if (kept.own > 0) {
    for_each([&](float x, int id) {
      if (threshold.cleared_by(x, id)) store(slot++, x, id);
    });
  }
  __syncthreads();  // the list is complete
  return {kept.total, threshold.value};
}

template <int kLargestK>
struct Lists {
  // Spare entries cost less than the bisection steps that would shed them. Half as many again
  // makes 36 KB at kMaxK, of the 48 KB of static shared memory that every GPU has.
  static constexpr int kCapacity = kLargestK + kLargestK / 2;

  int ids[kCapacity];  // first the best groups, in the end the best tokens
  int candidates[kCapacity];
  float candidate_logits[kCapacity];
};

// Leaves the top k in `lists.ids`, less any too far down to vote, and returns how many there are.
template <typename T, int kLargestK>
__device__ int select_tokens(Block& block, Lists<kLargestK>& lists, const Problem& problem,
                             const Plan& plan, int64_t row, float largest, float smallest) {
  const int k = problem.k;
  // One lower than the limit, for rounding; `TopTokens::gap` makes the exact cut.
  const float floor = fmaxf(largest - (problem.reach + 1), -FLT_MAX);
  const auto store_id = [&](int slot, float, int id) { lists.ids[slot] = id; };

  // Stage one, on the groups' maxima.
  const float* maxima = plan.maxima + row * plan.n_groups;
  const auto each_group = [&](auto visit) {
#pragma unroll 4
    for (int i = threadIdx.x; i < plan.n_groups; i += kSelectThreads) visit(maxima[i], i);
  };
  const Kept groups = keep_best<T>(block, each_group, fmaxf(smallest, floor), largest,
                                   plan.n_groups, k, k + k / 4, store_id);

  // Stage two, on the logits of the groups that were kept.
  const Row<T> logits(problem, row);
  const int n_packets = groups.count << plan.group_shift;
  const auto each_logit = [&](auto visit) {
    constexpr int kLoads = sizeof(T);  // 16 logits, whatever the type
    for (int first = threadIdx.x; first < n_packets; first += kLoads * kSelectThreads) {
      int indices[kLoads];
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        const int position = min(first + i * kSelectThreads, n_packets - 1);
        const int within = position & ((1 << plan.group_shift) - 1);
        indices[i] = (lists.ids[position >> plan.group_shift] << plan.group_shift) + within;
      }
      Packet<T> packets[kLoads];
      logits.load(indices, packets);
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        if (first + i * kSelectThreads >= n_packets) break;
#pragma unroll
        for (int j = 0; j < Packet<T>::kSize; ++j) {
          visit(packets[i][j], logits.first_token(indices[i]) + j);
        }
      }
    }
  };
  const Kept candidates =
      keep_best<T>(block, each_logit, groups.count >= k ? groups.threshold : floor, largest,
                   problem.vocab, k, Lists<kLargestK>::kCapacity, [&](int slot, float x, int id) {
                     lists.candidates[slot] = id;
                     lists.candidate_logits[slot] = x;
                   });

  const auto each_candidate = [&](auto visit) {
    for (int i = threadIdx.x; i < candidates.count; i += kSelectThreads) {
      visit(lists.candidate_logits[i], lists.candidates[i]);
    }
  };
  if (candidates.count <= kSelectThreads) {  // so few that each can count those that beat it
    each_candidate([&](float x, int id) {
      int rank = 0;
#pragma unroll 8
      for (int i = 0; i < candidates.count; ++i) {
        rank += Threshold{x, id - 1}.cleared_by(lists.candidate_logits[i], lists.candidates[i]);
      }
      if (rank < k) lists.ids[rank] = id;
    });
    __syncthreads();  // the ranking is complete
    return min(candidates.count, k);
  }
  return keep_best<T>(block, each_candidate, candidates.threshold, largest, problem.vocab, k, k,
                      store_id)
      .count;
}

}  // namespace semkernel
