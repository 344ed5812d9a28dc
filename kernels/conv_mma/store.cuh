// Turns a warp's sums into results, in registers, and stores them.
#pragma once
#include "conv_mma/tile.cuh"

using Finish = Epilogue<Sum, Element, HAS_BIAS, ACTIVATION, POOL_KIND, POOL_DIVISOR>;
using Reduce = Finish::Reduce;
using Results = Sum[LANE_FILTERS][LANE_RESULTS];

// A lane holds LANE_LINES runs of LANE_RUN results that are neighbours in memory, and OWNERS lanes hold different
// lines. Where a run cannot be one store, the warp trades its results so that neighbouring lanes store neighbours.
constexpr int LANE_RUN = CHANNELS_LAST ? LANE_FILTERS : LANE_RESULTS;
constexpr int LANE_LINES = CHANNELS_LAST ? LANE_RESULTS : LANE_FILTERS;
constexpr int OWNERS = CHANNELS_LAST ? 4 : 8, LINE_CELLS = 32 / OWNERS * LANE_RUN;
constexpr int TRADE_CELLS = STORE_WIDTH == LANE_RUN ? 0 : 32 * LANE_FILTERS * LANE_RESULTS;

template <int CELLS>
DEVICE Vector<Element, CELLS> part_of_run(const Results& results, int line, int first) {
  return Vector<Element, CELLS>::of(
      [&](int i) { return CHANNELS_LAST ? results[first + i][line] : results[line][first + i]; });
}

// A place in a row of a warp's results, and how many filters and columns y has from there on.
struct Destination {
  Element* first;
  i64 filter_step;
  int filters, columns;

  DEVICE Destination at(int line, int cell) const {
    const int filter = CHANNELS_LAST ? cell : line, column = CHANNELS_LAST ? line : cell;
    return {moved(moved(first, filter, filter_step), column, Y_STEP_W), filter_step, filters - filter,
            columns - column};
  }

  DEVICE void store(bool is_wanted, int line, int cell, Vector<Element, STORE_WIDTH> part) const {
    const bool has_filter = FILTERS % (WARPS_F * WARP_FILTERS) == 0 || (CHANNELS_LAST ? cell : line) < filters;
    part.store_global_if(is_wanted && has_filter && (CHANNELS_LAST ? line : cell) < columns, at(line, cell).first);
  }
};

// In trade, the lanes' first lines come first, then their second lines, and so on.
constexpr int LINES = LANE_LINES * OWNERS;
constexpr int LANES_ALONG = lowest_bit(32 | LINE_CELLS / STORE_WIDTH), LINES_AT_ONCE = 32 / LANES_ALONG;
DEVICE constexpr int traded_line(u32 place) { return place % OWNERS * LANE_LINES + place / OWNERS; }

// A line of the warp's, or its place in trade, and a cell along it.
struct Spot {
  int line, cell;
};

DEVICE Spot first_held() {
  return CHANNELS_LAST ? Spot{quad_lane(), quad() * LANE_RUN} : Spot{quad(), quad_lane() * LANE_RUN};
}

DEVICE Spot first_stored() {
  return TRADE_CELLS ? Spot{lane() / LANES_ALONG, lane() % LANES_ALONG * STORE_WIDTH} : first_held();
}

DEVICE void offer_row(const Results& results, Element* trade) {
  constexpr int CELLS = lowest_bit(UNIT | LANE_RUN);
  const Spot held = first_held();
  __syncwarp();
  UNROLLED_FOR(line, LANE_LINES) {
    UNROLLED for (int cell = 0; cell < LANE_RUN; cell += CELLS) {
      part_of_run<CELLS>(results, line, cell)
          .store(trade + (line * OWNERS + held.line) * LINE_CELLS + held.cell + cell);
    }
  }
  __syncwarp();
}

// `to` is the first place that this lane stores to.
DEVICE void store_row(const Results& results, const Destination& to, bool is_wanted, Element* trade) {
  if constexpr (TRADE_CELLS == 0) {
    UNROLLED_FOR(line, LANE_LINES) to.store(is_wanted, line, 0, part_of_run<STORE_WIDTH>(results, line, 0));
  } else {
    offer_row(results, trade);
    const Spot own = first_stored();
    UNROLLED for (int place = 0; place < LINES; place += LINES_AT_ONCE) {
      if (place + LINES_AT_ONCE > LINES && place + own.line >= LINES) continue;
      UNROLLED for (int cell = 0; cell < LINE_CELLS; cell += LANES_ALONG * STORE_WIDTH) {
        const Element* part = trade + (place + own.line) * LINE_CELLS + own.cell + cell;
        to.store(is_wanted, traded_line(place), cell, Vector<Element, STORE_WIDTH>::load(part));
      }
    }
  }
}

// What a lane keeps from tile to tile.
struct Finisher {
  Sum bias[LANE_FILTERS];
  Sum carried[LANE_FILTERS][CARRIED_ROWS ? CARRIED_ROWS : 1][LANE_SUMS];
  Destination origin;  // for the first tile of y, with its columns counted from the lane's

  // `filter` is the warp's first within its group.
  DEVICE Finisher(const Element* biases, Element* results, const Sizes& sizes, int group, int filter) {
    const i64 filter_step = sizes.y_steps().c;
    const Destination warp = {results + (i64(group) * FILTERS + filter) * filter_step, filter_step, FILTERS - filter,
                              0};
    origin = warp.at(traded_line(first_stored().line), first_stored().cell);
    UNROLLED_FOR(f, LANE_FILTERS) {
      const int own = min(filter + quad() * LANE_FILTERS + f, FILTERS - 1);
      bias[f] = HAS_BIAS ? convert<Sum>(biases[(i64(group) * FILTERS + own) * sizes.bias_step]) : 0;
    }
    forget();
  }

  DEVICE void forget() {
    UNROLLED_FOR(f, LANE_FILTERS) {
      UNROLLED_FOR(r, CARRIED_ROWS) {
        UNROLLED_FOR(c, LANE_SUMS) carried[f][r][c] = Reduce::identity();
      }
    }
  }

  DEVICE static Sum& sum(Sums& sums, int f, int r, int c) {
    return sums[f / 2][r][c % LANE_COLUMNS][f % 2 * 2 + c / LANE_COLUMNS];
  }

  template <class Change>
  DEVICE static void change_each(Sums& sums, Change change) {
    UNROLLED_FOR(f, LANE_FILTERS) {
      UNROLLED_FOR(r, LANE_ROWS) {
        UNROLLED_FOR(c, LANE_SUMS) sum(sums, f, r, c) = change(sum(sums, f, r, c), f, r, c);
      }
    }
  }

  // Sums in the pool's padding join as nothing. Only a warp at an edge has any.
  DEVICE static void blank_padding(Sums& sums, const Sizes& sizes, int row, int column) {
    constexpr int ROW_SUMS = ROW_RESULTS * POOL_STRIDE_W;
    const int top = first_sum_row(row), left = first_sum_column(column);
    const int bottom = top + WARP_H * POOL_STRIDE_H, right = left + WARP_W * POOL_STRIDE_W + BORROWED_COLUMNS;
    if (top >= 0 && left >= 0 && bottom <= sizes.sum_rows() && right <= sizes.sum_columns()) return;
    change_each(sums, [&](Sum value, int, int r, int c) {
      const int h = top + (WRAPPED ? 0 : r), w = left + (WRAPPED ? r * ROW_SUMS : 0) + quad_lane() * LANE_SUMS + c;
      return is_below(h, sizes.sum_rows()) && is_below(w, sizes.sum_columns()) ? value : Reduce::identity();
    });
  }

  DEVICE static Sum divisor(const Sizes& sizes, int row, int column) {
    constexpr bool PADDING = POOL_COUNTS_PADDING;
    return counted_cells<POOL_H, POOL_STRIDE_H, POOL_TOP, PADDING>(sizes.sum_rows(), sizes.pool_height.after, row) *
           counted_cells<POOL_W, POOL_STRIDE_W, POOL_LEFT, PADDING>(sizes.sum_columns(), sizes.pool_width.after,
                                                                    column);
  }

  // The windows that end in the lane's sums of one result row, for one filter.
  DEVICE void pool(Sum (&windows)[LANE_RESULTS], Sums& sums, int f, int result_row) const {
    Sum columns[LANE_SUMS + BORROWED_COLUMNS];
    UNROLLED_FOR(c, LANE_SUMS) {
      UNROLLED_FOR(tap, POOL_H) {
        const int r = result_row * POOL_STRIDE_H + tap;
        const Sum cell = r < CARRIED_ROWS ? carried[f][r][c] : sum(sums, f, r - CARRIED_ROWS, c);
        columns[c] = tap ? Reduce::join(columns[c], cell) : cell;
      }
    }
    UNROLLED_FOR(c, BORROWED_COLUMNS) columns[LANE_SUMS + c] = __shfl_down_sync(~0u, columns[c], 1);
    UNROLLED_FOR(c, LANE_RESULTS) {
      UNROLLED_FOR(tap, POOL_W) {
        const Sum cell = columns[c * POOL_STRIDE_W + tap];
        windows[c] = tap ? Reduce::join(windows[c], cell) : cell;
      }
    }
  }

  DEVICE void finish(Sums& sums, const Sizes& sizes, const Cursor& at, const Warp& warp, Element* trade) {
    const int top = at.row(sizes) + warp.row, left = at.column() + warp.column, image = at.image + warp.image;
    if (IMAGES > 1 && image >= int(sizes.batch)) return;
    // The branch also keeps ptxas from mixing the stores into a long run of products, for which it lacks registers.
    if (JOBS == 1 && Encoding::HALVES && STEPS > 8 && !CARRIED_ROWS && top >= sizes.result_rows()) return;
    change_each(sums, [&](Sum value, int f, int, int) { return Finish::enter(value, bias[f]); });
    if (POOL_IS_PADDED) blank_padding(sums, sizes, top, left);
    if (CARRIED_ROWS && at.turn == 0) forget();
    const bool lacks_carried_rows = at.turn == 0 && (at.run > 0 || FIRST_ROW < 0);
    const Steps steps = sizes.y_steps();
    Destination to = origin;
    to.first += steps.offset({image, 0, at.depth, top, left});
    const int rows = sizes.result_rows() - top, columns = sizes.result_columns() - left;
    UNROLLED_FOR(r, RESULT_ROWS) {
      const int down = WRAPPED ? 0 : r, across = WRAPPED ? r * ROW_RESULTS : 0;
      Results results;
      UNROLLED_FOR(f, LANE_FILTERS) {
        pool(results[f], sums, f, r);
        UNROLLED_FOR(c, LANE_RESULTS) {
          const Sum count = divisor(sizes, top + down, left + across + quad_lane() * LANE_RESULTS + c);
          results[f][c] = Finish::leave(results[f][c], bias[f], count);
        }
      }
      to.columns = origin.columns + (BORROWED_COLUMNS ? min(columns, ROW_RESULTS) : columns - across);
      store_row(results, to, down < rows && !(r < REPEATED_ROWS && lacks_carried_rows), trade);
      to.first = WRAPPED ? moved(to.first, ROW_RESULTS, steps.w) : moved(to.first, 1, steps.h);
    }
    UNROLLED_FOR(f, LANE_FILTERS) {
      UNROLLED_FOR(r, CARRIED_ROWS) {
        UNROLLED_FOR(c, LANE_SUMS) carried[f][r][c] = sum(sums, f, LANE_ROWS - CARRIED_ROWS + r, c);
      }
    }
  }
};
