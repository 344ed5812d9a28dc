// Maximum and minimum that keep NaN, which fmaxf and fminf drop.
#pragma once
#include "common/basics.cuh"

namespace ptx {

DEVICE float max_nan(float a, float b) {
#if __CUDA_ARCH__ >= 800
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
#else
  return a > b || a != a ? a : b;
#endif
}

DEVICE float min_nan(float a, float b) {
#if __CUDA_ARCH__ >= 800
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
#else
  return a < b || a != a ? a : b;
#endif
}

// `value` brought within +-limit. NaN gives one of the two ends.
DEVICE float clamp_magnitude(float value, float limit) {
#if __CUDA_ARCH__ >= 860
  asm("min.xorsign.abs.f32 %0, %0, %1;" : "+f"(value) : "f"(limit));
  return value;
#else
  return fminf(fmaxf(value, -limit), limit);
#endif
}

}  // namespace ptx
