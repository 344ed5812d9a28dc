// Adds a weight gradient's partial sums in a fixed order, and writes it in its own type and steps.
//
// Constants: SUM, OUTPUT, THREADS. A block takes `lanes` weights, and each slice of its threads a share of the splits.
#include "weight_grad/partials.cuh"

constexpr int AXES = 6;
constexpr int IN_FLIGHT = 8;

struct WeightAxis {
  i64 extent, partial_step, dw_step;
};

struct Sizes {
  i64 weights, lanes, splits, split_step;
  WeightAxis axes[AXES];  // from the innermost out
};

template <class Index>
DEVICE void move_to_weight(Index index, const Sizes& sizes, const SUM*& partials, OUTPUT*& dw) {
  UNROLLED_FOR(axis, AXES) {
    if (sizes.axes[axis].extent == 1) continue;
    const i64 digit = take_digit(index, sizes.axes[axis].extent);
    partials += digit * sizes.axes[axis].partial_step;
    dw += digit * sizes.axes[axis].dw_step;
  }
}

extern "C" __global__ void __launch_bounds__(THREADS)
    weight_grad_finish(const SUM* __restrict__ all_partials, OUTPUT* __restrict__ all_dw, const Sizes sizes) {
  const u32 lanes = sizes.lanes, slice = threadIdx.x / lanes, slices = THREADS / lanes, splits = sizes.splits;
  const i64 weight = i64(blockIdx.x) * lanes + (threadIdx.x & (lanes - 1));
  const bool real = weight < sizes.weights;
  const SUM* partials = all_partials;
  OUTPUT* dw = all_dw;
  if (sizes.weights >> 31) {
    move_to_weight(u64(weight), sizes, partials, dw);
  } else {
    move_to_weight(u32(weight), sizes, partials, dw);
  }

  SUM total = 0;
  ROLLED for (u32 first = slice; real && first < splits; first += IN_FLIGHT * slices) {
    SUM sum = 0;
    UNROLLED_FOR(i, IN_FLIGHT) {
      const u32 split = first + i * slices;
      sum += split < splits ? partials[split * sizes.split_step] : SUM(0);
    }
    total += sum;
  }
  total = sum_over_slices<THREADS>(total, lanes);
  if (real && slice == 0) *dw = convert<OUTPUT>(total);
}
