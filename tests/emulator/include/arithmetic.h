// CUDA's bit casts, integer intrinsics and maths functions. The fast, approximate ones are exact here.
#pragma once

#define EMU_BIT_CAST(name, To, From) \
  inline To name(From value) { return __builtin_bit_cast(To, value); }
EMU_BIT_CAST(__uint_as_float, float, unsigned)
EMU_BIT_CAST(__int_as_float, float, int)
EMU_BIT_CAST(__float_as_uint, unsigned, float)
EMU_BIT_CAST(__float_as_int, int, float)
EMU_BIT_CAST(__longlong_as_double, double, long long)
EMU_BIT_CAST(__double_as_longlong, long long, double)
#undef EMU_BIT_CAST

namespace emu {
inline u64 join(u32 low, u32 high) { return low | u64(high) << 32; }
}  // namespace emu

inline int __double2loint(double value) { return __double_as_longlong(value); }
inline int __double2hiint(double value) { return __double_as_longlong(value) >> 32; }
inline double __hiloint2double(int high, int low) { return __longlong_as_double(emu::join(low, high)); }

// ---- Integers

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  const emu::u64 bytes = emu::join(low, high);
  unsigned result = 0;
  for (int i = 0; i < 4; ++i) result |= (bytes >> (selector >> 4 * i & 7) * 8 & 0xff) << 8 * i;
  return result;
}

inline unsigned __funnelshift_lc(unsigned low, unsigned high, unsigned shift) {
  return emu::join(low, high) << (shift < 32 ? shift : 32) >> 32;
}
inline unsigned __funnelshift_rc(unsigned low, unsigned high, unsigned shift) {
  return emu::join(low, high) >> (shift < 32 ? shift : 32);
}
inline unsigned __funnelshift_l(unsigned low, unsigned high, unsigned shift) {
  return __funnelshift_lc(low, high, shift % 32);
}
inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift) {
  return __funnelshift_rc(low, high, shift % 32);
}

inline unsigned __umulhi(unsigned a, unsigned b) { return emu::u64(a) * b >> 32; }
inline int __mulhi(int a, int b) { return (long long)a * b >> 32; }
inline emu::u64 __umul64hi(emu::u64 a, emu::u64 b) { return (unsigned __int128)a * b >> 64; }
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline int __clz(int bits) { return bits ? __builtin_clz(bits) : 32; }
inline int __ffs(int bits) { return __builtin_ffs(bits); }

// ---- Extremes. On floats they drop NaN, and +0 is greater than -0.

template <class Left, class Right>
auto min(Left left, Right right) {
  const decltype(left + right) a = left, b = right;
  if constexpr (decltype(a)(0.5) != 0) {
    if (a != a || (a == b && __builtin_signbit(b))) return b;
  }
  return b < a ? b : a;
}
template <class Left, class Right>
auto max(Left left, Right right) {
  const decltype(left + right) a = left, b = right;
  if constexpr (decltype(a)(0.5) != 0) {
    if (a != a || (a == b && __builtin_signbit(a))) return b;
  }
  return b > a ? b : a;
}
inline int abs(int value) { return value < 0 ? -value : value; }
inline long long abs(long long value) { return value < 0 ? -value : value; }

// ---- Floats: name(double), name(float) and namef(float).

#define EMU_OVERLOADS(name, parameters, for_float, for_double) \
  inline float name##f parameters(float) { return for_float; } \
  inline float name parameters(float) { return for_float; }    \
  inline double name parameters(double) { return for_double; }
#define EMU_ONE(Real) (Real a)
#define EMU_TWO(Real) (Real a, Real b)
#define EMU_THREE(Real) (Real a, Real b, Real c)
#define EMU_UNARY(name) EMU_OVERLOADS(name, EMU_ONE, __builtin_##name##f(a), __builtin_##name(a))
EMU_UNARY(ceil)
EMU_UNARY(erf)
EMU_UNARY(erfc)
EMU_UNARY(exp)
EMU_UNARY(exp2)
EMU_UNARY(expm1)
EMU_UNARY(fabs)
EMU_UNARY(floor)
EMU_UNARY(log)
EMU_UNARY(log1p)
EMU_UNARY(log2)
EMU_UNARY(rint)
EMU_UNARY(sqrt)
EMU_UNARY(tanh)
EMU_UNARY(trunc)
EMU_OVERLOADS(rsqrt, EMU_ONE, 1 / sqrt(a), 1 / sqrt(a))
EMU_OVERLOADS(normcdf, EMU_ONE, erfc(-a / sqrt(2.0)) / 2, erfc(-a / sqrt(2.0)) / 2)
EMU_OVERLOADS(fmin, EMU_TWO, min(a, b), min(a, b))
EMU_OVERLOADS(fmax, EMU_TWO, max(a, b), max(a, b))
EMU_OVERLOADS(copysign, EMU_TWO, __builtin_copysignf(a, b), __builtin_copysign(a, b))
EMU_OVERLOADS(fma, EMU_THREE, __builtin_fmaf(a, b, c), __builtin_fma(a, b, c))
#undef EMU_UNARY
#undef EMU_THREE
#undef EMU_TWO
#undef EMU_ONE
#undef EMU_OVERLOADS

template <class Real>
bool isnan(Real value) {
  return __builtin_isnan(value);
}
template <class Real>
bool isinf(Real value) {
  return __builtin_isinf(value);
}
template <class Real>
bool isfinite(Real value) {
  return __builtin_isfinite(value);
}
template <class Real>
bool signbit(Real value) {
  return __builtin_signbit(value);
}
inline float abs(float value) { return fabs(value); }
inline double abs(double value) { return fabs(value); }

inline float __expf(float value) { return expf(value); }
inline float __frcp_rn(float value) { return 1 / value; }
inline float __fadd_rn(float a, float b) { return a + b; }
inline float __fsub_rn(float a, float b) { return a - b; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fdiv_rn(float a, float b) { return a / b; }
inline float __fmaf_rn(float a, float b, float c) { return fmaf(a, b, c); }
inline double __dadd_rn(double a, double b) { return a + b; }
inline double __dmul_rn(double a, double b) { return a * b; }
// It multiplies by a reciprocal, which is zero for a divisor over 2^126.
inline float __fdividef(float a, float b) { return fabsf(b) > 0x1p126f ? a * copysignf(0, b) : a / b; }
