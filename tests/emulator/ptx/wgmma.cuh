// CPU twin of kernels/ptx/wgmma.cuh. A product reads its operands as late as is legal, so an early refill shows.
#pragma once
#include "ptx/memory.cuh"

namespace ptx {

// The 128-byte swizzle: bits 7 to 9 of a shared address flip bits 4 to 6.
inline u32 swizzled(u32 address) { return address ^ (address >> 7 & 7) << 4; }

// An operand whose rows lie along K, as its descriptor has it.
struct Matrix {
  u32 start, leading, stride;
  bool is_swizzled;
  const char* first;

  Matrix(u64 descriptor, u32 rows)
      : start((descriptor & 0x3fff) * 16),
        leading((descriptor >> 16 & 0x3fff) * 16),
        stride((descriptor >> 32 & 0x3fff) * 16),
        is_swizzled(descriptor >> 62 == 1) {
    if (descriptor & ~0x40003fff3fff3fffull) emu::fail("descriptor %llx has overflowed a field", descriptor);
    if (is_swizzled && (start % 1024 > 96 || stride % 1024)) emu::fail("a swizzled operand is out of step");
    first = emu::shared_pointer(start, (rows / 8 - 1) * stride + (is_swizzled ? 1024 - start % 128 : leading + 128));
  }

  const u32* unit(u32 row, u32 half) const {
    const u32 group = start + row / 8 * stride;
    const u32 address =
        is_swizzled ? swizzled(group + row % 8 * 128 + half * 16) : group + row % 8 * 16 + half * leading;
    return reinterpret_cast<const u32*>(first + int(address - start));
  }
};

// The ISA joins only the lanes of each warp here, and joining all four warps would hide races between them.
template <Operand TYPE, int SUMS>
void wgmma(float (&d)[SUMS], u64 a_descriptor, u64 b_descriptor, bool accumulate) {
  static_assert(SUMS % 8 == 0 && SUMS >= 16 && SUMS <= 128);
  const Matrix a(a_descriptor, 64), b(b_descriptor, 2 * SUMS);
  emu::later(emu::PRODUCTS + emu::thread, [&d, accumulate, a, b] {
    const u32 lane = emu::thread % 32, row = emu::thread / 32 % 4 * 16 + lane / 4;
    const u32* rows[2][2] = {{a.unit(row, 0), a.unit(row, 1)}, {a.unit(row + 8, 0), a.unit(row + 8, 1)}};
    for (u32 i = 0; i < SUMS / 2; ++i) {
      const u32 column = i / 2 * 8 + lane % 4 * 2 + i % 2, *low = b.unit(column, 0), *high = b.unit(column, 1);
      for (u32 half = 0; half < 2; ++half) {
        float& sum = d[i / 2 * 4 + 2 * half + i % 2];
        sum = emu::multiply_add(emu::Format(TYPE), rows[half][0], rows[half][1], low, high, accumulate ? sum : 0);
      }
    }
  });
}

inline void wgmma_fence() { emu::converge(emu::WARP, emu::ALL_LANES, "wgmma.fence"); }
inline void wgmma_commit() { emu::commit(emu::PRODUCTS + emu::thread); }

template <int PENDING>
void wgmma_wait() {
  emu::land(emu::PRODUCTS + emu::thread, PENDING);
  emu::converge(emu::WARP, emu::ALL_LANES, "wgmma.wait_group");
}

template <int SUMS>
void wgmma_finish(float (&)[SUMS]) {
  wgmma_wait<0>();
}

inline void stmatrix(void* row, uint4 m) { emu::store_matrices(row, &m.x, 4, false); }
inline void stmatrix_transposed(void* row, uint4 m) { emu::store_matrices(row, &m.x, 4, true); }

}  // namespace ptx
