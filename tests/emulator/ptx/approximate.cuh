// CPU twin of kernels/ptx/approximate.cuh.
#pragma once
#include "common/basics.cuh"

namespace ptx {

inline float flushed(float value) { return fabsf(value) < 0x1p-126f ? copysignf(0, value) : value; }

inline float power_of_two(float value) { return flushed(__builtin_exp2f(value)); }
inline float reciprocal(float value) { return flushed(1 / flushed(value)); }

}  // namespace ptx
