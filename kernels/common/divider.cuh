// Division by a run-time size in two instructions.
#pragma once
#include "common/geometry.cuh"

// As `divider` in launch.py. It is exact for numbers below 2^31. A CONSTANT that is known takes the value's place.
struct Divider {
  i64 value, multiplier, shift;

  template <i64 CONSTANT = RUN_TIME>
  DEVICE u32 quotient(u32 number) const {
    return CONSTANT == RUN_TIME ? u32(u64(number) * u32(multiplier) >> u32(shift)) : number / u32(CONSTANT);
  }

  // As `take_digit`.
  template <i64 CONSTANT = RUN_TIME>
  DEVICE u32 take(u32& number) const {
    const u32 rest = quotient<CONSTANT>(number), digit = number - rest * known<CONSTANT, u32>(value);
    number = rest;
    return digit;
  }
};
