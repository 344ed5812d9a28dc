// Reads of an aligned chunk that holds a real cell, but may overhang the array's last one. An aligned chunk never
// crosses a page, so the hardware allows it. These have names of their own so that the emulator allows it nowhere else.
#pragma once
#include "ptx/memory.cuh"

namespace ptx {

template <class Word>
DEVICE Word load_overhanging(const Word* from) {
  return *from;
}

DEVICE void cp_async_overhanging(void* to, const void* from) {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(to)), "l"(from) : "memory");
#else
  cp_async<16>(to, from);
#endif
}

}  // namespace ptx
