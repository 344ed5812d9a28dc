// Wide windows that overlap much, and the gradient of their sums and averages. The window's size is a run-time value.
//
// The kernel slides a box by one position at a time. A stride keeps only some of the results; in the backward pass it
// spreads the windows' gradients that far apart, with nothing between them. No sum is ever subtracted from.
#include "pool/reduce.cuh"
#include "pool/several.cuh"
#include "pool/strips.cuh"

using Reduce = Reducer<KIND, VALUE, OMIT, LOCATED, Offset>;
using State = Reduce::State;
using Column = Several<State, ROWS>;
constexpr int LOADS_IN_FLIGHT = 16;
static_assert(sizeof(State) <= STATE_BYTES);

// An axis as the box sees it: result r takes `kernel` positions from r - lead.
template <class Along, bool STRIDED>
struct Slide {
  const Along& along;

  DEVICE Offset kernel() const { return Along::UNIT ? 1 : Offset(along.axis.kernel); }
  DEVICE Offset lead() const {
    if (Along::UNIT) return 0;
    return BACKWARD ? kernel() - 1 - Offset(along.axis.before) : Offset(along.axis.before);
  }

  // Each turns a position into an index of its array, and says whether there is one.
  DEVICE bool find_source(Offset& position) const { return BACKWARD ? find_window(position) : find_cell(position); }
  DEVICE bool find_result(Offset& position) const { return BACKWARD ? find_cell(position) : find_window(position); }

 private:
  DEVICE bool find_cell(Offset position) const { return is_below(position, along.size()); }

  DEVICE bool find_window(Offset& position) const {
    const Offset start = position;
    if (STRIDED) position = divide(max(start, Offset(0)), along.stride);
    return is_below(position, Along::UNIT ? 1 : along.axis.out) &&
           (!STRIDED || position * Offset(along.axis.stride) == start);
  }
};

using Down = Slide<decltype(WindowAxes::h), STRIDED_H>;
using Across = Slide<decltype(WindowAxes::w), STRIDED_W>;

template <class Get>
DEVICE State merged(State state, int first, int end, Get get) {
  _Pragma("unroll 8") for (int i = first; i < end; ++i) state = Reduce::merge(state, get(i));
  return state;
}

// COUNT neighbouring windows of at least COUNT positions. Each is a few positions, then the `middle` that they all
// share, from COUNT - 1 up to `kernel`, and then a few more.
template <int COUNT, class Get>
DEVICE Several<State, COUNT> windows_around(State middle, Offset kernel, Get get) {
  Several<State, COUNT> states;
  states[COUNT - 1] = middle;
  UNROLLED_FOR(i, COUNT - 1) states[COUNT - 2 - i] = Reduce::merge(get(COUNT - 2 - i), states[COUNT - 1 - i]);
  State tail;
  UNROLLED_FOR(i, COUNT - 1) {
    tail = i ? Reduce::merge(tail, get(kernel + i)) : get(kernel);
    states[i + 1] = Reduce::merge(states[i + 1], tail);
  }
  return states;
}

DEVICE Window window_at(const WindowAxes& axes, Offset d, Offset h, Offset w) {
  return {axes.d.window(d), axes.h.window(h), axes.w.window(w)};
}

// A window's gradient is divided as it is read, unless all windows have one divisor.
template <class Value>
DEVICE Value shared_out(Value value, const WindowAxes& axes, Offset d, Offset h, Offset w) {
  if constexpr (BACKWARD && !UNIFORM_DIVISOR) {
    return quotient<OUTPUT>(value, Value(max(window_at(axes, d, h, w).divisor(axes), Offset(1))));
  } else {
    return value;
  }
}

// The strip's rows of results, as far as they come from column w of slice d of the source.
DEVICE Column reduce_in_slice(const INPUT* source, const Strip& strip, const Sizes& sizes, Offset d, Offset w,
                              bool real) {
  const WindowAxes& axes = sizes.axes;
  const Down down = {axes.h};
  const Steps& steps = BACKWARD ? sizes.windows : sizes.cells;

  const auto get = [&](Offset i, bool wanted = true) {
    Offset h = strip.h - down.lead() + i;
    const bool found = down.find_source(h) & real & wanted;
    const INPUT* cell = source + offset_of(steps, d, h, w);
    if (!found) return Reduce::identity();
    const VALUE value = convert<VALUE>(*cell);
    return Reduce::of(shared_out(value, axes, d, h, w), (d * axes.h.size() + h) * axes.w.size() + w);
  };
  if constexpr (ROWS_SHARE_MIDDLE) {
    State middle = get(ROWS - 1);
    ROLLED for (Offset start = ROWS; start < down.kernel(); start += LOADS_IN_FLIGHT) {
      State cells[LOADS_IN_FLIGHT];
      UNROLLED_FOR(i, LOADS_IN_FLIGHT) cells[i] = get(start + i, start + i < down.kernel());
      UNROLLED_FOR(i, LOADS_IN_FLIGHT) middle = Reduce::merge(middle, cells[i]);
    }
    return windows_around<ROWS>(middle, down.kernel(), get);
  } else {
    Column column;
    UNROLLED_FOR(row, ROWS) column[row] = get(row);
    ROLLED for (Offset i = 1; i < down.kernel(); ++i) {
      UNROLLED_FOR(row, ROWS) column[row] = Reduce::merge(column[row], get(row + i));
    }
    return column;
  }
}

DEVICE Column no_cells() {
  Column column;
  UNROLLED_FOR(row, ROWS) column[row] = Reduce::identity();
  return column;
}

DEVICE void merge_into(Column& column, const Column& other) {
  UNROLLED_FOR(row, ROWS) column[row] = Reduce::merge(column[row], other[row]);
}

// The same over all slices, for the column at `position` from the start of the strip's first window.
DEVICE Column reduce_column(const INPUT* source, const Strip& strip, const Sizes& sizes, Offset position, bool wanted) {
  const auto& depth = sizes.axes.d;
  const Across across = {sizes.axes.w};
  Offset w = strip.w - across.lead() + position;
  const bool real = across.find_source(w) && strip.real && wanted;
  if (depth.UNIT) return reduce_in_slice(source, strip, sizes, 0, w, real);
  Column column = no_cells();
  const auto take = [&](Offset d, auto...) { merge_into(column, reduce_in_slice(source, strip, sizes, d, w, real)); };
  if constexpr (BACKWARD) {
    each_window(depth, strip.d, take);
  } else {
    const Run run = depth.window(strip.d);
    ROLLED for (Offset i = 0; i < run.count; ++i) take(run.cell + i * depth.dilation());
  }
  return column;
}

// Calls put(position, column) for the worker's share of the positions from `first` up to `end`.
template <class Put>
DEVICE void each_column(const INPUT* source, const Strip& strip, const Sizes& sizes, Offset first, Offset end,
                        Put put) {
  constexpr int TOGETHER = PATTERN_H == Pattern::Unit && PATTERN_D == Pattern::Unit ? LOADS_IN_FLIGHT : 1;
  ROLLED for (Offset start = first + strip.worker; start < end; start += TOGETHER * WORKERS) {
    Column columns[TOGETHER];
    UNROLLED_FOR(i, TOGETHER)
      columns[i] = reduce_column(source, strip, sizes, start + i * WORKERS, start + i * WORKERS < end);
    UNROLLED_FOR(i, TOGETHER) {
      if (start + i * WORKERS < end) put(start + i * WORKERS, columns[i]);
    }
  }
}

// The window's width in shared memory. If it FOLDS, it is wider than the strip, and the columns that all the strip's
// windows share are kept as just one for each worker.
DEVICE int held_kernel(const Sizes& sizes) {
  return FOLDS ? sizes.columns.value + WORKERS : Across{sizes.axes.w}.kernel();
}

DEVICE void reduce_columns(State* lines, const INPUT* source, const Strip& strip, const Sizes& sizes) {
  const int pitch = sizes.pitch, columns = sizes.columns.value;
  const auto keep = [&](int at, const Column& column) {
    UNROLLED_FOR(row, ROWS) lines[(row * pitch + at) * LANES] = column[row];
  };
  if constexpr (FOLDS) {
    const Offset kernel = Across{sizes.axes.w}.kernel(), folded = kernel - held_kernel(sizes);
    Column shared = no_cells();
    each_column(source, strip, sizes, 0, pitch + folded, [&](Offset position, const Column& column) {
      if (position >= columns && position < kernel) return merge_into(shared, column);
      keep(position < columns ? position : position - folded, column);
    });
    keep(columns + strip.worker, shared);
  } else {
    each_column(source, strip, sizes, 0, pitch, keep);
  }
}

// The state of each whole segment, by which a long middle takes a fraction of the reads.
DEVICE void total_segments(State* totals, const State* lines, const Strip& strip, const Sizes& sizes) {
  for (int segment = strip.worker; segment < ROWS * int(sizes.pitch) / SEGMENT; segment += WORKERS) {
    const State* cells = lines + segment * SEGMENT * LANES;
    State total = cells[0];
    UNROLLED_FOR(i, SEGMENT - 1) total = Reduce::merge(total, cells[(i + 1) * LANES]);
    totals[segment * LANES] = total;
  }
}

DEVICE Several<State, SEGMENT> reduce_segment(const State* lines, const State* totals, int segment, int kernel) {
  const auto get = [&](int i) { return lines[(segment * SEGMENT + i) * LANES]; };
  const int whole = USES_TOTALS ? kernel / SEGMENT : 1;
  State middle = merged(get(SEGMENT - 1), 1, whole, [&](int i) { return totals[(segment + i) * LANES]; });
  middle = merged(middle, whole * SEGMENT, kernel, get);
  return windows_around<SEGMENT>(middle, kernel, get);
}

DEVICE Offset tap_of(Offset cell, const Window& window, const Sizes& sizes) {
  const WindowAxes& axes = sizes.axes;
  const Offset row = divide(cell, sizes.width), d = divide(row, sizes.height);
  const Offset h = row - d * axes.h.size(), w = cell - row * axes.w.size();
  return window.index_of(axes, axes.d.rank_in(window.d, d), h - window.h.cell, w - window.w.cell);
}

DEVICE void store(OUTPUT* target, Index* indices, State state, const Strip& strip, const Sizes& sizes, Offset h,
                  Offset w) {
  const WindowAxes& axes = sizes.axes;
  if (!Down{axes.h}.find_result(h) || !Across{axes.w}.find_result(w) || !strip.real) return;
  const Window window = window_at(axes, strip.d, h, w);
  constexpr Reduction REMAINING = BACKWARD && !UNIFORM_DIVISOR ? Reduction::Sum : KIND;
  target[offset_of(BACKWARD ? sizes.cells : sizes.windows, strip.d, h, w)] =
      convert<OUTPUT>(pooled_value<REMAINING, OMIT, OUTPUT, Reduce>(state, window.divisor(axes)));
  if constexpr (LOCATED) {
    const Offset cell = position_of(state);
    indices[offset_of(sizes.indices, strip.d, h, w)] = INDICES == Indices::Tap ? tap_of(cell, window, sizes) : cell;
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, LEAST_BLOCKS)
    pool_wide(const INPUT* __restrict__ source, OUTPUT* __restrict__ target, Index* __restrict__ indices,
              const Sizes sizes) {
  const Strip strip(sizes);
  source = strip.plane_in(source, BACKWARD ? sizes.windows : sizes.cells, BACKWARD ? WINDOWS_STEP_C : CELLS_STEP_C);
  target = strip.plane_in(target, BACKWARD ? sizes.cells : sizes.windows, BACKWARD ? CELLS_STEP_C : WINDOWS_STEP_C);
  if (LOCATED) indices = strip.plane_in(indices, sizes.indices, ARGMAX_STEP_C);
  State *lines = strip.shared<State>(0), *results = strip.shared<State>(sizes.second_part);
  State* totals = strip.shared<State>(sizes.third_part);

  reduce_columns(lines, source, strip, sizes);
  if constexpr (USES_TOTALS) {
    __syncthreads();
    total_segments(totals, lines, strip, sizes);
  }
  // A round of segments at a time. Their results change hands, so that neighbouring threads store neighbouring ones.
  const u32 segments = ROWS * sizes.segments.value;
  for (u32 first = 0; first < segments; first += WORKERS) {
    __syncthreads();
    if (u32 row = first + strip.worker; row < segments) {
      const int segment = sizes.segments.take(row);
      const auto states =
          reduce_segment(lines, totals, row * (u32(sizes.pitch) / SEGMENT) + segment, held_kernel(sizes));
      UNROLLED_FOR(i, SEGMENT) results[(strip.worker * SEGMENT + i) * LANES] = states[i];
    }
    __syncthreads();
    _Pragma("unroll 3") for (int i = strip.worker; i < SEGMENT * min(segments - first, u32(WORKERS)); i += WORKERS) {
      u32 row = first * SEGMENT + i;
      const u32 column = sizes.columns.take(row);
      store(target, indices, results[i * LANES], strip, sizes, strip.h + row, strip.w + column);
    }
  }
}
