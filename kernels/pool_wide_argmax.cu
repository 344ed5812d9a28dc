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

struct Cell {
  Offset d, h, w;
};

// The cell that a window's saved index names, given the cell of its first tap.
DEVICE Cell winner_of(Offset index, Cell start, const Sizes& sizes) {
  const WindowAxes& axes = sizes.axes;
  if constexpr (INDICES == Indices::Flat) {
    const Offset row = axes.h.UNIT && axes.d.UNIT ? 0 : divide(index, sizes.width);
    const Offset d = axes.d.UNIT ? 0 : divide(row, sizes.height);
    return {d, row - d * axes.h.size(), index - row * axes.w.size()};
  } else {
    u32 tap = index;
    const Offset w = axes.w.take_tap(tap), h = axes.d.UNIT ? tap : axes.h.take_tap(tap), d = axes.d.UNIT ? 0 : tap;
    return {start.d + d * axes.d.dilation(), start.h + h * axes.h.dilation(), start.w + w * axes.w.dilation()};
  }
}

DEVICE void sum_column(Gift* gifts, const INPUT* dy, const Index* indices, Offset w, const Strip& strip,
                       const Sizes& sizes) {
  const WindowAxes& axes = sizes.axes;
  const Offset rows = min(Offset(sizes.rows), axes.h.size() - strip.h), last = axes.h.last_window(strip.h + rows - 1);
  each_window(axes.d, strip.d, [&](Offset d, Run, Offset) {
    constexpr int BATCH = PATTERN_H == Pattern::Unit ? 1 : TOGETHER;
    const Index* index_column = ptx::pinned(indices + offset_of(sizes.indices, d, 0, w));
    const INPUT* gradient_column = ptx::pinned(dy + offset_of(sizes.windows, d, 0, w));
    ROLLED for (Offset first = axes.h.first_window(strip.h); first <= last; first += BATCH) {
      Offset winners[BATCH];
      Sum gradients[BATCH];
      UNROLLED_FOR(i, BATCH) {
        const Offset h = min(first + i, last);
        winners[i] = Offset(index_column[h * Offset(sizes.indices.h)]);
        gradients[i] = convert<Sum>(gradient_column[h * Offset(sizes.windows.h)]);
      }
      UNROLLED_FOR(i, BATCH) {
        const Cell cell = winner_of(winners[i], {axes.d.start(d), axes.h.start(first + i), axes.w.start(w)}, sizes);
        const Offset row = cell.h - strip.h;
        if ((first + i <= last) & is_below(row, rows) & (axes.d.UNIT || cell.d == strip.d)) {
          Gift& gift = gifts[int(row) * int(sizes.pitch) * LANES];
          gift = {gift.sum + gradients[i], int(cell.w - strip.w)};
        }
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
