// Stands in for CUDA's header.
#pragma once

#include <cstdint>

struct __nv_bfloat16 {
  uint16_t bits;
};

inline __nv_bfloat16 __float2bfloat16_rn(float value) {
  if (value != value) return {0x7fff};
  const auto bits = __builtin_bit_cast(uint32_t, value), kept = bits >> 16, dropped = bits & 0xffff;
  return {uint16_t(kept + (dropped > 0x8000 || (dropped == 0x8000 && kept % 2)))};
}

inline uint16_t __bfloat16_as_ushort(__nv_bfloat16 value) { return value.bits; }
