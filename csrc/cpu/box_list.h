// Boxes arranged for the question "does this box clash with any of them?", which is put to 16 at a time.
#pragma once

#include <array>
#include <vector>

#include "core/suppression/policies.h"

namespace yolo {

template <class Overlap>
class BoxList {
 public:
  using Shape = typename Overlap::Shape;

  int size() const { return size_; }

  YC_INLINE Shape operator[](int index) const { return blocks_[index / kLanes][index % kLanes]; }

  YC_INLINE void add(const Shape& shape) {
    const int lane = size_++ % kLanes;
    if (lane == 0) blocks_.emplace_back();
    const Fields fields = bit_cast<Fields>(shape);
    for (int field = 0; field < kFields; ++field) blocks_.back().values[field][lane] = fields[field];
  }

  YC_INLINE bool clashes(const Overlap& overlap, const Shape& shape) const {
    for (const Block& block : blocks_) {
      unsigned suspects = 0;
#pragma GCC unroll 1  // unrolled first, the loop would no longer vectorise
      for (int lane = 0; lane < kLanes; ++lane) {
        suspects |= kLaneBits[lane] & (0u - overlap.may_clash(shape, block[lane]));
      }
      if (!overlap.needs_contact()) suspects = (1u << kLanes) - 1;
      for (; suspects; suspects &= suspects - 1) {
        if (overlap.clashes(shape, block[__builtin_ctz(suspects)])) return true;
      }
    }
    return false;
  }

 private:
  using Real = typename Overlap::Real;
  static constexpr int kLanes = 16, kFields = sizeof(Shape) / sizeof(Real);
  using Fields = std::array<Real, kFields>;

  // SSE2 cannot shift each lane by its own amount.
  static constexpr unsigned kLaneBits[kLanes] = {1,   2,   4,    8,    16,   32,   64,    128,
                                                 256, 512, 1024, 2048, 4096, 8192, 16384, 32768};

  struct Block {
    Real values[kFields][kLanes];

    // Spare lanes clash with nothing.
    YC_INLINE Block() {
      for (auto& lanes : values) std::fill_n(lanes, kLanes, Real(NAN));
    }

    YC_INLINE Shape operator[](int lane) const { return gather(lane, std::make_index_sequence<kFields - 4>()); }

    template <size_t... kOthers>
    YC_INLINE Shape gather(int lane, std::index_sequence<kOthers...>) const {
      return {{values[0][lane], values[1][lane], values[2][lane], values[3][lane]}, values[4 + kOthers][lane]...};
    }
  };

  std::vector<Block> blocks_;
  int size_ = 0;
};

}  // namespace yolo
