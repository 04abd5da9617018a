// Pass 1, the scan: the maximum of each group of neighbouring logits.
//
// Bytes, for a row: all V logits are read, once, and a float is written for each group. Unless k is
// the whole vocabulary, nothing else reads a whole row. The pass is bound by memory bandwidth, and
// at large batches is most of the prepared form's time.
//
// Loads are 16 bytes wide and coalesced, with several in flight for each thread, and groups are
// reduced by warp shuffles: there is no shared memory and no barrier. If the logsumexp is wanted,
// each warp also leaves the (maximum, sum) pair of an online softmax.
#pragma once

#include "plan.cuh"

namespace semkernel {

// A row of logits as aligned packets, wherever it starts. Past either end it reads as -inf.
template <typename T>
class Row {
 public:
  static constexpr int kPacketSize = Packet<T>::kSize;

  __device__ Row(const Problem& problem, int64_t row)
      : logits_(static_cast<const T*>(problem.logits) + row * problem.logits_stride),
        vocab_(problem.vocab),
        skew_(reinterpret_cast<uintptr_t>(logits_) % 16 / sizeof(T)) {}

  __device__ int first_token(int packet) const { return packet * kPacketSize - skew_; }

  // Several packets at once, so that all the loads are under way before the first is needed.
  template <int kCount>
  __device__ void load(const int (&indices)[kCount], Packet<T> (&packets)[kCount]) const {
    bool all_inside = true;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      all_inside &= first_token(indices[i]) >= 0 && first_token(indices[i] + 1) <= vocab_;
    }
    if (all_inside) {
#pragma unroll
      for (int i = 0; i < kCount; ++i)
        packets[i] = Packet<T>::load(logits_ + first_token(indices[i]));
    } else {
      constexpr uint32_t kMinusInf = T::kInfinity | 1u << (8 * sizeof(T) - 1);
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        packets[i] = Packet<T>::load_each(logits_, first_token(indices[i]), vocab_, kMinusInf);
      }
    }
  }

 private:
  const T* logits_;
  // `skew_` is how many elements the row starts past a 16-byte boundary.
  int vocab_, skew_;
};

// One warp for each stretch of a row. A NaN counts as +inf, which marks the row as broken.
template <typename T, int kLoads>
__global__ void __launch_bounds__(kScanThreads) scan_kernel(Problem problem, Plan plan) {
  wait_for_previous_kernel();
  let_next_kernel_start();
  const unsigned warp = warp_index_in_grid();
  const int64_t row = warp / plan.scan_warps;
  if (row >= problem.batch) return;
  if (row == 0 && plan.claims) {  // clearing them here saves a memset launch
    for (int i = warp * kWarp + lane_index(); i <= problem.vocab; i += plan.scan_warps * kWarp) {
      plan.claims[i] = 0;
    }
  }

  int indices[kLoads];
#pragma unroll
  for (int i = 0; i < kLoads; ++i) {
    indices[i] = (warp % plan.scan_warps * kLoads + i) * kWarp + lane_index();
  }
  Packet<T> packets[kLoads];
  Row<T>(problem, row).load(indices, packets);

  const int lanes_per_group = 1 << plan.group_shift;
  ExpSum total = ExpSum::zero();
#pragma unroll
  for (int i = 0; i < kLoads; ++i) {
    float largest = -INFINITY;
    bool has_nan = false;
#pragma unroll
    for (int j = 0; j < Packet<T>::kSize; ++j) {
      largest = fmaxf(largest, packets[i][j]);
      // fmaxf drops a NaN.
      has_nan |= packets[i][j] != packets[i][j];
    }
    total.shift = fmaxf(total.shift, largest);
    largest = warp_max(has_nan ? INFINITY : largest, lanes_per_group);
    const int group = indices[i] >> plan.group_shift;
    if ((indices[i] & (lanes_per_group - 1)) == 0 && group < plan.n_groups) {
      plan.maxima[row * plan.n_groups + group] = largest;
    }
  }

  if (!problem.totals) return;
  const float scale = problem.inverse_temperature;
#pragma unroll
  for (int i = 0; i < kLoads; ++i) {
#pragma unroll
    for (int j = 0; j < Packet<T>::kSize; ++j) {
      total.sum += __expf((packets[i][j] - total.shift) * scale);
    }
  }
  total = warp_sum(total, scale);
  if (lane_index() == 0) plan.exp_sums[warp] = total;
}

}  // namespace semkernel
