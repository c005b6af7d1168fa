// The boxes that greedy NMS has kept so far, arranged for the question "does this box clash with any of them?".
#pragma once

#include <memory>

#include "core/suppression/overlap.h"
#include "cpu/parallel.h"

namespace yolo {

template <class Real>
class BoxList {
 public:
  int size() const { return size_; }

  YC_INLINE void add(Corners<Real> box) {
    const int lane = size_++ % kLanes;
    if (lane == 0) std::fill_n(blocks_.emplace_back().area, kLanes, Real(NAN));  // spare lanes clash with nothing
    Block& block = blocks_.back();
    block.x1[lane] = box.x1, block.y1[lane] = box.y1, block.x2[lane] = box.x2, block.y2[lane] = box.y2;
    block.area[lane] = area_of(box);
  }

  YC_INLINE bool clashes(Corners<Real> box, Real threshold) const {
    const Real area = area_of(box);
    for (const Block& block : blocks_) {
      int any = 0;
#pragma GCC unroll 1  // unrolled first, the loop would no longer vectorise
      for (int lane = 0; lane < kLanes; ++lane) {
        const Corners<Real> other = {block.x1[lane], block.y1[lane], block.x2[lane], block.y2[lane]};
        any |= iou_exceeds(box, area, other, block.area[lane], threshold);
      }
      if (any) return true;
    }
    return false;
  }

  template <class Visit>
  YC_INLINE void for_each(const Visit& visit) const {
    for (int index = 0; index < size_; ++index) {
      const Block& block = blocks_[index / kLanes];
      const int lane = index % kLanes;
      visit(Corners<Real>{block.x1[lane], block.y1[lane], block.x2[lane], block.y2[lane]});
    }
  }

 private:
  static constexpr int kLanes = 16;

  struct Block {
    Real x1[kLanes], y1[kLanes], x2[kLanes], y2[kLanes], area[kLanes];
  };

  std::vector<Block> blocks_;
  int size_ = 0;
};

// A uniform grid whose cells list the boxes that touch them. Two boxes can clash only if they share a cell.
template <class Real>
class BoxGrid {
 public:
  explicit BoxGrid(const BoxList<Real>& boxes) {
    std::vector<Real> xs, ys, widths, heights;
    boxes.for_each([&](Corners<Real> box) {
      if (!can_clash(box)) return;
      xs.push_back(box.x1), ys.push_back(box.y1);
      widths.push_back(box.x2 - box.x1), heights.push_back(box.y2 - box.y1);
    });
    if (!xs.empty()) x_ = Axis(xs, widths), y_ = Axis(ys, heights);
    // Boxes far apart would otherwise get many more cells than there are boxes.
    while (int64_t{x_.cells} * y_.cells > boxes.size() / 4) {
      if (x_.cells > y_.cells) {  // GCC 12 miscompiles this as (condition ? x_ : y_).coarsen()
        x_.coarsen();
      } else {
        y_.coarsen();
      }
    }
    cells_.resize(size_t(x_.cells) * y_.cells);
    boxes.for_each([&](Corners<Real> box) { add(box); });
  }

  YC_INLINE void add(Corners<Real> box) {
    if (!can_clash(box)) return;
    const Span span = span_of(box);
    if (span.oversize()) return oversize_.add(box);
    for (int y = span.y1; y <= span.y2; ++y) {
      for (int x = span.x1; x <= span.x2; ++x) cells_[y * x_.cells + x].add(box);
    }
  }

  // `all` holds the same boxes, and is the shorter search for a box that covers many cells.
  YC_INLINE bool clashes(Corners<Real> box, Real threshold, const BoxList<Real>& all) const {
    if (!can_clash(box)) return false;
    const Span span = span_of(box);
    if (span.cells() * 32 > all.size()) return all.clashes(box, threshold);
    for (int y = span.y1; y <= span.y2; ++y) {
      for (int x = span.x1; x <= span.x2; ++x) {
        if (cells_[y * x_.cells + x].clashes(box, threshold)) return true;
      }
    }
    return oversize_.clashes(box, threshold);
  }

 private:
  struct Span {
    int x1, y1, x2, y2;

    int64_t cells() const { return int64_t{x2 - x1 + 1} * (y2 - y1 + 1); }
    bool oversize() const { return cells() > 25; }
  };

  // Fitted to quantiles, so that a stray box cannot stretch it. Whatever lies outside falls in the edge cells.
  struct Axis {
    double origin = 0, cells_per_unit = 0;
    int cells = 1;

    Axis() = default;

    Axis(std::vector<Real>& starts, std::vector<Real>& sides) : origin(quantile(starts, 0.01)) {
      cells_per_unit = at_most(1 / (2 * quantile(sides, 0.5)), 1e300);
      cells = int(at_most((quantile(starts, 0.99) - origin) * cells_per_unit, 1e8)) + 1;
    }

    void coarsen() { cells = (cells + 1) / 2, cells_per_unit /= 2; }
    YC_INLINE int cell(Real at) const { return int(lesser(greater((at - origin) * cells_per_unit, 0.0), cells - 1.0)); }

    static double quantile(std::vector<Real>& values, double share) {
      const auto nth = values.begin() + size_t(share * double(values.size() - 1));
      std::nth_element(values.begin(), nth, values.end());
      return *nth;
    }
  };

  // Empty, inverted and non-finite boxes have an IoU of zero or NaN with everything.
  static YC_INLINE bool can_clash(Corners<Real> box) {
    return box.x2 > box.x1 && box.y2 > box.y1 && area_of(box) < Real(INFINITY);
  }

  YC_INLINE Span span_of(Corners<Real> box) const {
    return {x_.cell(box.x1), y_.cell(box.y1), x_.cell(box.x2), y_.cell(box.y2)};
  }

  Axis x_, y_;
  std::vector<BoxList<Real>> cells_;
  BoxList<Real> oversize_;
};

// A plain list while it is short; then a grid, rebuilt each time the boxes have quadrupled.
template <class Real>
class KeptBoxes {
 public:
  // Keeps the box unless it clashes with a kept one.
  YC_INLINE bool offer(Corners<Real> box, Real threshold) {
    if (grid_ ? grid_->clashes(box, threshold, all_) : all_.clashes(box, threshold)) return false;
    all_.add(box);
    // Below zero, boxes clash without touching.
    if (all_.size() == next_rebuild_ && threshold >= 0) {
      rebuild();
    } else if (grid_) {
      grid_->add(box);
    }
    return true;
  }

 private:
  __attribute__((noinline)) void rebuild() {
    grid_ = std::make_unique<BoxGrid<Real>>(all_);
    next_rebuild_ *= 4;
  }

  BoxList<Real> all_;
  std::unique_ptr<BoxGrid<Real>> grid_;
  int64_t next_rebuild_ = 256;
};

}  // namespace yolo
