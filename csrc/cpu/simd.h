// Vector routines for every instruction set: keys, reductions, masks and the exponential.
#pragma once

namespace semkernel::SEMKERNEL_ISA {

#define SEMKERNEL_INLINE [[gnu::always_inline]] inline

// `key_of`, for a vector of logits. The arithmetic is unsigned, since it is meant to wrap.
template <typename T>
SEMKERNEL_INLINE auto load_keys(const T* logits) {
  using Unsigned = std::conditional_t<sizeof(T) == 4, UnsignedInts, UnsignedShorts>;
  using Element = std::make_unsigned_t<typename T::Bits>;
  constexpr Element kSign = Element{kMagnitude<T>} + 1, kOffset = kKeyOffset<T>;
  const auto bits = load(reinterpret_cast<const typename T::Bits*>(logits));
  return decltype(bits)((bits < 0 ? kSign - Unsigned(bits) : Unsigned(bits)) - kOffset);
}

struct Max {
  template <typename Vector>
  SEMKERNEL_INLINE Vector operator()(Vector a, Vector b) const {
    return a > b ? a : b;
  }
};

struct Min {
  template <typename Vector>
  SEMKERNEL_INLINE Vector operator()(Vector a, Vector b) const {
    return a < b ? a : b;
  }
};

struct Sum {
  template <typename Vector>
  SEMKERNEL_INLINE Vector operator()(Vector a, Vector b) const {
    return a + b;
  }
};

template <typename Vector>
constexpr int kSizeOf = sizeof(Vector) / sizeof(Vector{}[0]);

// The even or the odd lanes of a, and then those of b.
template <int kOdd, typename Vector, int... kLane>
SEMKERNEL_INLINE Vector deinterleave(Vector a, Vector b, std::integer_sequence<int, kLane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, (2 * kLane + kOdd)...);
#else
  return __builtin_shuffle(a, b, decltype(a < b){(2 * kLane + kOdd)...});
#endif
}

template <typename Op, typename Vector>
SEMKERNEL_INLINE Vector combine_neighbours(Vector a, Vector b) {
  constexpr auto kIndices = std::make_integer_sequence<int, kSizeOf<Vector>>();
  return Op()(deinterleave<0>(a, b, kIndices), deinterleave<1>(a, b, kIndices));
}

template <typename Op, typename Vector>
SEMKERNEL_INLINE auto reduce(Vector x) {
  for (int n = kSizeOf<Vector>; n > 1; n /= 2) x = combine_neighbours<Op>(x, x);
  return x[0];
}

// A transposing reduction: lane i gets the reduction of vectors[i]. That takes three instructions
// for each vector, where reducing them one by one would take about ten.
template <typename Op, typename Vector, int kCount = kSizeOf<Vector>>
SEMKERNEL_INLINE Vector reduce_each(const Vector* vectors) {
  if constexpr (kCount == 1) {
    return vectors[0];
  } else {
    return combine_neighbours<Op>(reduce_each<Op, Vector, kCount / 2>(vectors),
                                  reduce_each<Op, Vector, kCount / 2>(vectors + kCount / 2));
  }
}

// A bit for each of 64 keys, or logits, whose key is above `threshold`.
template <typename Element, typename Key>
SEMKERNEL_INLINE uint64_t group_above(const Element* group, Key threshold) {
  uint64_t mask = 0;
#pragma GCC unroll 16
  for (int i = 0; i < kGroup; i += kLanesOf<Key>) {
    if constexpr (std::is_same_v<Element, Key>) {
      mask |= lanes_above(load(group + i), threshold) << i;
    } else {
      mask |= lanes_above(load_keys(group + i), threshold) << i;
    }
  }
  return mask;
}

constexpr float kLeastExponent = -80;  // anything below counts as this, so no result is subnormal

// exp(x) for x up to 80, to a relative 3e-6.
// Range reduction to 2^n * 2^f, then a polynomial of degree 4 for f in [-0.5, 0.5].
SEMKERNEL_INLINE Floats exp_lanes(Floats x) {
  // Adding it leaves the nearest integer in the low bits, with a float exponent's bias.
  constexpr float kRounder = 0x1.8p23f + 127;
  constexpr float kLog2e = 1.44269504f;
  // As unsigned integers, negative floats grow with their size. This leaves the float units free.
  x = Floats(Min()(UnsignedInts(x), UnsignedInts(Floats{} + kLeastExponent)));
  const Floats rounded = x * kLog2e + kRounder;
  const Floats f = x * kLog2e - (rounded - kRounder);
  const Floats two_to_f =
      1.0f + f * (0.693124193f + f * (0.240240986f + f * (0.0559064248f + f * 0.00958285322f)));
  return two_to_f * Floats(UnsignedInts(rounded) << 23);
}

}  // namespace semkernel::SEMKERNEL_ISA
