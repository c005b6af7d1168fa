// Rows of image index, class, cx, cy, w, h.
#pragma once

#include "core/common/decode.h"

namespace yolo {

enum class Verdict { kUse, kSkip, kBad };

template <class Real>
struct Targets {
  const Real* data;  // contiguous [count, 6]
  int count;

  YC_INLINE const Real* row(int index) const { return data + int64_t{6} * index; }
  YC_INLINE int image(int index) const { return int(row(index)[0]); }
  YC_INLINE int label(int index) const { return int(row(index)[1]); }

  YC_INLINE Box<Real> box(int index) const {
    const Real* values = row(index);
    return {values[2], values[3], values[4], values[5]};
  }

  // Every comparison is written so that NaN fails it.
  YC_INLINE Verdict judge(int index, int batch, int classes) const {
    const Real image = row(index)[0], label = row(index)[1];
    if (image == -1) return Verdict::kSkip;
    const Box<Real> at = box(index);
    const bool valid = is_index(image, batch) && is_index(label, classes) && at.x >= -1 && at.x <= 2 && at.y >= -1 &&
                       at.y <= 2 && at.w >= 0 && at.w <= 2 && at.h >= 0 && at.h <= 2;
    return !valid ? Verdict::kBad : at.w > 0 && at.h > 0 ? Verdict::kUse : Verdict::kSkip;
  }

 private:
  static YC_INLINE bool is_index(Real value, int limit) {
    return value >= 0 && value < Real(limit) && value == Real(int(value));
  }
};

// A coordinate in cells. Matching is done on these float32 values whatever the heads' type.
template <class Real>
YC_INLINE float in_cells(Real fraction, int cells) {
  return rounded_product(float(fraction), float(cells));
}

// Truncation stands in for floor, since both clamp a negative position to zero.
YC_INLINE int cell_at(float position, int cells) { return clamp(int(position), 0, cells - 1); }

// A true box in cells, from the corner of `cell`.
template <class T, class Real>
YC_INLINE Box<Real> relative_to(const Head<T>& head, Cell cell, Box<Real> box) {
  const Real width = Real(head.width.value), height = Real(head.height);
  return {fma(box.x, width, -Real(cell.column)), fma(box.y, height, -Real(cell.line)), box.w * width, box.h * height};
}

}  // namespace yolo
