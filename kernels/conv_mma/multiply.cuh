// Adds one job to a warp's sums. An operand is gathered once, and serves the taps of neighbouring rows and columns.
#pragma once
#include "conv_mma/terms.cuh"
#include "ptx/mma.cuh"

using Word = Encoding::Word;

// The cells that a lane's OUTPUTS neighbours read with their taps along one axis, each with a register of its own.
template <int OUTPUTS, int TAP_COUNT, int STRIDE, int DILATION>
struct Reads {
  static constexpr int APART = STRIDE / common_divisor(STRIDE, DILATION);
  static constexpr int SPACED = DILATION / common_divisor(STRIDE, DILATION);
  static constexpr bool OVERLAP = APART < TAP_COUNT && SPACED < OUTPUTS;
  static constexpr int REGISTERS = OVERLAP ? cells_under(OUTPUTS, APART, TAP_COUNT, SPACED) : OUTPUTS * TAP_COUNT;

  DEVICE static constexpr int cell(int output, int tap) { return output * STRIDE + tap * DILATION; }
  DEVICE static constexpr int index(int output, int tap) {
    return OVERLAP ? output * APART + tap * SPACED : tap * OUTPUTS + output;
  }
  // An earlier tap has read the cells of the outputs before this one.
  DEVICE static constexpr int first_new(int tap) { return OVERLAP && tap >= APART ? OUTPUTS - SPACED : 0; }
};
using RowReads = Reads<LANE_ROWS, TAPS_H, WRAPPED ? 1 : ROW_STRIDE, ROW_DILATION>;
using ColumnReads = Reads<LANE_COLUMNS, TAP_COLUMNS, COLUMN_STRIDE, COLUMN_DILATION>;

constexpr int QUAD_COLUMNS = LANE_COLUMNS * COLUMN_STRIDE;  // from one quad's first cell to the next one's
constexpr int READ_ROW_PITCH = WRAPPED ? 8 * QUAD_COLUMNS * COLUMN_PITCH : ROW_PITCH;
constexpr bool BY_MATRIX = PIXELS && MATH != Math::F64;

// The first cell of a warp's part of a stage, as a row and a column.
struct Corner {
  const Element* row;
  int column;

  DEVICE Corner(const Element* stage, const Warp& warp)
      : row(stage + warp.image * IMAGE_PITCH + warp.row * POOL_STRIDE_H * ROW_STRIDE * ROW_PITCH),
        column(warp.column * POOL_STRIDE_W * COLUMN_STRIDE) {}
};

// A channel's neighbouring cells are read as aligned vectors, and the compiler merges the reads of each.
DEVICE Word gather_from_planes(const Element* row, int first_column, int column, int word) {
  constexpr int ALIGNED = lowest_bit(UNIT | QUAD_COLUMNS | WARP_W * POOL_STRIDE_W * COLUMN_STRIDE);
  const int place = (SKEW + column) % ALIGNED;
  const auto around = [&](int cell) {
    const Element* plane = row + slot(word, cell, quad_lane()).channel * PLANE_PITCH;
    return Vector<Element, ALIGNED>::load(plane + first_column + (SKEW + column - place));
  };
  if constexpr (Encoding::HALVES && ALIGNED > 1) {
    return {Encoding::Register(pair_halves(around(0).words[place / 2], around(1).words[place / 2], place % 2))};
  } else {
    return Encoding::encode<false>([&](int cell) { return around(cell).elements[place]; });
  }
}

// Padding is zero in inputs as well as in weights, since 0 x Inf is NaN.
template <class Cell>
DEVICE Word gather_folded(const Cell* first, int word) {
  const Slot low = slot(word, 0, quad_lane()), high = slot(word, LANE_CELLS - 1, quad_lane());
  const auto read = [&](Slot what) {
    return first[what.channel * CHANNEL_PITCH + what.tap_w * COLUMN_DILATION * COLUMN_PITCH];
  };
  if constexpr (PAIRED) {
    const u32 mask = (low.is_real ? 0xffff : 0) | (high.is_real ? 0xffff0000 : 0);
    return {reinterpret_cast<const u32*>(first - LEAD)[quad_lane() * WORDS + word] & mask};
  } else if constexpr (Encoding::HALVES) {
    const u32 bytes = (low.is_real ? 0x10 : 0x32) | (high.is_real ? 0x5400 : 0x3200);  // bytes 2 and 3 are zeros
    return {__byte_perm(read(low).bits, 2 * word + 1 < LANE_SLOTS ? read(high).bits : 0, bytes)};
  } else {
    const Element cell = read(low);
    return Encoding::encode<false>([&](int) { return low.is_real ? cell : Element{}; });
  }
}

// `bits` is a register's worth of cells as they lie in memory.
DEVICE Word encoded(u32 bits) {
  if (Encoding::HALVES) return {Encoding::Register(bits)};
  return Encoding::encode<false>([&](int) { return convert<Element>(__uint_as_float(bits)); });
}

DEVICE Word gather(const Element* row, int warp_column, int column, int word) {
  const int first_column = warp_column + quad() * QUAD_COLUMNS;
  if constexpr (FOLDED) {
    return gather_folded(row + row_offset(first_column + column, 0), word);
  } else if constexpr (PLANES) {
    return gather_from_planes(row, first_column, column, word);
  } else {
    const Element* first = row + row_offset(first_column + column, slot(word, 0, quad_lane()).channel);
    if constexpr (BY_MATRIX) return encoded(*reinterpret_cast<const u32*>(first));
    return Encoding::encode<false>([&](int) { return *first; });
  }
}

using Inputs = Word[WORDS + 1][RowReads::REGISTERS][ColumnReads::REGISTERS];

// Gathers the operands of half a step that no earlier step has needed.
DEVICE void gather_new(Inputs& inputs, const Corner& corner, int step, int half) {
  const Term at = term(step, half);
  const bool both_halves = BY_MATRIX && step < WORDS / 2 * TAPS;
  if (at.word == WORDS || (both_halves && half)) return;
  UNROLLED_FOR(r, LANE_ROWS) {
    UNROLLED_FOR(j, LANE_COLUMNS) {
      if (r < RowReads::first_new(at.tap_h) || j < ColumnReads::first_new(at.tap_w)) continue;
      const Element* row = corner.row + RowReads::cell(r, at.tap_h) * READ_ROW_PITCH;
      const int column = ColumnReads::cell(j, at.tap_w);
      const int y = RowReads::index(r, at.tap_h), x = ColumnReads::index(j, at.tap_w);
      if (both_halves) {
        const int channel = (at.word + lane() / 8 % 2) * UNIT;
        u32 first, second;
        ptx::ldmatrix(row + row_offset(corner.column + lane() % 8 * QUAD_COLUMNS + column, channel), first, second);
        inputs[at.word][y][x] = encoded(first);
        inputs[at.word + 1][y][x] = encoded(second);
      } else {
        inputs[at.word][y][x] = gather(row, corner.column, column, at.word);
      }
    }
  }
}

DEVICE Word operand(const Inputs& inputs, Term at, int r, int j) {
  return at.word == WORDS ? Word{} : inputs[at.word][RowReads::index(r, at.tap_h)][ColumnReads::index(j, at.tap_w)];
}

// Exact float32's small correction goes first, while the sums are small too. In float64 the parts are a step's words.
template <class Value>
DEVICE void multiply_fragment(Value (&sums)[LANE_ROWS][LANE_COLUMNS][4], const Inputs& inputs, int step,
                              const uint4* fragment) {
  UNROLLED for (int part = FRAGMENT_PARTS - 1; part >= 0; --part) {
    const uint4 weights = fragment[32 * part];
    UNROLLED_FOR(r, LANE_ROWS) {
      UNROLLED_FOR(j, LANE_COLUMNS) {
        const Word low = operand(inputs, term(step, 0), r, j), high = operand(inputs, term(step, 1), r, j);
        if constexpr (is_same<Value, f64>) {
          const Vector<f64, 2> rows = {weights};
          if (term(step, part).word == WORDS) continue;
          ptx::mma_f64(sums[r][j], rows.elements[0], rows.elements[1], (part ? high : low).main);
        } else if (part) {
          ptx::mma<Operand::BF16>(sums[r][j], weights, low.correction, high.correction);
        } else {
          ptx::mma<Encoding::MAIN>(sums[r][j], weights, low.main, high.main);
        }
      }
    }
  }
}

template <class Visit>
DEVICE void for_each_sum(Visit visit) {
  UNROLLED_FOR(m, FRAGMENTS) {
    UNROLLED_FOR(r, LANE_ROWS) {
      UNROLLED_FOR(j, LANE_COLUMNS) {
        UNROLLED_FOR(i, 4) visit(m, r, j, i);
      }
    }
  }
}

DEVICE void multiply(Sums& total, const Corner& corner, const uint4* weights) {
  constexpr bool FLUSHES = MATH == Math::Exact;
  constexpr int FLUSH_STEPS = ceil_div(STEPS, ceil_div(STEPS * 2 * WORD_SLOTS, FLUSH_TERMS));
  Inputs inputs;
  Sums partial = {};
  UNROLLED_FOR(step, STEPS) {
    UNROLLED_FOR(half, 2) gather_new(inputs, corner, step, half);
    UNROLLED_FOR(m, FRAGMENTS) {
      multiply_fragment((FLUSHES ? partial : total)[m], inputs, step,
                        weights + (step * WARPS_F * FRAGMENTS + m) * FRAGMENT_UNITS + lane());
    }
    if (FLUSHES && (step % FLUSH_STEPS == FLUSH_STEPS - 1 || step == STEPS - 1)) {
      for_each_sum([&](int m, int r, int j, int i) {
        total[m][r][j][i] += partial[m][r][j][i];
        partial[m][r][j][i] = 0;
      });
    }
  }
}
