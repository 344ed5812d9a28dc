// The gradient of extremes whose windows overlap much, at the cost of a window's sides and not of its area.
//
// Windows in one column hold the same columns of cells, so those of them whose extremes lie in one row agree on the
// cell. Their gradients are first summed for each row, and these sums are then added to their cells. Each sum belongs
// to one thread and grows in a fixed order.
#include "pool/indices.cuh"
#include "pool/strips.cuh"

using Sum = VALUE;
constexpr int TOGETHER = 8;  // windows whose loads are in flight

// What one column of windows gives to one row of the strip.
struct alignas(2 * sizeof(Sum)) Gift {
  Sum sum;
  int column;  // within the strip
};
static_assert(sizeof(Gift) == STATE_BYTES);

// The flat index of the cell that a window's saved index names.
DEVICE Offset cell_of(Offset index, const WindowAxes& axes, const Window& window) {
  if constexpr (INDICES == Indices::Flat) return index;
  u32 tap = index;
  const Offset w = axes.w.start(window.w) + axes.w.take_tap(tap) * axes.w.dilation();
  const Offset h = axes.h.start(window.h) + axes.h.take_tap(tap) * axes.h.dilation();
  return ((axes.d.start(window.d) + tap * axes.d.dilation()) * axes.h.size() + h) * axes.w.size() + w;
}

DEVICE void sum_column(Gift* gifts, const INPUT* dy, const Index* indices, Offset w, const Strip& strip,
                       const Sizes& sizes) {
  const WindowAxes& axes = sizes.axes;
  const Offset rows = min(Offset(sizes.rows), axes.h.size() - strip.h), last = axes.h.last_window(strip.h + rows - 1);
  const Offset first_cell = (strip.d * axes.h.size() + strip.h) * axes.w.size();
  each_window(axes.d, strip.d, [&](Offset d, Run run_d, Offset) {
    constexpr int BATCH = PATTERN_H == Pattern::Unit ? 1 : TOGETHER;
    ROLLED for (Offset first = axes.h.first_window(strip.h); first <= last; first += BATCH) {
      Offset winners[BATCH];
      INPUT gradients[BATCH];
      UNROLLED_FOR(i, BATCH) {
        const Offset h = min(first + i, last);
        winners[i] = Offset(indices[offset_of(sizes.indices, d, h, w)]);
        gradients[i] = dy[offset_of(sizes.windows, d, h, w)];
      }
      UNROLLED_FOR(i, BATCH) {
        const Offset cell = cell_of(winners[i], axes, {run_d, axes.h.window(first + i), axes.w.window(w)}) - first_cell;
        if (first + i > last || !is_below(cell, rows * axes.w.size())) continue;
        const Offset row = divide(cell, sizes.width);
        Gift& gift = gifts[int(row) * int(sizes.pitch) * LANES];
        gift = {gift.sum + convert<Sum>(gradients[i]), int(cell - row * axes.w.size() - strip.w)};
      }
    }
  });
}

// Adds up the gifts to SEGMENT cells from `column`. The gifts start at those of window `first_window`.
DEVICE void sum_segment(Sum* sums, const Gift* gifts, int column, Offset first_window, const Strip& strip,
                        const Sizes& sizes) {
  const auto& axis = sizes.axes.w;
  UNROLLED_FOR(i, SEGMENT) sums[i * LANES] = 0;
  if (strip.w + column >= axis.size()) return;
  const int last = axis.last_window(min(strip.w + column + SEGMENT, axis.size()) - 1) - first_window;
  _Pragma("unroll 4") for (int j = axis.first_window(strip.w + column) - first_window; j <= last; ++j) {
    const Gift gift = gifts[j * LANES];
    if (is_below(gift.column - column, SEGMENT)) sums[(gift.column - column) * LANES] += gift.sum;
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, LEAST_BLOCKS)
    pool_wide_argmax(const INPUT* __restrict__ dy, OUTPUT* __restrict__ dx, const Index* __restrict__ indices,
                     const Sizes sizes) {
  const Strip strip(sizes);
  const WindowAxes& axes = sizes.axes;
  dy = strip.plane_in(dy, sizes.windows, WINDOWS_STEP_C);
  dx = strip.plane_in(dx, sizes.cells, CELLS_STEP_C);
  indices = strip.plane_in(indices, sizes.indices, ARGMAX_STEP_C);
  Gift* gifts = strip.shared<Gift>(0);
  Sum* sums = strip.shared<Sum>(sizes.second_part);
  const int pitch = sizes.pitch, rows = min(Offset(sizes.rows), axes.h.size() - strip.h);

  const Offset first = axes.w.first_window(strip.w);
  const int windows = axes.w.last_window(min(strip.w + Offset(sizes.columns.value), axes.w.size()) - 1) - first + 1;
  for (int j = strip.worker; j < windows; j += WORKERS) {
    for (int row = 0; row < rows; ++row) gifts[(row * pitch + j) * LANES] = {0, -1};
    if (strip.real) sum_column(gifts + j * LANES, dy, indices, first + j, strip, sizes);
  }
  __syncthreads();
  for (u32 segment = strip.worker; segment < rows * u32(sizes.segments.value); segment += WORKERS) {
    u32 row = segment;
    const int column = sizes.segments.take(row) * SEGMENT;
    sum_segment(sums + segment * SEGMENT * LANES, gifts + row * pitch * LANES, column, first, strip, sizes);
  }
  __syncthreads();
  for (u32 i = strip.worker; i < rows * u32(sizes.columns.value); i += WORKERS) {
    u32 row = i;
    const Offset w = strip.w + sizes.columns.take(row);
    if (strip.real && w < axes.w.size())
      dx[offset_of(sizes.cells, strip.d, strip.h + row, w)] = convert<OUTPUT>(sums[i * LANES]);
  }
}
