// Adds a weight gradient's partial sums in a fixed order, and writes it in its own type and steps.
//
// Constants: SUM, OUTPUT, THREADS. A block takes `lanes` weights, and each slice of its threads a share of the splits.
#include "common/divider.cuh"
#include "weight_grad/partials.cuh"

constexpr int MOST_AXES = 7;
constexpr int IN_FLIGHT = 4;

struct WeightAxis {
  Divider extent;
  i64 partial_step, dw_step;
};

struct Sizes {
  i64 weights, splits, split_step, slices, axis_count;
  Divider lanes;
  WeightAxis axes[MOST_AXES];  // from the innermost out
};

extern "C" __global__ void __launch_bounds__(THREADS)
    weight_grad_finish(const SUM* __restrict__ partials, OUTPUT* __restrict__ dw, const Sizes sizes) {
  u32 slice = threadIdx.x;
  const u32 lanes = sizes.lanes.value, slices = sizes.slices, splits = sizes.splits;
  u32 weight = blockIdx.x * lanes + sizes.lanes.take(slice);
  const bool real = weight < u32(sizes.weights);
  UNROLLED_FOR(axis, MOST_AXES) {
    if (axis == int(sizes.axis_count)) break;
    const u32 digit = sizes.axes[axis].extent.take(weight);
    partials += digit * sizes.axes[axis].partial_step;
    dw += digit * sizes.axes[axis].dw_step;
  }

  SUM total = 0;
  const i64 step = slices * sizes.split_step;
  partials += slice * sizes.split_step;
  ROLLED for (u32 first = slice; real && first < splits; first += IN_FLIGHT * slices, partials += IN_FLIGHT * step) {
    SUM sum = 0;
    UNROLLED_FOR(i, IN_FLIGHT) sum += first + i * slices < splits ? partials[i * step] : SUM(0);
    total += sum;
  }
  total = sum_over_slices<THREADS>(total, lanes);
  if (real && slice == 0) *dw = convert<OUTPUT>(total);
}
