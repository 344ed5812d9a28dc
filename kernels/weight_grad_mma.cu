// The weight gradient on the tensor cores of any GPU. sm_75 has them for float16 only.
//
// Filters are the rows of mma.sync, (tap, channel) pairs its columns, and it sums over positions. A warp owns
// WARP_FILTERS filters by WARP_CHANNELS channels by all of the block's taps. It walks down a tile, so that an operand
// of dy serves every tap, and one of x every row of taps that meets it.
#include "weight_grad/gather.cuh"

using DyGather = Gather<DyBox, WARP_FILTERS, Side::Left>;
using XGather = Gather<XBox, WARP_CHANNELS, Side::Right, TAPS_W, COLUMN_STRIDE, COLUMN_DILATION>;

constexpr int FILTER_WARPS = DyBox::CHANNELS / WARP_FILTERS, CHANNEL_WARPS = XBox::CHANNELS / WARP_CHANNELS;
constexpr int FILTER_BLOCKS = WARP_FILTERS / 16, PRODUCTS = TAPS_H * FILTER_BLOCKS * XGather::OCTETS;
static_assert(THREADS == WARP * FILTER_WARPS * CHANNEL_WARPS);

// In one burst the copies would stall every warp at once. With two stages they must still land within the tile.
constexpr int COPY_STEPS = STAGES == 2 && XBox::ASYNCHRONOUS && DyBox::ASYNCHRONOUS ? ceil_div(STEPS, 2) : STEPS;

// A row of taps meets the row of x that the one this much lower met a step earlier.
constexpr int ROW_SHIFT = ROW_DILATION == 1 ? ROW_STRIDE : TAPS_H;

constexpr int FLUSH_STEPS = ceil_div(STEPS, ceil_div(STEPS, FLUSH_TERMS / SPOTS));

// Product i is that of tap row h, filters 16 m on, and octet n of x.
struct Product {
  int n, m, h;
  DEVICE explicit Product(int i) : n(take_digit(i, XGather::OCTETS)), m(take_digit(i, FILTER_BLOCKS)), h(i) {}
};

using Sums = Sum[PRODUCTS][4];

// An exact product takes a second instruction for its correction, and a float64 one for the other half of the spots.
constexpr int INSTRUCTIONS = EXACT || MATH == Math::F64 ? 2 : 1;

template <class Value>
DEVICE void multiply(Value (&sums)[4], int instruction, const Word (&low)[2], const Word (&high)[2],
                     const Word (&right)[2]) {
  if constexpr (is_same<Value, f64>) {
    ptx::mma_f64(sums, low[instruction].main, high[instruction].main, right[instruction].main);
  } else if (instruction == 0) {
    ptx::mma<Encoding::MAIN>(sums, main_of(low, high), right[0].main, right[1].main);
  } else {
    ptx::mma<Operand::BF16>(sums, correction_of(low, high), right[0].correction, right[1].correction);
  }
}

DEVICE void multiply_row(Sums& sums, const DyGather::Words& dy, const XGather::Words (&x)[TAPS_H]) {
  UNROLLED_FOR(instruction, INSTRUCTIONS)
    UNROLLED_FOR(i, PRODUCTS) {
      const Product at(i);
      multiply(sums[i], instruction, dy[2 * at.m], dy[2 * at.m + 1], x[at.h][at.n]);
    }
}

DEVICE void multiply_tile(Sums& totals, const XGather& x_gather, const DyGather& dy_gather, Staged tile,
                          const Prefetch<COPY_STEPS>& prefetch) {
  XGather::Words x[TAPS_H];
  Sums fresh = {};
  unrolled<STEPS>([&](auto step) {
    constexpr int pass = step / DyBox::ROWS, row = step % DyBox::ROWS;
    const ColumnMask mask(pass, tile.columns);
    DyGather::Words dy;
    dy_gather.load(dy, tile.dy, pass, row);
    UNROLLED_FOR(h, TAPS_H) {
      if (row > 0 && h + ROW_SHIFT < TAPS_H) {
        UNROLLED_FOR(i, 2 * XGather::OCTETS) x[h][i / 2][i % 2] = x[h + ROW_SHIFT][i / 2][i % 2];
      } else {
        x_gather.load(x[h], tile.x, pass, row * ROW_STRIDE + h * ROW_DILATION, mask);
      }
    }
    prefetch.during(step, [&] {
      if (!RAGGED_ROWS || row == 0 || row < tile.rows) multiply_row(EXACT ? fresh : totals, dy, x);
    });
    if constexpr (EXACT && ((step + 1) % FLUSH_STEPS == 0 || step + 1 == STEPS)) {
      UNROLLED_FOR(i, 4 * PRODUCTS) {
        totals[i / 4][i % 4] += fresh[i / 4][i % 4];
        fresh[i / 4][i % 4] = 0;
      }
    }
  });
}

// Where the partial sums keep channels in octets, a store of a warp is 256 adjacent bytes.
DEVICE void store_sums(const Sums& totals, int filter, int channel, const Part& part, Sum* partials,
                       const Sizes& sizes) {
  constexpr int WIDTH = CHANNEL_RUN == OCTET ? 2 : 1;
  const u32 lane = threadIdx.x % WARP;
  unrolled<PRODUCTS>([&](auto i) {
    const Product at(i);
    UNROLLED_FOR(j, 4 / WIDTH) {
      const int first = j * WIDTH;
      const XGather::Pair pair = XGather::pair(at.n, lane % 4 * 2 + first % 2);
      const auto sums = Vector<Sum, WIDTH>::of([&](int k) { return totals[i][first + k]; });
      if (!pair.real) continue;
      const u32 own_filter = filter + 16 * at.m + first / 2 * 8 + lane / 4;
      const auto cell =
          part.cell<CHANNEL_RUN>(partials, sizes.partials, own_filter, channel + pair.channel, at.h, pair.tap);
      if (cell.real) sums.store(cell.sum);
    }
  });
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS)
    weight_grad_mma(const INPUT* __restrict__ x, const INPUT* __restrict__ dy, Sum* __restrict__ partials,
                    const Sizes sizes) {
  const u32 warp = threadIdx.x / WARP;
  const int filter = warp % FILTER_WARPS * WARP_FILTERS, channel = warp / FILTER_WARPS % CHANNEL_WARPS * WARP_CHANNELS;
  const DyGather dy_gather(filter);
  const XGather x_gather(channel);
  const Part part;
  Sums totals = {};
  stream_tiles<COPY_STEPS>(x, dy, sizes, part, [&](Staged tile, const Prefetch<COPY_STEPS>& prefetch) {
    multiply_tile(totals, x_gather, dy_gather, tile, prefetch);
  });
  store_sums(totals, filter, channel, part, partials, sizes);
}
