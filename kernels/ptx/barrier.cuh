// What lets Hopper's warps work in different roles: barriers among some of them, and the sharing out of registers.
#pragma once
#include "ptx/memory.cuh"

namespace ptx {

DEVICE void mbarrier_init(u64* barrier, int arrivals) {
  asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(barrier)), "r"(arrivals));
}

DEVICE void mbarrier_arrive(u64* barrier) {
  asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(shared_address(barrier)) : "memory");
}

// Arrives, and holds the phase back until copies have brought `bytes` more.
DEVICE void mbarrier_arrive_expecting(u64* barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared_address(barrier)), "r"(bytes)
               : "memory");
}

// Waits for the end of the phase of that parity. On a fresh barrier, parity 1 has already ended.
DEVICE void mbarrier_wait(u64* barrier, u32 parity) {
  asm volatile("{ .reg .pred p; spin: mbarrier.try_wait.parity.shared.b64 p, [%0], %1; @!p bra spin; }" ::"r"(
                   shared_address(barrier)),
               "r"(parity)
               : "memory");
}

// Barrier 0 is that of __syncthreads.
template <int COUNT>
DEVICE void bar_sync(int barrier) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "n"(COUNT) : "memory");
}

template <int COUNT>
DEVICE void bar_arrive(int barrier) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "n"(COUNT) : "memory");
}

// Shows this thread's stores to shared memory to the tensor cores and the copy engine.
DEVICE void fence_proxy_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

template <int COUNT>
DEVICE void lower_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}

// Waits until other warpgroups have given up enough.
template <int COUNT>
DEVICE void raise_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}

}  // namespace ptx
