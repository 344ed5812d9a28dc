// What the tuned forward kernels derive from the planner's INPUT, KIND, OMIT and INDICES.
#pragma once
#include "common/reducer.cuh"

constexpr bool SELECTS = KIND == Reduction::Max || KIND == Reduction::Min;
constexpr bool LOCATED = INDICES != Indices::None;
using Index = Either<INDICES == Indices::Tap, u8, i64>;

// The cell that changes no result, which stands in for padding.
template <class Element = INPUT>
DEVICE Element neutral_cell() {
  if constexpr (OMIT || SELECTS) {
    return convert<Element>(Extreme<Either<is_half<Element>, f32, Element>, KIND == Reduction::Max, OMIT>::identity());
  } else {
    return {};
  }
}

// Where a state's extreme lies, if that is kept.
template <class State>
DEVICE auto position_of(const State& state) {
  if constexpr (LOCATED) {
    return state.at;
  } else {
    return 0;
  }
}
