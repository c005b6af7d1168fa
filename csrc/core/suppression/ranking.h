// The order in which NMS takes boxes, as one integer: falling score, then rising index. No two keys are equal.
#pragma once

#include "calls/suppression.h"
#include "core/suppression/overlap.h"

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

// The arguments of nms and batched_nms.
template <class Real>
struct ScoredBoxes {
  AnyArray boxes, scores;
  int64_t box_stride, corner_stride, score_stride;
  const int64_t* labels;
  int count;
  Real threshold;
  int64_t* keep;

  explicit ScoredBoxes(const NmsCall& call)
      : boxes(call.boxes.array()),
        scores(call.scores.array()),
        box_stride(call.boxes.stride[0]),
        corner_stride(call.boxes.stride[1]),
        score_stride(call.scores.stride[0]),
        labels(call.labels.as<int64_t>()),
        count(int(call.boxes.size[0])),
        threshold(Real(call.iou_threshold)),
        keep(call.keep.as<int64_t>()) {
    if (call.boxes.size[0] > 1 << 30) throw std::invalid_argument("boxes has more than the limit of 2^30 rows");
  }

  YC_INLINE Real score(int index) const { return scores.get<Real>(index * score_stride); }

  YC_INLINE Corners<Real> corners(int index) const {
    const int64_t first = index * box_stride;
    return {boxes.get<Real>(first), boxes.get<Real>(first + corner_stride), boxes.get<Real>(first + 2 * corner_stride),
            boxes.get<Real>(first + 3 * corner_stride)};
  }
};

template <class Visit>
int visit_scored_boxes(const NmsCall& call, const Visit& visit) {
  if (call.boxes.size[0] == 0) return 0;
  const bool wide = call.boxes.dtype == DType::kFloat64 || call.scores.dtype == DType::kFloat64;
  return wide ? visit(ScoredBoxes<double>(call)) : visit(ScoredBoxes<float>(call));
}

}  // namespace yolo
