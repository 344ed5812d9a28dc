// A stage: the input cells of one job in shared memory. It keeps the input's own order, so nothing is transposed and a
// tap is an offset.
#pragma once
#include "conv_mma/tile.cuh"

enum class Staging {
  Planes,  // [channel][row][column]
  Rows,    // [row][column][channel], for a few channels
  Pixels,  // [row][column][channel] in whole 16-byte units, which are swizzled for ldmatrix
};
constexpr bool PLANES = STAGING == Staging::Planes, PIXELS = STAGING == Staging::Pixels;

// A stage keeps every ROW_GAP-th row and COLUMN_GAP-th column, where the taps skip the others.
constexpr int ROW_STRIDE = STRIDE_H / ROW_GAP, ROW_DILATION = TAPS_H == 1 ? 1 : DILATION_H / ROW_GAP;
constexpr int COLUMN_STRIDE = STRIDE_W / COLUMN_GAP, COLUMN_DILATION = TAPS_W == 1 ? 1 : DILATION_W / COLUMN_GAP;
constexpr int SUM_ROWS = WRAPPED ? 1 : WARPS_Y * LANE_ROWS;
constexpr int SUM_COLUMNS = (TILE_W - ROW_RESULTS) * POOL_STRIDE_W + 8 * LANE_COLUMNS;
static_assert(STAGE_ROWS == cells_under(SUM_ROWS, ROW_STRIDE, TAPS_H, ROW_DILATION));
static_assert(STAGE_COLUMNS == cells_under(SUM_COLUMNS, COLUMN_STRIDE, TAPS_W, COLUMN_DILATION));

// In cells. A row starts SKEW cells early, so that its copies are aligned.
constexpr int COLUMN_PITCH = PLANES ? 1 : CHUNK, CHANNEL_PITCH = PLANES ? PLANE_PITCH : 1;
constexpr int IMAGE_PITCH = (PLANES ? CHUNK : 1) * PLANE_PITCH, STAGE_CELLS = IMAGES * IMAGE_PITCH;
static_assert(ROW_PITCH % (PIXELS ? 8 * UNIT : UNIT) == 0 && ROW_PITCH >= SKEW + STAGE_COLUMNS * COLUMN_PITCH);
static_assert(PLANE_PITCH % UNIT == 0 && PLANE_PITCH >= STAGE_ROWS * ROW_PITCH);

// Spreads the eight quads, which read units HOP apart, over all banks. It repeats every 8 HOP units.
DEVICE u32 swizzled(u32 unit) {
  constexpr u32 HOP = PIXELS ? lowest_bit(LANE_COLUMNS * COLUMN_STRIDE * CHUNK / UNIT) : 1;
  return unit ^ (HOP < 8 ? unit / 8 % HOP : unit / HOP % 8);
}

// Where a cell lies from the start of its row in the first plane.
DEVICE int row_offset(int column, int channel) {
  if (!PIXELS) return SKEW + column * COLUMN_PITCH + channel * CHANNEL_PITCH;
  return swizzled(column * (CHUNK / UNIT) + u32(channel) / UNIT) * UNIT + u32(channel) % UNIT;
}
