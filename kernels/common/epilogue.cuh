// What every convolution kernel does with its sums: bias, activation, pool.
//
//   result = leave(Reduce::join of enter(sum, bias) over the pool's window, bias, cells)
//
// Cells outside the convolution's result join as Reduce::identity(). With no pool, the window is the one sum.
#pragma once
#include "common/activation.cuh"

// An average divides by DIVISOR. If that is 0 the windows differ, and each divides by its own `cells`.
template <class Value, class Output, bool BIASED, Activation FUNCTION, Reduction POOLING, i64 DIVISOR = 0>
struct Epilogue {
  using Reduce = Reducer<POOLING, Value>;

  // Bias and most activations keep order, so they can come after an extreme, where there is less to do.
  static constexpr bool POOL_FIRST = selects(POOLING) && FUNCTION != Activation::Silu && FUNCTION != Activation::Gelu;

  DEVICE static Value enter(Value sum, Value bias) { return POOL_FIRST ? sum : activated(sum, bias); }

  DEVICE static Value leave(Value pooled, Value bias, Value cells = 1) {
    if constexpr (POOLING == Reduction::Avg && DIVISOR > 0 && (DIVISOR & (DIVISOR - 1)) == 0) {
      return pooled * (Value(1) / DIVISOR);  // exact, so it needs no correction
    }
    if (POOL_FIRST) return activated(pooled, bias);
    return pooled_value<POOLING, false, Output, Reduce>(pooled, DIVISOR ? Value(DIVISOR) : cells);
  }

  DEVICE static Value activated(Value sum, Value bias) { return activate(FUNCTION, BIASED ? sum + bias : sum); }
};

// The cells that an average counts in a window along an axis of `size` sums. An overhang never counts.
template <int KERNEL, int STRIDE, int BEFORE, bool COUNTS_PADDING>
DEVICE int counted_cells(int size, int after, int window) {
  const int start = window * STRIDE - BEFORE;
  return COUNTS_PADDING ? min(KERNEL, size + after - start) : max(min(start + KERNEL, size) - max(start, 0), 0);
}

// The sum over a window's valid cells, scaled up to the whole filter's weight. No valid weight gives 0 / 0, NaN.
template <class Value>
DEVICE Value interpolated(Value sum, Value valid_weight, Value total_weight) {
  return sum / valid_weight * total_weight;
}
