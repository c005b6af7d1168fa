// Post-processing's view of its input, raw heads or decoded rows, and of its output.
//
// A candidate is one class of one row. Its key ranks it by score, then by row, then by class.
#pragma once

#include "core/suppression/policies.h"
#include "core/suppression/ranking.h"

namespace yolo {

template <class T>
struct Predictions {
  using Real = RealOf<T>;

  Heads<T> heads;  // decoded rows are one head with one anchor and one line
  bool raw = false, round_corners = false;
  int angle_channel = 0;  // 0 for upright boxes
  bool multi_label, filtered;
  Real threshold;
  Table<uint32_t, 40> wanted;  // a bit for each class, if `filtered`

  // `wanted_bits` must outlive this object.
  template <class Backend>
  Predictions(const Backend& backend, const Heads<T>& heads, const SelectionOptions& options,
              std::vector<uint32_t>& wanted_bits)
      : heads(heads),
        multi_label(options.multi_label),
        filtered(options.wanted_classes.has_value()),
        threshold(Real(options.conf_threshold)) {
    if (int64_t{heads.rows.value} * heads.classes > INT_MAX - 65536) {
      throw std::invalid_argument("rows times classes is above the limit of 2,147,418,111 for one image");
    }
    if (!filtered) return;
    wanted_bits.resize(ceil_div(heads.classes, 32));
    for (const int64_t label : *options.wanted_classes) {
      if (label >= 0 && label < heads.classes) wanted_bits[label / 32] |= 1u << label % 32;
    }
    wanted = {backend, wanted_bits};
  }

  YC_INLINE Real probability(Real value) const { return raw ? sigmoid(value) : value; }
  YC_INLINE bool wants(int label) const { return !filtered || (wanted[label / 32] >> label % 32 & 1); }

  YC_INLINE Coordinates<Real> coordinates(Place at) const {
    const Channels<T> channels = heads.logits(at);
    const Box<Real> box = raw ? decode_box(heads, at).box : box_channels(channels);
    if (angle_channel) return {{box.x, box.y, box.w, box.h}, channels[angle_channel]};
    const Corners<Real> corners = corners_of(box);
    const auto stored = [&](Real corner) { return round_corners ? widen(narrow<T>(corner)) : corner; };
    return {{stored(corners.x1), stored(corners.y1), stored(corners.x2), stored(corners.y2)}, 0};
  }

  YC_INLINE KeyOf<Real> key(Real score, int row, int label) const {
    return Ranking<Real>::key(score, uint32_t(row) * uint32_t(heads.classes) + uint32_t(label));
  }

  int64_t most_candidates() const { return int64_t{heads.rows.value} * (multi_label ? heads.classes : 1); }
};

template <class Real>
struct Candidate {
  Real score;
  int row, label;

  static YC_INLINE Candidate padding() { return {0, -1, -1}; }
};

// Which candidates become detections, and where they go.
template <class Real>
struct Selection {
  bool agnostic;
  int max_detections, max_candidates = INT_MAX;
  Divisor classes;
  Real *boxes = nullptr, *scores = nullptr, *packed = nullptr;  // `packed` holds boxes, scores and labels side by side
  int64_t *labels = nullptr, *indices, *counts;

  explicit Selection(const PostprocessCall& call) : Selection(call, call.spec.classes) {
    boxes = call.boxes.as<Real>();
    scores = call.scores.as<Real>();
    labels = call.labels.as<int64_t>();
  }

  explicit Selection(const SelectRowsCall& call) : Selection(call, call.format.classes) {
    max_candidates = call.max_candidates;
    packed = call.detections.as<Real>();
  }

  YC_INLINE Candidate<Real> candidate_of(KeyOf<Real> key) const {
    const int index = int(Ranking<Real>::index(key));
    return {Ranking<Real>::score(key), classes.quotient(index), classes.remainder(index)};
  }

  // Only candidates of one group suppress each other.
  YC_INLINE int group_of(Candidate<Real> candidate) const { return agnostic ? 0 : candidate.label; }

  YC_INLINE void write(int image, int position, Candidate<Real> candidate, const Coordinates<Real>& box) const {
    const int64_t at = int64_t{image} * max_detections + position;
    Real* out = packed ? packed + 6 * at : boxes + 4 * at;
    for (int column = 0; column < 4; ++column) out[column] = box.value[column];
    if (packed) {
      out[4] = candidate.score, out[5] = Real(candidate.label);
    } else {
      scores[at] = candidate.score, labels[at] = candidate.label;
    }
    indices[at] = candidate.row;
  }

  YC_INLINE void write_padding(int image, int position) const {
    write(image, position, Candidate<Real>::padding(), {});
  }

 private:
  template <class Call>
  Selection(const Call& call, int class_count)
      : agnostic(call.options.agnostic),
        max_detections(call.options.max_detections),
        classes(class_count),
        indices(call.indices.template as<int64_t>()),
        counts(call.counts.template as<int64_t>()) {}
};

// Both call `visit` with the call's Predictions and Selection.
template <class Backend, class Visit>
void visit_predictions(const Backend& backend, const PostprocessCall& call, const Visit& visit) {
  visit_heads(backend, call.spec, call.heads, [&](const auto& heads) {
    std::vector<uint32_t> wanted_bits;
    Predictions input(backend, heads, call.options, wanted_bits);
    input.raw = true;
    visit(input, Selection<decltype(input.threshold)>(call));
  });
}

template <class Backend, class Visit>
void visit_predictions(const Backend& backend, const SelectRowsCall& call, const Visit& visit) {
  visit_heads({call.rows}, {call.format.classes, call.format.has_objectness}, [&](const auto& heads) {
    std::vector<uint32_t> wanted_bits;
    Predictions input(backend, heads, call.options, wanted_bits);
    input.round_corners = call.format.round_corners;
    if (call.format.rotated) input.angle_channel = int(call.rows.size[2]) - 1;
    visit(input, Selection<decltype(input.threshold)>(call));
  });
}

}  // namespace yolo
