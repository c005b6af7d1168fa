// NMS among the boxes of one class, which arrive best first.
#pragma once

#include <memory>

#include "cpu/box_grid.h"

namespace yolo {

// The boxes that can suppress are a plain list while few; then a grid, rebuilt each time they have quadrupled.
template <class Overlap>
class Suppressor {
 public:
  // Returns whether the box is kept.
  YC_INLINE bool offer(const Overlap& overlap, const Coordinates<typename Overlap::Real>& box) {
    const auto shape = overlap.shape_of(box);
    const bool kept = !(grid_ ? grid_->clashes(overlap, shape, all_) : all_.clashes(overlap, shape));
    if (!kept && Overlap::kGreedy) return false;
    all_.add(shape);
    if (all_.size() == next_rebuild_ && overlap.needs_contact()) {
      rebuild(overlap);
    } else if (grid_) {
      grid_->add(shape);
    }
    return kept;
  }

 private:
  __attribute__((noinline)) void rebuild(const Overlap& overlap) {
    grid_ = std::make_unique<BoxGrid<Overlap>>(overlap, all_);
    next_rebuild_ *= 4;
  }

  BoxList<Overlap> all_;
  std::unique_ptr<BoxGrid<Overlap>> grid_;
  int64_t next_rebuild_ = 256;
};

}  // namespace yolo
