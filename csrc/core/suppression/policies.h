// The overlap test of NMS, as a policy. Two boxes "clash" if the better one suppresses the other. A policy has:
//
//   Shape, shape_of()   what the test needs of one box, worked out once: Reals only, `bounds` among them
//   kGreedy             whether only kept boxes suppress; if not, every better box does
//   clashes(a, b)       the test, which is symmetric, and false for a Shape of NaNs
//   needs_contact()     whether only boxes whose bounds touch can clash. If so, these two narrow a search further:
//   may_clash(a, b)     branch-free, and true of every pair that clashes
//   locality()          for a spatial index
#pragma once

#include "calls/suppression.h"
#include "core/suppression/overlap.h"

namespace yolo {

// A box as callers give and get it: x1, y1, x2, y2 or, if it is rotated, cx, cy, w, h and the angle in radians.
template <class Real>
struct Coordinates {
  Real value[4], angle;

  YC_INLINE bool has_nan() const {
    return value[0] != value[0] || value[1] != value[1] || value[2] != value[2] || value[3] != value[3] ||
           angle != angle;
  }
};

// What holds for the bounds of any two boxes that clash.
struct Locality {
  double side_ratio;  // the shorter width is at least this share of the longer, and so for heights
  double inset;       // each still touches the other after this share of its sides is cut from every edge
};

// For positive x. Unlike `logarithm`, it fuses nothing, and so gives the same bits on every device.
template <class Real>
YC_INLINE Real reproducible_log(Real x) {
  int octave;
  const Real mantissa = frexp(x, &octave), s = (mantissa - 1) / (mantissa + 1);
  Real series = 0;  // log(mantissa) = 2 (s + s³/3 + s⁵/5 + ...)
  for (int odd = 4 * sizeof(Real) - 1; odd > 0; odd -= 2) series = rounded_product(series, s * s) + Real(1) / odd;
  return rounded_product(2 * s, series) + rounded_product(Real(octave), Real(M_LN2));
}

// Upright boxes clash if IoU > threshold or, as in Darknet's DIoU-NMS, if
// IoU - (distance of the centres² / diagonal of the hull²)^beta > threshold.
template <class RealType>
class Iou {
 public:
  using Real = RealType;
  static constexpr bool kGreedy = true;

  struct Shape {
    Corners<Real> bounds;
    Real area;
  };

  explicit Iou(const IouOptions& options)
      : threshold_(Real(options.threshold)),
        least_share_(Real(kMargin * options.threshold / (1 + options.threshold))),
        beta_(Real(options.diou_beta.value_or(0))),
        has_penalty_(options.diou_beta.has_value()) {}

  YC_INLINE Shape shape_of(const Coordinates<Real>& box) const {
    const Corners<Real> bounds = {box.value[0], box.value[1], box.value[2], box.value[3]};
    return {bounds, area_of(bounds)};
  }

  // Divides as torchvision does, so that an IoU next to the threshold falls on the same side.
  YC_INLINE bool clashes(const Shape& a, const Shape& b) const {
    const Real shared = intersection(a.bounds, b.bounds), iou = shared / (a.area + b.area - shared);
    return iou > threshold_ && (!has_penalty_ || penalty_is_below(a.bounds, b.bounds, iou - threshold_));
  }

  YC_INLINE bool needs_contact() const { return threshold_ >= 0; }

  YC_INLINE bool may_clash(const Shape& a, const Shape& b) const {
    const Real shared = intersection(a.bounds, b.bounds);
    return (shared > 0) & (shared >= least_share_ * (a.area + b.area));
  }

  // The intersection covers more than `threshold` of each box's width, and of its height.
  Locality locality() const { return {kMargin * threshold_, kMargin * at_most<double>(threshold_, 0.5)}; }

 private:
  static constexpr double kMargin = 0.999;  // for rounding

  static YC_INLINE Real squared_length(Real x, Real y) { return rounded_product(x, x) + rounded_product(y, y); }

  YC_INLINE bool penalty_is_below(Corners<Real> a, Corners<Real> b, Real limit) const {
    const Real distance = squared_length(((a.x1 + a.x2) - (b.x1 + b.x2)) / 2, ((a.y1 + a.y2) - (b.y1 + b.y2)) / 2);
    const Real diagonal =
        squared_length(greater(a.x2, b.x2) - lesser(a.x1, b.x1), greater(a.y2, b.y2) - lesser(a.y1, b.y1));
    const Real ratio = distance / diagonal;
    return !(ratio > 0) || beta_ * reproducible_log(ratio) < reproducible_log(limit);
  }

  Real threshold_, least_share_, beta_;
  bool has_penalty_;
};

// Rotated boxes clash if ProbIoU > threshold (Llerena et al., 2021), and every better box suppresses (Fast NMS).
//
// A box is a Gaussian with variances w²/12 and h²/12 along its sides. With B the Bhattacharyya distance of two,
// ProbIoU = 1 - sqrt(1 - exp(-B) + ε), so they clash if B < L = -log(1 + ε - (1 - threshold)²).
// Projecting both onto an axis can only lower B. With variances u and v there, a clash therefore needs
// offset² < 4 L (u + v), which holds only if bounds of centre ± sqrt(4 L u) touch, and (u + v) / 2 sqrt(u v) < exp(2
// L).
template <class RealType>
class ProbIou {
 public:
  using Real = RealType;
  static constexpr bool kGreedy = false;

  struct Shape {
    Corners<Real> bounds;
    Real x, y, variance_x, variance_y, covariance, determinant;
  };

  explicit ProbIou(const ProbIouOptions& options)
      : limit_(Real(-log(1 + kEpsilon - pow(1 - options.threshold, 2)))), wide_limit_(Real(1.02 * limit_ + 0.02)) {}

  YC_INLINE Shape shape_of(const Coordinates<Real>& box) const {
    const Real x = box.value[0], y = box.value[1], cosine = cos(box.angle), sine = sin(box.angle);
    const Real along = box.value[2] * box.value[2] / 12, across = box.value[3] * box.value[3] / 12;
    const Real variance_x = rounded_product(along, cosine * cosine) + rounded_product(across, sine * sine);
    const Real variance_y = rounded_product(along, sine * sine) + rounded_product(across, cosine * cosine);
    const Real covariance = (along - across) * cosine * sine;
    const Real determinant = at_least(determinant_of(variance_x, variance_y, covariance), Real(0));

    // The bounds hold with `wide_limit_` unless ε outweighs a tiny box, or rounding a very thin or distant one.
    Real reach_x = sqrt(4 * wide_limit_ * variance_x), reach_y = sqrt(4 * wide_limit_ * variance_y);
    const bool unreliable = determinant < Real(1000 * kEpsilon) || determinant < Real(1e-4) * variance_x * variance_y ||
                            reach_x < Real(1e-6) * fabs(x) || reach_y < Real(1e-6) * fabs(y);
    if (unreliable) reach_x = reach_y = Real(INFINITY);
    return {
        {x - reach_x, y - reach_y, x + reach_x, y + reach_y}, x, y, variance_x, variance_y, covariance, determinant};
  }

  // Each ε stands where ultralytics has it.
  YC_INLINE bool clashes(const Shape& a, const Shape& b) const {
    constexpr Real epsilon = Real(kEpsilon);
    const Real variance_x = a.variance_x + b.variance_x, variance_y = a.variance_y + b.variance_y;
    const Real covariance = a.covariance + b.covariance, dx = a.x - b.x, dy = a.y - b.y;
    const Real determinant = determinant_of(variance_x, variance_y, covariance);
    const Real of_centres =
        (variance_x * dy * dy + variance_y * dx * dx - 2 * covariance * dx * dy) / (4 * (determinant + epsilon));
    const Real of_shapes = log(determinant / (4 * sqrt(a.determinant * b.determinant) + epsilon) + epsilon) / 2;
    return at_least(of_centres + of_shapes, epsilon) < limit_;
  }

  YC_INLINE bool needs_contact() const { return true; }
  YC_INLINE bool may_clash(const Shape& a, const Shape& b) const { return touch(a.bounds, b.bounds); }

  // 0.8 allows for the rounding of distant bounds.
  Locality locality() const { return {0.8 * exp(-acosh(exp(2.0 * wide_limit_))), 0}; }

 private:
  static constexpr double kEpsilon = 1e-7;

  // The terms cancel for thin boxes, where a fused multiply-add would set the devices far apart.
  static YC_INLINE Real determinant_of(Real variance_x, Real variance_y, Real covariance) {
    return rounded_product(variance_x, variance_y) - rounded_product(covariance, covariance);
  }

  Real limit_, wide_limit_;
};

// Calls `visit` with the policy that the options ask for.
template <class Real, class Visit>
auto visit_overlap(const OverlapOptions& options, const Visit& visit) {
  if (const auto* iou = std::get_if<IouOptions>(&options)) return visit(Iou<Real>(*iou));
  return visit(ProbIou<Real>(std::get<ProbIouOptions>(options)));
}

}  // namespace yolo
