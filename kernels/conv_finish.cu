// Ends a convolution that was cut into slices of its channels to fill the GPU: adds their sums in a fixed order, then
// applies bias and activation.
#include "common/epilogue.cuh"
#include "common/geometry.cuh"

struct Sizes {
  Steps sums, y;  // the sums have `filters` channels for each slice
  i64 filters, depth, height, width;
  i64 channels_last, results, slices, bias_step;
};

extern "C" __global__ void conv_finish(const f32* __restrict__ sums, const OUTPUT* __restrict__ bias,
                                       OUTPUT* __restrict__ y, Sizes sizes) {
  const i64 index = i64(blockIdx.x) * blockDim.x + threadIdx.x;
  if (index >= sizes.results) return;
  const Place at = place_of(index, sizes.filters, sizes.depth, sizes.height, sizes.width, sizes.channels_last);
  const float own_bias = HAS_BIAS ? convert<f32>(bias[at.c * sizes.bias_step]) : 0;
  sums += sizes.sums.offset(at);
  float total = 0;
#pragma unroll 4
  for (int slice = 0; slice < int(sizes.slices); ++slice) total += sums[slice * sizes.filters * sizes.sums.c];
  using Finish = Epilogue<f32, OUTPUT, HAS_BIAS, ACTIVATION, POOL_KIND>;
  y[sizes.y.offset(at)] = convert<OUTPUT>(Finish::activated(total, own_bias));
}
