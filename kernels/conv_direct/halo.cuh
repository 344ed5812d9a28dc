// The input through shared memory: a block's cells for one pass, with their borders filled in.
// The halo is [sample][channel][depth][row][line], but channels-last input has its channels within the line.
#pragma once
#include "conv_direct/input.cuh"

constexpr int LINE_CHANNELS = CHANNELS_LAST ? BLOCK_GROUPS * PASS_CHANNELS : 1;
constexpr int SAMPLE_PLANES = (CHANNELS_LAST ? 1 : PASS_CHANNELS) * PASS_D;
static_assert(BLOCK_GROUPS == 1 || (CHANNELS_LAST && PASS_CHANNELS == GROUP_CHANNELS));

// Padding that no thread reads is left out, and a line starts where a vector of COPY elements does.
constexpr int TRIMMED_ROWS = WHOLE_H ? TOP : 0, TRIMMED_COLUMNS = WHOLE_W ? LEFT : 0;
constexpr int HALO_SKIP = floor_mod((TRIMMED_COLUMNS - LEFT) * LINE_CHANNELS, COPY);
constexpr int BLOCK_SUMS_H = (BLOCK_H - 1) * TILE_H * POOL_STRIDE_H + SUMS_H;
constexpr int BLOCK_SUMS_W = (BLOCK_W - 1) * TILE_W * POOL_STRIDE_W + SUMS_W;
constexpr int HALO_ROWS = WHOLE_H ? HEIGHT : Down::cells(BLOCK_SUMS_H, PASS_H);
constexpr int HALO_COLUMNS = WHOLE_W ? WIDTH : Across::cells(BLOCK_SUMS_W, PASS_W);
constexpr int LINE_COPIES = ceil_div(round_up(HALO_SKIP + HALO_COLUMNS * LINE_CHANNELS, LINE_MULTIPLE), COPY);

static_assert(PIXEL_PITCH >= LINE_CHANNELS && ROW_PITCH >= HALO_SKIP + HALO_COLUMNS * PIXEL_PITCH);
static_assert(ROW_PITCH >= LINE_COPIES * COPY && PLANE_PITCH >= HALO_ROWS * ROW_PITCH);
static_assert(HALO_BYTES == sizeof(CELL) * BLOCK_SAMPLES * SAMPLE_PLANES * PLANE_PITCH);
static_assert(PATCH_CHANNELS % LOAD == 0 || PATCH_CHANNELS == PIXEL_PITCH);

// A thread keeps to one place in the line, so that it works out its column once and then only steps down the rows.
struct HaloCopy {
  // A batch of copies is unrolled. Those with a border are dearer, and come in shorter batches.
  static constexpr int BATCH = 24, PLANES = BLOCK_SAMPLES * SAMPLE_PLANES;
  static constexpr int SPARE_HANDS = THREADS / least(LINE_COPIES, THREADS);
  using Rows = Deal<HALO_ROWS, SPARE_HANDS, BORDER == Border::Zeros ? BATCH : 8>;
  using Planes = Deal<PLANES, SPARE_HANDS / Rows::HANDS, BORDER == Border::Zeros ? BATCH / Rows::BATCH_ROUNDS : 1>;
  using Line =
      Deal<LINE_COPIES, THREADS, CHECKS_COPIES ? 1 : least(BATCH / Rows::BATCH_ROUNDS / Planes::BATCH_ROUNDS, 8)>;

  CELL* halo;
  const Geometry& geometry;
  const Origin& origin;
  i64 sample_step;
  u32 samples;   // that exist, from the block's first on
  int channels;  // likewise

  DEVICE void start() const {
    if (threadIdx.x >= Line::HANDS * Rows::HANDS * Planes::HANDS) return;
    const u32 row_hand = Rows::hand<Line::HANDS, Planes::HANDS>(),
              plane_hand = Planes::hand<Line::HANDS * Rows::HANDS, 1>();
    Line::each(Line::hand<1, Rows::HANDS * Planes::HANDS>(), [&](u32 copy) {
      if (!CHECKS_COPIES || is_inside_row(copy * COPY)) {
        copy_column<COPY, Planes>(copy * COPY, row_hand, plane_hand);
      } else {
        ROLLED for (int i = 0; i < COPY; ++i) {
          copy_column<1, Deal<PLANES, Planes::HANDS, 1>>(copy * COPY + i, row_hand, plane_hand);
        }
      }
    });
  }

  DEVICE bool is_inside_row(u32 index) const {
    const Index first = (origin.w + TRIMMED_COLUMNS) * LINE_CHANNELS + (int(index) - HALO_SKIP);
    return first >= 0 && first + COPY <= geometry.w.cells * LINE_CHANNELS;
  }

  // Copies COUNT elements from the index-th on, in each of this thread's lines.
  template <int COUNT, class PlaneDeal>
  DEVICE void copy_column(u32 index, u32 row_hand, u32 plane_hand) const {
    const LinePlace place = line_place<LINE_CHANNELS, HALO_SKIP>(index);
    const Spot w = locate(geometry.w, origin.w, TRIMMED_COLUMNS + place.pixel);
    CELL* column = halo + (place.pixel * PIXEL_PITCH + place.channel + HALO_SKIP);
    PlaneDeal::each(plane_hand, [&](u32 plane) {
      constexpr bool ALL_CHANNELS = GROUPS % BLOCK_GROUPS == 0 && GROUP_CHANNELS % PASS_CHANNELS == 0;
      u32 sample = plane;
      const Spot d = origin.plane(geometry, take_digit(sample, PASS_D));
      const int channel = CHANNELS_LAST ? place.channel : take_digit(sample, PASS_CHANNELS);
      const bool real =
          w.real && d.real && (ALL_CHANNELS || channel < channels) && (BLOCK_SAMPLES == 1 || sample < samples);
      const INPUT* first = advanced(origin.address, BLOCK_SAMPLES == 1 ? 0 : sample * sample_step);
      const INPUT* top = advanced(first, channel * geometry.x_channel + d.offset + w.offset);
      copy_rows<COUNT>(column + plane * PLANE_PITCH, top, real, row_hand);
    });
  }

  template <int COUNT>
  DEVICE void copy_rows(CELL* to, const INPUT* top, bool real, u32 hand) const {
    const auto locate_row = [&](u32 row) { return origin.row(geometry, TRIMMED_ROWS + int(row)); };
    if constexpr (is_same<CELL, INPUT> && COUNT * sizeof(INPUT) >= 4) {
      Rows::each(hand, [&](u32 row) {
        const Spot h = locate_row(row);
        ptx::cp_async<COUNT * sizeof(INPUT), true>(to + row * ROW_PITCH, advanced(top, h.offset), real && h.real);
      });
    } else {
      using Cells = Vector<INPUT, COUNT>;
      constexpr int PIECE = least(COUNT, 16 / sizeof(CELL));
      const auto fetch = [&](u32 row) {
        const Spot h = locate_row(row);
        return Cells::load_if(real && h.real, advanced(top, h.offset));
      };
      constexpr int HELD_BYTES = 192;  // in a thread's registers, between their loads and their stores
      Deal<HALO_ROWS, Rows::HANDS, least(Rows::BATCH_ROUNDS, HELD_BYTES / Cells::BYTES)>::move(
          hand, fetch, [&](u32 row, Cells cells) {
            UNROLLED_FOR(piece, COUNT / PIECE) {
              const auto cell = [&](int i) { return cells.template get<CELL>(piece * PIECE + i); };
              Vector<CELL, PIECE>::of(cell).store(to + row * ROW_PITCH + piece * PIECE);
            }
          });
    }
  }
};

// The cells of one step.
struct StepCells {
  static constexpr int LINE_START = HALO_SKIP - TRIMMED_COLUMNS * PIXEL_PITCH;
  static constexpr int SKIP = floor_mod(LINE_START, LOAD);

  const CELL* first;

  DEVICE int row(int index) const { return index * ROW_PITCH; }
  DEVICE int column(LinePlace place) const { return place.pixel * PIXEL_PITCH + place.channel; }
  DEVICE Vector<CELL, LOAD> load(int row, int column) const { return Vector<CELL, LOAD>::load(first + (row + column)); }
};

struct Input {
  const Geometry& geometry;
  const Work& work;
  CELL* halo;

  DEVICE Input(const Geometry& geometry, const Work& work, void* shared)
      : geometry(geometry), work(work), halo(static_cast<CELL*>(shared)) {}

  // `origin` is the block's.
  DEVICE void start_copy(const Origin& origin, Term pass, const Sizes& sizes) const {
    const int channels =
        BLOCK_GROUPS > 1 ? (GROUPS - work.block.group) * GROUP_CHANNELS : GROUP_CHANNELS - pass.channel;
    HaloCopy{halo, geometry, origin, sizes.x_sample, u32(sizes.batch) - work.block.sample, channels}.start();
  }

  DEVICE void finish_copy() const { ptx::cp_async_wait_all(); }

  DEVICE StepCells cells(const Origin&, Term step) const {
    const Corner& within = work.within;
    const int plane = within.sample * SAMPLE_PLANES + (CHANNELS_LAST ? 0 : step.channel * PASS_D) + step.d;
    const int row = Down::over_results(int(within.h)) + int(Down::over_taps(step.h)) - TRIMMED_ROWS;
    const int pixel = Across::over_results(int(within.w)) + int(Across::over_taps(step.w));
    const int channel = CHANNELS_LAST ? within.group * GROUP_CHANNELS + step.channel : 0;
    return {halo + (plane * PLANE_PITCH + row * ROW_PITCH + pixel * PIXEL_PITCH + channel + StepCells::LINE_START)};
  }
};
