// A tile's view of one array: straight in global memory, or staged in shared memory by the whole block.
#pragma once
#include "pool/tiles.cuh"

// What a box of tiles touches of an array, mirrored in shared memory at the same addresses modulo 16, so that it moves
// in 16-byte chunks whatever the length of a row. A FLAT patch is one run of whole rows. Otherwise each row is a run,
// and has room for its padding.
template <class Element, class Shape, bool FLAT, int SHARED_AT, int SHARED_BYTES>
struct Patch {
  using D = typename Shape::D;
  using H = typename Shape::H;
  using W = typename Shape::W;
  using Chunk = Vector<Element, 16 / sizeof(Element)>;
  static constexpr int ELEMENT = sizeof(Element), PIXEL = LANES * CHANNELS;

  template <class Along>
  static constexpr int HELD = FLAT && Along::LENGTH < Along::BOX_COUNT ? Along::LENGTH : Along::BOX_COUNT;
  static constexpr int RUNS = FLAT ? 1 : BOX_N * HELD<D> * HELD<H>;
  static constexpr int RUN_PIXELS =
      FLAT ? (((BOX_N - 1) * D::LENGTH + HELD<D> - 1) * H::LENGTH + HELD<H>)*W::LENGTH : HELD<W>;
  static constexpr int RUN_CHUNKS = ceil_div(RUN_PIXELS * PIXEL * ELEMENT + 15, 16);  // it may start anywhere in one
  static constexpr int ROW_ROOM = (RUN_CHUNKS + 1) * 16;  // with a chunk to spare, by which the row may be shifted
  static_assert(RUNS * ROW_ROOM <= SHARED_BYTES && SHARED_AT % 16 == 0);

  Element *global, *local;  // the patch's first cell
  Steps steps;
  Shape bounds;
  int samples;
  int local_n, local_d, local_h;  // steps in shared memory
  int first_d, first_h, first_w;  // from the corner tile's origin

  DEVICE Patch(Element* corner, Steps steps, Shape bounds, int samples_left)
      : steps(steps), bounds(bounds), samples(min(BOX_N, samples_left)) {
    first_d = FLAT ? max(D::FIRST, bounds.d.low) : D::FIRST;
    first_h = FLAT ? max(H::FIRST, bounds.h.low) : H::FIRST;
    first_w = FLAT ? 0 : W::FIRST;
    local_h = FLAT ? W::LENGTH * PIXEL : mirrored(ROW_ROOM, steps.h);
    local_d = FLAT ? H::LENGTH * local_h : mirrored(HELD<H> * ROW_ROOM, steps.d);
    local_n = FLAT ? D::LENGTH * local_d : mirrored(HELD<D> * HELD<H> * ROW_ROOM, steps.n);
    global = corner + (first_d * steps.d + first_h * steps.h + first_w * PIXEL);
    local = reinterpret_cast<Element*>(ptx::dynamic_shared<char>() + SHARED_AT + u32(u64(global)) % 16);
  }

  DEVICE int local_offset(int n, int d, int h) const { return n * local_n + d * local_d + h * local_h; }

  DEVICE void start_loading() const {
    each_chunk([](Element* from, Element* to, int first, int end) {
      if (holds_cells(first, end)) ptx::cp_async_overhanging(to, from);
    });
  }

  // A thread pads the chunks that it copied itself, so it only has to wait for its own copies.
  DEVICE void pad(Element padding) const {
    if (FLAT || (is_inside<D>(bounds.d) && is_inside<H>(bounds.h) && is_inside<W>(bounds.w))) return;
    each_chunk([&](Element*, Element* to, int first, int end) {
      if (!holds_cells(first, end)) return repeated<Chunk>(padding).store(to);
      if (first <= 0 && end >= 16) return;
      UNROLLED_FOR(i, 16 / ELEMENT) {
        if (i * ELEMENT < first || i * ELEMENT >= end) to[i] = padding;
      }
    });
  }

  DEVICE void store() const {
    each_chunk([](Element* to, Element* from, int first, int end) {
      if (first <= 0 && end >= 16) return Chunk::load(from).store_global(to);
      if (!holds_cells(first, end)) return;
      UNROLLED_FOR(i, 16 / ELEMENT) {
        if (i * ELEMENT >= first && i * ELEMENT < end) to[i] = from[i];
      }
    });
  }

 private:
  // The step that takes `room` less up to a chunk, and agrees with the global one modulo 16 bytes.
  DEVICE static int mirrored(int room, i64 step) { return (room - 16 + u32(step * ELEMENT) % 16) / ELEMENT; }

  DEVICE static bool holds_cells(int first, int end) { return first < 16 && end > 0; }

  template <class Along>
  DEVICE static bool is_inside(Bounds real) {
    return Along::FIRST >= real.low && Along::FIRST + Along::BOX_COUNT <= real.high;
  }

  template <class Along>
  DEVICE static int end_of(Bounds real) {
    return min(Along::FIRST + Along::BOX_COUNT, real.high);
  }

  // Calls move(global, local, first, end) for this thread's chunks, whose bytes from `first` up to `end` are real.
  template <class Move>
  DEVICE void each_chunk(Move move) const {
    const int slices = end_of<D>(bounds.d) - first_d, rows = end_of<H>(bounds.h) - first_h;
    const int first = FLAT ? 0 : (max(W::FIRST, bounds.w.low) - W::FIRST) * PIXEL * ELEMENT;
    const int end =
        (FLAT ? local_offset(samples - 1, slices - 1, rows) : (end_of<W>(bounds.w) - W::FIRST) * PIXEL) * ELEMENT;
    if (FLAT && (slices <= 0 || rows <= 0)) return;
    const u32 chunks = FLAT ? (u32(u64(global)) % 16 + end + 15) / 16 : RUNS * RUN_CHUNKS;
    ROLLED for (u32 chunk = threadIdx.x; chunk < chunks; chunk += THREADS) {
      u32 run = FLAT ? 0 : chunk / RUN_CHUNKS;
      const int within = chunk - run * RUN_CHUNKS;
      const int h = RUNS == HELD<H> ? run : take_digit(run, HELD<H>);
      const int d = RUNS == HELD<H> ? 0 : take_digit(run, HELD<D>), n = BOX_N == 1 ? 0 : run;
      const bool real = FLAT || (first < end && n < samples && bounds.d.has(first_d + d) && bounds.h.has(first_h + h));
      char* start = reinterpret_cast<char*>(global + (n * steps.n + d * steps.d + h * steps.h));
      char* mirror = reinterpret_cast<char*>(local + local_offset(n, d, h));
      const int at = within * 16 - u32(u64(start)) % 16;
      __builtin_assume(!FLAT || holds_cells(-at, end - at));
      move(reinterpret_cast<Element*>(start + at), reinterpret_cast<Element*>(mirror + at), first - at,
           real ? end - at : 0);
    }
  }
};

struct NoPatch {
  template <class... Arguments>
  DEVICE NoPatch(Arguments...) {}
  DEVICE void start_loading() const {}
  template <class Element>
  DEVICE void pad(Element) const {}
  DEVICE void store() const {}
};

// The array is staged if SHARED_BYTES is not 0.
template <class Row, bool PER_WINDOW, i64 STEP_D, i64 STEP_H, bool FLAT, int SHARED_AT, int SHARED_BYTES>
struct TileOperand {
  using Element = typename Row::Cell;
  using Shape = Grid<PER_WINDOW>;
  using D = typename Shape::D;
  using H = typename Shape::H;
  using W = typename Shape::W;
  static constexpr bool STAGED = SHARED_BYTES != 0;

  Shape bounds;
  Either<STAGED, Patch<Element, Shape, FLAT, SHARED_AT, SHARED_BYTES>, NoPatch> patch;
  Element* origin;
  Either<STAGED, int, i64> step_d, step_h;

  DEVICE TileOperand(const Element* array, Steps steps, const Assignment& job, const Sizes& sizes)
      : bounds(job.tile, sizes),
        patch(origin_of(array, steps, job.corner), settled(steps), Shape(job.corner, sizes),
              int(sizes.samples - job.corner.n)) {
    if constexpr (STAGED) {
      const TilePlace &at = job.tile, &corner = job.corner;
      step_d = patch.local_d;
      step_h = patch.local_h;
      const int d = int(at.d - corner.d) * D::STEP - patch.first_d, h = int(at.h - corner.h) * H::STEP - patch.first_h;
      const int w = int(at.w - corner.w) * W::STEP - patch.first_w;
      origin = patch.local + (patch.local_offset(at.n - corner.n, d, h) + w * LANES * CHANNELS + int(at.channel));
    } else {
      step_d = settled(steps).d;
      step_h = settled(steps).h;
      origin = origin_of(array, steps, job.tile);
    }
  }

  // All that the tile needs of row h of slice d.
  template <class Value>
  DEVICE auto read(int d, int h, Element padding) const {
    if constexpr (STAGED && !FLAT) {
      return Row::template read<Value, W::FIRST, W::COUNT, false, false>(row(d, h), Bounds::everything(), true,
                                                                         padding);
    }
    constexpr bool MASKED = BACKWARD || Width::PADDED;
    return Row::template read<Value, W::FIRST, W::COUNT, MASKED, !STAGED>(row(d, h), bounds.w, has_row(d, h), padding);
  }

  template <class Source>
  DEVICE void write(int d, int h, Source value) const {
    Row::template write<W::COUNT, !STAGED>(row(d, h), bounds.w, has_row(d, h), value);
  }

 private:
  DEVICE Element* row(int d, int h) const { return origin + (d * step_d + h * step_h); }
  DEVICE bool has_row(int d, int h) const { return bounds.d.has(d) && bounds.h.has(h); }

  DEVICE static Steps settled(Steps steps) {
    return {steps.n, steps.c, known<STEP_D, i64>(steps.d), known<STEP_H, i64>(steps.h), Row::STEP};
  }

  DEVICE static Element* origin_of(const Element* array, Steps steps, TilePlace at) {
    const Place cell = {at.n, at.plane, D::origin(at.d), H::origin(at.h), W::origin(at.w)};
    return const_cast<Element*>(array) + (settled(steps).offset(cell) + at.channel * Row::STEP_OF_CHANNEL);
  }
};

#define TILE_OPERAND(Element, NAME, PER_WINDOW)                                                                  \
  TileOperand<PIXELS_OF(Element, NAME), PER_WINDOW, NAME##_STEP_D, NAME##_STEP_H, NAME##_FLAT, NAME##_SHARED_AT, \
              NAME##_SHARED_BYTES>

// Indices need no padding, since the values that go with it are zeros.
template <class Values, class... Others>
DEVICE void load_staged(const Values& values, typename Values::Element padding, const Others&... others) {
  if constexpr (Values::STAGED) {
    values.patch.start_loading();
    (others.patch.start_loading(), ...);
    ptx::cp_async_wait_all();
    if (BACKWARD || Depth::PADDED || Height::PADDED || Width::PADDED) values.patch.pad(padding);
    __syncthreads();
  }
}

template <class... Operands>
DEVICE void store_staged(const Operands&... operands) {
  if constexpr ((Operands::STAGED || ...)) {
    __syncthreads();
    (operands.patch.store(), ...);
  }
}
