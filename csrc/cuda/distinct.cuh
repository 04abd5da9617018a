// The fused form for many rows: a table like the prepared form's, for just the tokens in use.
//
// Real rows share most of their top tokens. `select_kernel` lists each of them once, `dots_kernel`
// multiplies their embeddings with the labels', and `table_kernel` turns the products into weights.
// How many there are is known only on the GPU, so both grids are fixed and loop over their tasks.
// The list's order varies from run to run, but no token's arithmetic depends on its place.
//
// Bytes, for each distinct token: d elements gathered once, and 8 written for each label's id.
#pragma once

#include "cosines.cuh"

namespace semkernel {

// The first row to ask for a token lists it.
__device__ inline void claim(const Problem& problem, const Plan& plan, int token) {
  if (atomicAdd(plan.claims + token, 1) > 0) return;
  plan.distinct[atomicAdd(plan.claims + problem.vocab, 1)] = token;
}

// The products' layout, which both kernels work out from the number of distinct tokens.
// An entry is one id of one label. The last row and column of each split hold the squared norms.
class Products {
 public:
  __device__ Products(const Problem& problem, const Plan& plan)
      : n_tokens(plan.every_token ? problem.vocab : plan.claims[problem.vocab]),
        n_entries(problem.n_labels * problem.ids_per_label),
        entry_blocks((n_entries + kDotsBlock - 1) / kDotsBlock),
        n_blocks((n_tokens + kDotsBlock - 1) / kDotsBlock * entry_blocks),
        // Where few tokens would leave warps idle, d is split too.
        n_splits(max(1, min(plan.most_splits, plan.table_warps / max(n_blocks, 1)))),
        tokens_(plan.every_token ? nullptr : plan.distinct),
        sums_(plan.products) {}

  __device__ int token(int slot) const { return tokens_ ? tokens_[slot] : slot; }

  __device__ float& at(int split, int slot, int entry) const {
    return sums_[(split * (n_tokens + 1) + slot) * (n_entries + 1) + entry];
  }

  __device__ float total(int slot, int entry) const {
    float sum = 0;
#pragma unroll
    for (int split = 0; split < kMostSplits; ++split) {
      if (split < n_splits) sum += at(split, slot, entry);
    }
    return sum;
  }

  const int n_tokens, n_entries, entry_blocks, n_blocks, n_splits;

 private:
  const int* tokens_;
  float* sums_;
};

// One warp for 8 tokens, 8 entries and a split of d. Lanes split the columns, as in cosines.cuh.
// Neighbouring warps have the same tokens, whose rows they then find in L1.
template <typename E, typename Load>
__global__ void __launch_bounds__(kVoteThreads, 2) dots_kernel(Problem problem, Plan plan) {
  wait_for_previous_kernel();
  let_next_kernel_start();
  const Products products(problem, plan);
  const int lane = lane_index(), n_splits = products.n_splits;
  const int n_spans = (problem.dim + kSpan - 1) / kSpan;

  for (int task = warp_index_in_grid(); task < products.n_blocks * n_splits;
       task += plan.table_warps) {
    const int first_entry = task % products.entry_blocks * kDotsBlock;
    const int split = task / products.entry_blocks % n_splits;
    const int first_slot = task / products.entry_blocks / n_splits * kDotsBlock;

    // A block that runs past its list repeats the last row, and a bad id reads row 0.
    const int token = products.token(min(first_slot + lane % kDotsBlock, products.n_tokens - 1));
    const int64_t id =
        problem.label_ids[min(first_entry + lane % kDotsBlock, products.n_entries - 1)];
    const int label_token = 0 <= id && id < problem.vocab ? id : 0;
    const E* rows[2 * kDotsBlock];
#pragma unroll
    for (int r = 0; r < 2 * kDotsBlock; ++r) {
      const int row = __shfl_sync(kAllLanes, r < kDotsBlock ? token : label_token, r);
      rows[r] = static_cast<const E*>(problem.embeddings) + row * problem.embeddings_stride;
    }

    float dots[2][kWarp] = {}, squares[kWarp] = {};
    const int end = min(n_spans * (split + 1) / n_splits * kSpan, int(problem.dim));
#pragma unroll 1
    for (int column = n_spans * split / n_splits * kSpan + lane * Load::kSize; column < end;
         column += kWarp * Load::kSize) {
      Load loaded[2 * kDotsBlock];
#pragma unroll
      for (int r = 0; r < 2 * kDotsBlock; ++r) loaded[r] = Load::load(rows[r] + column);
#pragma unroll
      for (int i = 0; i < Load::kSize; ++i) {
#pragma unroll
        for (int pair = 0; pair < 2 * kWarp; ++pair) {
          dots[pair / kWarp][pair % kWarp] +=
              loaded[pair / kDotsBlock][i] * loaded[kDotsBlock + pair % kDotsBlock][i];
        }
        // Each norm is computed by one block only.
#pragma unroll
        for (int r = 0; r < 2 * kDotsBlock; ++r) {
          if ((r < kDotsBlock ? first_entry : first_slot) == 0)
            squares[r] += loaded[r][i] * loaded[r][i];
        }
      }
    }

    const int entry = first_entry + lane % kDotsBlock;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float dot = sum_across_lanes(dots[half]);
      const int slot = first_slot + (half * kWarp + lane) / kDotsBlock;
      if (slot < products.n_tokens && entry < products.n_entries)
        products.at(split, slot, entry) = dot;
    }
    if (first_entry > 0 && first_slot > 0) continue;
    const float square = sum_across_lanes(squares);
    if (first_entry == 0 && lane < kDotsBlock && first_slot + lane < products.n_tokens) {
      products.at(split, first_slot + lane, products.n_entries) = square;
    }
    if (first_slot == 0 && lane / kDotsBlock == 1 && entry < products.n_entries) {
      products.at(split, products.n_tokens, entry) = square;
    }
  }
}

// w(v, l), or NaN if one of the label's ids is out of range or has a zero row.
__device__ inline float weight_of(const Problem& problem, const Products& products, int slot,
                                  float token_norm, int label) {
  float weight = 0;
  for (int i = 0; i < problem.ids_per_label; ++i) {
    const int entry = label * problem.ids_per_label + i;
    const int64_t id = problem.label_ids[entry];
    const float label_norm = sqrtf(products.total(products.n_tokens, entry));
    if (id < 0 || id >= problem.vocab || label_norm == 0) return NAN;
    const float cosine = cosine_from(products.total(slot, entry), token_norm, label_norm,
                                     id == products.token(slot));
    weight = fmaxf(weight, cosine - float(problem.tau));
  }
  return weight;
}

// One warp for each distinct token. The table's other rows are neither written nor read.
__global__ void __launch_bounds__(kVoteThreads) table_kernel(Problem problem, Plan plan) {
  wait_for_previous_kernel();
  let_next_kernel_start();
  const Products products(problem, plan);
  if (warp_index_in_grid() == 0) plan.tiles[lane_index()] = 0;
  for (int slot = warp_index_in_grid(); slot < products.n_tokens; slot += plan.table_warps) {
    const int token = products.token(slot);
    const float token_norm = sqrtf(products.total(slot, products.n_entries));
    bool votes = false;
    for (int tile = 0; tile < plan.n_tiles; ++tile) {
      const int label = tile * kLabelTile + lane_index(), index = 1 + slot * plan.n_tiles + tile;
      const float weight =
          label < problem.n_labels ? weight_of(problem, products, slot, token_norm, label) : 0;
      const bool has_weights = __ballot_sync(kAllLanes, weight != 0);
      plan.tiles[index * kLabelTile + lane_index()] = weight;
      if (lane_index() == 0) plan.tile_index[token * plan.n_tiles + tile] = has_weights ? index : 0;
      votes |= has_weights;
    }
    // Weights of at most 1 need no scale.
    if (lane_index() == 0) plan.log_peak[token] = votes ? 0 : -INFINITY;
  }
}

}  // namespace semkernel
