// CPU twin of kernels/ptx/bulk.cuh, for 16-bit tensors with the 128-byte swizzle and rows of 64 cells.
#pragma once
#include "ptx/barrier.cuh"
#include "ptx/wgmma.cuh"

namespace ptx {

// As driver.py packs it. `rows` are those of a box, which in im2col mode are windows.
struct TensorMap {
  char* address;
  i64 strides[5];
  u32 sizes[5];
  i32 rank, is_im2col, rows;
  i16 steps[3], lower[3], upper[3];
  char unused[30];

  // Null outside the tensor.
  u16* cell(const int (&at)[5], int further, bool is_write = false) const {
    char* pointer = address;
    for (int axis = 0; axis < rank; ++axis) {
      const i64 index = at[axis] + (axis ? 0 : further);
      if (index < 0 || index >= sizes[axis]) return nullptr;
      pointer += index * strides[axis];
    }
    emu::check_global(pointer, 2, 2, is_write);
    return reinterpret_cast<u16*>(pointer);
  }

  void expect(int wanted_rank, bool wants_im2col, int inner) const {
    if (rank != wanted_rank || is_im2col != wants_im2col) emu::fail("the tensor map is of another kind");
    if (inner % 8) emu::fail("a box starts at a misaligned cell");
  }
};
static_assert(sizeof(TensorMap) == 128);

inline u16& box_cell(u32 box, int row, int column) {
  return *reinterpret_cast<u16*>(emu::shared_pointer(swizzled(box + row * 128 + column * 2), 2));
}

template <class Copy>
void load_later(void* to, u32 bytes, u32 alignment, u64* barrier, Copy copy) {
  emu::shared_address(to, bytes, alignment);
  emu::start_copy(to, nullptr, bytes, 16);
  emu::later(u64(barrier), [=] {
    copy();
    mbarrier_update(barrier, 0, -int(bytes));
  });
  emu::commit(u64(barrier));
  emu::wake(u64(barrier));
}

inline void bulk_load(void* to, const void* from, u32 bytes, u64* barrier) {
  emu::check_global(from, bytes, 16);
  load_later(to, bytes, 16, barrier, [=] { memcpy(to, from, bytes); });
}

inline void load_row(u32 box, int row, const TensorMap& map, const int (&at)[5]) {
  for (int column = 0; column < 64; ++column) {
    const u16* cell = map.cell(at, column);
    box_cell(box, row, column) = cell ? *cell : 0;
  }
}

inline void load_box(void* to, const TensorMap& map, u64* barrier, int inner, int middle, int outer) {
  map.expect(3, false, inner);
  load_later(to, map.rows * 128, 1024, barrier, [=, box = shared_address(to)] {
    for (int row = 0; row < map.rows; ++row) load_row(box, row, map, {inner, middle, outer + row});
  });
}

struct Walk {
  int at[5], taps[3];
};

// Windows start within the bounding box, which runs from `lower` to `upper` past the last cell, and wraps row by row.
inline void load_walk(void* to, const TensorMap& map, u64* barrier, int rank, Walk first) {
  map.expect(rank, true, first.at[0]);
  for (int axis = 0; axis < rank - 2; ++axis) {
    const int start = first.at[axis + 1];
    if (start < map.lower[axis] || start >= int(map.sizes[axis + 1]) + map.upper[axis]) {
      emu::fail("the first window starts outside the bounding box");
    }
    if (first.taps[axis] >= (rank == 4 ? 256 : 32)) emu::fail("an im2col offset is too large");
  }
  load_later(to, map.rows * 128, 1024, barrier, [=, box = shared_address(to)] {
    Walk window = first;
    for (int row = 0; row < map.rows; ++row) {
      Walk tap = window;
      for (int axis = 0; axis < rank - 2; ++axis) tap.at[axis + 1] += window.taps[axis];
      load_row(box, row, map, tap.at);
      int axis = 0;
      for (; axis < rank - 2; ++axis) {
        window.at[axis + 1] += map.steps[axis];
        if (window.at[axis + 1] < int(map.sizes[axis + 1]) + map.upper[axis]) break;
        window.at[axis + 1] = map.lower[axis];
      }
      if (axis == rank - 2) ++window.at[rank - 1];
    }
  });
}

inline void load_windows(void* to, const TensorMap& map, u64* barrier, int c, int w, int h, int n, u16 tap_w,
                         u16 tap_h) {
  load_walk(to, map, barrier, 4, {{c, w, h, n}, {tap_w, tap_h}});
}

inline void load_windows(void* to, const TensorMap& map, u64* barrier, int c, int w, int h, int d, int n, u16 tap_w,
                         u16 tap_h, u16 tap_d) {
  load_walk(to, map, barrier, 5, {{c, w, h, d, n}, {tap_w, tap_h, tap_d}});
}

inline void store_box(const TensorMap& map, const void* from, int inner, int middle, int outer) {
  map.expect(3, false, inner);
  emu::later(emu::COPIES + emu::thread, [=, box = emu::shared_address(from, map.rows * 128, 1024)] {
    for (int row = 0; row < map.rows; ++row) {
      for (int column = 0; column < 64; ++column) {
        if (u16* cell = map.cell({inner, middle, outer + row}, column, true)) *cell = box_cell(box, row, column);
      }
    }
  });
  emu::commit(emu::COPIES + emu::thread);
}

template <int PENDING>
void wait_for_stores() {
  emu::land(emu::COPIES + emu::thread, PENDING);
}

inline uint4 load_and_prefetch(const void* from) { return __ldg(static_cast<const uint4*>(from)); }

}  // namespace ptx
