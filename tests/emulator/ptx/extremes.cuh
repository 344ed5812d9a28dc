// CPU twin of kernels/ptx/extremes.cuh.
#pragma once
#include "ptx/convert.cuh"

namespace ptx {

inline float canonical_nan() { return __uint_as_float(0x7fffffff); }

inline float max_nan(float a, float b) { return a != a || b != b ? canonical_nan() : fmaxf(a, b); }
inline float min_nan(float a, float b) { return a != a || b != b ? canonical_nan() : fminf(a, b); }

template <Operand TYPE, bool LARGEST, bool OMITTING>
u32 extreme_pair(u32 a, u32 b) {
  const auto extreme = [](u16 first, u16 second) -> u32 {
    const float x = TYPE == Operand::F16 ? from_f16(first) : __uint_as_float(u32(first) << 16);
    const float y = TYPE == Operand::F16 ? from_f16(second) : __uint_as_float(u32(second) << 16);
    if (OMITTING ? x != x && y != y : x != x || y != y) return 0x7fff;
    return x != x || (LARGEST ? y > x : y < x) ? second : first;
  };
  return extreme(a, b) | extreme(a >> 16, b >> 16) << 16;
}

inline float clamp_magnitude(float value, float limit) { return copysignf(fminf(fabsf(value), limit), value); }

}  // namespace ptx
