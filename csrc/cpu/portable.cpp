// The kernel for any processor, with no intrinsics.
#include "numbers.h"

#define SEMKERNEL_ISA portable

namespace semkernel::portable {
constexpr int kVectorBytes = 16, kRegisters = 16;
}

#include "vectors.h"

namespace semkernel::portable {

template <typename Half>
Floats load(const Half* x) {
  return Floats{to_float(x[0]), to_float(x[1]), to_float(x[2]), to_float(x[3])};
}

template <typename Keys, typename Key>
uint64_t lanes_above(Keys keys, Key key) {
  uint64_t mask = 0;
  for (int i = 0; i < kLanesOf<Key>; ++i) mask |= uint64_t{keys[i] > key} << i;
  return mask;
}

}  // namespace semkernel::portable

#include "kernel.h"
