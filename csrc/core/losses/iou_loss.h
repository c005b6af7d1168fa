// IoU, GIoU, DIoU and CIoU of a prediction and a true box, with the gradient by the prediction.
//
// With intersection I = Ix Iy, union U = wh + w'h' − I, and hull sides Hx, Hy:
//   IoU  = I / U                         d = (dI − IoU dU) / U
//   GIoU = IoU − 1 + U / (Hx Hy)         d = dIoU + (dU − (U / H) dH) / H
//   DIoU = IoU − ρ² / (Hx² + Hy²)        ρ is the distance between the centres
//   CIoU = DIoU − α v                    v = (2/π)² (atan(w/h) − atan(w'/h'))², and α = v / (1 − IoU + v) is constant
#pragma once

#include "calls/heads.h"
#include "core/common/decode.h"

namespace yolo {

template <class Real>
struct BoxTerm {
  Real value;
  Box<Real> slope;
};

// One axis of a pair of boxes, with the true centre as the origin: that keeps small boxes from rounding away.
template <class Real>
struct AxisPair {
  Real overlap, overlap_by_centre, overlap_by_side;
  Real hull, hull_by_centre, hull_by_side;

  YC_INLINE AxisPair(Real centre, Real side, Real true_side) {
    const Real low = centre - side / 2, high = centre + side / 2, edge = true_side / 2;
    // Edges that coincide share the gradient, as in torch.minimum.
    const Real low_inside = low > -edge ? 1 : low == -edge ? Real(0.5) : 0;
    const Real high_inside = high < edge ? 1 : high == edge ? Real(0.5) : 0;
    const Real gap = lesser(high, edge) - greater(low, -edge), touching = gap >= 0 ? 1 : 0;
    overlap = greater(gap, Real(0));
    overlap_by_centre = touching * (high_inside - low_inside);
    overlap_by_side = touching * (high_inside + low_inside) / 2;
    hull = greater(high, edge) - lesser(low, -edge);
    hull_by_centre = low_inside - high_inside;
    hull_by_side = 1 - (high_inside + low_inside) / 2;
  }
};

// `epsilon` pads the denominators, for recipes that are defined that way.
template <class Real>
YC_INLINE BoxTerm<Real> iou_score(BoxLoss kind, Box<Real> box, Box<Real> truth, Real epsilon) {
  const Real dx = box.x - truth.x, dy = box.y - truth.y;
  const AxisPair<Real> x(dx, box.w, truth.w), y(dy, box.h, truth.h);
  const Real shared = x.overlap * y.overlap;
  const Real joined = box.w * box.h + truth.w * truth.h - shared + epsilon, iou = shared / joined;

  // Derivatives of the score by the intermediate quantities.
  Real score = iou, by_union = -iou / joined, by_hull_x = 0, by_hull_y = 0, by_distance = 0, by_w = 0, by_h = 0;
  if (kind == BoxLoss::kGiou) {
    const Real hull = x.hull * y.hull + epsilon, filled = joined / hull;
    score += filled - 1;
    by_union += 1 / hull;
    by_hull_x = -filled / hull * y.hull;
    by_hull_y = -filled / hull * x.hull;
  }
  if (kind == BoxLoss::kDiou || kind == BoxLoss::kCiou) {
    const Real diagonal = x.hull * x.hull + y.hull * y.hull + epsilon, penalty = (dx * dx + dy * dy) / diagonal;
    score -= penalty;
    by_distance = -2 / diagonal;
    by_hull_x = -by_distance * penalty * x.hull;
    by_hull_y = -by_distance * penalty * y.hull;
  }
  if (kind == BoxLoss::kCiou) {
    constexpr Real kScale = Real(0.40528473456935108578);  // (2/π)²
    const Real angle = arctangent(box.w / box.h) - arctangent(truth.w / truth.h), v = kScale * angle * angle;
    const Real alpha = choose(v > 0, v / (at_least(1 - iou, Real(0)) + v + epsilon), Real(0));
    const Real by_angle = -2 * alpha * kScale * angle / (box.w * box.w + box.h * box.h);
    score -= alpha * v;
    by_w = by_angle * box.h;
    by_h = -by_angle * box.w;
  }

  const Real by_shared = 1 / joined - by_union;
  const Real by_overlap_x = by_shared * y.overlap, by_overlap_y = by_shared * x.overlap;
  const Real nan_if_any = 0 * (dx + dy + box.w + box.h);  // the comparisons above hide NaN
  return {score + nan_if_any,
          {by_overlap_x * x.overlap_by_centre + by_hull_x * x.hull_by_centre + by_distance * dx + nan_if_any,
           by_overlap_y * y.overlap_by_centre + by_hull_y * y.hull_by_centre + by_distance * dy + nan_if_any,
           by_overlap_x * x.overlap_by_side + by_hull_x * x.hull_by_side + by_union * box.h + by_w + nan_if_any,
           by_overlap_y * y.overlap_by_side + by_hull_y * y.hull_by_side + by_union * box.w + by_h + nan_if_any}};
}

}  // namespace yolo
