// Post-processing's view of its input, raw heads or decoded rows, and of its output.
#pragma once

#include "core/suppression/ranking.h"

namespace yolo {

// Decoded rows [B, N, channels] are treated as one head with one anchor and one line, to which no function is applied.
template <class T>
struct Predictions {
  using Real = RealOf<T>;

  Heads<T> heads;
  bool raw, has_objectness, multi_label, filtered;
  Real threshold;
  Table<uint32_t, 40> wanted;  // a bit for each class, if `filtered`

  YC_INLINE Real probability(Real value) const { return raw ? sigmoid(value) : value; }
  YC_INLINE int first_class() const { return has_objectness ? kFirstClass : kObjectness; }
  YC_INLINE bool wants(int label) const { return !filtered || (wanted[label / 32] >> label % 32 & 1); }

  YC_INLINE Corners<Real> corners(Place at) const {
    return corners_of(raw ? decode_box(heads, at).box : box_channels(heads.logits(at)));
  }

  YC_INLINE bool has_box(Place at) const {
    const Corners<Real> box = corners(at);
    return box.x1 == box.x1 && box.y1 == box.y1 && box.x2 == box.x2 && box.y2 == box.y2;
  }

  YC_INLINE typename Ranking<Real>::Key key(Real score, int row, int label) const {
    return Ranking<Real>::key(score, uint32_t(row) * uint32_t(heads.classes) + uint32_t(label));
  }

  int64_t most_candidates() const { return int64_t{heads.rows.value} * (multi_label ? heads.classes : 1); }
};

template <class Real>
struct Detection {
  Corners<Real> box;
  Real score;
  int label, row;

  static YC_INLINE Detection padding() { return {{}, 0, -1, -1}; }
};

template <class T, class Real = RealOf<T>>
YC_INLINE Detection<Real> detection_of(const Predictions<T>& predictions, int image, typename Ranking<Real>::Key key) {
  const uint32_t index = Ranking<Real>::index(key), classes = predictions.heads.classes;
  const int row = int(index / classes);
  return {predictions.corners(predictions.heads.place(image, row)), Ranking<Real>::score(key), int(index % classes),
          row};
}

template <class Real>
struct Selection {
  Real iou_threshold;
  bool agnostic;
  int max_detections, max_candidates;
  Real *boxes, *scores, *packed;
  int64_t *labels, *indices, *counts;

  explicit Selection(const PostprocessCall& call)
      : iou_threshold(Real(call.iou_threshold)),
        agnostic(call.agnostic),
        max_detections(int(call.max_detections)),
        max_candidates(int(std::min<int64_t>(call.max_candidates, INT_MAX))),
        boxes(call.boxes.as<Real>()),
        scores(call.scores.as<Real>()),
        packed(call.packed.as<Real>()),
        labels(call.labels.as<int64_t>()),
        indices(call.indices.as<int64_t>()),
        counts(call.counts.as<int64_t>()) {}

  YC_INLINE void write(int image, int position, const Detection<Real>& detection) const {
    const int64_t at = int64_t{image} * max_detections + position;
    Real* out = packed ? packed + 6 * at : boxes + 4 * at;
    out[0] = detection.box.x1, out[1] = detection.box.y1, out[2] = detection.box.x2, out[3] = detection.box.y2;
    if (packed) {
      out[4] = detection.score, out[5] = Real(detection.label);
    } else {
      scores[at] = detection.score, labels[at] = detection.label;
    }
    indices[at] = detection.row;
  }
};

inline Tensor rows_as_head(const Tensor& rows) {
  return {rows.data,
          rows.dtype,
          5,
          {rows.size[0], 1, 1, rows.size[1], rows.size[2]},
          {rows.stride[0], 0, 0, rows.stride[1], rows.stride[2]}};
}

// Calls `visit` with the call's Predictions and Selection.
template <class Backend, class Visit>
void visit_predictions(const Backend& backend, const PostprocessCall& call, const Visit& visit) {
  std::vector<uint32_t> wanted;
  if (call.wanted_classes) {
    wanted.resize(ceil_div(call.classes, 32));
    for (const int64_t label : *call.wanted_classes) {
      if (label >= 0 && label < call.classes) wanted[label / 32] |= 1u << label % 32;
    }
  }
  const auto with_heads = [&](const auto& heads) {
    using T = std::remove_pointer_t<decltype(heads.head[0].view.data)>;
    if (int64_t{heads.rows.value} * heads.classes > INT_MAX - 65536) {
      throw std::invalid_argument("rows times classes is above the limit of 2,147,418,111 for one image");
    }
    visit(Predictions<T>{heads,
                         call.spec != nullptr,
                         call.has_objectness,
                         call.multi_label,
                         call.wanted_classes.has_value(),
                         RealOf<T>(call.conf_threshold),
                         {backend, wanted}},
          Selection<RealOf<T>>(call));
  };
  if (call.spec) return visit_heads(backend, *call.spec, call.inputs, with_heads);
  const Spec one_anchor = {{{{1.0, 1.0}}}, {1.0}, call.classes, {1.0}, false};
  visit_heads(backend, one_anchor, {rows_as_head(call.inputs[0])}, with_heads);
}

}  // namespace yolo
