// The geometry of a tile, and of a stage in shared memory.
//
// Each plane of the result is cut into sheets STRIP columns wide, whose positions are numbered row by row, PITCH to a
// row, with room for the windows' reach. With JOINED, sheets of ROWS rows follow each other in one run, which tiles
// cut anywhere. Otherwise each sheet has its own tiles, called bands.
#pragma once
#include "common/divider.cuh"
#include "common/epilogue.cuh"
#include "common/hopper.cuh"
#include "common/operands.cuh"
#include "common/planes.cuh"
#include "common/vector.cuh"

using Encoding = Operands<MATH>;
using Element = Encoding::Element;

struct Sizes : Planes {
  i64 depth, front;  // of the input, and its padding
  Divider strips, bands, result_depth;
  i64 batch, tiles, bias_step;
};

// A unit is 16 bytes of channels. A stage holds a chunk of UNITS of them, for the taps of one pass. With FOLDED, the
// window's columns count as channels.
constexpr int UNIT = Encoding::UNIT_CELLS, UNITS = 2 * DEPTH, PLANES = Encoding::PARTS * UNITS;
constexpr int SLOTS = FOLDED ? CHANNELS * KERNEL_W : CHANNELS, CHUNKS = ceil_div(SLOTS, UNITS* UNIT);

// Pass p takes every ROW_PASSES-th row of the window from row p on, so the first LONG_PASSES take one more.
// Likewise every RUNS-th column reads the same run of input positions, and a stage holds all the runs.
constexpr int SHORT_ROWS = KERNEL_H / ROW_PASSES, LONG_PASSES = KERNEL_H % ROW_PASSES;
constexpr int MOST_ROWS = ceil_div(KERNEL_H, ROW_PASSES), TAP_COLUMNS = FOLDED ? 1 : KERNEL_W;
constexpr int ROW_HOP = ROW_PASSES * DILATION_H / STRIDE_H, COLUMN_HOP = RUNS * DILATION_W / STRIDE_W;

DEVICE constexpr int rows_of(int pass) { return SHORT_ROWS + (pass < LONG_PASSES); }
DEVICE constexpr int rows_before(int pass) { return pass * SHORT_ROWS + (pass < LONG_PASSES ? pass : LONG_PASSES); }
DEVICE constexpr int tap_offset(int row, int column) { return row * ROW_HOP * PITCH + column / RUNS * COLUMN_HOP; }

// A team multiplies 64 filters by POSITIONS positions, in groups of 8 that lie GROUP_STEP apart: along the run, or
// down a column. The second team takes the positions TEAM_STEP on, or with two FILTER_BLOCKS the next 64 filters.
DEVICE constexpr int position_of(int sum) { return sum / 8 * GROUP_STEP + sum % 8; }
constexpr int TILE_FILTERS = 64 * FILTER_BLOCKS, GROUP_TILES = ceil_div(FILTERS, TILE_FILTERS);
constexpr int FILTER_TILES = GROUPS * GROUP_TILES;
static_assert(USED == TEAM_STEP + position_of(POSITIONS - 1) + tap_offset(MOST_ROWS - 1, TAP_COLUMNS - 1) + 1);

// Weights lie as [filter tile][chunk][window plane][row, pass by pass][column][half][plane][64 filters], and a stage's
// inputs as [run][plane][SPAN positions]. Both are wgmma's unswizzled layout, in which a tap is only another start.
constexpr int TAP_UNITS = FILTER_BLOCKS * PLANES * 64, ROW_UNITS = TAP_COLUMNS * TAP_UNITS;
constexpr int WEIGHT_UNITS = CHUNKS * KERNEL_D * KERNEL_H * ROW_UNITS;
constexpr int STAGED_WEIGHTS = RESIDENT ? 0 : MOST_ROWS * ROW_UNITS;
constexpr int STAGE_UNITS = STAGED_WEIGHTS + RUNS * PLANES * SPAN;
constexpr int SCRATCH_UNITS = 640;  // of a multiplying team: 64 filters by 40 floats, as store.cuh lays them out

// A slab is one chunk of one plane of the window.
DEVICE int weight_offset(int slab, int pass) { return (slab * KERNEL_H + rows_before(pass)) * ROW_UNITS; }

struct Shared {
  uint4 scratch[2][SCRATCH_UNITS];
  uint4 cells[RESIDENT * WEIGHT_UNITS + STAGES * STAGE_UNITS];
  Ring<STAGES> ring;
  u64 weights_loaded;

  DEVICE uint4* resident_weights() { return cells; }
  DEVICE uint4* stage(u32 step) { return cells + RESIDENT * WEIGHT_UNITS + step % STAGES * STAGE_UNITS; }
};
static_assert(sizeof(Shared) == SHARED_BYTES && STAGES >= 2 && SPAN >= USED);

// Where a position lies: `column` within its sheet, and `x` within the plane. Both count from the pool's padding.
struct Position {
  int image, z, row, column, x;
  bool in_batch;
};

struct Tile {
  const Sizes& sizes;
  u32 filter_tile, first, sheet;

  // Blocks that run together take the same positions or their neighbours, which they then find in L2.
  DEVICE Tile(const Sizes& sizes, u32 number) : sizes(sizes) {
    filter_tile = take_digit(number, FILTER_TILES);
    if constexpr (JOINED) {
      first = number * TILE_STEP;
    } else {
      const u32 strip = sizes.strips.take<STRIPS>(number);
      first = sizes.bands.take(number) * TILE_STEP;
      sheet = number * known<STRIPS, u32>(sizes.strips.value) + strip;
    }
  }

  DEVICE int group() const { return filter_tile / GROUP_TILES; }
  DEVICE int first_filter() const { return filter_tile % GROUP_TILES * TILE_FILTERS; }

  DEVICE Position position(u32 index) const {
    u32 rest = first + index;
    const u32 column = take_digit(rest, PITCH), row = JOINED ? take_digit(rest, ROWS) : rest;
    if constexpr (!JOINED) rest = sheet;
    const u32 strip = sizes.strips.take<STRIPS>(rest), z = sizes.result_depth.take<RESULT_DEPTH>(rest);
    return {int(rest), int(z), int(row), int(column), int(strip * STRIP + column), !JOINED || rest < u32(sizes.batch)};
  }
};
