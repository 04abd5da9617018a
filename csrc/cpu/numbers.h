// Logits as floats, and as order-preserving integer keys, as a radix sort uses them. Comparing keys
// needs no conversion, so a vector holds twice as many of a half type.
#pragma once

#include "solve.h"

namespace semkernel {

// Logits that share one maximum: a bit each in a 64-bit mask, and near sqrt(V / k) at the default
// sizes, where the two stages of selection have equal work.
constexpr int kGroup = 64;
constexpr float kInf = std::numeric_limits<float>::infinity();
constexpr float kNaN = std::numeric_limits<float>::quiet_NaN();

inline float to_float(Float32 x) { return std::bit_cast<float>(x.bits); }
inline float to_float(BFloat16 x) { return std::bit_cast<float>(int32_t{x.bits} << 16); }
inline float to_float(Float16 x) {
  const int32_t magnitude = x.bits & 0x7fff;
  float value = std::bit_cast<float>((magnitude << 13) + ((127 - 15) << 23));
  if (magnitude < 0x400) value = magnitude * 0x1p-24f;  // subnormal
  if (magnitude >= Float16::kInfinity) value = magnitude == Float16::kInfinity ? kInf : kNaN;
  return x.bits < 0 ? -value : value;
}

template <typename T>
constexpr typename T::Bits kMagnitude = std::numeric_limits<typename T::Bits>::max();

// A key is the signed magnitude, so that -0.0 equals 0.0, less this offset. It puts -inf at the
// smallest integer and wraps negative NaNs round to the top: one maximum finds every NaN.
template <typename T>
constexpr typename T::Bits kKeyOffset = kMagnitude<T> - T::kInfinity + 1;

template <typename T>
constexpr typename T::Bits key_of(T x) {
  const uint32_t magnitude = x.bits & kMagnitude<T>;
  return static_cast<typename T::Bits>((x.bits < 0 ? -magnitude : magnitude) - kKeyOffset<T>);
}

template <typename T>
constexpr int32_t kKeyOfMinusInf = std::numeric_limits<typename T::Bits>::min();

// +inf for the key of a NaN.
template <typename T>
float value_of(int32_t key) {
  const int32_t signed_magnitude = std::min(key, T::kInfinity - kKeyOffset<T>) + kKeyOffset<T>;
  const float magnitude = to_float(T{static_cast<typename T::Bits>(std::abs(signed_magnitude))});
  return signed_magnitude < 0 ? -magnitude : magnitude;
}

}  // namespace semkernel
