// CPU twin of kernels/ptx/barrier.cuh. An mbarrier's copies land only when nothing else holds its phase back.
#pragma once
#include "ptx/memory.cuh"

namespace ptx {

struct Mbarrier {
  u64 expected : 20, pending : 20, parity : 1, is_poison : 1;
  i64 bytes : 22;
};

inline Mbarrier& mbarrier_at(u64* barrier) {
  emu::shared_address(barrier, 8, 8);
  Mbarrier& state = *reinterpret_cast<Mbarrier*>(barrier);
  if (state.is_poison) emu::fail("an mbarrier is used before mbarrier.init");
  return state;
}

inline void mbarrier_update(u64* barrier, u32 arrivals, int bytes) {
  Mbarrier& state = mbarrier_at(barrier);
  if (arrivals > state.pending) emu::fail("more arrivals than the mbarrier expects");
  if (abs(state.bytes + bytes) >= 1 << 20) emu::fail("more bytes than an mbarrier can count");
  state.pending -= arrivals;
  state.bytes += bytes;
  if (state.pending) return;
  if (!state.bytes) {
    state.pending = state.expected;
    state.parity ^= 1;
  }
  emu::wake(u64(barrier));
}

inline void mbarrier_init(u64* barrier, int arrivals) {
  emu::shared_address(barrier, 8, 8);
  *reinterpret_cast<Mbarrier*>(barrier) = {u64(arrivals), u64(arrivals)};
}

inline void mbarrier_arrive(u64* barrier) { mbarrier_update(barrier, 1, 0); }
inline void mbarrier_arrive_expecting(u64* barrier, u32 bytes) { mbarrier_update(barrier, 1, bytes); }

inline void mbarrier_wait(u64* barrier, u32 parity) {
  const Mbarrier& state = mbarrier_at(barrier);
  while (state.parity == parity) {
    if (!state.pending) emu::land(u64(barrier), 0);
    if (state.parity == parity) emu::sleep(u64(barrier), "mbarrier.try_wait");
  }
}

template <int COUNT>
void bar_sync(int barrier) {
  emu::meet(barrier, COUNT, "bar.sync");
}

template <int COUNT>
void bar_arrive(int barrier) {
  emu::meet(barrier, COUNT, "bar.sync", false);
}

inline void fence_proxy_async() {}

template <int COUNT>
void lower_registers() {
  static_assert(COUNT % 8 == 0 && COUNT >= 24 && COUNT <= 256);
}

template <int COUNT>
void raise_registers() {
  lower_registers<COUNT>();
}

}  // namespace ptx
