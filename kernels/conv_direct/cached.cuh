// The input straight from global memory. The L1 cache serves what neighbouring threads share.
#pragma once
#include "conv_direct/input.cuh"

// A vector that spans pixels is aligned with the row, so it lies wholly inside it or wholly in the padding.
static_assert(PATCH_CHANNELS % LOAD == 0 || BORDER == Border::Zeros);

// The cells of one step.
struct StepCells {
  static constexpr int SKIP = floor_mod(-LEFT * PATCH_CHANNELS, LOAD);

  const Geometry& geometry;
  const Origin& origin;
  Term step;
  Spot plane;

  DEVICE StepCells(const Geometry& geometry, const Origin& origin, Term step)
      : geometry(geometry), origin(origin), step(step), plane(origin.plane(geometry, step.d)) {}

  DEVICE Spot row(int index) const { return origin.row(geometry, Down::over_taps(step.h) + index); }

  DEVICE Spot column(LinePlace place) const {
    const Spot pixel = locate(geometry.w, origin.w, Across::over_taps(step.w) + place.pixel);
    return {pixel.offset + place.channel * geometry.x_channel, pixel.real};
  }

  DEVICE Vector<INPUT, LOAD> load(Spot row, Spot column) const {
    const INPUT* line = advanced(origin.address, step.channel * geometry.x_channel + plane.offset + row.offset);
    return Vector<INPUT, LOAD>::load_if(plane.real && row.real && column.real, advanced(line, column.offset));
  }
};

struct Input {
  const Geometry& geometry;

  DEVICE Input(const Geometry& geometry, const Work&, void*) : geometry(geometry) {}
  DEVICE void start_copy(const Origin&, Term, const Sizes&) const {}
  DEVICE void finish_copy() const {}
  DEVICE StepCells cells(const Origin& origin, Term step) const { return {geometry, origin, step}; }
};
