// Elementwise work between arrays of any strides: a copy or conversion, an activation, or a gradient times its slope.
// A thread takes WIDTH adjacent cells of the last axis, in each of ROWS rows of the axis before it.
#include "common/activation.cuh"
#include "common/vector.cuh"

struct Sizes {
  i64 items, activation;
  i64 shape[RANK], target_steps[RANK], source_steps[RANK], gradient_steps[RANK];
};

using Cells = Vector<INPUT, WIDTH>;

DEVICE VALUE transformed(Activation activation, VALUE cell, VALUE gradient, bool slope) {
#if ACTIVATES
  return slope ? times_slope(activation, cell, gradient) : activate(activation, cell);
#else
  return cell;
#endif
}

// A null source stands for zeros.
extern "C" __global__ void __launch_bounds__(THREADS)
    transform(OUTPUT* __restrict__ target, const INPUT* __restrict__ source, const INPUT* __restrict__ gradient,
              const Sizes sizes) {
  constexpr int COLUMN = RANK - 1, ROW = RANK - 2;
  u64 item = u64(blockIdx.x) * THREADS + threadIdx.x;
  if (item >= sizes.items) return;

  i64 to = 0, from = 0, gradient_from = 0, rows_left = 0;
  UNROLLED for (int axis = COLUMN; axis >= 0; --axis) {
    const int share = axis == COLUMN ? WIDTH : axis == ROW ? ROWS : 1;
    const i64 index = item ? take_digit(item, ceil_div(sizes.shape[axis], share)) * share : 0;
    to += index * sizes.target_steps[axis];
    from += index * sizes.source_steps[axis];
    gradient_from += index * sizes.gradient_steps[axis];
    if (axis == ROW) rows_left = sizes.shape[ROW] - index;
  }

  Cells cells[ROWS] = {}, gradients[ROWS] = {};
  UNROLLED_FOR(row, ROWS) {
    if (row >= rows_left) continue;
    if (source) cells[row] = Cells::load(source + from + row * sizes.source_steps[ROW]);
    if (ACTIVATES && gradient) gradients[row] = Cells::load(gradient + gradient_from + row * sizes.gradient_steps[ROW]);
  }
  UNROLLED_FOR(row, ROWS) {
    if (row >= rows_left) continue;
    Vector<OUTPUT, WIDTH> results = {};
    if constexpr (is_same<INPUT, OUTPUT> && !ACTIVATES) {
      results = reinterpret_cast<const Vector<OUTPUT, WIDTH>&>(cells[row]);
    } else {
      results = Vector<OUTPUT, WIDTH>::of([&](int i) {
        return transformed(Activation(sizes.activation), cells[row].get<VALUE>(i), gradients[row].get<VALUE>(i),
                           gradient);
      });
    }
    results.store_global(target + to + row * sizes.target_steps[ROW]);
  }
}
