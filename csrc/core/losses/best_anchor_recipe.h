// YoloLoss: each box goes to its best anchor, and optionally to all others of a similar shape. Of the rows that land on
// an anchor, the last whose best it is owns it, or else the last.
#pragma once

#include "core/losses/loss_state.h"
#include "core/suppression/overlap.h"

namespace yolo {

template <class T>
struct BestAnchorRecipe : RecipeBase<T> {
  using Base = RecipeBase<T>;
  using Real = RealOf<T>;
  using Base::heads;
  using Base::state;
  using Base::targets;

  static constexpr bool kHasIgnoreMask = true, kCountsMatches = false;

  float anchor_threshold;
  Real ignore_threshold, positive_target, negative_target, per_image;
  bool ignore_whole_image;
  BoxLoss box_loss;
  Size<Real> input;

  BestAnchorRecipe(const Heads<T>& all_heads, const YoloLossCall& call)
      : Base(all_heads, call.targets, call.state,
             choices_per_box(all_heads.anchor_count(), call.options.anchor_thresh)) {
    const BestAnchorOptions& options = call.options;
    anchor_threshold = float(options.anchor_thresh);
    ignore_threshold = Real(options.ignore_thresh);
    ignore_whole_image = options.ignore_whole_image;
    box_loss = options.box_loss;
    negative_target = Real(options.label_smoothing / heads.classes);
    positive_target = Real(1 - options.label_smoothing + options.label_smoothing / heads.classes);
    per_image = Real(1) / Real(std::max(heads.batch, 1));
    input = {Real(heads.head[0].width.value * call.spec.strides[0]), Real(heads.head[0].height * call.spec.strides[0])};
    this->objectness = {Real(options.focal_gamma), Real(options.owned_alpha), Real(options.other_alpha), 1};
    this->weight[kBoxPart] = Real(options.box_weight);
    this->weight[kObjectnessPart] = Real(options.obj_weight);
    this->weight[kClassPart] = Real(options.cls_weight);
    std::fill_n(this->objectness_scale, kMaxHeads, per_image);
  }

  // The row of the image that a valid target matches. `choice` numbers all anchors. The last stands for the best one,
  // whose entries are thus the highest of their chains.
  YC_INLINE int match(int target, int choice) const {
    const Box<Real> box = targets.box(target);
    const float w = rounded_product(float(box.w), float(input.w)), h = rounded_product(float(box.h), float(input.h));
    float best_iou = -1, best_area = 0, chosen_iou = 0;
    int best_head = 0, best_anchor = 0, chosen_head = 0, chosen_anchor = 0;
    for (int head = 0; head < heads.count; ++head) {
      for (int anchor = 0; anchor < heads.head[head].anchors; ++anchor) {
        const Size<Real> size = heads.anchor(head, anchor);
        const float area = rounded_product(float(size.w), float(size.h));
        const float shared = rounded_product(lesser(w, float(size.w)), lesser(h, float(size.h)));
        const float iou = shared / (rounded_product(w, h) + area - shared);
        const bool finer = heads.scale[head].stride < heads.scale[best_head].stride;
        if (iou > best_iou || (iou == best_iou && (area < best_area || (area == best_area && finer)))) {
          best_iou = iou, best_area = area, best_head = head, best_anchor = anchor;
        }
        if (heads.scale[head].first_anchor + anchor == choice)
          chosen_iou = iou, chosen_head = head, chosen_anchor = anchor;
      }
    }
    if (choice == this->entries_per_row - 1) return row_under(box, best_head, best_anchor);
    const bool is_best = chosen_head == best_head && chosen_anchor == best_anchor;
    return chosen_iou > anchor_threshold && !is_best ? row_under(box, chosen_head, chosen_anchor) : kNone;
  }

  // Whether a target counts for the ignore mask of a tile.
  YC_INLINE bool masks(int target, Tile tile) const {
    const Head<T>& head = heads.head[tile.head];
    const int first = heads.slot(tile.image, ignore_whole_image ? 0 : head.first_row);
    const int slot = state.entry_slot[this->entries - targets.count + target];  // of its best anchor
    return slot >= first && slot - first < (ignore_whole_image ? heads.rows.value : head.rows);
  }

  YC_INLINE Corners<Real> corners_in_pixels(int target) const {
    return corners_of(targets.box(target) * Box<Real>{input.w, input.h, input.w, input.h});
  }

  YC_INLINE MatchedBox<Real> matched_box(Place at, int owner) const {
    const Head<T>& head = heads.head[at.head];
    const Box<Real> logits = box_channels(heads.logits(at)), fractions = targets.box(this->target_of(owner));
    const Box<Real> truth = relative_to(head, at.cell, fractions);
    const Real stride = heads.scale[at.head].stride, scale_xy = heads.scale[at.head].scale_xy;
    const Size<Real> pixels = heads.anchor(at.head, at.cell.anchor), anchor = {pixels.w / stride, pixels.h / stride};
    const Real scale = (2 - at_most(fractions.w * fractions.h, Real(1))) * per_image;
    if (box_loss == BoxLoss::kMse) {
      const Term<Real> x = centre_offset(logits.x, scale_xy), y = centre_offset(logits.y, scale_xy);
      const Term<Real> w = log_side_factor(logits.w), h = log_side_factor(logits.h);
      const Box<Real> error = {x.value - truth.x, y.value - truth.y, w.value - (log(truth.w) - log(anchor.w)),
                               h.value - (log(truth.h) - log(anchor.h))};
      const Box<Real> squares = error * error;
      return {scale * (squares.x + squares.y + squares.w + squares.h) / 2,
              error * Box<Real>{x.slope, y.slope, w.slope, h.slope} * scale, 1};
    }
    const Decoded<Real> predicted = Decoder<Real>{1, scale_xy, heads.square}(logits, anchor, 0, 0);
    const BoxTerm<Real> score = iou_score(box_loss, predicted.box, truth, Real(0));
    return {scale * (1 - score.value), score.slope * predicted.slope * -scale, 1};
  }

  // Rows with the owner's exact coordinates are further classes of the same object.
  template <class Visit>
  YC_INLINE void for_each_label(int owner, const Visit& visit) const {
    const Box<Real> own = targets.box(this->target_of(owner));
    for (int entry = owner; entry != kNone; entry = state.previous_entry[entry]) {
      const int target = this->target_of(entry);
      const Box<Real> box = targets.box(target);
      if (box.x == own.x && box.y == own.y && box.w == own.w && box.h == own.h) visit(targets.label(target));
    }
  }

  YC_INLINE Real class_scale(int) const { return per_image; }

  YC_INLINE bool focuses_on_classes() const { return false; }

  // `hits` of the anchor's labels name this class.
  YC_INLINE Term<Real> class_term(Real logit, int hits, int, bool) const {
    return cross_entropy(Logistic<Real>(logit), hits > 0 ? positive_target : negative_target);
  }

 private:
  YC_INLINE int row_under(Box<Real> box, int of_head, int anchor) const {
    const Head<T>& head = heads.head[of_head];
    return head.row({anchor, cell_at(in_cells(box.y, head.height), head.height),
                     cell_at(in_cells(box.x, head.width.value), head.width.value)});
  }

  // The logarithm of side_factor, without its clamp.
  YC_INLINE Term<Real> log_side_factor(Real logit) const {
    if (!heads.square) return {logit, 1};
    const Logistic<Real> p(logit);
    return {2 * (Real(0.69314718055994530942) - p.softplus_negated), 2 * p.complement};
  }
};

}  // namespace yolo
