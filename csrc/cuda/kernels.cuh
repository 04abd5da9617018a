// The kernels that select and vote, put together from select.cuh, vote.cuh and cosines.cuh.
//
// `select_kernel` finds each row's top k. With a prepared table of up to 32 labels it goes on to
// vote, and is the last launch. Otherwise a third kernel splits each row's tokens and labels over
// warps, as split-K does a matrix product, and the last warp to arrive reduces them. For the
// fused form with many rows, the two kernels of distinct.cuh come between them.
//
// Bytes between the two, for a row: 16 of state, k token ids, and 8 for each label and part.
#pragma once

#include "distinct.cuh"
#include "select.cuh"

namespace semkernel {

// One block for each row.
template <typename T, int kLargestK>
__global__ void __launch_bounds__(kSelectThreads) select_kernel(Problem problem, Plan plan) {
  __shared__ Block::Buffers buffers;
  __shared__ Lists<kLargestK> lists;
  __shared__ ExpSum partials[kSelectWarps * kLabelTile];
  wait_for_previous_kernel();
  let_next_kernel_start();
  const int64_t row = blockIdx.x;
  const int warp = threadIdx.x / kWarp;
  Block block(buffers);

  float largest = -INFINITY, smallest = INFINITY;
#pragma unroll 8
  for (int i = threadIdx.x; i < plan.n_groups; i += kSelectThreads) {
    const float group_max = plan.maxima[row * plan.n_groups + i];
    largest = fmaxf(largest, group_max);
    if (group_max > -INFINITY) smallest = fminf(smallest, group_max);
  }
  RowState state{block.max(largest), 0, 0, 0};
  if (fabsf(state.largest) < INFINITY) {
    state.n_tokens = plan.every_token ? problem.vocab
                                      : select_tokens<T>(block, lists, problem, plan, row,
                                                         state.largest, -block.max(-smallest));
  }

  if (problem.totals && warp == 0) {
    float sum = 0;
#pragma unroll 8
    for (int i = lane_index(); i < plan.scan_warps; i += kWarp) {
      const ExpSum part = plan.exp_sums[row * plan.scan_warps + i];
      sum += part.relative_to(fmaxf(state.largest, -FLT_MAX), problem.inverse_temperature);
    }
    state.log_sum = logf(warp_sum(sum));
  }

  if (plan.vote_in_select) {
    const ExpSum partial =
        partial_from_table(problem, 1, {row, state, lists.ids}, 0, warp, kSelectWarps);
    if (lane_index() < problem.n_labels) partials[warp * problem.n_labels + lane_index()] = partial;
    __syncthreads();  // every warp has posted its partial
    if (warp == 0) write_result(problem, row, state, partials, kSelectWarps);
    return;
  }
  if (threadIdx.x == 0) plan.rows[row] = state;
  if (plan.every_token) return;
  for (int i = threadIdx.x; i < state.n_tokens; i += kSelectThreads) {
    plan.tokens[row * problem.k + i] = lists.ids[i];
    if (plan.claims) claim(problem, plan, lists.ids[i]);
  }
}

// One warp for each row, part of its tokens and block of labels. The last to arrive merges, so no
// warp ever waits for another.
template <int kLabelsPerWarp, typename PartialOf>
__device__ void vote(const Problem& problem, const Plan& plan, PartialOf partial_of) {
  wait_for_previous_kernel();
  const int per_row = plan.n_parts * plan.label_blocks;
  const int64_t row = warp_index_in_grid() / per_row;
  if (row >= problem.batch) return;
  const int task = warp_index_in_grid() % per_row;
  const int part = task / plan.label_blocks, block = task % plan.label_blocks;

  RowState& stored = plan.rows[row];
  const RowState state{stored.largest, stored.log_sum, stored.n_tokens, 0};
  const TopTokens top{row, state, plan.every_token ? nullptr : plan.tokens + row * problem.k};
  const ExpSum partial = partial_of(top, block, part);

  ExpSum* partials = plan.partials + row * plan.n_parts * problem.n_labels;
  const int label = block * kLabelsPerWarp + lane_index();
  if (lane_index() < kLabelsPerWarp && label < problem.n_labels) {
    partials[part * problem.n_labels + label] = partial;
  }
  __threadfence();
  __syncwarp();  // every lane's store comes before the warp's arrival
  const int arrived = lane_index() == 0 ? atomicAdd(&stored.arrivals, 1) + 1 : 0;
  if (__shfl_sync(kAllLanes, arrived, 0) < per_row) return;
  __syncwarp();  // and every lane's loads come after it
  __threadfence();
  write_result(problem, row, state, partials, plan.n_parts);
}

__global__ void __launch_bounds__(kVoteThreads) table_vote_kernel(Problem problem, Plan plan) {
  vote<kLabelTile>(problem, plan, [&](const TopTokens& top, int tile, int part) {
    return partial_from_table(problem, plan.n_tiles, top, tile, part, plan.n_parts);
  });
}

// Three blocks for each multiprocessor leave a thread 168 registers, for its 44 sums and 12
// packets.
template <typename E, typename Load>
__global__ void __launch_bounds__(kVoteThreads, 3) fused_vote_kernel(Problem problem, Plan plan) {
  vote<kLabelBlock>(problem, plan, [&](const TopTokens& top, int block, int part) {
    return partial_from_embeddings<E, Load>(problem, top, block, part, plan.n_parts);
  });
}

}  // namespace semkernel
