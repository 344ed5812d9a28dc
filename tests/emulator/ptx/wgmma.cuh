// CPU twin of kernels/ptx/wgmma.cuh. A product reads its operands as late as is legal, so an early refill shows.
#pragma once
#include "ptx/memory.cuh"

namespace ptx {

// The 128-byte swizzle: bits 7 to 9 of a shared address flip bits 4 to 6.
inline u32 swizzled(u32 address) { return address ^ (address >> 7 & 7) << 4; }

// The 32 bytes of a row that one instruction sums over.
struct Terms {
  u32 low[4], high[4];
};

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

  Terms terms(u32 row) const {
    Terms terms;
    memcpy(terms.low, unit(row, 0), 16);
    memcpy(terms.high, unit(row, 1), 16);
    return terms;
  }
};

// A 16-bit operand whose rows lie along M or N. With the 128-byte swizzle, the ISA's canonical layout of its cells is
// ((8, 8, m), (8, k)) : ((1, 8, leading), (64, stride)), where the first mode is M or N and the second K.
struct TransposedMatrix : Matrix {
  TransposedMatrix(u64 descriptor, u32 rows) : Matrix(descriptor, 8) {
    if (!is_swizzled || start % 1024 || leading % 1024 || rows % 64) emu::fail("a transposed operand is out of step");
    first = emu::shared_pointer(start, (rows / 64 - 1) * leading + stride + 1024);
  }

  Terms terms(u32 row) const {
    u16 cells[16];
    for (u32 k = 0; k < 16; ++k) {
      const u32 address = start + 2 * (row % 64 + k % 8 * 64) + row / 64 * leading + k / 8 * stride;
      memcpy(cells + k, first + (swizzled(address) - start), 2);
    }
    return __builtin_bit_cast(Terms, cells);
  }
};

// A thread's sums, from its two rows of the left operand.
template <Operand TYPE, int SUMS, class Right>
void multiply_rows(float (&d)[SUMS], const Terms (&rows)[2], const Right& b, bool accumulate) {
  for (u32 i = 0; i < SUMS / 2; ++i) {
    const Terms column = b.terms(i / 2 * 8 + emu::thread % 4 * 2 + i % 2);
    for (u32 half = 0; half < 2; ++half) {
      float& sum = d[i / 2 * 4 + 2 * half + i % 2];
      sum = emu::multiply_add(emu::Format(TYPE), rows[half].low, rows[half].high, column.low, column.high,
                              accumulate ? sum : 0);
    }
  }
}

// The ISA joins only the lanes of each warp here, and joining all four warps would hide races between them.
template <Operand TYPE, bool A_TRANSPOSED = false, bool B_TRANSPOSED = A_TRANSPOSED, int SUMS>
void wgmma(float (&d)[SUMS], u64 a_descriptor, u64 b_descriptor, bool accumulate) {
  static_assert(SUMS % 8 == 0 && SUMS >= 16 && SUMS <= 128);
  const Either<A_TRANSPOSED, TransposedMatrix, Matrix> a(a_descriptor, 64);
  const Either<B_TRANSPOSED, TransposedMatrix, Matrix> b(b_descriptor, 2 * SUMS);
  emu::later(emu::PRODUCTS + emu::thread, [&d, accumulate, a, b] {
    const u32 lane = emu::thread % 32, row = emu::thread / 32 % 4 * 16 + lane / 4;
    multiply_rows<TYPE>(d, {a.terms(row), a.terms(row + 8)}, b, accumulate);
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
