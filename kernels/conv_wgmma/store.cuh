// From a team's sums to the result: the epilogue in registers, then a turn through shared memory for whole stores.
//
// Sums and results lie alike: [4j + 2h + e] is filter 16 warp + 8h + lane / 4, in slot 8j + 2 (lane % 4) + e.
#pragma once
#include "conv_wgmma/multiply.cuh"

using Finish = Epilogue<f32, Element, HAS_BIAS, ACTIVATION, POOL_KIND>;
using Stored = Vector<Element, STORE_WIDTH>;

// With a pool, a team's positions are a patch of whole rows, ACROSS groups wide. Windows start at every second column,
// so a lane has one in each group and row of windows: a quad of lanes has four, and two such fours fill 8 slots.
constexpr bool POOLED = POOL_KIND != Reduction::None;
constexpr int POOL_STRIDE_W = POOLED ? 2 : 1, ACROSS = POOLED ? PITCH / GROUP_STEP : 1;
constexpr int FOURS = ((POSITIONS / 8 / ACROSS - POOL_H) / POOL_STRIDE_H + 1) * ACROSS;
constexpr int RESULT_SLOTS = POOLED ? round_up(4 * FOURS, 16) : POSITIONS;
using Results = float[RESULT_SLOTS / 2];
static_assert(POOL_W <= 3 && !(POOL_IS_PADDED && JOINED));

// One filter's windows that start in one row of the patch, each joined down its columns.
DEVICE void join_rows(float (&columns)[ACROSS][2], const Sums& sums, float bias, int first_row, int half,
                      const Position& corner, const Sizes& sizes) {
  UNROLLED_FOR(group, ACROSS)
    UNROLLED_FOR(e, 2) {
      float joined;
      UNROLLED_FOR(down, POOL_H) {
        const int row = first_row + down;
        float cell = Finish::enter(sums[4 * (row * ACROSS + group) + 2 * half + e], bias);
        const bool is_outside = u32(corner.row + row - POOL_TOP) >= known<SUM_HEIGHT, u32>(sizes.sum_height);
        if (POOL_IS_PADDED && is_outside) cell = Finish::Reduce::identity();
        joined = down ? Finish::Reduce::join(joined, cell) : cell;
      }
      const u32 x = corner.x + 8 * group + 2 * (threadIdx.x % 4) + e - POOL_LEFT;
      const bool is_outside = x >= known<SUM_WIDTH, u32>(sizes.sum_width);
      columns[group][e] = POOL_IS_PADDED && is_outside ? Finish::Reduce::identity() : joined;
    }
}

DEVICE void pool(Results& results, const Sums& sums, const float (&bias)[2], const Tile& tile, int team) {
  const Position corner = tile.position(team * TEAM_STEP);
  const int lane = threadIdx.x % 32;
  UNROLLED_FOR(i, RESULT_SLOTS / 2) results[i] = 0;
  UNROLLED_FOR(row, FOURS / ACROSS)
    UNROLLED_FOR(half, 2) {
      float columns[ACROSS][2];
      join_rows(columns, sums, bias[half], row * POOL_STRIDE_H, half, corner, tile.sizes);
      UNROLLED_FOR(group, ACROSS) {
        float window = POOL_W == 1 ? columns[group][0] : Finish::Reduce::join(columns[group][0], columns[group][1]);
        if constexpr (POOL_W == 3) {
          // The third column is the next lane's first. A quad's last lane finds it in the next group.
          const float offered = lane % 4 == 0 ? columns[(group + 1) % ACROSS][0] : columns[group][0];
          window = Finish::Reduce::join(window, __shfl_sync(~0u, offered, lane + 1, 4));
        }
        const int four = row * ACROSS + group;
        results[four / 2 * 4 + 2 * half + four % 2] = Finish::leave(window, bias[half], POOL_DIVISOR);
      }
    }
}

// A slot's offset in the result, for filter 0, if it has one.
struct Target {
  i64 offset;
  bool is_real;
};

DEVICE Target target_of(const Tile& tile, int team, u32 slot) {
  const Sizes& sizes = tile.sizes;
  const u32 four = slot / 8 * 2 + slot % 2;
  const u32 window = four / ACROSS * POOL_STRIDE_H * PITCH + four % ACROSS * 8 + slot % 8 / 2 * 2;
  const Position at = tile.position(team * TEAM_STEP + (POOLED ? window : position_of(slot)));
  const u32 row = u32(at.row) / POOL_STRIDE_H, x = u32(at.x) / POOL_STRIDE_W;
  const bool in_plane =
      row < known<RESULT_HEIGHT, u32>(sizes.result_height) && x < known<RESULT_WIDTH, u32>(sizes.result_width);
  return {at.image * sizes.y.n + at.z * sizes.y.d + row * known<Y_STEP_H, i64>(sizes.y.h) + x * i64(Y_STEP_W),
          at.in_batch && at.column < STRIP && in_plane && (POOLED ? four < FOURS : slot < POSITIONS)};
}

DEVICE bool is_filter(int filter) { return FILTERS % TILE_FILTERS == 0 || filter < FILTERS; }

// Through [slots][64 filters] for the team, with a unit to spare in each row against bank conflicts.
DEVICE void store_channels_last(const Results& results, Element* y, const Tile& tile, int team, int first_filter,
                                uint4* scratch) {
  constexpr int HELD = 8 * UNIT, THREADS_A_SLOT = 64 / STORE_WIDTH, AT_ONCE = WARPGROUP / THREADS_A_SLOT;
  constexpr int ROUNDS_UNROLLED = 4;
  static_assert(HELD * (64 + UNIT) <= SCRATCH_UNITS * UNIT);
  const int thread = threadIdx.x % WARPGROUP, warp = thread / 32, lane = thread % 32;
  const int own = thread % THREADS_A_SLOT * STORE_WIDTH;
  auto* rows = reinterpret_cast<Element(*)[64 + UNIT]>(scratch);
  y += (first_filter + own) * known<Y_STEP_C, i64>(tile.sizes.y.c);
  UNROLLED for (int first = 0; first < RESULT_SLOTS; first += HELD) {
    const int count = min(HELD, RESULT_SLOTS - first);
    UNROLLED_FOR(block, HELD / 16) {
      if (16 * block >= count) continue;
      const float* values = results + first / 2 + 8 * block;
      if constexpr (Encoding::HALVES) {
        Element* row = rows[16 * block + lane / 16 * 8 + lane % 8];
        ptx::stmatrix_transposed(row + 16 * warp + lane / 8 % 2 * 8, pack_matrices<Element>(values));
      } else {
        UNROLLED_FOR(i, 8) {
          Element* row = rows[16 * block + i / 4 * 8 + lane % 4 * 2 + i % 2];
          row[16 * warp + i / 2 % 2 * 8 + lane / 4] = convert<Element>(values[i]);
        }
      }
    }
    ptx::bar_sync<WARPGROUP>(1 + team);
#pragma unroll ROUNDS_UNROLLED
    for (int round = 0; round < count / AT_ONCE; ++round) {
      const int slot = round * AT_ONCE + thread / THREADS_A_SLOT;
      const Target target = target_of(tile, team, first + slot);
      const Stored cells = Stored::load(rows[slot] + own);
      if (target.is_real && is_filter(first_filter + own)) cells.store_global(y + target.offset);
    }
    ptx::bar_sync<WARPGROUP>(1 + team);
  }
}

// Through [16 filters][32 slots] for each warp. Rows of 40 cells keep the filters on different banks.
DEVICE void store_channels_first(const Results& results, Element* y, const Tile& tile, int team, int first_filter,
                                 uint4* scratch) {
  constexpr int LANES_A_FILTER = 32 / STORE_WIDTH;
  static_assert(64 * 40 <= SCRATCH_UNITS * UNIT);
  const int warp = threadIdx.x / 32 % 4, lane = threadIdx.x % 32;
  const int own_slot = lane % LANES_A_FILTER * STORE_WIDTH, own_row = lane / LANES_A_FILTER;
  const int filter = first_filter + 16 * warp + own_row;
  const i64 filter_step = known<Y_STEP_C, i64>(tile.sizes.y.c);
  auto* rows = reinterpret_cast<Element(*)[40]>(scratch) + 16 * warp;
  y += filter * filter_step;
  UNROLLED for (int first = 0; first < RESULT_SLOTS; first += 32) {
    UNROLLED_FOR(pair, 8) {
      if (first + pair / 2 * 8 >= RESULT_SLOTS) continue;
      const auto cells = Vector<Element, 2>::of([&](int e) { return results[first / 2 + 2 * pair + e]; });
      cells.store(rows[pair % 2 * 8 + lane / 4] + pair / 2 * 8 + lane % 4 * 2);
    }
    __syncwarp();
    const Target target = target_of(tile, team, first + own_slot);
    if (target.is_real) {
      UNROLLED for (int row = 0; row < 16; row += STORE_WIDTH) {
        const Stored cells = Stored::load(rows[own_row + row] + own_slot);
        if (is_filter(filter + row)) cells.store_global(y + target.offset + row * filter_step);
      }
    }
    __syncwarp();
  }
}

DEVICE int first_filter_of(const Tile& tile, int team) { return tile.first_filter() + (FILTER_BLOCKS - 1) * 64 * team; }

DEVICE void load_bias(float (&values)[2], const Element* bias, const Tile& tile, int team) {
  UNROLLED_FOR(half, 2) {
    const int filter = first_filter_of(tile, team) + threadIdx.x / 32 % 4 * 16 + 8 * half + threadIdx.x % 32 / 4;
    const i64 offset = (tile.group() * FILTERS + filter) * tile.sizes.bias_step;
    values[half] = HAS_BIAS && is_filter(filter) ? convert<f32>(bias[offset]) : 0;
  }
}

DEVICE void store_tile(const Sums& sums, const float (&bias)[2], Element* y, const Tile& tile, int team,
                       uint4* scratch) {
  Results results;
  if constexpr (POOLED) {
    pool(results, sums, bias, tile, team);
  } else {
    UNROLLED_FOR(i, POSITIONS / 2) results[i] = Finish::activated(sums[i], bias[i / 2 % 2]);
  }
  y += tile.group() * FILTERS * known<Y_STEP_C, i64>(tile.sizes.y.c);
#if CHANNELS_LAST
  store_channels_last(results, y, tile, team, first_filter_of(tile, team), scratch);
#else
  store_channels_first(results, y, tile, team, first_filter_of(tile, team), scratch);
#endif
}
