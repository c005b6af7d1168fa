// The three parts of the task-aligned loss, and their gradients. The target score t is a constant.
//
// cls: BCE(x, t) = softplus(x) − t x, with slope σ(x) − t. One dense pass treats every score as background, and each
//      match then corrects the one score whose t is not 0.
// box: t (1 − CIoU). A distance is d = Σ j p_j with p = softmax(x), so ∂d/∂x_j = p_j (j − d).
// dfl: t/4 Σ_sides (logsumexp(x) − Σ w_j x_j), with slope t/4 (p_j − w_j). w_j = max(0, 1 − |j − true distance|) is
//      the share of the two bins around the true distance. With a single bin it is t/4 Σ_sides |d − true distance|,
//      as a fraction of the input.
#pragma once

#include "core/losses/task_aligned.h"

namespace yolo {

// One image's C × N scores, or their gradients, as a flat array in the order in which the scores lie in memory.
struct ScorePlane {
  CellView view;
  bool classes_inner, contiguous;
  int size;
  Divisor inner;

  template <class Real>
  ScorePlane(const TaskAligned<Real>& loss, const CellView& of)
      : view(of),
        classes_inner(loss.classes > 1 && loss.scores.channel_stride < loss.scores.cell_stride),
        size(loss.classes * loss.cells),
        inner(classes_inner ? loss.classes : loss.cells) {
    const int64_t inner_stride = classes_inner ? view.channel_stride : view.cell_stride;
    const int64_t outer_stride = classes_inner ? view.cell_stride : view.channel_stride;
    contiguous = inner_stride == 1 && (outer_stride == inner.value || size == inner.value);
  }

  YC_INLINE int label(int index) const { return classes_inner ? inner.remainder(index) : inner.quotient(index); }
  YC_INLINE int cell(int index) const { return classes_inner ? inner.quotient(index) : inner.remainder(index); }

  template <class T>
  YC_INLINE T* at(int image, int index) const {
    return contiguous ? view.at<T>(image, 0, 0) + index : view.at<T>(image, label(index), cell(index));
  }
};

// An infinite logit gives a NaN slope, which makes GradScaler skip the step.
template <class Real>
YC_INLINE Real background_slope(Real logit) {
  return sigmoid(logit) + 0 * logit;
}

// The three parts before they are normalised, then the target scores.
constexpr int kTargetScoreSum = kAlignedParts, kAlignedSums = kAlignedParts + 1;

template <class Real, class Sum>
YC_INLINE void write_results(const TaskAligned<Real>& loss, const Sum* sums, bool any_bad_row, Real* parts,
                             Real* weighted_parts) {
  const Sum normaliser = at_least(sums[kTargetScoreSum], Sum(1));
  *loss.normaliser = Real(normaliser);
  for (int part = 0; part < kAlignedParts; ++part) {
    parts[part] = any_bad_row ? Real(NAN) : Real(sums[part] / normaliser);
    weighted_parts[part] = parts[part] * loss.part_weight[part];
  }
}

// Where the gradients come from and go.
template <class Real>
struct AlignedBackward {
  CellView boxes, scores;
  const Real *parts, *weighted_parts;
  int64_t parts_stride, weighted_parts_stride;  // 0 after a sum

  explicit AlignedBackward(const TaskAlignedGradients& grads)
      : boxes(grads.boxes),
        scores(grads.scores),
        parts(static_cast<const Real*>(grads.parts.data)),
        weighted_parts(static_cast<const Real*>(grads.weighted_parts.data)),
        parts_stride(grads.parts.stride[0]),
        weighted_parts_stride(grads.weighted_parts.stride[0]) {}

  // The gradient by a part's sum.
  YC_INLINE Real scale(const TaskAligned<Real>& loss, AlignedPart part) const {
    const Real direct = parts ? parts[part * parts_stride] : 0;
    const Real weighted = weighted_parts ? weighted_parts[part * weighted_parts_stride] : 0;
    return (direct + weighted * loss.part_weight[part]) / *loss.normaliser;
  }
};

// A cell with the box that it is trained on.
template <class Real>
class Match {
 public:
  YC_INLINE Match(const TaskAligned<Real>& loss, int image, int cell) : loss_(loss), image_(image), cell_(cell) {
    const int slot = loss.slot(image, cell), row = int(loss.assigned[slot]);
    const Centre<Real> centre = loss.centre(cell);
    label_ = loss.targets.label(row);
    target_score_ = loss.target_scores[slot];
    logit_ = loss.scores.template get<Real>(image, label_, cell);
    per_stride_ = centre.per_stride;
    predicted_ = loss.predicted(image, cell);
    truth_ = centre.distances_to(loss.corners(row));
    overlap_ = complete_iou(predicted_, truth_);
  }

  template <class Sum>
  YC_INLINE void add_to(Sum* sums) const {
    Real distance_loss = 0;
    for (int side = 0; side < kSides; ++side) distance_loss += loss_.bins == 1 ? l1_loss(side) : bin_loss(side);
    sums[kAlignedBox] += target_score_ * (1 - overlap_.value);
    sums[kAlignedClass] -= target_score_ * logit_ * loss_.class_weight(label_);
    sums[kAlignedDistance] += target_score_ * distance_loss / kSides;
    sums[kTargetScoreSum] += target_score_;
  }

  // Over those of a background cell. T is the boxes' storage type.
  template <class T>
  YC_INLINE void write_gradients(const AlignedBackward<Real>& grads) const {
    const Real class_scale = grads.scale(loss_, kAlignedClass) * loss_.class_weight(label_);
    grads.scores.set(image_, label_, cell_, (background_slope(logit_) - target_score_) * class_scale);

    const Box<Real> by_box = overlap_.slope * (-target_score_ * grads.scale(loss_, kAlignedBox));
    const Real by_side_loss = target_score_ * grads.scale(loss_, kAlignedDistance) / kSides;
    write_side<T>(grads.boxes, 0, by_box.w - by_box.x / 2, by_side_loss);
    write_side<T>(grads.boxes, 1, by_box.h - by_box.y / 2, by_side_loss);
    write_side<T>(grads.boxes, 2, by_box.w + by_box.x / 2, by_side_loss);
    write_side<T>(grads.boxes, 3, by_box.h + by_box.y / 2, by_side_loss);
  }

 private:
  const TaskAligned<Real>& loss_;
  int image_, cell_, label_;
  Real target_score_, logit_, per_stride_;
  Sides<Real> predicted_, truth_;
  BoxTerm<Real> overlap_;

  // Of one stride.
  YC_INLINE Real fraction_of_input(int side) const {
    return 1 / (per_stride_ * (side % 2 == 0 ? loss_.input_width : loss_.input_height));
  }

  YC_INLINE Real l1_loss(int side) const {
    return fabs(predicted_.of[side] - truth_.of[side]) * fraction_of_input(side);
  }

  // Stops short of the last bin, so that there is always a next one.
  YC_INLINE Real true_bin(int side) const { return clamp(truth_.of[side], Real(0), Real(loss_.bins - 1) - Real(0.01)); }

  YC_INLINE Real bin_loss(int side) const {
    const int lower = int(true_bin(side));
    const Real upper_share = true_bin(side) - Real(lower), log_sum = loss_.log_sums(image_, side)[cell_];
    const auto surprisal = [&](int bin) {
      return log_sum - loss_.boxes.template get<Real>(image_, side * loss_.bins + bin, cell_);
    };
    return (1 - upper_share) * surprisal(lower) + upper_share * surprisal(lower + 1);
  }

  template <class T>
  YC_INLINE void write_side(const CellView& grads, int side, Real by_distance, Real by_loss) const {
    const int bins = loss_.bins;
    T* grad = grads.at<T>(image_, side * bins, cell_);
    if (bins == 1) {
      const Real error = predicted_.of[side] - truth_.of[side], sign = Real((error > 0) - (error < 0));
      *grad = narrow<T>(by_distance + by_loss * sign * fraction_of_input(side));
      return;
    }
    // A run of bins at a time: a GPU then has all its loads in flight at once, and a CPU vectorises the middle loop.
    constexpr int kRun = 16;
    const T* logits = loss_.boxes.template at<T>(image_, side * bins, cell_);
    const Real log_sum = loss_.log_sums(image_, side)[cell_], mean = predicted_.of[side], truth = true_bin(side);
    for (int first = 0; first < bins; first += kRun) {
      T run[kRun];
      for (int at = 0; at < kRun; ++at) run[at] = logits[at_most(first + at, bins - 1) * loss_.boxes.channel_stride];
      for (int at = 0; at < kRun; ++at) {
        const Real bin = Real(first + at), probability = exponential(widen(run[at]) - log_sum);
        const Real share = greater(1 - fabs(bin - truth), Real(0));
        run[at] = narrow<T>(probability * (bin - mean) * by_distance + (probability - share) * by_loss);
      }
      for (int at = 0; at < kRun; ++at) {
        if (first + at < bins) grad[(first + at) * grads.channel_stride] = run[at];
      }
    }
  }
};

}  // namespace yolo
