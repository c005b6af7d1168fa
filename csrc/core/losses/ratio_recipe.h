// The loss of ultralytics yolov3 / yolov5 and of pytorchyolo: a box matches every anchor of similar width and height,
// in its own cell and optionally in the nearest neighbours, and each part is a mean over one head.
#pragma once

#include "core/losses/loss_state.h"

namespace yolo {

template <class T>
struct RatioRecipe : RecipeBase<T> {
  using Base = RecipeBase<T>;
  using Real = RealOf<T>;
  using Base::heads;
  using Base::state;
  using Base::targets;

  static constexpr bool kHasIgnoreMask = false, kCountsMatches = true;

  const float* anchors;  // [heads, A, 2], in cells
  Divisor cells, anchors_per_head;
  float ratio_limit;
  Decoder<Real> decoder;  // to cells
  Real epsilon, iou_share, positive_target, negative_target, box_gain, class_gain;
  bool best_iou_wins;
  Focal<Real> class_focal;

  RatioRecipe(const Heads<T>& all_heads, const RatioLossCall& call)
      : Base(all_heads, call.targets, call.state,
             all_heads.count * all_heads.head[0].anchors * cells_per_anchor(call.options.neighbours)) {
    const RatioOptions& options = call.options;
    anchors = static_cast<const float*>(call.anchors.data);
    cells = Divisor(cells_per_anchor(options.neighbours));
    anchors_per_head = Divisor(heads.head[0].anchors);
    ratio_limit = float(options.ratio_limit);
    decoder = {1, Real(options.scale_xy), options.square};
    epsilon = Real(options.epsilon);
    iou_share = Real(options.iou_share);
    positive_target = Real(options.positive_target);
    negative_target = Real(options.negative_target);
    box_gain = Real(options.box_gain);
    class_gain = Real(options.cls_gain / heads.classes);
    best_iou_wins = options.best_iou_wins;
    class_focal = focal(options.focal_gamma, options.cls_positive_weight);
    this->objectness = focal(options.focal_gamma, options.obj_positive_weight);
    std::fill_n(this->weight, int{kParts}, Real(options.total_gain));
    for (int head = 0; head < heads.count; ++head) {
      expect_as_traced(call.anchors.size[0] == heads.count && call.anchors.size[1] == heads.head[head].anchors);
      const double anchors_in_head = std::max(double(heads.batch) * heads.head[head].rows, 1.0);
      this->objectness_scale[head] = Real(options.obj_gain * options.balance.at(head) / anchors_in_head);
    }
  }

  YC_INLINE int head_of(int choice) const { return anchors_per_head.quotient(cells.quotient(choice)); }

  // `choice` numbers head, anchor and cell: own, left, above, right, below. So the highest entry of a chain is the
  // match that the originals write last.
  YC_INLINE int match(int target, int choice) const {
    const int neighbour = cells.remainder(choice), anchor = cells.quotient(choice);
    const Head<T>& head = heads.head[head_of(choice)];
    const int width = head.width.value, height = head.height;
    const Box<Real> box = targets.box(target);
    const float x = in_cells(box.x, width), y = in_cells(box.y, height);
    const float from_edge = neighbour == 1 ? x : neighbour == 2 ? y : neighbour == 3 ? width - x : height - y;
    if (neighbour != 0 && !(from_edge > 1 && from_edge - floorf(from_edge) < 0.5f)) return kNone;
    if (!similar(in_cells(box.w, width), anchors[2 * anchor])) return kNone;
    if (!similar(in_cells(box.h, height), anchors[2 * anchor + 1])) return kNone;
    const float step_x = neighbour == 1 ? -0.5f : neighbour == 3 ? 0.5f : 0;
    const float step_y = neighbour == 2 ? -0.5f : neighbour == 4 ? 0.5f : 0;
    return head.row({anchors_per_head.remainder(anchor), cell_at(y + step_y, height), cell_at(x + step_x, width)});
  }

  YC_INLINE MatchedBox<Real> matched_box(Place at, int last) const {
    const Head<T>& head = heads.head[at.head];
    const float* anchor = anchors + 2 * (heads.scale[at.head].first_anchor + at.cell.anchor);
    const Decoded<Real> predicted = decoder(box_channels(heads.logits(at)), {anchor[0], anchor[1]}, 0, 0);
    Real loss = 0, quality = 0;
    Box<Real> slope = {};
    for (int entry = last; entry != kNone; entry = state.previous_entry[entry]) {
      const Box<Real> truth = relative_to(head, at.cell, targets.box(this->target_of(entry)));
      const BoxTerm<Real> score = iou_score(BoxLoss::kCiou, predicted.box, truth, epsilon);
      loss += 1 - score.value;
      slope = {slope.x - score.slope.x, slope.y - score.slope.y, slope.w - score.slope.w, slope.h - score.slope.h};
      if (entry == last || best_iou_wins) quality = at_least(score.value, quality);
    }
    const Real scale = box_gain / matches(at.head);
    return {loss * scale, slope * predicted.slope * scale, 1 - iou_share + iou_share * quality};
  }

  template <class Visit>
  YC_INLINE void for_each_label(int last, const Visit& visit) const {
    for (int entry = last; entry != kNone; entry = state.previous_entry[entry]) {
      visit(targets.label(this->target_of(entry)));
    }
  }

  YC_INLINE Real class_scale(int head) const { return class_gain / matches(head); }

  YC_INLINE bool focuses_on_classes() const { return class_focal.focuses(); }

  // `hits` of the anchor's `labels` name this class, and each label is a sample of its own.
  YC_INLINE Term<Real> class_term(Real logit, int hits, int labels, bool focused) const {
    const Logistic<Real> p(logit);
    const Term<Real> miss = class_focal(p, negative_target, focused);
    Term<Real> sum = {Real(labels - hits) * miss.value, Real(labels - hits) * miss.slope};
    if (hits > 0) {
      const Term<Real> hit = class_focal(p, positive_target, focused);
      sum = {sum.value + Real(hits) * hit.value, sum.slope + Real(hits) * hit.slope};
    }
    return {choose(heads.classes > 1, sum.value, Real(0)), choose(heads.classes > 1, sum.slope, Real(0))};
  }

 private:
  // The recipe ties α = 0.25 to any γ above zero.
  static Focal<Real> focal(double gamma, double positive_weight) {
    if (gamma > 0) return {Real(gamma), Real(0.25), Real(0.75), Real(positive_weight)};
    return {0, 1, 1, Real(positive_weight)};
  }

  YC_INLINE bool similar(float side, float anchor_side) const {
    const float ratio = side / anchor_side;
    return ratio < ratio_limit && 1 / ratio < ratio_limit;
  }

  YC_INLINE Real matches(int head) const { return Real(state.head_matches[head] + 1); }
};

}  // namespace yolo
