// What the runtime offers to the CUDA built-ins and to the twins of the PTX wrappers.
// Like NVRTC this includes no library header, which keeps each specialisation quick to build.
#pragma once

using size_t = decltype(sizeof 0);

struct uint3 {
  unsigned x, y, z;
};
extern uint3 threadIdx, blockIdx, blockDim, gridDim;

namespace emu {

using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;

constexpr u32 WARP = 32, WARPGROUP = 128, ALL_LANES = ~0u, MAX_THREADS = 1024;

// Ends the launch with a KernelError that names the block, the thread and the source lines.
[[noreturn, gnu::format(printf, 1, 2)]] void fail(const char* format, ...);

// ---- Memory

extern char* dynamic;  // the launch's dynamic shared memory; both it and its shared address are 1,024-byte aligned

// Both check their bounds.
u32 shared_address(const void* pointer, u32 bytes = 0, u32 alignment = 1);
char* shared_pointer(u32 address, u32 bytes);

// Fails unless the bytes are aligned and lie within one allocation of the device.
void check_global(const void* pointer, size_t bytes, u32 alignment = 1, bool is_write = false);

// ---- Threads. They change places in these calls and nowhere else. `what` names the wait in a deadlock report.

extern u32 thread;  // flat, within the block

void sleep(u64 key, const char* what);
void wake(u64 key);
void meet(u32 barrier, u32 count, const char* what, bool wait = true);  // __syncthreads is barrier 0
u32 meet_and_count(bool vote);                                          // __syncthreads, counting the true votes
void converge(u32 width, u32 mask, const char* what);                   // a warp's lanes in `mask`, or a warpgroup

// The WIDTH threads of a warp or warpgroup each show `mine`, then each runs body(of, lane), where of(i) is what lane i
// showed.
void show(const void* mine);
const void* shown_by(u32 lane, u32 width, u32 mask, const char* what);
template <u32 WIDTH, class Shown, class Body>
void collective(const char* what, const Shown& mine, Body body, u32 mask = ALL_LANES) {
  show(&mine);
  converge(WIDTH, mask, what);
  body([&](u32 lane) -> const Shown& { return *(const Shown*)shown_by(lane, WIDTH, mask, what); }, thread % WIDTH);
  converge(WIDTH, mask, what);
  show(nullptr);
}

u64 shuffle(u32 mask, u64 bits, u32 source_lane);
u32 ballot(u32 mask, bool vote);

// ---- Asynchronous work lies in a queue until a wait forces it.

enum : u64 { COPIES = 0, PRODUCTS = MAX_THREADS };  // plus `thread`; any other number, such as an address, will do too
void enqueue(u64 queue, void (*run)(void*), const void* closure, size_t bytes);
void commit(u64 queue);
void land(u64 queue, u32 keep);  // runs all but the newest `keep` committed groups
template <class Work>
void later(u64 queue, Work work) {
  enqueue(queue, [](void* copy) { (*(Work*)copy)(); }, &work, sizeof work);
}

// Checks both ends of a copy from global to shared memory, and poisons the destination. A null source is not read.
void start_copy(void* to, const void* from, u32 bytes, u32 alignment);
// cp.async: start_copy, with the copy itself queued on this thread's COPIES. A null source gives zeros.
void copy_later(void* to, const void* from, u32 bytes);

// ---- Arithmetic and tensor cores

float half_to_float(u16 bits);
u16 float_to_half(float value);

enum Format { F16, BF16, TF32 };  // in the order of the kernels' Operand

// c plus the dot product of 32 bytes of a and of b, each given as two 16-byte halves.
float multiply_add(Format format, const u32* a0, const u32* a1, const u32* b0, const u32* b1, float c);
void warp_mma(Format format, float* d, const u32* a, u32 b0, u32 b1);
void warp_mma_f64(double* d, double a0, double a1, double b);

// ldmatrix and stmatrix on `count` 8x8 matrices, one a register.
void load_matrices(const void* row, u32* registers, u32 count, bool transposed);
void store_matrices(void* row, const u32* registers, u32 count, bool transposed);

// ---- Entry points

// Both fail unless the launch agrees.
void expect_arguments(u32 count);
const void* argument(u32 index, size_t bytes);

template <class... Parameters>
void call(void (*kernel)(Parameters...)) {
  struct InOrder {  // only braces evaluate from left to right
    InOrder(void (*kernel)(Parameters...), const Parameters&... values) { kernel(values...); }
  };
  expect_arguments(sizeof...(Parameters));
  [[maybe_unused]] u32 index = 0;
  InOrder{kernel, *(const Parameters*)argument(index++, sizeof(Parameters))...};
}

// A built module exports one of these for each kernel.
struct Entry {
  void (*run)();
  u32 max_threads;
};

constexpr u32 launch_bounds(u32 max_threads = MAX_THREADS, u32 = 0, u32 = 0) { return max_threads; }

}  // namespace emu
