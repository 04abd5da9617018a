// How a problem is cut up among the kernels, and where their scratch lies.
//
// The sizes here follow from the reasons beside them. They were timed together on an H200 at commit
// fc6f5d8, but not tuned one by one.
#pragma once

#include <algorithm>

#include "warp.cuh"

namespace semkernel {

// Selection is compiled for two sizes of shared memory: 7 KB, which never limits occupancy and
// holds the default method's k of 200, and 38 KB, the most that a power of two can take without
// opting in to more.
constexpr int kSmallK = 256;
constexpr int kMaxK = 2048;
constexpr int kScanThreads = 256;    // its warps are independent, so this hardly matters
constexpr int kSelectThreads = 256;  // 16 logits each cover the kept groups at the default sizes
constexpr int kVoteThreads = 128;    // small blocks spread a few rows over more multiprocessors
constexpr int kLoadsInFlight = 4;    // 64 bytes for each thread, to cover the latency of memory
// In the fused form a warp takes the cosines of 4 tokens with 8 labels at a time. Of the ways to
// make 32 pairs, that loads the fewest rows.
constexpr int kTokenBlock = 4;
constexpr int kLabelBlock = 8;
// For distinct tokens, 8 by 8: four multiply-adds for each element loaded, which L1 can keep fed.
// These three have not been timed.
constexpr int kDotsBlock = 8;
constexpr int kSpan =
    256;  // columns, the unit in which d is split: a packet of halves for each lane
constexpr int kMostSplits = 8;

struct RowState {
  float largest;  // +inf if the row holds a NaN or +inf
  float log_sum;  // the logsumexp of (z - largest) / temperature
  int n_tokens;
  int arrivals;  // warps that have stored their partial
};

struct Plan {
  int group_shift;     // a group is 2^group_shift packets
  int loads_per_lane;  // in the scan
  int scan_warps;      // for each row
  int n_groups;
  int n_tiles;
  bool every_token;     // k is the whole vocabulary
  bool vote_in_select;  // no third kernel
  int label_blocks;     // the third kernel has n_parts * label_blocks warps for each row
  int n_parts;
  int table_warps;  // in each of distinct.cuh's kernels
  int most_splits;
  int stored_tiles;

  float* maxima;     // [batch, n_groups]
  ExpSum* exp_sums;  // [batch, scan_warps]
  RowState* rows;    // [batch]
  int* tokens;       // [batch, k]
  ExpSum* partials;  // [batch, n_parts, n_labels]
  // Only where weights are shared.
  int* claims;      // [vocab + 1]: the rows that chose each token, and how many tokens were chosen
  int* distinct;    // those tokens
  float* products;  // [splits, distinct + 1, entries + 1]
  float* log_peak;  // and their table
  int32_t* tile_index;
  float* tiles;
  int64_t scratch_bytes;
};

inline Plan make_plan(const Problem& problem, int multiprocessors, void* scratch) {
  Plan plan{};
  const int packet_size = problem.logits_dtype == Dtype::kFloat32 ? 4 : 8;
  plan.every_token = problem.k == problem.vocab;

  // Groups of about sqrt(V / k) logits give the two stages of selection equal work. A group lies
  // within a warp, so it has at most 32 packets.
  const double group = std::sqrt(double(problem.vocab) / (plan.every_token ? 1 : problem.k));
  plan.group_shift = std::clamp(int(std::log2(2 * group / packet_size)), 1, 5);

  // One packet more for a row that is not aligned. A small batch needs more warps, not more loads.
  const int64_t n_packets = ceil_div(problem.vocab + packet_size - 1, packet_size);
  const bool fills_gpu =
      problem.batch * n_packets >= int64_t{multiprocessors} * kScanThreads * kLoadsInFlight;
  plan.loads_per_lane = fills_gpu ? kLoadsInFlight : 1;
  plan.scan_warps = ceil_div(n_packets, kWarp * plan.loads_per_lane);
  plan.n_groups = ceil_div(n_packets, 1 << plan.group_shift);

  const bool fused = problem.dim > 0, multiplies = fused && !problem.shares_weights;
  plan.n_tiles = ceil_div(problem.n_labels, kLabelTile);
  plan.vote_in_select = !fused && !plan.every_token && plan.n_tiles == 1;
  plan.label_blocks = multiplies ? ceil_div(problem.n_labels, kLabelBlock) : plan.n_tiles;
  // As many parts as there are tokens for, up to 256 warps for each multiprocessor, which fills it
  // several times over, and few enough for one warp to merge.
  plan.n_parts = std::min({ceil_div(problem.k, multiplies ? kTokenBlock : kWarp),
                           ceil_div(256 * multiprocessors, problem.batch * plan.label_blocks),
                           ceil_div(256, plan.n_tiles)});

  const auto reserve = [&]<typename Item>(Item*& pointer, int64_t count) {
    pointer = reinterpret_cast<Item*>(reinterpret_cast<uintptr_t>(scratch) + plan.scratch_bytes);
    plan.scratch_bytes += ceil_div(count * sizeof(Item), 128) * 128;
  };
  const int64_t batch = problem.batch;
  if (problem.with_totals) reserve(plan.exp_sums, batch * plan.scan_warps);
  if (!plan.vote_in_select) {
    reserve(plan.rows, batch);
    reserve(plan.tokens, plan.every_token ? 0 : batch * problem.k);
    reserve(plan.partials, batch * plan.n_parts * problem.n_labels);
  }
  // semkernel/backends/sharing.py keeps these sizes, and so their indices, far within an int.
  if (problem.shares_weights) {
    const int64_t n_tokens = std::min(problem.vocab, batch * problem.k);
    const int64_t n_products = (n_tokens + 1) * (problem.n_labels * problem.ids_per_label + 1);
    plan.table_warps = 16 * multiprocessors;
    plan.most_splits = std::min<int64_t>(kMostSplits, ceil_div(problem.dim, kSpan));
    plan.stored_tiles = 1 + n_tokens * plan.n_tiles;
    if (!plan.every_token) {
      reserve(plan.claims, problem.vocab + 1);
      reserve(plan.distinct, n_tokens);
    }
    // d is split only as far as gives each warp one block.
    const int64_t if_split = plan.table_warps * (kDotsBlock + 1) * (kDotsBlock + 1);
    reserve(plan.products, std::max(n_products, if_split));
    reserve(plan.log_peak, problem.vocab);
    reserve(plan.tile_index, problem.vocab * plan.n_tiles);
    reserve(plan.tiles, int64_t{plan.stored_tiles} * kLabelTile);
  }
  reserve(plan.maxima, batch * plan.n_groups);
  return plan;
}

}  // namespace semkernel
