// How pool_bins.cu and pool_bins_backward.cu cut a row of cells: into units of UNIT_PIXELS pixels, which are a whole
// number of aligned chunks. Where rows or windows start anywhere, the units of each are SHIFTED back to a boundary.
#pragma once
#include "pool/pixels.cuh"
#include "pool/windows.cuh"

struct Sizes {
  WindowAxes axes;
  Divider units, groups, planes;  // of a row, of a pixel's channels, and of a sample
  Divider rows, slices;
  i64 samples, channels, items, parts;
  Steps cells, windows, indices;
};

// How many pixels `pixel` lies after the start of a unit.
template <class Element>
DEVICE int unit_shift(const Element* pixel) {
  if constexpr (SHIFTED) {
    constexpr int GRAIN = CELLS_CHUNK / UNIT_PIXELS;  // the common factor of a pixel and a chunk
    static_assert(!SHIFTED || CHANNELS / GRAIN * CHANNELS_INVERSE % UNIT_PIXELS == 1);
    return u32(u64(pixel)) / u32(GRAIN * sizeof(Element)) * CHANNELS_INVERSE % UNIT_PIXELS;
  } else {
    return 0;
  }
}

// The real pixels of a unit that starts `first` pixels into a run of `count`.
DEVICE Bounds unit_bounds(Offset first, Offset count) {
  if (!SHIFTED) return Bounds::everything();
  return {int(max(-first, Offset(0))), int(min(count - first, Offset(UNIT_PIXELS)))};
}
