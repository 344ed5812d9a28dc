// CPU twin of kernels/ptx/mma.cuh.
#pragma once
#include "ptx/memory.cuh"

namespace ptx {

template <Operand TYPE>
void mma(float (&d)[4], uint4 a, u32 b0, u32 b1) {
  emu::warp_mma(emu::Format(TYPE), d, &a.x, b0, b1);
}

template <Operand TYPE>
void mma_half(float (&d)[4], u32 a0, u32 a1, u32 b) {
  mma<TYPE>(d, {a0, a1, 0, 0}, b, 0);
}

inline void mma_f64(double (&d)[4], double a0, double a1, double b) { emu::warp_mma_f64(d, a0, a1, b); }

template <class... Register>
void load_matrices(const void* row, bool transposed, Register&... registers) {
  u32 loaded[sizeof...(registers)], *next = loaded;
  emu::load_matrices(row, loaded, sizeof...(registers), transposed);
  ((registers = *next++), ...);
}

inline void ldmatrix(const void* row, u32& m0, u32& m1) { load_matrices(row, false, m0, m1); }
inline void ldmatrix(const void* row, u32& m0, u32& m1, u32& m2, u32& m3) { load_matrices(row, false, m0, m1, m2, m3); }
inline void ldmatrix_transposed(const void* row, u32& m0, u32& m1, u32& m2, u32& m3) {
  load_matrices(row, true, m0, m1, m2, m3);
}

}  // namespace ptx
