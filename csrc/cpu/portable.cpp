// The kernel for any processor: plain loops that compilers turn into SSE2 or NEON.
#include "numbers.h"

#define SEMKERNEL_ISA portable

namespace semkernel::portable {

using Floats = float __attribute__((vector_size(16)));
using Ints = int32_t __attribute__((vector_size(16)));

template <typename T>
Floats load(const T* x) {
  return Floats{to_float(x[0]), to_float(x[1]), to_float(x[2]), to_float(x[3])};
}

inline float sum_lanes(Floats x) { return (x[0] + x[2]) + (x[1] + x[3]); }
inline Floats max(Floats a, Floats b) { return a > b ? a : b; }

template <typename T>
int32_t group_max(const T* group) {
  typename T::Bits best = kKeyOfMinusInf<T>;
  for (int i = 0; i < kGroup; ++i) best = std::max(best, key_of(group[i]));
  return best;
}

template <typename T>
uint64_t group_above(const T* group, int32_t key) {
  uint64_t mask = 0;
  for (int i = 0; i < kGroup; ++i) mask |= uint64_t{key_of(group[i]) > key} << i;
  return mask;
}

inline uint64_t keys_above(const int32_t* keys, int32_t key) {
  uint64_t mask = 0;
  for (int i = 0; i < kGroup; ++i) mask |= uint64_t{keys[i] > key} << i;
  return mask;
}

}  // namespace semkernel::portable

#include "kernel.h"
