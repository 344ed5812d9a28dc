// A copy or conversion between arrays whose innermost axes differ, such as from channels-first to channels-last.
// A block takes a square through shared memory: it reads along the source's axis, and writes along the target's.
#include "common/numbers.cuh"

// The last axis is the target's innermost, and the one before it the source's.
struct Sizes {
  i64 shape[RANK], target_steps[RANK], source_steps[RANK];
};

constexpr int COLUMN = RANK - 1, ROW = RANK - 2, LINES_AT_ONCE = THREADS / SIDE;
constexpr int PITCH = SIDE + ceil_div(4, sizeof(OUTPUT));  // a column's cells lie in different banks

extern "C" __global__ void __launch_bounds__(THREADS)
    transpose(OUTPUT* __restrict__ target, const INPUT* __restrict__ source, const Sizes sizes) {
  __shared__ OUTPUT square[SIDE][PITCH];
  u32 block = blockIdx.x;
  int sides[RANK];
  UNROLLED for (int axis = COLUMN; axis >= 0; --axis) {
    const int share = axis >= ROW ? SIDE : 1;
    const i64 first = i64(take_digit(block, ceil_div(sizes.shape[axis], share))) * share;
    target += first * sizes.target_steps[axis];
    source += first * sizes.source_steps[axis];
    sides[axis] = min(sizes.shape[axis] - first, i64(share));
  }

  const int along = threadIdx.x % SIDE, first_line = threadIdx.x / SIDE;
  source += along * sizes.source_steps[ROW] + first_line * sizes.source_steps[COLUMN];
  target += along * sizes.target_steps[COLUMN] + first_line * sizes.target_steps[ROW];

  // Every load is under way before the first is needed.
  INPUT cells[SIDE / LINES_AT_ONCE] = {};
  UNROLLED_FOR(i, SIDE / LINES_AT_ONCE) {
    if (along < sides[ROW] && first_line + i * LINES_AT_ONCE < sides[COLUMN]) cells[i] = *source;
    source += LINES_AT_ONCE * sizes.source_steps[COLUMN];
  }
  UNROLLED_FOR(i, SIDE / LINES_AT_ONCE) square[along][first_line + i * LINES_AT_ONCE] = convert<OUTPUT>(cells[i]);
  __syncthreads();
  UNROLLED_FOR(i, SIDE / LINES_AT_ONCE) {
    const int row = first_line + i * LINES_AT_ONCE;
    const OUTPUT cell = square[row][along];
    if (along < sides[COLUMN] && row < sides[ROW]) *target = cell;
    target += LINES_AT_ONCE * sizes.target_steps[ROW];
  }
}
