// The kernel for x86-64 with AVX-512. Only this file is compiled for it.
#ifdef __x86_64__

#include <immintrin.h>

#include "numbers.h"

#ifdef __clang__
#pragma clang attribute push(                                                     \
    __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,fma,bmi,popcnt"))), \
    apply_to = function)
#else
#pragma GCC target("avx512f,avx512bw,avx512dq,avx512vl,fma,bmi,popcnt")
#endif

#define SEMKERNEL_ISA avx512

namespace semkernel::avx512 {
constexpr int kVectorBytes = 64, kRegisters = 32;
}

#include "vectors.h"

namespace semkernel::avx512 {

inline Floats load(const Float16* x) { return _mm512_cvtph_ps(load_as<__m256i>(x)); }
inline Floats load(const BFloat16* x) {
  return Floats(_mm512_slli_epi32(_mm512_cvtepu16_epi32(load_as<__m256i>(x)), 16));
}

inline uint64_t lanes_above(Ints keys, int32_t key) {
  return _mm512_cmpgt_epi32_mask(__m512i(keys), _mm512_set1_epi32(key));
}
inline uint64_t lanes_above(Shorts keys, int16_t key) {
  return _mm512_cmpgt_epi16_mask(__m512i(keys), _mm512_set1_epi16(key));
}

}  // namespace semkernel::avx512

#include "kernel.h"

#ifdef __clang__
#pragma clang attribute pop
#endif

#endif  // __x86_64__
