// CPU twin of kernels/ptx/convert.cuh.
#pragma once
#include "common/basics.cuh"

namespace ptx {

inline float from_f16(u16 bits) { return emu::half_to_float(bits); }
inline u16 to_f16(float value) { return emu::float_to_half(value); }

inline float multiply_toward_zero(float a, float b) {
  const double exact = double(a) * b;
  const float nearest = float(exact);
  return __uint_as_float(__float_as_uint(nearest) - (__builtin_fabs(nearest) > __builtin_fabs(exact)));
}

inline u16 to_bf16(float value) {
  const u32 bits = __float_as_uint(value), to_even = bits >> 16 & 1;
  return value != value ? 0x7fff : (bits + 0x7fff + to_even) >> 16;
}

inline u32 to_f16x2(float low, float high) { return to_f16(low) | u32(to_f16(high)) << 16; }
inline u32 to_bf16x2(float low, float high) { return to_bf16(low) | u32(to_bf16(high)) << 16; }

template <Operand TYPE>
u32 to_rectified_pair(float low, float high) {
  return (TYPE == Operand::F16 ? to_f16x2 : to_bf16x2)(low < 0 ? 0 : low, high < 0 ? 0 : high);
}

}  // namespace ptx
