// Convolution with run-time sizes, strides, border and activation: right for every problem.
// A team of threads shares each output's terms. With a pool, it takes the cells of a pooling window in turn.
#include "common/epilogue.cuh"
#include "common/geometry.cuh"
#include "common/team.cuh"

constexpr bool POOLS = POOL_KIND != Reduction::None;

struct Sizes {
  Team<THREADS> team;
  i64 outputs, filters, group_filters, group_channels, channels_last, border, activation;
  i64 workers[4];  // along a window's channels, depth, height and width
  Axis axes[3];
  Axis pool[3];  // windows of one cell if there is no pool
  i64 count_padding, divisor;
  Steps x;
  WeightSteps weight;
  i64 bias_step;
  Steps y;
};

// The two weights are dead code unless the problem interpolates.
struct Terms {
  struct State {
    VALUE sum, valid_weight, total_weight;
  };

  DEVICE static State of(VALUE weight, VALUE cell) {
    if (!INTERPOLATE) return {weight * cell, 0, 0};
    return cell == cell ? State{weight * cell, weight, weight} : State{0, 0, weight};
  }

  DEVICE static State merge(State a, State b) {
    if (!INTERPOLATE) return {a.sum + b.sum, 0, 0};
    return {a.sum + b.sum, a.valid_weight + b.valid_weight, a.total_weight + b.total_weight};
  }
};

DEVICE Terms::State sum_share(const INPUT* x, const OUTPUT* weight, const Sizes& sizes, Place at, u32 worker) {
  const auto cell = [&](int along, i64 window, i64 tap) {
    return cell_of_tap(sizes.axes[along], Border(sizes.border), window, tap);
  };
  const u32 first_k = take_digit(worker, sizes.workers[3]);
  const u32 first_j = take_digit(worker, sizes.workers[2]);
  const u32 first_i = take_digit(worker, sizes.workers[1]);
  const i64 group = at.c / sizes.group_filters;
  x += at.n * sizes.x.n + group * sizes.group_channels * sizes.x.c;
  weight += group * sizes.weight.group + (at.c - group * sizes.group_filters) * sizes.weight.filter;

  Terms::State state = {};
  for (i64 i = first_i; i < sizes.axes[0].kernel; i += sizes.workers[1]) {
    const i64 d = cell(0, at.d, i);
    for (i64 j = first_j; j < sizes.axes[1].kernel; j += sizes.workers[2]) {
      const i64 h = cell(1, at.h, j);
      for (i64 k = first_k; k < sizes.axes[2].kernel; k += sizes.workers[3]) {
        const i64 w = cell(2, at.w, k);
        const bool real = (d | h | w) >= 0;
        const i64 pixel = sizes.x.offset({0, 0, d, h, w});
        const OUTPUT* tap = weight + i * sizes.weight.d + j * sizes.weight.h + k * sizes.weight.w;
        for (i64 c = worker; c < sizes.group_channels; c += sizes.workers[0]) {
          const VALUE value = real ? convert<VALUE>(x[pixel + c * sizes.x.c]) : 0;
          state = Terms::merge(state, Terms::of(convert<VALUE>(tap[c * sizes.weight.channel]), value));
        }
      }
    }
  }
  return state;
}

extern "C" __global__ void __launch_bounds__(THREADS)
    convolve(const INPUT* __restrict__ x, const OUTPUT* __restrict__ weight, const OUTPUT* __restrict__ bias,
             OUTPUT* __restrict__ y, const Sizes sizes) {
  using Pool = Reducer<POOL_KIND, VALUE>;
  const u64 output = sizes.team.item();
  const Axis* pool = sizes.pool;
  const Place at = place_of(output, sizes.filters, pool[0].out, pool[1].out, pool[2].out, sizes.channels_last);
  const auto span = [&](int axis, i64 index) { return POOLS ? pool[axis].window(index) : Span{index, 0, 1, 1}; };
  const Span d = span(0, at.d), h = span(1, at.h), w = span(2, at.w);
  const bool leads = output < sizes.outputs && !sizes.team.lane();
  const VALUE offset = bias && leads ? convert<VALUE>(bias[at.c * sizes.bias_step]) : 0;

  VALUE pooled = Pool::identity();
  for (u32 tap = 0; tap < (POOLS ? pool[0].kernel * pool[1].kernel * pool[2].kernel : 1); ++tap) {
    u32 i = tap;
    const u32 k = take_digit(i, pool[2].kernel), j = take_digit(i, pool[1].kernel);
    const bool real = output < sizes.outputs && i < d.count && j < h.count && k < w.count;
    const Place cell = {at.n, at.c, d.cell + i * pool[0].dilation, h.cell + j * pool[1].dilation,
                        w.cell + k * pool[2].dilation};
    if (tap) __syncthreads();
    const auto terms =
        sizes.team.merge<Terms>(real ? sum_share(x, weight, sizes, cell, sizes.team.lane()) : Terms::State{});
    const VALUE sum = INTERPOLATE ? interpolated(terms.sum, terms.valid_weight, terms.total_weight) : terms.sum;
    if (real && leads) pooled = Pool::join(pooled, activate(Activation(sizes.activation), sum + offset));
  }
  const i64 divisor = divisor_of(d, h, w, sizes.count_padding, sizes.divisor);
  if (leads) y[sizes.y.offset(at)] = convert<OUTPUT>(pooled_value<POOL_KIND, false, OUTPUT, Pool>(pooled, divisor));
}
