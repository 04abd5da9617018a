// Pass 3, a warp's share of the vote: s(l) = sum of exp((z_v - max z) / temperature) * w(v, l).
//
// Bytes, for each top token and tile of the prepared table: its logit, 8 bytes of scale and index,
// and one coalesced 128-byte tile. For each row, L probabilities are written.
//
// Each partial sum is an online softmax, held relative to its own best voter so that none
// underflows. They are merged in a fixed order, so a call gives the same bits every time.
#pragma once

#include "plan.cuh"

namespace semkernel {

__device__ inline float logit_at(const Problem& problem, int64_t row, int64_t token) {
  const int64_t at = row * problem.logits_stride + token;
  if (problem.logits_dtype == Dtype::kFloat32) {
    return to_float(static_cast<const Float32*>(problem.logits)[at]);
  }
  const Float16 x = static_cast<const Float16*>(problem.logits)[at];
  return problem.logits_dtype == Dtype::kFloat16 ? to_float(x) : to_float(BFloat16{x.bits});
}

// One row's top tokens.
struct TopTokens {
  int64_t row;
  RowState state;
  const int* tokens;  // null for the whole vocabulary

  __device__ int token(int slot) const { return tokens ? tokens[slot] : slot; }

  // The token's logit less the row's largest, over the temperature; -inf if it is out of reach.
  __device__ float gap(const Problem& problem, int token) const {
    const float logit = logit_at(problem, row, token);
    // In double, so that the cut falls where the reference's does.
    const bool in_reach = logit >= double{state.largest} - problem.reach;
    return in_reach ? (logit - state.largest) * problem.inverse_temperature : -INFINITY;
  }
};

// Each lane looks one token up, then gathers the votes for one label. A bad index gives NaN.
__device__ inline ExpSum partial_from_table(const Problem& problem, int n_tiles,
                                            const TopTokens& top, int tile, int part, int n_parts) {
  constexpr int kLoads = 8;  // tiles in flight, to hide the latency of the gather
  const int n_tokens = top.state.n_tokens;
  ExpSum partial = ExpSum::zero();
  for (int first = part; first < n_tokens; first += n_parts * kWarp) {
    float score = -INFINITY;
    int index = 0;
    if (const int slot = first + lane_index() * n_parts; slot < n_tokens) {
      const int token = top.token(slot);
      index = problem.tile_index[int64_t{token} * n_tiles + tile];
      score = problem.log_peak[token] + top.gap(problem, token);
    }
    if (__ballot_sync(kAllLanes, index < 0 || index >= problem.stored_tiles)) return {NAN, 0.0f};
    // The table is sparse: at the default tau most top tokens vote for nothing.
    const unsigned has_weights = __ballot_sync(kAllLanes, index != 0);
    if (has_weights == 0) continue;
    ExpSum added{0.0f, fmaxf(warp_max(score), -FLT_MAX)};
    const float factor = __expf(score - added.shift);
    for (int lane = 0; lane < kWarp && has_weights >> lane; lane += kLoads) {
      float weights[kLoads];
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        const int64_t source = __shfl_sync(kAllLanes, index, lane + i);
        weights[i] = problem.tiles[source * kLabelTile + lane_index()];
      }
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        added.sum += __shfl_sync(kAllLanes, factor, lane + i) * weights[i];
      }
    }
    partial.add(added);
  }
  return partial;
}

// One label's term of the constrained softmax, for a row where nobody votes. Its shift is a logit.
__device__ inline ExpSum sum_own_tokens(const Problem& problem, int64_t row, int label) {
  if (problem.ids_per_label == 0) return {1.0f, 0.0f};  // labels without tokens share evenly
  const int64_t* ids = problem.label_ids + label * problem.ids_per_label;
  ExpSum partial = ExpSum::zero();
  for (int i = 0; i < problem.ids_per_label; ++i) {
    if (ids[i] < 0 || ids[i] >= problem.vocab) return {NAN, 0.0f};
    bool counts = true;
    for (int earlier = 0; earlier < i; ++earlier) counts &= ids[earlier] != ids[i];
    if (counts) partial.add({1.0f, logit_at(problem, row, ids[i])}, problem.inverse_temperature);
  }
  return partial;
}

// Writes each label's share of the total, which is NaN if that is 0, and returns the total.
template <typename PartialOf>
__device__ ExpSum write_shares(float* probs, int n_labels, float scale, PartialOf partial_of) {
  const ExpSum first = lane_index() < n_labels ? partial_of(lane_index()) : ExpSum::zero();
  ExpSum total = first;
  for (int label = lane_index() + kWarp; label < n_labels; label += kWarp)
    total.add(partial_of(label), scale);
  total = warp_sum(total, scale);
  for (int label = lane_index(); label < n_labels; label += kWarp) {
    const ExpSum partial = label < kWarp ? first : partial_of(label);
    probs[label] = partial.relative_to(total.shift, scale) / total.sum;
  }
  return total;
}

// One warp merges a row's [n_parts, n_labels] partials and writes its result.
__device__ inline void write_result(const Problem& problem, int64_t row, RowState state,
                                    const ExpSum* partials, int n_parts) {
  const int n_labels = problem.n_labels;
  float* probs = problem.probs + row * n_labels;
  const bool broken = state.largest == INFINITY;
  // The voters' shifts have been scaled already.
  const ExpSum total = write_shares(probs, n_labels, 1, [&](int label) {
    ExpSum merged = ExpSum::zero();
#pragma unroll 8
    for (int part = 0; part < n_parts; ++part) {
      merged.shift = fmaxf(merged.shift, partials[part * n_labels + label].shift);
    }
#pragma unroll 8
    for (int part = 0; part < n_parts; ++part) {
      merged.sum += partials[part * n_labels + label].relative_to(merged.shift);
    }
    return merged;
  });
  if (total.sum == 0 && !broken) {
    write_shares(probs, n_labels, problem.inverse_temperature,
                 [&](int label) { return sum_own_tokens(problem, row, label); });
  }
  if (problem.totals && lane_index() == 0) {
    const float log_total =
        total.sum == 0 ? -INFINITY : total.shift + logf(total.sum) - state.log_sum;
    const float logsumexp = state.largest * problem.inverse_temperature + state.log_sum;
    problem.totals[2 * row] = broken ? NAN : log_total;
    problem.totals[2 * row + 1] = broken ? NAN : logsumexp;
  }
}

}  // namespace semkernel
