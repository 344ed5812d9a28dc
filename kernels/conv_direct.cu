// Convolution on the CUDA cores: few channels, depthwise and grouped filters, and whatever the tensor cores leave.
//
// A thread keeps a tile of sums in registers, reads the cells under it as aligned vectors, and takes its weights from
// shared memory. With STAGED, the block first copies its halo to shared memory too.
#include "conv_direct/results.cuh"

// Each defines `Input`, whose cells(origin, step) are what a step multiplies.
#if STAGED
#include "conv_direct/halo.cuh"
#else
#include "conv_direct/cached.cuh"
#endif

constexpr int PASSES_D = ceil_div(KERNEL_D, PASS_D), PASSES_H = ceil_div(KERNEL_H, PASS_H);
constexpr int PASSES_W = ceil_div(KERNEL_W, PASS_W);
constexpr int PASSES = ceil_div(GROUP_CHANNELS, PASS_CHANNELS) * PASSES_D * PASSES_H * PASSES_W;

DEVICE Term first_term_of_pass(u32 pass) {
  Term first;
  first.w = take_digit(pass, PASSES_W) * PASS_W;
  first.h = take_digit(pass, PASSES_H) * PASS_H;
  first.d = take_digit(pass, PASSES_D) * PASS_D;
  first.channel = pass * PASS_CHANNELS;
  return first;
}

DEVICE void add_pass(Sums& sums, const Input& input, const Origin& origin, WeightVector* weights, int lane, Term pass) {
  constexpr int UNROLLED_STEPS = UNROLL, LAST_TAPS = KERNEL_W % STEP_W;
#pragma unroll UNROLLED_STEPS
  for (int line = 0; line < CHANNEL_STEPS * PASS_D * ROW_STEPS; ++line) {
    u32 rest = line;
    Term step = {};
    step.h = take_digit(rest, ROW_STEPS) * STEP_H;
    step.d = take_digit(rest, PASS_D);
    step.channel = rest * STEP_CHANNELS;
    if (!(pass + step).exists()) continue;
    if (SKIPS_ROWS && !locate(input.geometry.h, origin.h, Index(step.h) * DILATION_H).real) continue;

    const int taps = KERNEL_W % PASS_W ? least(PASS_W, KERNEL_W - pass.w) : PASS_W;
    int index = line * COLUMN_STEPS;
    constexpr int UNROLLED_COLUMNS = STEP_W == 1 && COLUMN_STEPS <= UNROLL ? COLUMN_STEPS : 1;
#pragma unroll UNROLLED_COLUMNS
    for (; step.w + STEP_W <= taps; step.w += STEP_W) {
      sums.add_step<STEP_W>(input.cells(origin, step), StepWeights(weights, index++, lane));
    }
    // A shorter step, since a zero weight would carry a NaN in from outside the window.
    if constexpr (LAST_TAPS > 0) {
      if (step.w < taps) sums.add_step<LAST_TAPS>(input.cells(origin, step), StepWeights(weights, index, lane));
    }
  }
}
static_assert(!SKIPS_ROWS || PATCH_ROWS == 1);

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
    convolve_directly(const INPUT* __restrict__ x, const OUTPUT* __restrict__ weight, const OUTPUT* __restrict__ bias,
                      OUTPUT* __restrict__ y, const Sizes sizes) {
  __builtin_assume(threadIdx.x < THREADS);
  WeightVector* weights = ptx::dynamic_shared<WeightVector>();
  const Geometry geometry(sizes);
  const Work work(geometry);
  const Input input(geometry, work, weights + WEIGHT_BYTES / sizeof(WeightVector));
  const bool active = work.has_results(geometry, sizes.batch);

  Results results(geometry, work.thread(), bias, known<FIXED.bias_step, i64>(sizes.bias_step));
  ROLLED for (int pool_tap = 0; pool_tap < POOL_D; ++pool_tap) {
    Sums sums = results.start();
    ROLLED for (int index = 0; index < PASSES; ++index) {
      const Term pass = first_term_of_pass(index);
      if (index > 0 || pool_tap > 0) __syncthreads();
      input.start_copy(Origin(x, sizes.x_sample, geometry, work.block, pool_tap, pass), pass, sizes);
      stage_weights(weights, weight, work.block, pass);
      input.finish_copy();
      __syncthreads();
      if (!active && PASSES * POOL_D == 1) return;
      if (!active) continue;

      const Origin origin(x, sizes.x_sample, geometry, work.thread(), pool_tap, pass);
      add_pass(sums, input, origin, weights, work.lane, pass);
    }
    results.add(sums, pool_tap);
  }
  if (active) results.store(advanced(y, work.thread().sample * sizes.y_sample));
}
