// Wide 16-bit channels-last convolution on Hopper: a plain matrix product whose left operand the copy engine gathers.
// Its im2col mode handles stride, dilation, padding and the batch's edges, and nothing depends on a plane's size.
//
// Blocks are persistent. One warp starts copies, 64 channels of one tap a stage. Two warpgroups multiply, each
// POSITION_BLOCKS x 64 positions by TILE_FILTERS filters.
#include "common/copy_engine.cuh"
#include "common/epilogue.cuh"
#include "common/hopper.cuh"
#include "common/operands.cuh"
#include "common/vector.cuh"

using Element = Operands<MATH>::Element;
using Finish = Epilogue<f32, Element, HAS_BIAS, ACTIVATION, POOL_KIND>;
using Sums = float[TILE_FILTERS / 2];

struct Sizes {
  Windows windows;
  Divider group_tiles, groups;
  i64 channels, filters;  // of a group
  i64 positions, tiles, bias_step;
  Steps y;
};

constexpr int THREADS = 2 * WARPGROUP + 32, TILE_POSITIONS = 128 * POSITION_BLOCKS;

struct Shared {
  struct {
    uint4 inputs[TILE_POSITIONS][ROW_UNITS], weights[TILE_FILTERS][ROW_UNITS];
  } stages[STAGES];
  uint4 outgoing[MULTIPLYING_WARPS][2][16][ROW_UNITS];
  Ring<STAGES> ring;
};
static_assert(sizeof(Shared) == SHARED_BYTES && TILE_FILTERS % 64 == 0 && STAGES >= 2);

struct Tile {
  int filter, group, position;  // the first of each
};

DEVICE Tile tile_of(u32 number, const Sizes& sizes) {
  const int filter = sizes.group_tiles.take(number) * TILE_FILTERS, group = sizes.groups.take(number);
  return {filter, group, int(number * TILE_POSITIONS)};
}

DEVICE int first_position(Tile tile, int warp, int block) {
  return tile.position + (warp / 4 * POSITION_BLOCKS + block) * 64 + warp % 4 * 16;
}

DEVICE void load_tile(Shared& shared, const TensorMap& x, const TensorMap& weight, const Sizes& sizes, Tile tile,
                      u32& step) {
  const Windows& windows = sizes.windows;
  const Corner first = windows.corner_of(tile.position);
  const int first_channel = tile.group * int(sizes.channels);
  // Slices of the channels run as groups, but share their filters.
  const int filter = IS_SLICED ? tile.filter : tile.group * int(sizes.filters) + tile.filter;
  int tap = 0;
  ROLLED for (int plane = 0; plane < int(windows.depth.kernel); ++plane) {
    ROLLED for (int row = 0; row < int(windows.height.kernel); ++row) {
      ROLLED for (int column = 0; column < int(windows.width.kernel); ++column, ++tap) {
        const Tap offsets = windows.tap_at(plane, row, column);
        ROLLED for (int channel = 0; channel < int(sizes.channels); channel += 64, ++step) {
          auto& stage = shared.stages[step % STAGES];
          u64* barrier = shared.ring.filling(step);
          shared.ring.wait_until_empty(step);
          ptx::mbarrier_arrive_expecting(barrier, sizeof stage);
          load_tap(stage.inputs, x, barrier, first_channel + channel, first, offsets);
          ptx::load_box(stage.weights, weight, barrier, (IS_SLICED ? first_channel : 0) + channel, tap, filter);
        }
      }
    }
  }
}

// A stage is released once the next one is under way. The loop's bound is a constant, or ptxas serialises the wgmmas.
DEVICE void multiply_tile(Sums (&sums)[POSITION_BLOCKS], Shared& shared, int team, u32& step) {
  ROLLED for (int turn = 0; turn < TILE_STEPS; ++turn, ++step) {
    const auto& stage = shared.stages[step % STAGES];
    const u64 inputs = swizzled_descriptor(stage.inputs[team * POSITION_BLOCKS * 64]);
    const u64 weights = swizzled_descriptor(stage.weights);
    shared.ring.wait_until_full(step);
    ptx::wgmma_fence();
    UNROLLED_FOR(pair, ROW_UNITS / 2)
      UNROLLED_FOR(block, POSITION_BLOCKS) {
        ptx::wgmma<Operands<MATH>::MAIN>(sums[block], inputs + block * 64 * ROW_UNITS + 2 * pair, weights + 2 * pair,
                                         turn + pair > 0);
      }
    ptx::wgmma_commit();
    ptx::wgmma_wait<1>();
    if (turn) shared.ring.release(step - 1);
  }
  UNROLLED_FOR(block, POSITION_BLOCKS) ptx::wgmma_finish(sums[block]);
  shared.ring.release(step - 1);
}

// The biases of a lane's filters among 64, in the order of its sums.
DEVICE void load_biases(float (&values)[16], const Element* bias, const Sizes& sizes, int group, int first_filter) {
  UNROLLED_FOR(i, 16) {
    const int filter = first_filter + i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2;
    const i64 offset = (group * int(sizes.filters) + filter) * sizes.bias_step;
    values[i] = HAS_BIAS && filter < int(sizes.filters) ? convert<f32>(bias[offset]) : 0;
  }
}

// The copy engine stores a result whose pixels are evenly spaced. Any other goes through registers.
DEVICE void send(const TensorMap& y, const uint4 (&rows)[16][ROW_UNITS], const Sizes&, Tile at) {
  ptx::fence_proxy_async();
  __syncwarp();
  if (threadIdx.x % 32 == 0) ptx::store_box(y, rows, at.filter, at.group, at.position);
}

DEVICE void send(Element* y, const uint4 (&rows)[16][ROW_UNITS], const Sizes& sizes, Tile at) {
  const int unit = threadIdx.x % ROW_UNITS, filter = at.filter + 8 * unit;
  __syncwarp();
  UNROLLED_FOR(round, 4) {
    const int row = 4 * round + threadIdx.x % 32 / ROW_UNITS;
    if (at.position + row >= int(sizes.positions) || filter >= int(sizes.filters)) continue;
    Element* to = y + sizes.y.offset(sizes.windows.place_of(at.position + row)) + at.group * sizes.filters + filter;
    Vector<Element, 8>{rows[row][unit ^ row % 8]}.store_global(to);
  }
}

// Each warp sends 16 positions by 64 filters at a time, through two swizzled buffers of its own.
template <class Target>
DEVICE void store_tile(const Sums (&sums)[POSITION_BLOCKS], Shared& shared, const Element* bias, const Target& y,
                       const Sizes& sizes, Tile tile, int warp) {
  constexpr int PIECES = POSITION_BLOCKS * TILE_FILTERS / 64;
  const int lane = threadIdx.x % 32;
  UNROLLED_FOR(filter_block, TILE_FILTERS / 64) {
    float biases[16];
    load_biases(biases, bias, sizes, tile.group, tile.filter + 64 * filter_block);
    UNROLLED_FOR(block, POSITION_BLOCKS) {
      auto& rows = shared.outgoing[warp][(filter_block * POSITION_BLOCKS + block) % 2];
      ptx::wait_for_stores<1 - PIECES % 2>();
      __syncwarp();
      UNROLLED_FOR(pair, ROW_UNITS / 2) {
        float results[8];
        UNROLLED_FOR(i, 8) {
          const float sum = sums[block][32 * filter_block + 8 * pair + i];
          results[i] = Finish::activated(sum, biases[4 * pair + i / 4 * 2 + i % 2]);
        }
        ptx::stmatrix(&rows[lane % 16][(2 * pair + lane / 16) ^ lane % 8], pack_matrices<Element>(results));
      }
      send(y, rows, sizes, {tile.filter + 64 * filter_block, tile.group, first_position(tile, warp, block)});
    }
  }
}

// The bare sums of a slice, as dense float32.
DEVICE void store_tile(const Sums (&sums)[POSITION_BLOCKS], Shared&, const Element*, f32* y, const Sizes& sizes,
                       Tile tile, int warp) {
  const int lane = threadIdx.x % 32, filters = sizes.filters;
  UNROLLED_FOR(block, POSITION_BLOCKS)
    UNROLLED_FOR(half, 2) {
      const int position = first_position(tile, warp, block) + 8 * half + lane / 4;
      f32* to = y + (position * sizes.groups.value + tile.group) * filters + tile.filter + lane % 4 * 2;
      UNROLLED_FOR(eight, TILE_FILTERS / 8) {
        const auto pair = Vector<f32, 2>::of([&](int e) { return sums[block][4 * eight + 2 * half + e]; });
        if (position < int(sizes.positions) && tile.filter + 8 * eight < filters) pair.store_global(to + 8 * eight);
      }
    }
}

using Result = Either<IS_SLICED, f32*, Either<IS_EVEN, TensorMap, Element*>>;

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    conv_wide(const __grid_constant__ TensorMap x, const __grid_constant__ TensorMap weight,
              const __grid_constant__ Result y, const Element* __restrict__ bias, const __grid_constant__ Sizes sizes) {
  Shared& shared = *ptx::dynamic_shared<Shared>();
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  shared.ring.open(1);
  u32 step = 0;
  for (u32 number = blockIdx.x; number < u32(sizes.tiles); number += gridDim.x) {
    const Tile tile = tile_of(number, sizes);
    if (warp == MULTIPLYING_WARPS) {
      if (threadIdx.x % 32 == 0) load_tile(shared, x, weight, sizes, tile, step);
      __syncwarp();
    } else {
      Sums sums[POSITION_BLOCKS];
      multiply_tile(sums, shared, warp / 4, step);
      store_tile(sums, shared, bias, y, sizes, tile, warp);
    }
  }
  ptx::wait_for_stores<0>();
}
