// One kernel for each group of emulated instructions.
#include "ptx/convert.cuh"
#include "ptx/extremes.cuh"
#include "ptx/mma.cuh"

// d (16x8) += a (16 rows of 32 bytes) times b (8 columns of 32 bytes), with both operands loaded by ldmatrix.
extern "C" __global__ void multiply(const uint4* a, const uint4* b, float* d, i64 format) {
  __shared__ uint4 rows[16][2], columns[8][2];
  const int lane = threadIdx.x;
  rows[lane / 2][lane % 2] = a[lane];
  if (lane < 16) columns[lane / 2][lane % 2] = b[lane];
  __syncwarp();

  uint4 left;
  u32 right[2];
  ptx::ldmatrix(&rows[lane % 16][lane / 16], left.x, left.y, left.z, left.w);
  ptx::ldmatrix(&columns[lane % 8][lane / 8 % 2], right[0], right[1]);
  const auto cell = [&](int i) -> float& { return d[(i / 2 * 8 + lane / 4) * 8 + lane % 4 * 2 + i % 2]; };
  float sums[4] = {cell(0), cell(1), cell(2), cell(3)};
  if (Operand(format) == Operand::F16) ptx::mma<Operand::F16>(sums, left, right[0], right[1]);
  if (Operand(format) == Operand::BF16) ptx::mma<Operand::BF16>(sums, left, right[0], right[1]);
  if (Operand(format) == Operand::TF32) ptx::mma<Operand::TF32>(sums, left, right[0], right[1]);
  UNROLLED_FOR(i, 4) cell(i) = sums[i];
}

// Gives each lane's registers after a load of four matrices whose rows start `skew` bytes late.
extern "C" __global__ void load_four(const uint4* rows, uint4* registers, bool transposed, i64 skew) {
  uint4* staged = ptx::dynamic_shared<uint4>();
  staged[threadIdx.x] = rows[threadIdx.x];
  __syncwarp();
  const char* row = reinterpret_cast<const char*>(staged + threadIdx.x) + skew;
  uint4& mine = registers[threadIdx.x];
  if (transposed) ptx::ldmatrix_transposed(row, mine.x, mine.y, mine.z, mine.w);
  if (!transposed) ptx::ldmatrix(row, mine.x, mine.y, mine.z, mine.w);
}

extern "C" __global__ void exchange(f64* results) {
  const f64 mine = threadIdx.x;
  auto put = [&, row = 0](f64 value) mutable { results[row++ * blockDim.x + threadIdx.x] = value; };
  put(__shfl_sync(~0u, mine, 3, 8));
  put(__shfl_up_sync(~0u, float(mine), 2, 16));
  put(__shfl_down_sync(~0u, int(mine), 5));
  put(__shfl_xor_sync(~0u, u8(mine), 9));
  put(threadIdx.x % 2 ? __shfl_xor_sync(0xaaaaaaaa, mine, 2) : __shfl_sync(0x55555555, mine, 0));
  put(__ballot_sync(~0u, threadIdx.x % 16 == 1));
  put(__any_sync(~0u, threadIdx.x == 40));
  put(__all_sync(~0u, threadIdx.x != 40));
  put(__syncthreads_or(threadIdx.x == 40));
  put(__syncthreads_count(threadIdx.x % 4 == 0));
}

extern "C" __global__ void shuffle_from_outside_the_mask() {
  if (threadIdx.x < 16) __shfl_sync(0xffff, 1, 20);
}

extern "C" __global__ void convert(const float* values, u16* halves, u16* brains, float* widened) {
  halves[blockIdx.x] = ptx::to_f16x2(0, values[blockIdx.x]) >> 16;
  brains[blockIdx.x] = ptx::to_bf16x2(values[blockIdx.x], 0);
  widened[blockIdx.x] = ptx::from_f16(halves[blockIdx.x]);
}

extern "C" __global__ void calculate(float a, float b, float* results) {
  const float all[] = {ptx::max_nan(a, b), ptx::min_nan(a, b), fmaxf(a, b), fminf(a, b), ptx::clamp_magnitude(a, 2)};
  memcpy(results, all, sizeof all);
}

extern "C" __global__ void shift_bits(u64* results) {
  const u32 low = 0x33221100, high = 0x77665544;
  const u64 all[] = {__byte_perm(low, high, 0x0527),
                     __funnelshift_l(low, high, 40),
                     __funnelshift_r(low, high, 8),
                     __funnelshift_rc(low, high, 40),
                     __umulhi(low, high),
                     __umul64hi(~0ull, 5)};
  memcpy(results, all, sizeof all);
}
