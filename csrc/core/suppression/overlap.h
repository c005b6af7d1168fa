// The geometry of two upright boxes, for NMS and the ignore mask.
#pragma once

#include "core/common/decode.h"

namespace yolo {

template <class Real>
YC_INLINE Real area_of(Corners<Real> box) {
  return rounded_product(box.x2 - box.x1, box.y2 - box.y1);
}

// A NaN corner may go unnoticed here, but it makes the box's area NaN, and with it every IoU.
template <class Real>
YC_INLINE Real intersection(Corners<Real> a, Corners<Real> b) {
  const Real w = lesser(a.x2, b.x2) - greater(a.x1, b.x1), h = lesser(a.y2, b.y2) - greater(a.y1, b.y1);
  return rounded_product(greater(w, Real(0)), greater(h, Real(0)));
}

template <class Real>
YC_INLINE bool iou_reaches(Corners<Real> a, Real area_a, Corners<Real> b, Real area_b, Real threshold) {
  const Real shared = intersection(a, b);
  return shared >= threshold * (area_a + area_b - shared);
}

// False if a corner is NaN.
template <class Real>
YC_INLINE bool touch(Corners<Real> a, Corners<Real> b) {
  return (a.x1 <= b.x2) & (b.x1 <= a.x2) & (a.y1 <= b.y2) & (b.y1 <= a.y2);
}

}  // namespace yolo
