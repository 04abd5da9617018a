#pragma once

#include <bit>

inline _Float16 __short_as_half(short bits) { return std::bit_cast<_Float16>(bits); }
inline float __half2float(_Float16 x) { return x; }
