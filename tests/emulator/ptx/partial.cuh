// CPU twin of kernels/ptx/partial.cuh.
#pragma once
#include "ptx/memory.cuh"

namespace ptx {

inline void cp_async_part(void* to, const void* from, int bytes) {
  if (bytes < 0 || bytes >= 16) emu::fail("cp.async of %d bytes of a chunk", bytes);
  emu::check_global(from, bytes, 16);
  emu::start_copy(to, nullptr, 16, 16);
  char data[16] = {};
  memcpy(data, from, bytes);
  emu::later(emu::COPIES + emu::thread, [=] { memcpy(to, data, 16); });
}

}  // namespace ptx
