// CPU twin of kernels/ptx/wgmma_from_registers.cuh. The right operand is read as late as is legal.
#pragma once
#include "ptx/wgmma.cuh"

namespace ptx {

template <Operand TYPE, int SUMS>
void wgmma_from_registers(float (&d)[SUMS], uint4 a, u64 b_descriptor, bool accumulate) {
  Terms rows[2];
  emu::collective<emu::WARP>("wgmma", a, [&](auto of, u32 lane) {
    for (u32 word = 0; word < 4; ++word) {
      const uint4& theirs = of(lane / 4 * 4 + word);
      rows[0].low[word] = theirs.x;
      rows[1].low[word] = theirs.y;
      rows[0].high[word] = theirs.z;
      rows[1].high[word] = theirs.w;
    }
  });
  const Matrix b(b_descriptor, 2 * SUMS);
  emu::later(emu::PRODUCTS + emu::thread, [&d, rows, b, accumulate] { multiply_rows<TYPE>(d, rows, b, accumulate); });
}

inline void settle(uint4&) {}

}  // namespace ptx
