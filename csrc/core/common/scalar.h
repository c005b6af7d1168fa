// The storage types of tensors, and the type that arithmetic on each is done in.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#define YC_INLINE __host__ __device__ __forceinline__
#else
#define YC_INLINE inline __attribute__((always_inline))
#endif

namespace yolo {

enum class DType : int { kFloat32, kFloat16, kBFloat16, kFloat64 };

struct Half {
  uint16_t bits;
};

struct BFloat16 {
  uint16_t bits;
};

template <class T>
using RealOf = std::conditional_t<std::is_same_v<T, double>, double, float>;

template <class To, class From>
YC_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

// The host conversions select instead of branching, so that loops over them vectorise.
YC_INLINE float widen(float value) { return value; }
YC_INLINE double widen(double value) { return value; }
YC_INLINE float widen(BFloat16 value) { return bit_cast<float>(uint32_t{value.bits} << 16); }

YC_INLINE float widen(Half value) {
#ifdef __CUDA_ARCH__
  return __half2float(__ushort_as_half(value.bits));
#else
  const uint32_t bits = value.bits, magnitude = bits & 0x7fff;
  const uint32_t rebiased = (magnitude << 13) + (magnitude >= 0x7c00 ? 224u << 23 : 112u << 23);
  const uint32_t subnormal = bit_cast<uint32_t>(float(int32_t(magnitude)) * 0x1p-24f);
  return bit_cast<float>((magnitude < 0x400 ? subnormal : rebiased) | (bits & 0x8000) << 16);
#endif
}

// Rounds to nearest, ties to even.
template <class T>
YC_INLINE T narrow(RealOf<T> value) {
  return value;
}

template <>
YC_INLINE BFloat16 narrow<BFloat16>(float value) {
#ifdef __CUDA_ARCH__
  return {__bfloat16_as_ushort(__float2bfloat16_rn(value))};
#else
  const uint32_t bits = bit_cast<uint32_t>(value);
  return {uint16_t((value != value ? 0x7fc00000 : bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
#endif
}

template <>
YC_INLINE Half narrow<Half>(float value) {
#ifdef __CUDA_ARCH__
  return {__half_as_ushort(__float2half_rn(value))};
#else
  const uint32_t bits = bit_cast<uint32_t>(value), magnitude = bits & 0x7fffffff;
  const uint32_t normal = (magnitude - (112u << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  // Floats next to 0.5 are 2^-24 apart, like subnormal halves, so the addition does the rounding.
  const uint32_t subnormal = bit_cast<uint32_t>(bit_cast<float>(magnitude) + 0.5f) - (126u << 23);
  const uint32_t finite = magnitude < 113u << 23 ? subnormal : normal;
  const uint32_t special = magnitude > 0x7f800000 ? 0x7e00 : 0x7c00;
  return {uint16_t((magnitude < 143u << 23 ? finite : special) | (bits >> 16 & 0x8000))};
#endif
}

// A floating-point array whose type is known at run time only. It saves template instances where reads are few.
struct AnyArray {
  void* data = nullptr;
  DType dtype = DType::kFloat32;

  template <class Real>
  YC_INLINE Real get(int64_t index) const {
    if (dtype == DType::kFloat32) return Real(static_cast<const float*>(data)[index]);
    if (dtype == DType::kFloat16) return Real(widen(static_cast<const Half*>(data)[index]));
    if (dtype == DType::kBFloat16) return Real(widen(static_cast<const BFloat16*>(data)[index]));
    return Real(static_cast<const double*>(data)[index]);
  }

  template <class Real>
  YC_INLINE Real get_or(int64_t index, Real absent) const {
    return data ? get<Real>(index) : absent;
  }

  YC_INLINE void set(int64_t index, double value) const {
    if (dtype == DType::kFloat32) static_cast<float*>(data)[index] = float(value);
    if (dtype == DType::kFloat16) static_cast<Half*>(data)[index] = narrow<Half>(float(value));
    if (dtype == DType::kBFloat16) static_cast<BFloat16*>(data)[index] = narrow<BFloat16>(float(value));
    if (dtype == DType::kFloat64) static_cast<double*>(data)[index] = value;
  }
};

// Calls `visit` with a value of the storage type.
template <class Visit>
void visit_dtype(DType dtype, const Visit& visit) {
  if (dtype == DType::kFloat32) visit(float{});
  if (dtype == DType::kFloat16) visit(Half{});
  if (dtype == DType::kBFloat16) visit(BFloat16{});
  if (dtype == DType::kFloat64) visit(double{});
}

}  // namespace yolo
