// CPU twin of kernels/ptx/extremes.cuh.
#pragma once
#include "common/basics.cuh"

namespace ptx {

inline float canonical_nan() { return __uint_as_float(0x7fffffff); }

inline float max_nan(float a, float b) { return a != a || b != b ? canonical_nan() : fmaxf(a, b); }
inline float min_nan(float a, float b) { return a != a || b != b ? canonical_nan() : fminf(a, b); }

inline float clamp_magnitude(float value, float limit) { return copysignf(fminf(fabsf(value), limit), value); }

}  // namespace ptx
