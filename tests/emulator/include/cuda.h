// Enough of CUDA C++ for g++ to compile a kernel. __global__ and __launch_bounds__ are left to toolchain.py.
#pragma once
#include "include/emulator.h"
#include "include/arithmetic.h"

#define __device__
#define __host__
#define __constant__
#define __grid_constant__
#define __forceinline__ inline
#define __noinline__
#define __maxnreg__(count)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __shared__ thread_local  // gathers the static arrays in one segment, which can be poisoned and measured
#define __builtin_assume(fact) ((fact) ? void() : emu::fail("false assumption: %s", #fact))
#define assert(fact) ((fact) ? void() : emu::fail("failed assertion: %s", #fact))

#define EMU_VECTORS(name, Lane)                                                          \
  struct alignas(2 * sizeof(Lane)) name##2 { Lane x, y; };                               \
  struct alignas(sizeof(Lane) < 4 ? 4 * sizeof(Lane) : 16) name##4 { Lane x, y, z, w; }; \
  inline name##2 make_##name##2(Lane x, Lane y) { return {x, y}; }                       \
  inline name##4 make_##name##4(Lane x, Lane y, Lane z, Lane w) { return {x, y, z, w}; }
EMU_VECTORS(uchar, unsigned char)
EMU_VECTORS(ushort, unsigned short)
EMU_VECTORS(int, int)
EMU_VECTORS(uint, unsigned)
EMU_VECTORS(longlong, long long)
EMU_VECTORS(ulonglong, unsigned long long)
EMU_VECTORS(float, float)
EMU_VECTORS(double, double)
#undef EMU_VECTORS

constexpr int warpSize = emu::WARP;

extern "C" int printf(const char*, ...);
extern "C" void* memcpy(void*, const void*, size_t) noexcept;
extern "C" void* memset(void*, int, size_t) noexcept;
[[noreturn]] inline void __trap() { emu::fail("trap"); }

// ---- Memory

template <class Cell>
Cell __ldg(const Cell* pointer) {
  emu::check_global(pointer, sizeof(Cell), alignof(Cell));
  return *pointer;
}
#define __ldcs __ldg
#define __ldcg __ldg

inline size_t __cvta_generic_to_shared(const void* pointer) { return emu::shared_address(pointer); }
inline void __threadfence() {}
inline void __threadfence_block() {}

template <class Cell, class Step>
Cell atomicAdd(Cell* cell, Step step) {
  const Cell before = *cell;
  *cell = before + step;
  return before;
}

// ---- Barriers and votes

inline void __syncthreads() { emu::meet(0, blockDim.x * blockDim.y * blockDim.z, "__syncthreads"); }
inline int __syncthreads_count(int vote) { return emu::meet_and_count(vote); }
inline int __syncthreads_or(int vote) { return emu::meet_and_count(vote) != 0; }
inline int __syncthreads_and(int vote) { return emu::meet_and_count(!vote) == 0; }
inline void __syncwarp(unsigned mask = emu::ALL_LANES) { emu::converge(emu::WARP, mask, "__syncwarp"); }

inline unsigned __ballot_sync(unsigned mask, int vote) { return emu::ballot(mask, vote); }
inline int __any_sync(unsigned mask, int vote) { return emu::ballot(mask, vote) != 0; }
inline int __all_sync(unsigned mask, int vote) { return emu::ballot(mask, !vote) == 0; }

// ---- Shuffles. A lane whose source lies outside its segment of `width` lanes keeps its own value.

namespace emu {
template <class Value>
auto shuffle_from(u32 mask, Value value, bool in_segment, u32 source) {
  union {
    u64 bits;
    decltype(+value) promoted;  // CUDA has no overload for anything but numbers, or narrower than an int
  } word = {};
  word.promoted = value;
  word.bits = shuffle(mask, word.bits, (in_segment ? source : thread) % WARP);
  return word.promoted;
}
}  // namespace emu

template <class Value>
auto __shfl_sync(unsigned mask, Value value, int lane, int width = warpSize) {
  return emu::shuffle_from(mask, value, true, emu::thread / width * width + (lane & (width - 1)));
}
template <class Value>
auto __shfl_up_sync(unsigned mask, Value value, unsigned step, int width = warpSize) {
  return emu::shuffle_from(mask, value, emu::thread % width >= step % warpSize, emu::thread - step);
}
template <class Value>
auto __shfl_down_sync(unsigned mask, Value value, unsigned step, int width = warpSize) {
  return emu::shuffle_from(mask, value, emu::thread % width + step % warpSize < width, emu::thread + step);
}
template <class Value>
auto __shfl_xor_sync(unsigned mask, Value value, int flip, int width = warpSize) {
  const unsigned source = emu::thread ^ flip % warpSize;
  return emu::shuffle_from(mask, value, source / width <= emu::thread / width, source);
}
