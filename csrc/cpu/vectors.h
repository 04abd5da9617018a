// Vector types, as wide as the including file's `kVectorBytes`. Their operators are the compiler's,
// so the kernel is written once, and an instruction set supplies only what has no operator.
#pragma once

namespace semkernel::SEMKERNEL_ISA {

typedef float Floats __attribute__((vector_size(kVectorBytes)));
typedef int32_t Ints __attribute__((vector_size(kVectorBytes)));
typedef int16_t Shorts __attribute__((vector_size(kVectorBytes)));
typedef uint32_t UnsignedInts __attribute__((vector_size(kVectorBytes)));
typedef uint16_t UnsignedShorts __attribute__((vector_size(kVectorBytes)));

template <typename Element>
constexpr int kLanesOf = kVectorBytes / sizeof(Element);
constexpr int kLanes = kLanesOf<float>;

// From any address.
template <typename Vector>
Vector load_as(const void* address) {
  Vector vector;
  std::memcpy(&vector, address, sizeof vector);
  return vector;
}

inline Floats load(const Float32* x) { return load_as<Floats>(x); }
inline Ints load(const int32_t* keys) { return load_as<Ints>(keys); }
inline Shorts load(const int16_t* keys) { return load_as<Shorts>(keys); }

template <typename Vector>
void store(void* address, Vector vector) {
  std::memcpy(address, &vector, sizeof vector);
}

}  // namespace semkernel::SEMKERNEL_ISA
