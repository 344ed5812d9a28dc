// The gradient of pooling with large or uneven windows that overlap little. A thread owns one unit of a row of cells,
// and gathers from the few windows that reach it, in row-major order.
#include "pool/indices.cuh"
#include "pool/units.cuh"

using Sum = VALUE;
using Gradient = PIXELS_OF(INPUT, WINDOWS);
using Argmax = PIXELS_OF(Index, ARGMAX);
using Result = PIXELS_OF(OUTPUT, CELLS);
using Unit = Several<Several<Sum, CHANNELS>, UNIT_PIXELS>;

struct UnitPlace {
  u32 n, plane, channel;
  Offset d, h, w;
};

// The channels of `at` in window (d, h, w).
template <class Row, class Value>
DEVICE auto read_window(const typename Row::Cell* array, const Steps& steps, UnitPlace at, Offset d, Offset h,
                        Offset w) {
  const auto* pixel = pixel_at(array, steps, at.n, at.plane, d, h, w) + at.channel * Row::STEP_OF_CHANNEL;
  return Row::template read<Value, 0, 1, false>(pixel, Bounds::everything(), true, {})[0];
}

DEVICE Unit gather(const INPUT* dy, const Index* indices, UnitPlace at, const Sizes& sizes) {
  const WindowAxes& axes = sizes.axes;
  const Offset first = axes.w.first_window(max(at.w, Offset(0)));
  const Offset last = axes.w.last_window(min(at.w + UNIT_PIXELS, axes.w.size()) - 1);
  Unit sums = {};
  each_window(axes.d, at.d, [&](Offset d, Run run_d, Offset rank_d) {
    each_window(axes.h, at.h, [&](Offset h, Run run_h, Offset rank_h) {
      ROLLED for (Offset w = first; w <= last; ++w) {
        const Window window = {run_d, run_h, axes.w.window(w)};
        auto gradient = read_window<Gradient, Sum>(dy, sizes.windows, at, d, h, w);
        Several<Offset, CHANNELS> winner = {};
        if constexpr (LOCATED) winner = read_window<Argmax, Offset>(indices, sizes.indices, at, d, h, w);
        if constexpr (KIND == Reduction::Avg) {
          UNROLLED_FOR(c, CHANNELS) gradient[c] = quotient<OUTPUT>(gradient[c], Sum(window.divisor(axes)));
        }
        UNROLLED_FOR(j, UNIT_PIXELS) {
          const Offset rank = axes.w.rank_in(window.w, at.w + j), index = window.index_of(axes, rank_d, rank_h, rank);
          const bool held = axes.w.SINGLE || is_below(rank, window.w.count);
          UNROLLED_FOR(c, CHANNELS) {
            if (held && (!LOCATED || winner[c] == index)) sums[j][c] += gradient[c];
          }
        }
      }
    });
  });
  return sums;
}

extern "C" __global__ void __launch_bounds__(THREADS)
    pool_bins_backward(OUTPUT* __restrict__ dx, const INPUT* __restrict__ dy, const Index* __restrict__ indices,
                       const Sizes sizes) {
  u32 number = blockIdx.x * THREADS + threadIdx.x;
  UnitPlace at;
  at.channel = sizes.groups.take<GROUPS>(number) * CHANNELS;
  const u32 unit = sizes.units.take(number);
  at.h = PATTERN_H == Pattern::Unit ? 0 : sizes.rows.take(number);
  at.d = PATTERN_D == Pattern::Unit ? 0 : sizes.slices.take(number);
  at.plane = sizes.planes.take<PLANES>(number);
  at.n = number;
  OUTPUT* row = pixel_at(dx, sizes.cells, at.n, at.plane, at.d, at.h, 0) + at.channel * Result::STEP_OF_CHANNEL;
  at.w = Offset(unit) * UNIT_PIXELS - unit_shift(row);
  if (at.n >= u32(sizes.samples) || at.w >= sizes.axes.w.size()) return;

  const Unit sums = gather(dy, indices, at, sizes);
  const auto sum = [&](int j, int c) { return sums[j][c]; };
  const Bounds real = unit_bounds(at.w, sizes.axes.w.size());
  OUTPUT* first = row + at.w * Offset(Result::STEP);
  if (real.has(0) && real.has(UNIT_PIXELS - 1)) {
    Result::write<UNIT_PIXELS>(first, Bounds::everything(), true, sum);
  } else {
    Pixels<OUTPUT, Result::STEP, Result::STEP_OF_CHANNEL, 1, 0, false>::write<UNIT_PIXELS>(first, real, true, sum);
  }
}
