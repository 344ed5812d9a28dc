// CPU twin of kernels/ptx/memory.cuh. A copy lands as late as is legal, and its destination is poison until then, so
// reading too early and refilling too early both show.
#pragma once
#include "common/basics.cuh"

namespace ptx {

inline u32 shared_address(const void* pointer) { return emu::shared_address(pointer); }

template <class Cell>
Cell* dynamic_shared() {
  return reinterpret_cast<Cell*>(emu::dynamic);
}

template <class Word>
void store_to_global(Word* to, Word bits) {
  emu::check_global(to, sizeof(Word), sizeof(Word), true);
  *to = bits;
}
inline void store_global(u8* to, u8 bits) { *to = bits; }
inline void store_global(u16* to, u16 bits) { store_to_global(to, bits); }
inline void store_global(u32* to, u32 bits) { store_to_global(to, bits); }
inline void store_global(uint2* to, uint2 bits) { store_to_global(to, bits); }
inline void store_global(uint4* to, uint4 bits) { store_to_global(to, bits); }

template <int BYTES>
u32 load_word_if(bool real, const void* from) {
  static_assert(BYTES == 1 || BYTES == 2 || BYTES == 4);
  if (!real) return 0;
  emu::check_global(from, BYTES, BYTES, false);
  return *static_cast<const Bits<BYTES>*>(from);
}

template <int BYTES, bool THROUGH_L1 = false>
void cp_async(void* to, const void* from, bool real = true) {
  static_assert(BYTES == 4 || BYTES == 8 || BYTES == 16);
  if (real && !from) emu::fail("cp.async from a null pointer");
  emu::copy_later(to, real ? from : nullptr, BYTES);
}

inline u32 load_widened_if(bool wanted, const u16* from) { return load_word_if<2>(wanted, from); }

template <int BYTES>
void cp_async_if(bool wanted, void* to, const void* from, bool real) {
  if (wanted) cp_async<BYTES>(to, from, real);
}

inline void cp_async_commit() { emu::commit(emu::COPIES + emu::thread); }

template <int PENDING>
void cp_async_wait() {
  emu::land(emu::COPIES + emu::thread, PENDING);
}

inline void cp_async_wait_all() {
  cp_async_commit();
  cp_async_wait<0>();
}

template <class Word>
void store_global_if(bool wanted, Word* to, Word bits) {
  if (wanted) store_global(to, bits);
}

}  // namespace ptx
