// The input of `nms`, read in place.
#pragma once

#include <stdexcept>

#include "core/suppression/policies.h"
#include "core/suppression/ranking.h"

namespace yolo {

template <class Real>
struct ScoredBoxes {
  AnyArray boxes, scores;
  int64_t box_stride, coordinate_stride, score_stride;
  const int64_t* labels;
  int count;
  bool rotated;
  int64_t* keep;

  explicit ScoredBoxes(const NmsCall& call)
      : boxes(call.boxes.array()),
        scores(call.scores.array()),
        box_stride(call.boxes.stride[0]),
        coordinate_stride(call.boxes.stride[1]),
        score_stride(call.scores.stride[0]),
        labels(call.labels.as<int64_t>()),
        count(int(call.boxes.size[0])),
        rotated(call.boxes.size[1] == 5),
        keep(call.keep.as<int64_t>()) {
    if (call.boxes.size[0] > 1 << 30) throw std::invalid_argument("boxes has more than the limit of 2^30 rows");
  }

  YC_INLINE Real score(int index) const { return scores.get<Real>(index * score_stride); }

  YC_INLINE Coordinates<Real> coordinates(int index) const {
    const auto read = [&](int column) { return boxes.get<Real>(index * box_stride + column * coordinate_stride); };
    return {{read(0), read(1), read(2), read(3)}, rotated ? read(4) : 0};
  }
};

// Calls `visit` with the call's ScoredBoxes and overlap policy, unless there are no boxes.
template <class Visit>
int visit_scored_boxes(const NmsCall& call, const Visit& visit) {
  if (call.boxes.size[0] == 0) return 0;
  const auto in_precision = [&](auto real) {
    using Real = decltype(real);
    return visit_overlap<Real>(call.overlap,
                               [&](const auto& overlap) { return visit(ScoredBoxes<Real>(call), overlap); });
  };
  const bool wide = call.boxes.dtype == DType::kFloat64 || call.scores.dtype == DType::kFloat64;
  return wide ? in_precision(double{}) : in_precision(float{});
}

}  // namespace yolo
