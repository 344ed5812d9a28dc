// The input as a block or a thread sees it: lines of pixels, each with some channels interleaved, and their borders.
#pragma once
#include "conv_direct/tile.cuh"

// An element of a line. Its pixel is negative for the few elements that alignment adds in front.
struct LinePlace {
  int pixel, channel;
};

template <int CHANNELS, int SKIP>
DEVICE constexpr LinePlace line_place(u32 index) {
  constexpr int LEAD = ceil_div(SKIP, CHANNELS);
  const u32 shifted = index + (LEAD * CHANNELS - SKIP);
  return {int(shifted / CHANNELS) - LEAD, int(shifted % CHANNELS)};
}

// Where a cell lies in memory, unless it is a padding zero.
struct Spot {
  Index offset;
  bool real;
};

// The cell `distance` cells after `start`. Its offset counts from `start`, so that with zeros it is a constant.
DEVICE Spot locate(const Extent<Index>& axis, Index start, Index distance) {
  if constexpr (BORDER == Border::Zeros) {
    return {distance * axis.x_step, is_below(start + distance, axis.cells)};
  } else {
    return {(border_cell(BORDER, start + distance, axis.cells) - start) * axis.x_step, true};
  }
}

// The first cell of a corner's first window in a pass. It may lie in the padding.
struct Origin {
  Index d, h, w;
  const INPUT* address;

  DEVICE Origin(const INPUT* x, i64 sample_step, const Geometry& geometry, Corner at, int pool_tap, Term pass)
      : d((at.d * POOL_STRIDE_D + pool_tap) * STRIDE_D - geometry.d.before + Index(pass.d) * DILATION_D),
        h(at.row() * ADVANCE_H - geometry.h.before + Index(pass.h) * (DILATION_H * ROW_PHASES)),
        w(at.w * ADVANCE_W - geometry.w.before + Index(pass.w) * DILATION_W),
        address(advanced(advanced(x, at.sample * sample_step),
                         Index(at.group * GROUP_CHANNELS + pass.channel) * geometry.x_channel + d * geometry.d.x_step +
                             h * geometry.h.x_step + w * geometry.w.x_step)) {}

  DEVICE Spot row(const Geometry& geometry, Index index) const { return locate(geometry.h, h, index * ROW_PHASES); }
};

// The channels of a pixel that a thread reads in one step. LOAD of them, or of several pixels, come in one access.
constexpr int PATCH_CHANNELS = TILE_GROUPS * STEP_CHANNELS;
