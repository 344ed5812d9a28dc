// The warp-wide instructions that kernels run most. One lane does the work of all 32, in optimised code.
#include <vector>

#include "runtime/runtime.h"

namespace emu {
namespace {

constexpr u32 DEPTH_WORDS = 8;  // a product's depth, in 32-bit words

const std::vector<float> halves = [] {
  std::vector<float> all(1 << 16);
  for (u32 bits = 0; bits < all.size(); ++bits) all[bits] = __builtin_bit_cast(_Float16, u16(bits));
  return all;
}();

struct Pair {
  double low, high;
};

// A TF32 word holds one number, whose low 13 bits the tensor cores ignore.
inline Pair unpack(Format format, u32 word) {
  if (format == F16) return {halves[word & 0xffff], halves[word >> 16]};
  if (format == BF16) return {__builtin_bit_cast(float, word << 16), __builtin_bit_cast(float, word & 0xffff0000)};
  return {__builtin_bit_cast(float, word & 0xffffe000), 0};
}

// The products are exact and their sum is truncated, as on the tensor cores: close to them, but not bit for bit.
inline float accumulate(const Pair* row, const Pair* column, float c) {
  double low = c, high = 0;
  for (u32 word = 0; word < DEPTH_WORDS; ++word) {
    low += row[word].low * column[word].low;
    high += row[word].high * column[word].high;
  }
  constexpr int SURPLUS_BITS = 52 - 23;
  return __builtin_bit_cast(double, __builtin_bit_cast(u64, low + high) >> SURPLUS_BITS << SURPLUS_BITS);
}

template <class Lane>
Lane& lane_of(void* const* lanes, u32 index, const char* what) {
  if (!lanes[index]) fail("%s needs lane %u, which takes no part", what, index);
  return *static_cast<Lane*>(lanes[index]);
}

struct MmaLane {
  Format format;
  float* d;
  const u32* a;
  u32 b[2];
};

void multiply_fragments(void* const* lanes) {
  Pair rows[16][DEPTH_WORDS], columns[8][DEPTH_WORDS];
  for (u32 index = 0; index < WARP; ++index) {
    const MmaLane& lane = lane_of<MmaLane>(lanes, index, "mma.sync");
    for (u32 k = 0; k < 2; ++k) {
      const u32 group = index / 4, word = 4 * k + index % 4;
      rows[group][word] = unpack(lane.format, lane.a[2 * k]);
      rows[group + 8][word] = unpack(lane.format, lane.a[2 * k + 1]);
      columns[group][word] = unpack(lane.format, lane.b[k]);
    }
  }
  for (u32 index = 0; index < WARP; ++index) {
    float* d = static_cast<MmaLane*>(lanes[index])->d;
    for (u32 i = 0; i < 4; ++i) d[i] = accumulate(rows[i / 2 * 8 + index / 4], columns[index % 4 * 2 + i % 2], d[i]);
  }
}

struct Float64Lane {
  double* d;
  double a[2], b;
};

void multiply_float64_fragments(void* const* lanes) {
  const Float64Lane* all[WARP];
  for (u32 index = 0; index < WARP; ++index) all[index] = &lane_of<Float64Lane>(lanes, index, "mma.sync");
  for (u32 index = 0; index < WARP; ++index) {
    for (u32 i = 0; i < 4; ++i) {
      const u32 row = index / 4, column = index % 4 * 2 + i % 2;
      for (u32 k = 0; k < 4; ++k) all[index]->d[i] += all[4 * row + k]->a[i / 2] * all[4 * column + k]->b;
    }
  }
}

struct MatrixLane {
  u16* row;
  u16* registers;
  u32 count;
  bool transposed;
};

// Lane 8m + i points to row i of matrix m. Half h of a lane's register m is row lane / 4, column 2 (lane % 4) + h.
template <bool STORE>
void move_matrices(void* const* lanes) {
  const MatrixLane* all[WARP];
  for (u32 index = 0; index < WARP; ++index) all[index] = &lane_of<MatrixLane>(lanes, index, "a matrix move");
  for (u32 index = 0; index < WARP; ++index) {
    const MatrixLane& lane = *all[index];
    for (u32 half = 0; half < 2 * lane.count; ++half) {
      const u32 first = half / 2 * 8, row = index / 4, column = index % 4 * 2 + half % 2;
      u16& cell = lane.transposed ? all[first + column]->row[row] : all[first + row]->row[column];
      if (STORE) cell = lane.registers[half];
      if (!STORE) lane.registers[half] = cell;
    }
  }
}

template <bool STORE>
void join_matrix_move(const void* row, const u32* registers, u32 count, bool transposed) {
  if (thread % WARP < 8 * count) shared_address(row, 16, 16);
  MatrixLane mine = {(u16*)row, (u16*)registers, count, transposed};
  once_a_warp(STORE ? "stmatrix" : "ldmatrix", ALL_LANES, &mine, move_matrices<STORE>);
}

struct ShuffleLane {
  u64 offered, received;
  u32 source;
};

void exchange_values(void* const* lanes) {
  for (u32 index = 0; index < WARP; ++index) {
    ShuffleLane* lane = static_cast<ShuffleLane*>(lanes[index]);
    if (lane) lane->received = lane_of<ShuffleLane>(lanes, lane->source, "a shuffle").offered;
  }
}

}  // namespace

float half_to_float(u16 bits) { return halves[bits]; }

u16 float_to_half(float value) { return value != value ? 0x7fff : __builtin_bit_cast(u16, _Float16(value)); }

float multiply_add(Format format, const u32* a0, const u32* a1, const u32* b0, const u32* b1, float c) {
  Pair row[DEPTH_WORDS], column[DEPTH_WORDS];
  for (u32 word = 0; word < 4; ++word) {
    row[word] = unpack(format, a0[word]);
    row[word + 4] = unpack(format, a1[word]);
    column[word] = unpack(format, b0[word]);
    column[word + 4] = unpack(format, b1[word]);
  }
  return accumulate(row, column, c);
}

void warp_mma(Format format, float* d, const u32* a, u32 b0, u32 b1) {
  MmaLane mine = {format, d, a, {b0, b1}};
  once_a_warp("mma.sync", ALL_LANES, &mine, multiply_fragments);
}

void warp_mma_f64(double* d, double a0, double a1, double b) {
  Float64Lane mine = {d, {a0, a1}, b};
  once_a_warp("mma.sync", ALL_LANES, &mine, multiply_float64_fragments);
}

void load_matrices(const void* row, u32* registers, u32 count, bool transposed) {
  join_matrix_move<false>(row, registers, count, transposed);
}

void store_matrices(void* row, const u32* registers, u32 count, bool transposed) {
  join_matrix_move<true>(row, registers, count, transposed);
}

u64 shuffle(u32 mask, u64 bits, u32 source_lane) {
  ShuffleLane mine = {bits, 0, source_lane};
  once_a_warp("a shuffle", mask, &mine, exchange_values);
  return mine.received;
}

}  // namespace emu
