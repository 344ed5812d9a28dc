// What every convolution kernel does with its sums: bias, activation, pool.
//
//   result = leave(Reduce::join of enter(sum, bias) over the pool's window, bias, divisor)
//
// Cells outside the convolution's result join as Reduce::identity(). With no pool, the window is the one sum.
#pragma once
#include "common/activation.cuh"

template <class Value, class Output, bool BIASED, Activation FUNCTION, Reduction POOLING>
struct Epilogue {
  using Reduce = Reducer<POOLING, Value>;

  // Bias and most activations keep order, so they can come after an extreme, where there is less to do.
  static constexpr bool POOL_FIRST = selects(POOLING) && FUNCTION != Activation::Silu && FUNCTION != Activation::Gelu;

  DEVICE static Value enter(Value sum, Value bias) { return POOL_FIRST ? sum : activated(sum, bias); }

  DEVICE static Value leave(Value pooled, Value bias, Value divisor = 1) {
    return POOL_FIRST ? activated(pooled, bias) : pooled_value<POOLING, false, Output, Reduce>(pooled, divisor);
  }

  DEVICE static Value activated(Value sum, Value bias) { return activate(FUNCTION, BIASED ? sum + bias : sum); }
};

// The sum over a window's valid cells, scaled up to the whole filter's weight. No valid weight gives 0 / 0, NaN.
template <class Value>
DEVICE Value interpolated(Value sum, Value valid_weight, Value total_weight) {
  return sum / valid_weight * total_weight;
}
