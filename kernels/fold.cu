// The gradient of padding: each cell near an edge gathers, in a fixed order, every padded position that stands for it.
#include "common/geometry.cuh"
#include "common/numbers.cuh"

struct Sizes {
  i64 cells, channels, channels_last, border;
  i64 rim[3];  // how many cells of each axis this launch takes, half from each end
  Axis axes[3];
  Steps padded, dx;
};

// Calls visit(index in the padded axis) for the cell's own position, and for each in the padding that repeats it.
template <class Visit>
DEVICE void for_each_image(const Axis& axis, Border border, i64 cell, Visit visit) {
  const i64 reach = max(axis.before, axis.after);
  const bool near_edge = cell <= reach || cell >= axis.size - 1 - reach;
  for (i64 i = -1; i < (near_edge ? axis.before + axis.after : 0); ++i) {
    const i64 index = i < 0 ? axis.before + cell : i < axis.before ? i : i + axis.size;
    if (border_cell(border, index - axis.before, axis.size) == cell) visit(index);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS)
    fold(const ELEMENT* __restrict__ padded, ELEMENT* __restrict__ dx, const Sizes sizes) {
  const u64 index = u64(blockIdx.x) * THREADS + threadIdx.x;
  if (index >= sizes.cells) return;
  Place at = place_of(index, sizes.channels, sizes.rim[0], sizes.rim[1], sizes.rim[2], sizes.channels_last);
  const auto on_rim = [&](int axis, i64 i) {
    return i < sizes.rim[axis] / 2 ? i : i + sizes.axes[axis].size - sizes.rim[axis];
  };
  at.d = on_rim(0, at.d);
  at.h = on_rim(1, at.h);
  at.w = on_rim(2, at.w);

  const Border border = Border(sizes.border);
  VALUE sum = 0;
  for_each_image(sizes.axes[0], border, at.d, [&](i64 d) {
    for_each_image(sizes.axes[1], border, at.h, [&](i64 h) {
      for_each_image(sizes.axes[2], border, at.w,
                     [&](i64 w) { sum += convert<VALUE>(padded[sizes.padded.offset({at.n, at.c, d, h, w})]); });
    });
  });
  dx[sizes.dx.offset(at)] = convert<ELEMENT>(sum);
}
