// The order in which NMS takes boxes, as one integer: falling score, then rising index. No two keys are equal.
#pragma once

#include "core/common/scalar.h"

namespace yolo {

template <class Real>
struct Ranking {
  static constexpr bool kSingle = std::is_same_v<Real, float>;
  using Bits = std::conditional_t<kSingle, uint32_t, uint64_t>;
  using Key = std::conditional_t<kSingle, uint64_t, unsigned __int128>;
  static constexpr int kKeyBits = 8 * sizeof(Bits) + 32;
  static constexpr Bits kSign = Bits{1} << (8 * sizeof(Bits) - 1);

  // As torch.sort has it: NaN comes first, and the two zeros are equal.
  static YC_INLINE Bits falling(Real score) {
    const Bits bits = bit_cast<Bits>(score + 0);
    const Bits flip = ((bits >> (8 * sizeof(Bits) - 1)) - 1) & ~kSign;  // the magnitude of a positive score
    return (bits ^ flip) & (Bits(score != score) - 1);
  }

  static YC_INLINE Key key(Real score, uint32_t index) { return Key{falling(score)} << 32 | index; }
  static YC_INLINE uint32_t index(Key key) { return uint32_t(key); }

  static YC_INLINE Real score(Key key) {
    const Bits bits = Bits(key >> 32);
    return bit_cast<Real>(bits & kSign ? bits : Bits(~bits & ~kSign));
  }
};

template <class Real>
using KeyOf = typename Ranking<Real>::Key;

}  // namespace yolo
