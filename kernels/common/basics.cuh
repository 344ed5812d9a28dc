// Integer types, loop macros and the few traits that every kernel needs, since no toolkit header is included.
#pragma once

#define DEVICE __device__ __forceinline__
#define UNROLLED _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")
#define UNROLLED_FOR(i, count) UNROLLED for (int i = 0; i < (count); ++i)

using i8 = signed char;
using i16 = short;
using i32 = int;
using i64 = long long;
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using f32 = float;
using f64 = double;

// What a tensor-core instruction multiplies.
enum class Operand { F16, BF16, TF32 };

template <class A, class B>
constexpr bool is_same = false;
template <class A>
constexpr bool is_same<A, A> = true;

template <bool FIRST, class A, class B>
struct Choice {
  using type = A;
};
template <class A, class B>
struct Choice<false, A, B> {
  using type = B;
};
template <bool FIRST, class A, class B>
using Either = typename Choice<FIRST, A, B>::type;

// The type that moves BYTES aligned bytes in one access.
template <int BYTES>
using Bits = Either<BYTES == 1, u8, Either<BYTES == 2, u16, Either<BYTES == 4, u32, Either<BYTES == 8, uint2, uint4>>>>;

template <class A, class B>
DEVICE constexpr auto ceil_div(A a, B b) {
  return (a + b - 1) / b;
}

template <class A, class B>
DEVICE constexpr auto round_up(A a, B multiple) {
  return ceil_div(a, multiple) * multiple;
}

// Splits the lowest digit off a mixed-radix number, such as a flat block index.
template <class Number, class Radix>
DEVICE Number take_digit(Number& number, Radix radix) {
  const Number rest = number / Number(radix), digit = number - rest * Number(radix);
  number = rest;
  return digit;
}

// A number that stays a constant expression as an `auto` parameter.
template <int NUMBER>
struct Constant {
  static constexpr int value = NUMBER;
  DEVICE constexpr operator int() const { return NUMBER; }
};

// For long loops: NVRTC can ignore the pragma on them, and their arrays then land on the stack.
template <int COUNT, class Body>
DEVICE void unrolled(Body body) {
  if constexpr (COUNT > 0) {
    unrolled<COUNT - 1>(body);
    body(Constant<COUNT - 1>{});
  }
}
