// The kernel for 64-bit Arm, where every processor has NEON.
#ifdef __aarch64__

#include <arm_neon.h>

#include "numbers.h"

#define SEMKERNEL_ISA neon

namespace semkernel::neon {
constexpr int kVectorBytes = 16, kRegisters = 32;
}

#include "vectors.h"

namespace semkernel::neon {

inline Floats load(const Float16* x) { return Floats(vcvt_f32_f16(load_as<float16x4_t>(x))); }
inline Floats load(const BFloat16* x) { return Floats(vshll_n_u16(load_as<uint16x4_t>(x), 16)); }

// NEON has no bit masks, so each lane keeps its own bit and the lanes are added.
inline uint64_t lanes_above(Ints keys, int32_t key) {
  return vaddvq_u32(uint32x4_t((keys > key) & Ints{1, 2, 4, 8}));
}
inline uint64_t lanes_above(Shorts keys, int16_t key) {
  return vaddvq_u16(uint16x8_t((keys > key) & Shorts{1, 2, 4, 8, 16, 32, 64, 128}));
}

}  // namespace semkernel::neon

#include "kernel.h"

#endif  // __aarch64__
