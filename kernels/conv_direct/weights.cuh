// A pass's weights in shared memory, in the order in which a step multiplies them: [step][vector][lane].
#pragma once
#include "conv_direct/tile.cuh"

constexpr int VECTOR_WEIGHTS = 16 / sizeof(Value);
struct alignas(16) WeightVector {
  Value weights[VECTOR_WEIGHTS];
};

constexpr int STEP_VECTORS = ceil_div(STEP_H * STEP_W * STEP_CHANNELS * TILE_OUTPUTS, VECTOR_WEIGHTS);
// Odd, so that the taps of one filter lie in different banks while they are written.
constexpr int LANE_PITCH = LANES | 1;
static_assert(WEIGHT_BYTES == CHANNEL_STEPS * PASS_D * ROW_STEPS * COLUMN_STEPS * STEP_VECTORS * LANE_PITCH * 16);

// One lane's weights for one step.
struct StepWeights {
  WeightVector* first;

  DEVICE StepWeights after(u32 steps) const { return {first + steps * (STEP_VECTORS * LANE_PITCH)}; }

  DEVICE Value& at(u32 row, u32 column, u32 channel, u32 output) const {
    const u32 index = ((row * STEP_W + column) * STEP_CHANNELS + channel) * TILE_OUTPUTS + output;
    return first[index / VECTOR_WEIGHTS * LANE_PITCH].weights[index % VECTOR_WEIGHTS];
  }
};

// Whether an axis of the weight with this step lies inside the window's axes in memory.
DEVICE constexpr bool is_inside_window(i64 step) {
  return step != 0 && magnitude(step) < magnitude(WEIGHT_STEP_W ? WEIGHT_STEP_W : WEIGHT_STEP_H);
}

constexpr int PASS_TERMS = PASS_CHANNELS * PASS_D * PASS_H * PASS_W;

// The index-th term of a pass, counted as the weight lies in memory.
DEVICE Term term_of(u32 index) {
  constexpr int INNER = is_inside_window(WEIGHT_STEP_CHANNEL) ? PASS_CHANNELS : 1;
  Term term;
  term.channel = take_digit_below<INNER, PASS_TERMS>(index);
  term.w = take_digit_below<PASS_W, PASS_TERMS / INNER>(index);
  term.h = take_digit_below<PASS_H, PASS_TERMS / INNER / PASS_W>(index);
  term.d = take_digit_below<PASS_D, PASS_TERMS / INNER / PASS_W / PASS_H>(index);
  term.channel += index;
  return term;
}

// One term's weights for each of a lane's outputs.
struct LaneWeights {
  WEIGHT of_output[TILE_OUTPUTS];
};

// Filters past the last are zeros, and their sums are dropped.
DEVICE LaneWeights read_weights(const WEIGHT* weight, Corner block, Term term, u32 lane) {
  const int group = block.group + lane_group(lane), filter = block.filter + lane_filter(lane);
  const WEIGHT* tap = weight + term.weight_offset();
  const WEIGHT* first = tap + (group * Index(WEIGHT_STEP_GROUP) + filter * Index(WEIGHT_STEP_FILTER));
  LaneWeights read = {};
  UNROLLED_FOR(output, TILE_OUTPUTS) {
    const i64 offset = output / TILE_FILTERS * i64(WEIGHT_STEP_GROUP) + output % TILE_FILTERS * i64(WEIGHT_STEP_FILTER);
    if (term.exists() && filter_exists(group, filter + output)) read.of_output[output] = first[offset];
  }
  return read;
}

DEVICE void write_weights(WeightVector* weights, Term term, u32 lane, const LaneWeights& read) {
  u32 channel_step = term.channel, row_step = term.h, column_step = term.w;
  const u32 channel = take_digit_below<STEP_CHANNELS, PASS_CHANNELS>(channel_step);
  const u32 row = take_digit_below<STEP_H, PASS_H>(row_step);
  const u32 column = take_digit_below<STEP_W, PASS_W>(column_step);
  const u32 step = ((channel_step * PASS_D + term.d) * ROW_STEPS + row_step) * COLUMN_STEPS + column_step;
  constexpr int RUN = least(lowest_bit(TILE_OUTPUTS), VECTOR_WEIGHTS);
  UNROLLED_FOR(run, TILE_OUTPUTS / RUN) {
    const auto values = Vector<Value, RUN>::of([&](int i) { return read.of_output[run * RUN + i]; });
    values.store(&StepWeights{weights + lane}.after(step).at(row, column, channel, run * RUN));
  }
}

// Neighbouring threads read neighbouring weights: a gather across filters would cost a cache line a thread.
DEVICE void stage_weights(WeightVector* weights, const WEIGHT* weight, Corner block, Term pass) {
  constexpr bool LANES_INSIDE = is_inside_window(GROUP_FILTERS > 1 ? WEIGHT_STEP_FILTER : WEIGHT_STEP_GROUP);
  constexpr int INNER = LANES_INSIDE ? LANES : PASS_TERMS, OUTER = LANES_INSIDE ? PASS_TERMS : LANES;
  constexpr int BATCH = ceil_div(16, TILE_OUTPUTS);
  using Outer = Deal<OUTER, THREADS / least(INNER, THREADS), BATCH>;
  using Inner = Deal<INNER, THREADS, BATCH / Outer::BATCH_ROUNDS>;

  if (threadIdx.x >= Inner::HANDS * Outer::HANDS) return;
  Inner::each(Inner::hand<1, Outer::HANDS>(), [&](u32 inner) {
    const auto term = [&](u32 outer) { return term_of(LANES_INSIDE ? outer : inner); };
    const auto lane = [&](u32 outer) { return LANES_INSIDE ? inner : outer; };
    Outer::move(
        Outer::hand<Inner::HANDS, 1>(),
        [&](u32 outer) { return read_weights(weight, block, pass + term(outer), lane(outer)); },
        [&](u32 outer, const LaneWeights& read) { write_weights(weights, term(outer), lane(outer), read); });
  });
}
