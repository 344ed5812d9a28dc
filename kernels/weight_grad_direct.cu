// The weight gradient on the CUDA cores: depthwise, small groups, few channels, float64, and GPUs before sm_80.
//
// A thread keeps the sums of OWN_FILTERS x OWN_CHANNELS x TAPS_H x TAPS_W weights. In each of PASSES across a tile it
// multiplies a patch of PATCH_ROWS x PATCH_COLUMNS positions. A block's threads are the owners of different weights
// times the spots of different patches, and at the end it adds up the spots.
#include "weight_grad/stream.cuh"

constexpr int FILTER_LANES = DyBox::CHANNELS / BUNDLE / OWN_FILTERS;
constexpr int CHANNEL_LANES = XBox::CHANNELS / BUNDLE / OWN_CHANNELS;
constexpr int ROW_LANES = DyBox::ROWS / PATCH_ROWS, COLUMN_LANES = DyBox::COLUMNS / PASSES / PATCH_COLUMNS;
constexpr int OWNERS = BUNDLE * FILTER_LANES * CHANNEL_LANES, SPOTS = DyBox::IMAGES * ROW_LANES * COLUMN_LANES;
constexpr int SUMS = OWN_FILTERS * OWN_CHANNELS * TAPS_H * TAPS_W;
constexpr int HALO_ROWS = cells_under(PATCH_ROWS, ROW_STRIDE, TAPS_H, ROW_DILATION);
constexpr int HALO_COLUMNS = XBox::SKIP + cells_under(PATCH_COLUMNS, COLUMN_STRIDE, TAPS_W, COLUMN_DILATION);
constexpr int TABLE_PITCH = THREADS | 1;
static_assert(THREADS == OWNERS * SPOTS && SUMS * TABLE_PITCH * sizeof(Sum) <= SHARED_BYTES);
static_assert(BUNDLE == 1 || (DyBox::CHANNELS == BUNDLE * GROUP_FILTERS && XBox::CHANNELS == BUNDLE * GROUP_CHANNELS));

using Sums = Sum[OWN_FILTERS][OWN_CHANNELS][TAPS_H][TAPS_W];

// An owner's first filter and channel in the boxes. Its others follow FILTER_LANES and CHANNEL_LANES apart.
struct Owner {
  int filter, channel;

  DEVICE explicit Owner(u32 index) {
    filter = take_digit(index, FILTER_LANES);
    channel = take_digit(index, CHANNEL_LANES);
    filter += BUNDLE > 1 ? index * GROUP_FILTERS : 0;
    channel += BUNDLE > 1 ? index * GROUP_CHANNELS : 0;
  }
};

// Neighbours in a row of one channel, in aligned vectors of WIDTH.
template <class Box, int WIDTH, int COUNT>
DEVICE void read_row(const INPUT* first, Sum (&cells)[COUNT]) {
  static_assert(WIDTH == 1 || (Box::LAYOUT == Layout::Planes && Box::ROW_PITCH % WIDTH == 0));
  UNROLLED_FOR(i, ceil_div(COUNT, WIDTH)) {
    const auto vector = Vector<INPUT, WIDTH>::load(first + column_offset<Box>(i * WIDTH));
    UNROLLED_FOR(j, WIDTH) {
      if (i * WIDTH + j < COUNT) cells[i * WIDTH + j] = vector.template get<Sum>(j);
    }
  }
}

// Goes by row of x, so that each is read once and only a window's height of dy is alive.
template <bool WHOLE>
DEVICE void multiply_patch(Sums& sums, Staged patch) {
  Sum gradients[PATCH_ROWS][OWN_FILTERS][PATCH_COLUMNS];
  unrolled<HALO_ROWS>([&](auto x_row) {
    if constexpr (x_row % ROW_STRIDE == 0 && x_row / ROW_STRIDE < PATCH_ROWS) {
      UNROLLED_FOR(f, OWN_FILTERS) {
        const int row = x_row / ROW_STRIDE;
        read_row<DyBox, DY_READ>(patch.dy + offset_in<DyBox>(0, f * FILTER_LANES, row, 0), gradients[row][f]);
      }
    }
    Sum cells[OWN_CHANNELS][HALO_COLUMNS];
    UNROLLED_FOR(c, OWN_CHANNELS) {
      read_row<XBox, X_READ>(patch.x + offset_in<XBox>(0, c * CHANNEL_LANES, x_row, 0), cells[c]);
    }
    unrolled<TAPS_H>([&](auto h) {
      constexpr int top = decltype(x_row)::value - h * ROW_DILATION, row = top / ROW_STRIDE;
      if constexpr (top >= 0 && top % ROW_STRIDE == 0 && row < PATCH_ROWS) {
        UNROLLED_FOR(column, PATCH_COLUMNS) {
          const bool real = (WHOLE || !RAGGED_ROWS || row == 0 || row < patch.rows) &
                            (WHOLE || !RAGGED_COLUMNS || column == 0 || column < patch.columns);
          UNROLLED_FOR(i, OWN_FILTERS * OWN_CHANNELS * TAPS_W) {
            const int w = i % TAPS_W, c = i / TAPS_W % OWN_CHANNELS, f = i / TAPS_W / OWN_CHANNELS;
            const Sum cell = cells[c][XBox::SKIP + column * COLUMN_STRIDE + w * COLUMN_DILATION];
            if (real) sums[f][c][h][w] += gradients[row][f][column] * cell;
          }
        }
      }
    });
  });
}

DEVICE void multiply_passes(Sums& sums, Staged patch) {
  constexpr int WIDTH = COLUMN_LANES * PATCH_COLUMNS;
  // In a small plane most warps have a ragged patch, and would run both forms.
  constexpr bool FEW_RAGGED = (RAGGED_ROWS || RAGGED_COLUMNS) && DyBox::WIDTH == RUN_TIME;
  ROLLED for (int pass = 0; pass < PASSES && patch.rows > 0 && patch.columns > 0; ++pass) {
    if (FEW_RAGGED && patch.rows >= PATCH_ROWS && patch.columns >= PATCH_COLUMNS) {
      multiply_patch<true>(sums, patch);
    } else {
      multiply_patch<false>(sums, patch);
    }
    patch.x += column_offset<XBox>(WIDTH * COLUMN_STRIDE);
    patch.dy += column_offset<DyBox>(WIDTH);
    patch.columns -= WIDTH;
  }
}

// Adds up the spots, through the shared memory that the ring has left.
DEVICE void store_sums(const Sums& sums, const Part& part, Sum* partials, const Sizes& sizes) {
  Sum* const table = ptx::dynamic_shared<Sum>();
  __syncthreads();
  UNROLLED_FOR(i, SUMS) {
    int rest = i;
    const int w = take_digit(rest, TAPS_W), h = take_digit(rest, TAPS_H), c = take_digit(rest, OWN_CHANNELS);
    table[i * TABLE_PITCH + threadIdx.x] = sums[rest][c][h][w];
  }
  __syncthreads();
  ROLLED for (u32 i = threadIdx.x; i < OWNERS * SUMS; i += THREADS) {
    const Sum* column = table + i % SUMS * TABLE_PITCH + i / SUMS * (OWNERS_FIRST ? 1 : SPOTS);
    Sum total = 0;
    for (int spot = 0; spot < SPOTS; ++spot) total += column[spot * (OWNERS_FIRST ? OWNERS : 1)];
    u32 rest = i;
    const u32 w = take_digit(rest, TAPS_W), h = take_digit(rest, TAPS_H);
    const u32 c = take_digit(rest, OWN_CHANNELS), f = take_digit(rest, OWN_FILTERS);
    const Owner owner(rest);
    const u32 filter = owner.filter + f * FILTER_LANES, channel = owner.channel + c * CHANNEL_LANES;
    const auto cell = part.cell<1>(partials, sizes.partials, filter, channel, h, w);
    if (cell.real) *cell.sum = total;
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS)
    weight_grad_direct(const INPUT* __restrict__ x, const INPUT* __restrict__ dy, Sum* __restrict__ partials,
                       const Sizes sizes) {
  // Neighbouring threads read neighbouring cells: channels if those come last, and else columns.
  const Owner owner(OWNERS_FIRST ? threadIdx.x % OWNERS : threadIdx.x / SPOTS);
  u32 spot = OWNERS_FIRST ? threadIdx.x / OWNERS : threadIdx.x % SPOTS;
  const int left = take_digit(spot, COLUMN_LANES) * PATCH_COLUMNS, top = take_digit(spot, ROW_LANES) * PATCH_ROWS;
  const int x_offset = offset_in<XBox>(spot, owner.channel, top * ROW_STRIDE, left * COLUMN_STRIDE);
  const int dy_offset = offset_in<DyBox>(spot, owner.filter, top, left);

  const Part part;
  Sums sums = {};
  stream_tiles<1>(x, dy, sizes, part, [&](Staged tile, const Prefetch<1>& prefetch) {
    const Staged own = {tile.x + x_offset, tile.dy + dy_offset, tile.rows - top, tile.columns - left};
    prefetch.during(0, [&] { multiply_passes(sums, own); });
  });
  store_sums(sums, part, partials, sizes);
}
