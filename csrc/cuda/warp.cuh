// What the kernels share: 16-byte vectorised loads, warp reductions and prefix sums by shuffles,
// the state of an online softmax, and programmatic dependent launch (PDL).
#pragma once

#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cfloat>
#include <cmath>

#include "../problem.h"

namespace semkernel {

constexpr int kWarp = 32;
constexpr unsigned kAllLanes = 0xffffffff;

__device__ inline int lane_index() { return threadIdx.x % kWarp; }

// 64-bit, like every offset that grows with the batch: B * V may pass 2^31.
__device__ inline int64_t warp_index_in_grid() {
  return int64_t{blockIdx.x} * (blockDim.x / kWarp) + threadIdx.x / kWarp;
}

// PDL, on Hopper and later: a kernel is started early, and waits here for the stores of the one
// before it. That hides launch latency, which is most of a small batch's time.
__device__ inline void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}
__device__ inline void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

__device__ inline float to_float(Float32 x) { return __int_as_float(x.bits); }
__device__ inline float to_float(Float16 x) { return __half2float(__short_as_half(x.bits)); }
__device__ inline float to_float(BFloat16 x) { return __uint_as_float(uint32_t(x.bits) << 16); }

// Sixteen bytes of T, the widest load.
template <typename T>
struct Packet {
  static constexpr int kSize = 16 / sizeof(T);
  uint32_t words[4];

  __device__ static Packet load(const T* aligned) {
    const uint4 raw = __ldg(reinterpret_cast<const uint4*>(aligned));
    return {{raw.x, raw.y, raw.z, raw.w}};
  }

  // Elements [first, first + kSize) of an array of `size`, with `fill` outside it.
  __device__ static Packet load_each(const T* array, int first, int size, uint32_t fill) {
    Packet packet{};
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      const bool inside = 0 <= first + i && first + i < size;
      const uint32_t bits = inside ? array[first + i].bits : fill;
      packet.words[i * sizeof(T) / 4] |= sizeof(T) == 4 ? bits : (bits & 0xffff) << (i % 2 * 16);
    }
    return packet;
  }

  __device__ float operator[](int i) const {
    const uint32_t bits = sizeof(T) == 4 ? words[i] : words[i / 2] >> (i % 2 * 16);
    return to_float(T{static_cast<typename T::Bits>(bits)});
  }
};

// The maximum over each run of `width` lanes, by a butterfly reduction.
__device__ inline float warp_max(float x, int width = kWarp) {
#pragma unroll
  for (int step = 1; step < kWarp; step *= 2) {
    if (step < width) x = fmaxf(x, __shfl_xor_sync(kAllLanes, x, step));
  }
  return x;
}

template <typename Number>
__device__ Number warp_sum(Number x) {
#pragma unroll
  for (int step = 1; step < kWarp; step *= 2) x += __shfl_xor_sync(kAllLanes, x, step);
  return x;
}

#if __CUDA_ARCH__ >= 800
__device__ inline int warp_sum(int x) { return __reduce_add_sync(kAllLanes, x); }
#endif

// An exclusive prefix sum.
__device__ inline int sum_of_lower_lanes(int x) {
  int sum = x;
#pragma unroll
  for (int step = 1; step < kWarp; step *= 2) {
    const int lower = __shfl_up_sync(kAllLanes, sum, step);
    if (lane_index() >= step) sum += lower;
  }
  return sum - x;
}

// A reduce-scatter: lane i gets the warp's sum of x[i], for 31 shuffles rather than 160.
template <int kHalf = kWarp / 2>
__device__ float sum_across_lanes(float (&x)[kWarp]) {
  const bool upper = lane_index() & kHalf;
#pragma unroll
  for (int i = 0; i < kHalf; ++i) {
    const float kept = upper ? x[i + kHalf] : x[i], sent = upper ? x[i] : x[i + kHalf];
    x[i] = kept + __shfl_xor_sync(kAllLanes, sent, kHalf);
  }
  if constexpr (kHalf > 1) sum_across_lanes<kHalf / 2>(x);
  return x[0];
}

// The online softmax's state: sum * exp(shift), for sums that would leave the range of a float.
// An empty one has a finite shift, since -inf less -inf is NaN.
//
// Where the shift is a logit, it stands for sum * exp(shift * scale), with the inverse temperature
// as `scale`.
struct alignas(8) ExpSum {
  float sum, shift;

  __device__ static ExpSum zero() { return {0.0f, -FLT_MAX}; }
  __device__ float relative_to(float reference, float scale = 1) const {
    return sum * __expf((shift - reference) * scale);
  }
  __device__ void add(ExpSum other, float scale = 1) {
    const float larger = fmaxf(shift, other.shift);
    *this = {relative_to(larger, scale) + other.relative_to(larger, scale), larger};
  }
};

__device__ inline ExpSum warp_sum(ExpSum x, float scale) {
  const float shift = warp_max(x.shift);
  return {warp_sum(x.relative_to(shift, scale)), shift};
}

}  // namespace semkernel
