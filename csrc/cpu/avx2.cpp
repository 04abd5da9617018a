// The kernel's SIMD primitives for x86-64 with AVX2, FMA and F16C: 32-byte loads, a group's
// maximum, and comparisons as bit masks. Only this file is compiled for them, and binding.cpp picks
// it at run time.
#ifdef __x86_64__

#include <immintrin.h>

#include "numbers.h"

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c"))), apply_to = function)
#else
#pragma GCC target("avx2,fma,f16c")
#endif

#define SEMKERNEL_ISA avx2

namespace semkernel::avx2 {

using Floats = float __attribute__((vector_size(32)));
using Ints = int32_t __attribute__((vector_size(32)));

inline __m128i load_16_bytes(const void* x) { return _mm_loadu_si128((const __m128i*)x); }
inline __m256i load_32_bytes(const void* x) { return _mm256_loadu_si256((const __m256i*)x); }

inline Floats load(const Float32* x) { return (Floats)load_32_bytes(x); }
inline Floats load(const Float16* x) { return _mm256_cvtph_ps(load_16_bytes(x)); }
inline Floats load(const BFloat16* x) {
  return (Floats)_mm256_slli_epi32(_mm256_cvtepu16_epi32(load_16_bytes(x)), 16);
}

inline Floats max(Floats a, Floats b) { return _mm256_max_ps(a, b); }

inline float sum_lanes(Floats x) {
  const __m128 half = _mm256_castps256_ps128(x) + _mm256_extractf128_ps(x, 1);
  const __m128 quarter = half + _mm_movehl_ps(half, half);
  return quarter[0] + quarter[1];
}

// `key_of`, for 32 bytes of logits.
template <typename T>
__m256i load_keys(const T* x) {
  const __m256i bits = load_32_bytes(x);
  if constexpr (sizeof(T) == 4) {
    const __m256i value = _mm256_sign_epi32(bits & _mm256_set1_epi32(kMagnitude<T>), bits);
    return _mm256_sub_epi32(value, _mm256_set1_epi32(kKeyOffset<T>));
  } else {
    const __m256i value = _mm256_sign_epi16(bits & _mm256_set1_epi16(kMagnitude<T>), bits);
    return _mm256_sub_epi16(value, _mm256_set1_epi16(kKeyOffset<T>));
  }
}

template <typename T>
int32_t group_max(const T* group) {
  __m256i best = load_keys(group);
  if constexpr (sizeof(T) == 4) {
    for (int i = 8; i < kGroup; i += 8) best = _mm256_max_epi32(best, load_keys(group + i));
    __m128i half = _mm_max_epi32(_mm256_castsi256_si128(best), _mm256_extracti128_si256(best, 1));
    half = _mm_max_epi32(half, _mm_shuffle_epi32(half, 0b01001110));
    return _mm_cvtsi128_si32(_mm_max_epi32(half, _mm_shuffle_epi32(half, 0b10110001)));
  } else {
    for (int i = 16; i < kGroup; i += 16) best = _mm256_max_epi16(best, load_keys(group + i));
    __m128i half = _mm_max_epi16(_mm256_castsi256_si128(best), _mm256_extracti128_si256(best, 1));
    // The one horizontal instruction finds an unsigned minimum; this flip makes it our maximum.
    const __m128i flip = _mm_set1_epi16(0x7fff);
    return static_cast<int16_t>(_mm_cvtsi128_si32(_mm_minpos_epu16(half ^ flip) ^ flip));
  }
}

inline uint64_t lanes_above(__m256i keys, int32_t key) {
  return _mm256_movemask_ps((__m256)_mm256_cmpgt_epi32(keys, _mm256_set1_epi32(key)));
}

template <typename T>
uint64_t group_above(const T* group, int32_t key) {
  uint64_t mask = 0;
  if constexpr (sizeof(T) == 4) {
    for (int i = 0; i < kGroup; i += 8) mask |= lanes_above(load_keys(group + i), key) << i;
  } else {
    const __m256i threshold = _mm256_set1_epi16(key);
    for (int i = 0; i < kGroup; i += 32) {
      const __m256i bytes =
          _mm256_packs_epi16(_mm256_cmpgt_epi16(load_keys(group + i), threshold),
                             _mm256_cmpgt_epi16(load_keys(group + i + 16), threshold));
      // Packing works within each 128-bit half, so the permutation puts the logits back in order.
      const uint32_t bits = _mm256_movemask_epi8(_mm256_permute4x64_epi64(bytes, 0b11011000));
      mask |= uint64_t{bits} << i;
    }
  }
  return mask;
}

inline uint64_t keys_above(const int32_t* keys, int32_t key) {
  uint64_t mask = 0;
  for (int i = 0; i < kGroup; i += 8) mask |= lanes_above(load_32_bytes(keys + i), key) << i;
  return mask;
}

}  // namespace semkernel::avx2

#include "kernel.h"

#ifdef __clang__
#pragma clang attribute pop
#endif

#endif  // __x86_64__
