// Which results a thread computes, and how the terms of their sums are divided.
//
// A thread has TILE_H x TILE_W results of TILE_FILTERS filters in each of TILE_GROUPS groups. LANES neighbouring
// threads take different filters of the same pixels. The terms come in passes, whose weights (and halo) fit shared
// memory, and a pass comes in steps, each of which is unrolled.
#pragma once
#include "common/divider.cuh"
#include "common/vector.cuh"
#include "conv_direct/deal.cuh"

// Positions, and offsets within a sample. The planner makes them 64 bits wide only where it must.
using Index = INDEX;
using Value = VALUE;

// One spatial axis. `before` is the padding of the first result, including what a pool's padding adds.
// The steps of x and y are in bytes, which saves a shift for each address.
template <class Size>
struct Extent {
  Size cells, sums, results, before, x_step, y_step;
};

struct Sizes {
  i64 batch, x_sample, y_sample, x_channel, y_channel, bias_step;
  Extent<i64> axes[3];
  Divider planes, down, across;  // how many blocks there are along each axis, or tiles unless STAGED
};

// The same struct as the kernel's argument, with RUN_TIME for what the planner left open.
constexpr Sizes FIXED = {KNOWN_SIZES};

template <int AXIS>
DEVICE Extent<Index> extent(const Sizes& sizes) {
  const Extent<i64>& given = sizes.axes[AXIS];
  return {known<FIXED.axes[AXIS].cells, Index>(given.cells),     known<FIXED.axes[AXIS].sums, Index>(given.sums),
          known<FIXED.axes[AXIS].results, Index>(given.results), known<FIXED.axes[AXIS].before, Index>(given.before),
          known<FIXED.axes[AXIS].x_step, Index>(given.x_step),   known<FIXED.axes[AXIS].y_step, Index>(given.y_step)};
}

struct Geometry {
  Extent<Index> d, h, w;
  Index x_channel, y_channel;

  DEVICE explicit Geometry(const Sizes& sizes)
      : d(extent<0>(sizes)),
        h(extent<1>(sizes)),
        w(extent<2>(sizes)),
        x_channel(known<FIXED.x_channel, Index>(sizes.x_channel)),
        y_channel(known<FIXED.y_channel, Index>(sizes.y_channel)) {}
};

constexpr int TILE_OUTPUTS = TILE_GROUPS * TILE_FILTERS;
constexpr int LANES = GROUP_LANES * FILTER_LANES;
constexpr int BLOCK_GROUPS = GROUP_LANES * TILE_GROUPS, BLOCK_FILTERS = FILTER_LANES * TILE_FILTERS;
static_assert(GROUPS % TILE_GROUPS == 0 && GROUP_CHANNELS % STEP_CHANNELS == 0);
static_assert(TILE_GROUPS == 1 || (BLOCK_FILTERS == GROUP_FILTERS && FILTER_LANES == 1));
static_assert(TILE_GROUPS == 1 || STEP_CHANNELS == GROUP_CHANNELS);

DEVICE int lane_group(u32 lane) { return GROUP_LANES == 1 ? 0 : lane / FILTER_LANES * TILE_GROUPS; }
DEVICE int lane_filter(u32 lane) { return (GROUP_LANES == 1 ? lane : lane % FILTER_LANES) * TILE_FILTERS; }

// False in a last block that has lanes to spare.
DEVICE bool filter_exists(int group, int filter) {
  return (GROUPS % BLOCK_GROUPS == 0 || group < GROUPS) &&
         (GROUP_FILTERS % BLOCK_FILTERS == 0 || filter < GROUP_FILTERS);
}

// The cells that windows read along an axis. In a transposed convolution the cells lie SPREAD apart, most taps fall
// between them, and the first window starts LAG before a cell. Tiles and steps are then whole multiples of SPREAD.
template <int STRIDE, int DILATION, int POOL_STRIDE, int SPREAD, int LAG>
struct Reach {
  DEVICE static constexpr int position(int sum, int tap) { return sum * STRIDE + tap * DILATION - LAG; }
  DEVICE static constexpr int cell(int sum, int tap) { return position(sum, tap) / SPREAD; }
  DEVICE static constexpr int cells(int sums, int taps) { return cell(sums - 1, taps - 1) + 1; }

  // The first sum in which a tap meets a cell. So it does in every SPREAD-th from there.
  DEVICE static constexpr int first_sum(int tap) { return floor_mod(-position(0, tap), SPREAD); }

  // The cells from one tile to another that is so many results on, and from one step to another.
  template <class Count>
  DEVICE static constexpr Count over_results(Count results) {
    return results * (POOL_STRIDE * STRIDE) / SPREAD;
  }
  DEVICE static constexpr Index over_taps(Index taps) { return taps * DILATION / SPREAD; }
};
using Down = Reach<STRIDE_H, DILATION_H, POOL_STRIDE_H, SPREAD_H, LAG_H>;
using Across = Reach<STRIDE_W, DILATION_W, POOL_STRIDE_W, SPREAD_W, LAG_W>;
static_assert(TILE_H % SPREAD_H == 0 && (STEP_H == KERNEL_H || STEP_H * DILATION_H % SPREAD_H == 0));
static_assert(TILE_W % SPREAD_W == 0 && (STEP_W == KERNEL_W || STEP_W * DILATION_W % SPREAD_W == 0));

// The sums under a thread's results.
constexpr int SUMS_H = (TILE_H - 1) * POOL_STRIDE_H + POOL_H, SUMS_W = (TILE_W - 1) * POOL_STRIDE_W + POOL_W;

constexpr int CHANNEL_STEPS = PASS_CHANNELS / STEP_CHANNELS, ROW_STEPS = ceil_div(PASS_H, STEP_H);
constexpr int COLUMN_STEPS = ceil_div(PASS_W, STEP_W);
static_assert(PASS_CHANNELS % STEP_CHANNELS == 0);
static_assert((PASS_H == KERNEL_H || PASS_H % STEP_H == 0) && (PASS_W == KERNEL_W || PASS_W % STEP_W == 0));

// A row dilation becomes ROW_PHASES interleaved problems without one, so that a tile's rows still share their cells.
// Rows of tiles, of patches and of the halo then count within one phase.
static_assert(ROW_PHASES == 1 || (DILATION_H == 1 && STRIDE_H * POOL_STRIDE_H * POOL_H * SPREAD_H == 1 && !WHOLE_H));

// Where one tile spans a whole axis, it is known which of its cells are padding. They are never loaded or multiplied.
constexpr i64 TOP = FIXED.axes[1].before, HEIGHT = FIXED.axes[1].cells;
constexpr i64 LEFT = FIXED.axes[2].before, WIDTH = FIXED.axes[2].cells;
static_assert(LEFT != RUN_TIME);
static_assert(!WHOLE_H || (HEIGHT != RUN_TIME && FIXED.down.value == 1 && BLOCK_H == 1 && STEP_H == KERNEL_H));
static_assert(!WHOLE_W || (WIDTH != RUN_TIME && FIXED.across.value == 1 && BLOCK_W == 1 && STEP_W == KERNEL_W));
DEVICE constexpr bool is_padding_row(int row) { return WHOLE_H && (row < TOP || row >= TOP + HEIGHT); }
DEVICE constexpr bool is_padding_column(int column) { return WHOLE_W && (column < LEFT || column >= LEFT + WIDTH); }

// A channel of a group, and a tap of the window.
struct Term {
  int channel, d, h, w;

  DEVICE Term operator+(Term other) const { return {channel + other.channel, d + other.d, h + other.h, w + other.w}; }

  DEVICE Index weight_offset() const {
    return channel * Index(WEIGHT_STEP_CHANNEL) + d * Index(WEIGHT_STEP_D) + h * Index(WEIGHT_STEP_H) +
           w * Index(WEIGHT_STEP_W);
  }

  // False beyond the end of a last pass that is shorter than the others.
  DEVICE bool exists() const {
    return (GROUP_CHANNELS % PASS_CHANNELS == 0 || channel < GROUP_CHANNELS) &&
           (KERNEL_D % PASS_D == 0 || d < KERNEL_D) && (KERNEL_H % PASS_H == 0 || h < KERNEL_H) &&
           (KERNEL_W % PASS_W == 0 || w < KERNEL_W);
  }
};

constexpr int PASSES_D = ceil_div(KERNEL_D, PASS_D), PASSES_H = ceil_div(KERNEL_H, PASS_H);
constexpr int PASSES_W = ceil_div(KERNEL_W, PASS_W);
constexpr int PASSES = ceil_div(GROUP_CHANNELS, PASS_CHANNELS) * PASSES_D * PASSES_H * PASSES_W;

DEVICE Term first_term_of_pass(u32 pass) {
  Term first;
  first.w = take_digit(pass, PASSES_W) * PASS_W;
  first.h = take_digit(pass, PASSES_H) * PASS_H;
  first.d = take_digit(pass, PASSES_D) * PASS_D;
  first.channel = pass * PASS_CHANNELS;
  return first;
}

// The first result of a block or of a thread, or the distance between the two.
struct Corner {
  u32 sample;
  Index d, h, w;
  int phase, group, filter;

  DEVICE Index row(int below = 0) const { return phase + (h + below) * ROW_PHASES; }
  DEVICE int channel() const { return group * GROUP_FILTERS + filter; }

  // Within its sample, in bytes.
  DEVICE Index result_offset(const Geometry& geometry) const {
    return channel() * geometry.y_channel + d * geometry.d.y_step + row() * geometry.h.y_step + w * geometry.w.y_step;
  }

  DEVICE Corner operator+(Corner other) const {
    return {sample + other.sample, d + other.d,         h + other.h,          w + other.w,
            phase + other.phase,   group + other.group, filter + other.filter};
  }
};

// With STAGED, a block is BLOCK_SAMPLES x BLOCK_H x BLOCK_W tiles. Without, it is any run of tiles, counted so that
// BLOCK_SAMPLES samples alternate row by row.
struct Work {
  Corner block, within;
  int lane;

  DEVICE Work(const Sizes& sizes, u32 thread) : block(), within() {
    u32 block_index = blockIdx.x;
    block.filter = take_digit(block_index, ceil_div(GROUP_FILTERS, BLOCK_FILTERS)) * BLOCK_FILTERS;
    block.group = take_digit(block_index, ceil_div(GROUPS, BLOCK_GROUPS)) * BLOCK_GROUPS;
    const auto take_column = [&](u32& index) { return Index(sizes.across.take<FIXED.across.value>(index)); };
    const auto take_row = [&](u32& index) { return Index(sizes.down.take<FIXED.down.value>(index)); };

    u32 tile = STAGED ? thread : block_index * THREADS + thread;
    lane = take_digit(tile, LANES);
    within.filter = lane_filter(lane);
    within.group = lane_group(lane);
    if constexpr (STAGED) {
      within.w = take_digit(tile, BLOCK_W) * TILE_W;
      within.h = take_digit(tile, BLOCK_H) * TILE_H;
      within.sample = BLOCK_SAMPLES == 1 ? 0 : tile;
      block.w = take_column(block_index) * (BLOCK_W * TILE_W);
      block.h = take_row(block_index) * (BLOCK_H * TILE_H);
      block.phase = take_digit(block_index, ROW_PHASES);
      block.d = sizes.planes.take<FIXED.planes.value>(block_index);
      block.sample = block_index * BLOCK_SAMPLES;
    } else {
      within.w = take_column(tile) * TILE_W;
      within.sample = take_digit(tile, BLOCK_SAMPLES);
      within.h = take_row(tile) * TILE_H;
      within.phase = take_digit(tile, ROW_PHASES);
      within.d = sizes.planes.take<FIXED.planes.value>(tile);
      within.sample += tile * BLOCK_SAMPLES;
    }
  }

  DEVICE Corner thread() const { return block + within; }

  DEVICE bool has_results(const Geometry& geometry, u32 batch) const {
    const Corner at = thread();
    return ((STAGED && BLOCK_SAMPLES == 1) || at.sample < batch) && filter_exists(at.group, at.filter) &&
           ((!STAGED && ROW_PHASES == 1) || at.row() < geometry.h.results) && (!STAGED || at.w < geometry.w.results);
  }
};
static_assert(STAGED || BLOCK_W * BLOCK_H == 1);
