// As much of CUDA as csrc/cuda/ uses, for a host compiler. Each CUDA thread is a fibre.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <functional>

#define __global__
#define __device__
#define __launch_bounds__(...)
#define __shared__ static  // blocks run one at a time

using std::max;
using std::min;

struct dim3 {
  unsigned x;
  dim3(unsigned x = 1) : x(x) {}
};
struct alignas(16) uint4 {
  unsigned x, y, z, w;
};

namespace emulator {

struct Position {
  dim3 thread, block;
};
Position position();

void run_grid(unsigned n_blocks, unsigned n_threads, const std::function<void()>& kernel);
void sync_block();
void sync_warp();
// Waits for the whole warp, and orders no memory: a GPU's shuffles do not either.
uint32_t shuffle(uint32_t value, unsigned source_lane);
uint32_t ballot(bool vote);

}  // namespace emulator

#define threadIdx (emulator::position().thread)
#define blockIdx (emulator::position().block)
inline dim3 blockDim;

inline void __syncthreads() { emulator::sync_block(); }
inline void __syncwarp() { emulator::sync_warp(); }
inline void __threadfence() {}  // its ordering is folded into the atomic
inline int atomicAdd(int* target, int x) { return __atomic_fetch_add(target, x, __ATOMIC_ACQ_REL); }

template <typename T>
T __shfl_sync(unsigned, T value, int lane) {
  return std::bit_cast<T>(emulator::shuffle(std::bit_cast<uint32_t>(value), lane % 32));
}
template <typename T>
T __shfl_xor_sync(unsigned mask, T value, int bits) {
  return __shfl_sync(mask, value, threadIdx.x ^ bits);
}
template <typename T>
T __shfl_up_sync(unsigned mask, T value, unsigned delta) {
  return __shfl_sync(mask, value, threadIdx.x - (threadIdx.x % 32 >= delta ? delta : 0));
}
inline unsigned __ballot_sync(unsigned, bool vote) { return emulator::ballot(vote); }

inline uint4 __ldg(const uint4* address) {
  if (reinterpret_cast<uintptr_t>(address) % 16) __builtin_trap();  // as a GPU would
  return *address;
}
inline float __int_as_float(int bits) { return std::bit_cast<float>(bits); }
inline float __uint_as_float(unsigned bits) { return std::bit_cast<float>(bits); }
inline int __float_as_int(float x) { return std::bit_cast<int>(x); }
#define __expf expf

enum cudaError_t { cudaSuccess, cudaErrorInvalidConfiguration };
enum { cudaLaunchAttributeProgrammaticStreamSerialization };
using cudaStream_t = void*;
struct cudaLaunchAttribute {
  int id;
  struct {
    int programmaticStreamSerializationAllowed;
  } val;
};
struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  cudaStream_t stream;
  cudaLaunchAttribute* attrs;
  unsigned numAttrs;
};

template <typename Kernel, typename... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, Kernel kernel, Arguments... args) {
  const unsigned n_blocks = config->gridDim.x, n_threads = config->blockDim.x;
  if (n_blocks == 0 || n_blocks >> 31 || n_threads > 1024) return cudaErrorInvalidConfiguration;
  emulator::run_grid(n_blocks, n_threads, [&] { kernel(args...); });
  return cudaSuccess;
}
inline void cudaGetLastError() {}
inline const char* cudaGetErrorString(cudaError_t) { return "invalid configuration argument"; }
