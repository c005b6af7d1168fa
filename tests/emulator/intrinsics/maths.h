// The device's arithmetic, as inexact as CUDA's documentation allows, so that no test passes by the host's precision.
#pragma once

#include <math.h>

#include <cstdint>
#include <cstring>

#define __host__
#define __device__
#define __forceinline__ inline __attribute__((always_inline))

namespace emulator {

// Wrong by up to `ulps`, as a function of the value, and exact at powers of two.
inline float perturbed(float value, uint32_t ulps) {
  uint32_t bits;
  memcpy(&bits, &value, sizeof(bits));
  if (!(bits & 0x7fffff) || !isnormal(value) || fabsf(value) > 0x1p127f) return value;
  bits += (bits * 2654435761u >> 16) % (2 * ulps + 1) - ulps;
  memcpy(&value, &bits, sizeof(bits));
  return value;
}

// The compiler cannot fuse the operation that gave `value` with a later one.
template <class Real>
Real rounded(Real value) {
  const volatile Real stored = value;
  return stored;
}

inline float exponential(float x) { return perturbed(expf(x), 2); }

// The fast version rounds x log2(e) first, so its error grows with x.
inline float fast_exponential(float x) { return perturbed(exp2f(rounded(x * 1.44269504f)), 2); }

}  // namespace emulator

#define expf emulator::exponential
#define __expf emulator::fast_exponential

inline float __fmul_rn(float a, float b) { return emulator::rounded(a * b); }
inline double __dmul_rn(double a, double b) { return emulator::rounded(a * b); }
inline float __fdividef(float a, float b) { return fabsf(b) > 0x1p126f ? a * 0.0f : emulator::perturbed(a / b, 1); }
