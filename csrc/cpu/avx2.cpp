// The kernel for x86-64 with AVX2. Only this file is compiled for it.
#ifdef __x86_64__

#include <immintrin.h>

#include "numbers.h"

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c,bmi,popcnt"))), \
                             apply_to = function)
#else
#pragma GCC target("avx2,fma,f16c,bmi,popcnt")
#endif

#define SEMKERNEL_ISA avx2

namespace semkernel::avx2 {
constexpr int kVectorBytes = 32, kRegisters = 16;
}

#include "vectors.h"

namespace semkernel::avx2 {

inline Floats load(const Float16* x) { return _mm256_cvtph_ps(load_as<__m128i>(x)); }
inline Floats load(const BFloat16* x) {
  return Floats(_mm256_slli_epi32(_mm256_cvtepu16_epi32(load_as<__m128i>(x)), 16));
}

inline uint64_t lanes_above(Ints keys, int32_t key) {
  return _mm256_movemask_ps(__m256(keys > key));
}
inline uint64_t lanes_above(Shorts keys, int16_t key) {
  const __m256i above = __m256i(keys > key);
  return _mm_movemask_epi8(
      _mm_packs_epi16(_mm256_castsi256_si128(above), _mm256_extracti128_si256(above, 1)));
}

}  // namespace semkernel::avx2

#include "kernel.h"

#ifdef __clang__
#pragma clang attribute pop
#endif

#endif  // __x86_64__
