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

  DEVICE StepWeights(WeightVector* weights, u32 step, u32 lane)
      : first(weights + step * (STEP_VECTORS * LANE_PITCH) + lane) {}

  DEVICE Value& at(u32 row, u32 column, u32 channel, u32 output) const {
    const u32 index = ((row * STEP_W + column) * STEP_CHANNELS + channel) * TILE_OUTPUTS + output;
    return first[index / VECTOR_WEIGHTS * LANE_PITCH].weights[index % VECTOR_WEIGHTS];
  }
};

DEVICE constexpr i64 magnitude(i64 step) { return step < 0 ? -step : step; }

// Whether an axis of the weight with this step lies inside the window's axes in memory.
DEVICE constexpr bool is_inside_window(i64 step) {
  return step != 0 && magnitude(step) < magnitude(WEIGHT_STEP_W ? WEIGHT_STEP_W : WEIGHT_STEP_H);
}

// The index-th term of a pass, counted as the weight lies in memory.
DEVICE Term term_of(u32 index) {
  constexpr bool CHANNELS_INSIDE = is_inside_window(WEIGHT_STEP_CHANNEL);
  Term term;
  if (CHANNELS_INSIDE) term.channel = take_digit(index, PASS_CHANNELS);
  term.w = take_digit(index, PASS_W);
  term.h = take_digit(index, PASS_H);
  term.d = take_digit(index, PASS_D);
  if (!CHANNELS_INSIDE) term.channel = index;
  return term;
}

// Copies one weight of the block's output-th filter. Filters past the last are zeros, and their sums are dropped.
DEVICE void stage_weight(WeightVector* weights, const OUTPUT* weight, Corner block, Term pass, u32 index, u32 output) {
  const Term term = term_of(index), whole = pass + term;
  if (!whole.exists()) return;
  const Index group = block.group + output / BLOCK_FILTERS, filter = block.filter + output % BLOCK_FILTERS;
  const bool real =
      (GROUPS % BLOCK_GROUPS == 0 || group < GROUPS) && (GROUP_FILTERS % BLOCK_FILTERS == 0 || filter < GROUP_FILTERS);
  const OUTPUT* tap = weight + (whole.channel * Index(WEIGHT_STEP_CHANNEL) + whole.d * Index(WEIGHT_STEP_D) +
                                whole.h * Index(WEIGHT_STEP_H) + whole.w * Index(WEIGHT_STEP_W));
  const OUTPUT value = real ? tap[group * WEIGHT_STEP_GROUP + filter * WEIGHT_STEP_FILTER] : OUTPUT{};

  u32 channel_step = term.channel, row_step = term.h, column_step = term.w;
  const u32 channel = take_digit(channel_step, STEP_CHANNELS);
  const u32 row = take_digit(row_step, STEP_H), column = take_digit(column_step, STEP_W);
  const u32 step = ((channel_step * PASS_D + term.d) * ROW_STEPS + row_step) * COLUMN_STEPS + column_step;
  StepWeights(weights, step, output / TILE_OUTPUTS).at(row, column, channel, output % TILE_OUTPUTS) =
      convert<Value>(value);
}

// Neighbouring threads read neighbouring weights: a gather across filters would cost a cache line a thread.
DEVICE void stage_weights(WeightVector* weights, const OUTPUT* weight, Corner block, Term pass) {
  constexpr int TERMS = PASS_CHANNELS * PASS_D * PASS_H * PASS_W, OUTPUTS = LANES * TILE_OUTPUTS;
  constexpr bool FILTERS_INSIDE = is_inside_window(GROUP_FILTERS > 1 ? WEIGHT_STEP_FILTER : WEIGHT_STEP_GROUP);
  constexpr int INNER = FILTERS_INSIDE ? OUTPUTS : TERMS, OUTER = FILTERS_INSIDE ? TERMS : OUTPUTS, BATCH = 16;
  using Outer = Deal<OUTER, THREADS / least(INNER, THREADS), BATCH>;
  using Inner = Deal<INNER, THREADS, least(BATCH / Outer::BATCH_ROUNDS, 4)>;

  u32 outer_hand = threadIdx.x;
  const u32 inner_hand = take_digit(outer_hand, Inner::HANDS);
  if (outer_hand >= Outer::HANDS) return;
  Inner::each(inner_hand, [&](u32 inner) {
    Outer::each(outer_hand, [&](u32 outer) {
      stage_weight(weights, weight, block, pass, FILTERS_INSIDE ? outer : inner, FILTERS_INSIDE ? inner : outer);
    });
  });
}
