// Activations and their slopes. NaN stays NaN. With a constant `activation`, only its own case is compiled.
#pragma once
#include "common/reducer.cuh"

// None, then the order of ACTIVATIONS in problem.py.
enum class Activation { None, Relu, Relu6, LeakyRelu, Silu, Gelu, Sigmoid, Tanh };

constexpr double LEAKY_SLOPE = 0.01;
constexpr double SQRT_HALF = 0.70710678118654752440;
constexpr double NORMAL_PEAK = 0.39894228040143267794;

DEVICE float exponential(float v) { return expf(v); }
DEVICE double exponential(double v) { return exp(v); }
DEVICE float hyperbolic_tangent(float v) { return tanhf(v); }
DEVICE double hyperbolic_tangent(double v) { return tanh(v); }
DEVICE float normal_share(float v) { return 0.5f + 0.5f * erff(v * float(SQRT_HALF)); }
DEVICE double normal_share(double v) { return 0.5 + 0.5 * erf(v * SQRT_HALF); }

// A full float division is a subroutine call. This one is good to 2 units in the last place.
DEVICE float logistic(float v) { return __fdividef(1.f, 1.f + expf(-v)); }
DEVICE double logistic(double v) { return 1 / (1 + exp(-v)); }

template <class Value>
DEVICE Value activate(Activation activation, Value v) {
  switch (activation) {
    case Activation::Relu:
      return Extreme<Value, true, false>::join(v, 0);
    case Activation::Relu6:
      return Extreme<Value, false, false>::join(Extreme<Value, true, false>::join(v, 0), 6);
    case Activation::LeakyRelu:
      return v > 0 ? v : v * Value(LEAKY_SLOPE);
    case Activation::Silu:
      return v * logistic(v);
    case Activation::Gelu:
      return v * normal_share(v);
    case Activation::Sigmoid:
      return logistic(v);
    case Activation::Tanh:
      return hyperbolic_tangent(v);
    default:
      return v;
  }
}

// `gradient` times the slope at v. A flat stretch gives 0 whatever the gradient is.
template <class Value>
DEVICE Value times_slope(Activation activation, Value v, Value gradient) {
  switch (activation) {
    case Activation::Relu:
      return v <= 0 ? 0 : gradient;
    case Activation::Relu6:
      return v <= 0 || v >= 6 ? 0 : gradient;
    case Activation::LeakyRelu:
      return v > 0 ? gradient : gradient * Value(LEAKY_SLOPE);
    case Activation::Silu:
      return gradient * logistic(v) * (1 + v * logistic(-v));
    case Activation::Gelu:
      return gradient * (normal_share(v) + v * Value(NORMAL_PEAK) * exponential(v * v * Value(-0.5)));
    case Activation::Sigmoid:
      return gradient * logistic(v) * logistic(-v);
    case Activation::Tanh:
      return gradient * 4 * logistic(2 * v) * logistic(-2 * v);
    default:
      return gradient;
  }
}
