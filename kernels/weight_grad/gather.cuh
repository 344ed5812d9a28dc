// Reads the operands of mma.sync from a box, where the sum runs over positions.
//
// A tile's images and columns, flattened, are its spots, and one instruction sums over SPOTS of them in one row. An
// octet is 8 of a warp's (tap, channel) pairs, channels fastest: 8 rows of the left operand or columns of the right.
#pragma once
#include "common/operands.cuh"
#include "ptx/mma.cuh"
#include "weight_grad/stream.cuh"

using Encoding = Operands<MATH>;
using Word = Encoding::Word;

constexpr int WARP = 32, OCTET = 8, SPOTS = 8 * Encoding::WORD_CELLS;
static_assert(is_same<INPUT, Encoding::Element>);
static_assert(DyBox::COLUMNS % SPOTS == 0 || (SPOTS % DyBox::COLUMNS == 0 && DyBox::COLUMNS % 2 == 0));

// The tensor cores drop the low bits of a TF32 operand. Growing it by that loss on average costs one instruction where
// rounding costs five, and is as free of bias. It keeps exact values, Inf and NaN.
DEVICE u32 nudged_for_tf32(float value) {
  constexpr float MEAN_LOSS = 0x1p-11f * 0.7213f;  // half a last place, over mantissas that are even in logarithm
  return __float_as_uint(ptx::multiply_toward_zero(value, 1 + MEAN_LOSS));
}

// The first spot in each of a lane's two registers. A lane takes neighbours, so that adjacent taps share cells.
DEVICE constexpr int spot_of(int half) { return Encoding::HALVES ? 8 * half : half; }
DEVICE int own_spot() { return threadIdx.x % 4 * 2; }

// The bits to keep in each of a lane's registers, so that x is zero wherever dy has no column.
struct ColumnMask {
  u32 keep[2];

  DEVICE ColumnMask(int pass, int columns) {
    constexpr bool EVEN = DyBox::WIDTH != RUN_TIME && DyBox::WIDTH % 2 == 0;
    const int first = u32(pass * SPOTS) % DyBox::COLUMNS + u32(own_spot()) % DyBox::COLUMNS;
    UNROLLED_FOR(half, 2) {
      const int column = first + (EVEN && !Encoding::HALVES ? 0 : spot_of(half) % DyBox::COLUMNS);
      const u32 last = Encoding::HALVES && !EVEN && column + 1 == columns ? 0xffff : ~0u;
      keep[half] = !RAGGED_COLUMNS ? ~0u : column < columns ? last : 0;
    }
  }
};

template <class Box, int COUNT, int TAPS, int STRIDE, int DILATION>
class Gather {
  static constexpr bool IS_DY = is_same<Box, DyBox>;
  static constexpr int PAIRS = COUNT * TAPS;
  // With whole octets of channels an octet has one tap, and lies a constant distance from the first.
  static constexpr bool WHOLE = COUNT % OCTET == 0;
  static constexpr bool TRANSPOSES = Encoding::HALVES && WHOLE && Box::LAYOUT == Layout::Pixels;
  static constexpr bool ALIGNED_ROWS =
      Box::LAYOUT == Layout::Planes && TAPS == 1 && STRIDE == 1 && Box::SKIP == 0 && DyBox::COLUMNS % OCTET == 0;
  static constexpr bool BY_MATRIX = TRANSPOSES || (Encoding::HALVES && WHOLE && ALIGNED_ROWS);
  static constexpr bool BY_PAIR = WHOLE && Box::LAYOUT == Layout::Planes;
  static_assert(Box::CLUSTER == 1 || Box::CLUSTER == STRIDE);

 public:
  static constexpr int OCTETS = ceil_div(PAIRS, OCTET);
  using Words = Word[OCTETS][2];

  // The channel and tap of the index-th pair. Those past the last repeat it, and are not real.
  struct Pair {
    int channel, tap;
    bool real;
  };
  DEVICE static Pair pair(int octet, u32 lane) {
    if (WHOLE) return {octet * OCTET % COUNT + int(lane), octet * OCTET / COUNT, true};
    const u32 index = octet * OCTET + lane, kept = min(index, u32(PAIRS - 1));
    return {int(kept % COUNT), int(kept / COUNT), index == kept};
  }

  DEVICE explicit Gather(int first_channel) {
    const u32 lane = threadIdx.x % WARP;
    own = first_channel * Box::CHANNEL_PITCH;
    if constexpr (BY_MATRIX) {
      own += spot_offset(matrix_half() * 8) + (TRANSPOSES ? spot_offset(lane % 8) : lane % 8 * Box::CHANNEL_PITCH);
    } else {
      own += spot_offset(own_spot()) + (WHOLE ? lane / 4 * Box::CHANNEL_PITCH : 0);
    }
  }

  DEVICE void load(Words& words, const INPUT* box, int pass, int row, ColumnMask mask) const {
    const INPUT* first = box + own;
    const int further = spot_offset(pass * SPOTS) + row * Box::ROW_PITCH;
    u32 bits[OCTETS + 1][2];
    if constexpr (BY_MATRIX) {
      UNROLLED_FOR(i, ceil_div(OCTETS, 2)) load_matrices(bits[2 * i], bits[2 * i + 1], first, further, 2 * i);
    } else {
      UNROLLED_FOR(i, 2 * OCTETS) bits[i / 2][i % 2] = load_word(first + further, i / 2, spot_of(i % 2));
    }
    UNROLLED_FOR(i, 2 * OCTETS) {
      const u32 word = bits[i / 2][i % 2] & (IS_DY ? ~0u : mask.keep[i % 2]);
      if constexpr (Encoding::HALVES) {
        words[i / 2][i % 2] = {word, 0};
      } else if constexpr (MATH == Math::TF32) {
        words[i / 2][i % 2] = {nudged_for_tf32(__uint_as_float(word)), 0};
      } else {
        words[i / 2][i % 2] = Encoding::encode<IS_DY>([&](int) { return __uint_as_float(word); });
      }
    }
  }

 private:
  int own;

  DEVICE static int spot_offset(u32 spot) {
    return offset_in<Box>(spot / DyBox::COLUMNS, 0, 0, spot % DyBox::COLUMNS * STRIDE);
  }
  DEVICE static int pair_offset(Pair at) { return offset_in<Box>(0, at.channel, 0, Box::SKIP + at.tap * DILATION); }

  // Which of ldmatrix's four matrices a lane points into. The order is the one that mma.sync wants its registers in.
  DEVICE static int matrix_half() { return threadIdx.x / (IS_DY ? 16 : 8) % 2; }
  DEVICE static int matrix_octet() { return threadIdx.x / (IS_DY ? 8 : 16) % 2; }

  DEVICE static void load_matrices(u32 (&low)[2], u32 (&high)[2], const INPUT* first, int further, int octet) {
    const int offset = pair_offset(pair(octet, 0));
    const int to_next = octet + 1 < OCTETS ? pair_offset(pair(octet + 1, 0)) - offset : 0;
    const INPUT* row = first + matrix_octet() * to_next + (further + offset);
    u32 &second = IS_DY ? high[0] : low[1], &third = IS_DY ? low[1] : high[0];
    if constexpr (TRANSPOSES) {
      ptx::ldmatrix_transposed(row, low[0], second, third, high[1]);
    } else {
      ptx::ldmatrix(row, low[0], second, third, high[1]);
    }
  }

  // The compiler merges the loads, and the encodings, that neighbouring taps repeat.
  DEVICE static u32 load_word(const INPUT* first, int octet, int spot) {
    const int pair_at = pair_offset(pair(octet, WHOLE ? 0 : threadIdx.x % WARP / 4));
    const int at = pair_at + spot_offset(spot), next = pair_at + spot_offset(spot + 1);
    using Two = Vector<INPUT, 2>;
    if constexpr (Encoding::HALVES && BY_PAIR) {
      const u32 low = Two::load(first + at / 2 * 2).words[0], high = Two::load(first + next / 2 * 2).words[0];
      return at % 2 == 0 && next == at + 1 ? low : __byte_perm(low, high, 0x5410 + at % 2 * 0x22 + next % 2 * 0x2200);
    } else if constexpr (Encoding::HALVES) {
      return Encoding::encode<IS_DY>([&](int i) { return first[i ? next : at]; }).main;
    } else if constexpr (BY_PAIR) {
      return Two::load(first + at / 2 * 2).words[at % 2];
    } else {
      return Vector<INPUT, 1>::load(first + at).words[0];
    }
  }
};
