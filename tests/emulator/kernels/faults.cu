// Small kernels that are right or wrong as their arguments say.
#include "ptx/memory.cuh"

constexpr int THREADS = 64;

extern "C" __global__ void __launch_bounds__(THREADS) reverse(const float* from, float* to, bool synchronise) {
  __shared__ float staged[THREADS];
  staged[threadIdx.x] = from[threadIdx.x];
  if (synchronise) __syncthreads();
  to[threadIdx.x] = staged[THREADS - 1 - threadIdx.x];
}

extern "C" __global__ void move_byte(const u8* from, i64 source, u8* to, i64 target) {
  const u8 byte = from[source];  // the read
  to[target] = byte;             // the write
}

extern "C" __global__ void move_vector(const uint4* from, uint4* to) { *to = *from; }

extern "C" __global__ void touch_shared(i64 static_index, i64 dynamic_index, u32* addresses) {
  __shared__ int fixed[4];
  fixed[static_index] = 1;
  ptx::dynamic_shared<int>()[dynamic_index] = 1;
  addresses[0] = ptx::shared_address(fixed);
  addresses[1] = ptx::shared_address(ptx::dynamic_shared<int>());
}

// Copies two cells in two groups, and reads both while `pending` groups may be under way.
extern "C" __global__ void copy_async(const float* from, float* to, i64 pending) {
  float* staged = ptx::dynamic_shared<float>();
  UNROLLED_FOR(i, 2) {
    staged[i] = 0;
    ptx::cp_async<4>(staged + i, from + i);
    ptx::cp_async_commit();
  }
  if (pending == 0) ptx::cp_async_wait<0>();
  if (pending == 1) ptx::cp_async_wait<1>();
  UNROLLED_FOR(i, 2) to[i] = staged[i];
}

extern "C" __global__ void split_barriers() {
  if (threadIdx.x == 0) __syncwarp();
  __syncthreads();
}

extern "C" __global__ void divide(i64 divisor, i64* to) { *to = *to / divisor; }

extern "C" __global__ void shift(i64 bits, u32* to) { *to >>= bits; }

extern "C" __global__ void spin(const volatile int* flag) {
  while (*flag == 0) {
  }
}

extern "C" __global__ void count_visits(u8* counts, i64 step) {
  ++counts[((i64(blockIdx.z) * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x) * step];
}

struct Scaling {
  const float* from;
  float* to;
  float factor;
};

extern "C" __global__ void scale(const __grid_constant__ Scaling scaling) {
  scaling.to[threadIdx.x] = scaling.from[threadIdx.x] * scaling.factor;
}
