// Elementary functions. The host's float versions are branch-free polynomials, because libm calls do not vectorise.
#pragma once

#include <math.h>

#include "core/common/scalar.h"

namespace yolo {

// Both return `value` when it is NaN, which fminf and fmaxf would hide.
template <class T>
YC_INLINE T at_least(T value, T low) {
  return value < low ? low : value;
}

template <class T>
YC_INLINE T at_most(T value, T high) {
  return value > high ? high : value;
}

template <class T>
YC_INLINE T clamp(T value, T low, T high) {
  return at_most(at_least(value, low), high);
}

// One instruction on either processor, for callers that do not care what a NaN gives.
template <class Real>
YC_INLINE Real lesser(Real a, Real b) {
#ifdef __CUDA_ARCH__
  return fmin(a, b);
#else
  return a < b ? a : b;
#endif
}

template <class Real>
YC_INLINE Real greater(Real a, Real b) {
#ifdef __CUDA_ARCH__
  return fmax(a, b);
#else
  return a > b ? a : b;
#endif
}

// `condition ? a : b`. GCC gives up vectorising a loop whose selects nest or hang on an option; bit masks are fine.
template <class Real>
YC_INLINE Real choose(bool condition, Real a, Real b) {
#ifndef __CUDA_ARCH__
  if constexpr (std::is_same_v<Real, float>) {
    const uint32_t mask = 0u - condition;
    return bit_cast<float>((bit_cast<uint32_t>(a) & mask) | (bit_cast<uint32_t>(b) & ~mask));
  }
#endif
  return condition ? a : b;
}

// A product that is never fused into a following addition, for decisions that must agree between devices.
// Host code is compiled with -ffp-contract=off.
template <class Real>
YC_INLINE Real rounded_product(Real a, Real b) {
#ifdef __CUDA_ARCH__
  if constexpr (std::is_same_v<Real, float>) {
    return __fmul_rn(a, b);
  } else {
    return __dmul_rn(a, b);
  }
#else
  return a * b;
#endif
}

YC_INLINE double exponential(double x) { return exp(x); }

YC_INLINE float exponential(float x) {
#ifdef __CUDA_ARCH__
  return expf(x);
#else
  // x = n ln 2 + r. Adding 1.5 * 2^23 rounds n to an integer and leaves it in the low bits.
  constexpr float kRounder = 0x1.8p23f, kLn2High = 0x1.62ep-1f, kLn2Low = 3.19461849e-5f;
  const float shifted = x * 1.44269504f + kRounder, n = shifted - kRounder;
  const float r = x - n * kLn2High - n * kLn2Low, r2 = r * r;
  const float tail = (1.0f / 24 + r * (1.0f / 120)) + r2 * (1.0f / 720 + r * (1.0f / 5040));
  const float series = 1 + (r + r2 * ((0.5f + r * (1.0f / 6)) + r2 * tail));
  const float result = series * bit_cast<float>((bit_cast<uint32_t>(shifted) + 127) << 23);
  return choose(x < -87.0f, 0.0f, choose(x > 88.0f, INFINITY, result));
#endif
}

YC_INLINE double reciprocal(double x) { return 1 / x; }

// For a normal number.
YC_INLINE float reciprocal(float x) {
#if defined(__CUDA_ARCH__) && defined(__NVCC__)
  float result;  // one instruction, within 1 ulp; __fdividef adds more, for subnormal numbers
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
#elif defined(__CUDA_ARCH__)
  return __fdividef(1.0f, x);  // the same bits, for compilers that take no PTX
#else
  return 1 / x;
#endif
}

// log(1 + x) = 2 atanh(x / (2 + x)), accurate to float precision for x in [-0.5, 1].
YC_INLINE float log_one_plus(float x) {
#ifdef __CUDA_ARCH__
  const float s = x * reciprocal(2 + x);  // a division would branch to a slow path
#else
  const float s = x / (2 + x);
#endif
  const float z = s * s;
  const float tail = 1.0f / 9 + z * (1.0f / 11 + z * (1.0f / 13));
  return 2 * s * (1 + z * (1.0f / 3 + z * (1.0f / 5 + z * (1.0f / 7 + z * tail))));
}

YC_INLINE double log_one_plus(double x) { return log1p(x); }

// For a positive, normal number.
YC_INLINE double logarithm(double x) { return log(x); }

YC_INLINE float logarithm(float x) {
  // Splits x into 2^octave times a mantissa in [0.75, 1.5).
  const uint32_t bits = bit_cast<uint32_t>(x);  // unsigned, since callers may pass a negative x and drop the result
  const int32_t octave = int32_t(bits - 0x3f400000) >> 23;
  const float mantissa = bit_cast<float>(bits - (uint32_t(octave) << 23));
  return float(octave) * 0.693147181f + log_one_plus(mantissa - 1);
}

// For a positive, normal base.
template <class Real>
YC_INLINE Real power(Real base, Real exponent) {
  return exponential(exponent * logarithm(base));
}

YC_INLINE double arctangent(double x) { return atan(x); }

YC_INLINE float arctangent(float x) {
#ifdef __CUDA_ARCH__
  return atanf(x);
#else
  // Turning by 45 or 90 degrees leaves a tangent within tan(π/8), where Taylor's series converges quickly.
  const float a = fabsf(x);
  const bool steep = a > 2.41421356f, flat = a < 0.41421356f;
  const float t = choose(steep, -1.0f, choose(flat, a, a - 1)) / choose(steep, a, choose(flat, 1.0f, a + 1)), z = t * t;
  const float tail = 1.0f / 9 - z * (1.0f / 11 - z * (1.0f / 13 - z * (1.0f / 15)));
  const float series = t * (1 - z * (1.0f / 3 - z * (1.0f / 5 - z * (1.0f / 7 - z * tail))));
  return copysignf(choose(steep, 1.57079633f, choose(flat, 0.0f, 0.785398163f)) + series, x);
#endif
}

template <class Real>
YC_INLINE Real sigmoid(Real logit) {
  return reciprocal(1 + exponential(-logit));
}

// σ(t), 1 − σ(t) and their negative logarithms, each without cancellation.
template <class Real>
struct Logistic {
  Real probability, complement;
  Real softplus_negated, softplus;  // softplus(−t) = −log σ(t), and softplus(t) = −log(1 − σ(t))

  YC_INLINE explicit Logistic(Real logit) {
    const Real odds = exponential(-fabs(logit)), larger = reciprocal(1 + odds), smaller = odds * larger;
    const Real shared = log_one_plus(odds);
    probability = choose(logit > 0, larger, smaller);
    complement = choose(logit > 0, smaller, larger);
    softplus_negated = choose(logit > 0, Real(0), -logit) + shared;
    softplus = choose(logit > 0, logit, Real(0)) + shared;
  }
};

// A function's value and its derivative at one point.
template <class Real>
struct Term {
  Real value, slope;
};

}  // namespace yolo
