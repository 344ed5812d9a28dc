// CPU twin of kernels/ptx/overhang.cuh. The chunk must be aligned, and must start within an array.
#pragma once
#include "ptx/memory.cuh"

namespace ptx {

template <class Word>
[[gnu::no_sanitize_address]] Word load_overhanging(const Word* from) {
  emu::check_global(from, 1, sizeof(Word));
  return *from;
}

inline void cp_async_overhanging(void* to, const void* from) {
  emu::start_copy(to, nullptr, 16, 16);
  emu::later(emu::COPIES + emu::thread,
             [=] { *static_cast<uint4*>(to) = load_overhanging(static_cast<const uint4*>(from)); });
}

}  // namespace ptx
