// The fused form for few rows: w(v, l) from the embeddings of 4 tokens and 8 labels for each warp.
//
// Bytes, for each such block: 12 rows of d elements, once for each id that a label may have. The
// labels' rows are the same for every block, so they come from L2.
//
// This is a gather fused into a matrix product, with register tiling and no tensor cores: the 32
// dot products and 12 norms come from one sweep over d, and no [k, d] copy exists.
#pragma once

#include "vote.cuh"

namespace semkernel {

static_assert(kTokenBlock * kLabelBlock == kWarp, "each lane ends with one pair");

// Stands in for `Packet` when the rows are not aligned.
template <typename E>
struct Single {
  static constexpr int kSize = 1;
  E element;

  __device__ static Single load(const E* x) { return {*x}; }
  __device__ float operator[](int) const { return to_float(element); }
};

__device__ inline float cosine_from(float dot, float token_norm, float label_norm, bool is_own) {
  if (is_own) return 1;
  return token_norm > 0 ? fminf(dot / (token_norm * label_norm), 1.0f) : 0;
}

// The cosine for this lane's token and label, from one sweep over the warp's 4 + 8 rows; NaN if the
// label's row is zero. Lanes split the columns, and 32 short sums keep float32's accuracy.
template <typename E, typename Load>
__device__ float cosine_of_pair(const Problem& problem, int token, int label_token) {
  constexpr int kRows = kTokenBlock + kLabelBlock;
  const E* rows[kRows];
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
    const int id = r < kTokenBlock ? __shfl_sync(kAllLanes, token, r * kLabelBlock)
                                   : __shfl_sync(kAllLanes, label_token, r - kTokenBlock);
    rows[r] = static_cast<const E*>(problem.embeddings) + id * problem.embeddings_stride;
  }

  float dots[kWarp] = {}, squares[kWarp] = {};
  for (int column = lane_index() * Load::kSize; column < problem.dim;
       column += kWarp * Load::kSize) {
    Load loaded[kRows];
#pragma unroll
    for (int r = 0; r < kRows; ++r) loaded[r] = Load::load(rows[r] + column);
#pragma unroll
    for (int i = 0; i < Load::kSize; ++i) {
#pragma unroll
      for (int r = 0; r < kRows; ++r) squares[r] += loaded[r][i] * loaded[r][i];
#pragma unroll
      for (int pair = 0; pair < kWarp; ++pair) {
        dots[pair] += loaded[pair / kLabelBlock][i] * loaded[kTokenBlock + pair % kLabelBlock][i];
      }
    }
  }

  const float dot = sum_across_lanes(dots), norm = sqrtf(sum_across_lanes(squares));
  const float token_norm = __shfl_sync(kAllLanes, norm, lane_index() / kLabelBlock);
  const float label_norm = __shfl_sync(kAllLanes, norm, kTokenBlock + lane_index() % kLabelBlock);
  if (label_norm == 0) return NAN;
  return cosine_from(dot, token_norm, label_norm, token == label_token);
}

// The partial of label `block * 8 + lane % 8`; NaN if one of its ids is out of range or has a zero
// row.
template <typename E, typename Load>
__device__ ExpSum partial_from_embeddings(const Problem& problem, const TopTokens& top, int block,
                                          int part, int n_parts) {
  const int label =
      min(block * kLabelBlock + lane_index() % kLabelBlock, int(problem.n_labels) - 1);
  const int n_tokens = top.state.n_tokens;
  ExpSum partial = ExpSum::zero();
  for (int first = part * kTokenBlock; first < n_tokens; first += n_parts * kTokenBlock) {
    const int slot = first + lane_index() / kLabelBlock;
    const int token = top.token(min(slot, n_tokens - 1));
    const float gap = top.gap(problem, token);
    float weight = 0;
    for (int i = 0; i < problem.ids_per_label; ++i) {
      const int64_t id = problem.label_ids[label * problem.ids_per_label + i];
      const bool in_range = 0 <= id && id < problem.vocab;
      const float cosine = cosine_of_pair<E, Load>(problem, token, in_range ? id : 0);
      if (!in_range || cosine != cosine) partial.sum = NAN;
      weight = fmaxf(weight, cosine - float(problem.tau));
    }
    if (slot < n_tokens && weight > 0) partial.add({weight, gap});
  }
#pragma unroll
  // Lanes 8 apart hold the same label, for different tokens.
  for (int step = kLabelBlock; step < kWarp; step *= 2) {
    partial.add({__shfl_xor_sync(kAllLanes, partial.sum, step),
                 __shfl_xor_sync(kAllLanes, partial.shift, step)});
  }
  return partial;
}

}  // namespace semkernel
