// A spatial index of boxes, so that a search meets only those of about the right place and size.
//
// Boxes are sorted into levels by size, each with a grid to match, and are listed in every cell that they touch. Cells
// are hashed into buckets, so the grids have no edges, and empty space costs nothing however far apart the boxes lie.
#pragma once

#include "cpu/box_list.h"

namespace yolo {

template <class Overlap>
class BoxGrid {
 public:
  using Shape = typename Overlap::Shape;

  // `boxes.size()` is a power of two.
  BoxGrid(const Overlap& overlap, const BoxList<Overlap>& boxes)
      : locality_(overlap.locality()), buckets_(boxes.size() / 4), hash_shift_(64 - __builtin_ctz(boxes.size() / 4)) {
    std::vector<double> widths, heights;
    for (int index = 0; index < boxes.size(); index += boxes.size() / kSamples) {
      const Bounds bounds(boxes[index]);
      if (bounds.is_ordinary()) widths.push_back(bounds.width), heights.push_back(bounds.height);
    }
    // Typical boxes then have a size of 3, in the middle of a level.
    if (!widths.empty()) per_width_ = 3 / median(widths), per_height_ = 3 / median(heights);
    for (int index = 0; index < boxes.size(); ++index) add(boxes[index]);
  }

  YC_INLINE void add(const Shape& shape) {
    const Bounds bounds(shape);
    if (bounds.is_empty()) return;
    if (!bounds.is_ordinary()) return extreme_.add(shape);
    any_bucket(cells_of(bounds, level_for(size_of(bounds)), 0), [&](size_t bucket) {
      buckets_[bucket].add(shape);
      return false;
    });
  }

  // `all` holds the same boxes, and is the shorter search for a box that covers many cells.
  YC_INLINE bool clashes(const Overlap& overlap, const Shape& shape, const BoxList<Overlap>& all) const {
    const Bounds bounds(shape);
    if (bounds.is_empty()) return false;
    if (!bounds.is_ordinary()) return all.clashes(overlap, shape);
    const double size = size_of(bounds), ratio = locality_.side_ratio;
    for (const Level& level : levels_) {
      if (size < ratio * level.least_size || ratio * size > kLevelRatio * level.least_size) continue;
      const Cells cells = cells_of(bounds, level, locality_.inset);
      if (cells.count() * 16 > all.size()) return all.clashes(overlap, shape);
      if (any_bucket(cells, [&](size_t bucket) { return buckets_[bucket].clashes(overlap, shape); })) return true;
    }
    return extreme_.clashes(overlap, shape);
  }

 private:
  static constexpr int kSamples = 64, kLevelOctaves = 3, kLevelRatio = 1 << kLevelOctaves;
  static constexpr double kCellSize = 6;  // in its level's least size

  struct Bounds {
    double x1, y1, x2, y2, width, height;

    YC_INLINE explicit Bounds(const Shape& shape)
        : x1(shape.bounds.x1),
          y1(shape.bounds.y1),
          x2(shape.bounds.x2),
          y2(shape.bounds.y2),
          width(x2 - x1),
          height(y2 - y1) {}

    // Such a box clashes with nothing.
    YC_INLINE bool is_empty() const { return !(width > 0 && height > 0); }
    // The Locality of other boxes may be lost to overflow or underflow.
    YC_INLINE bool is_ordinary() const { return width > 1e-15 && height > 1e-15 && width + height < 1e15; }
  };

  struct Level {
    double least_size, cells_per_x, cells_per_y;
  };

  struct Cells {
    int64_t x1, y1, x2, y2;
    uint64_t level;

    YC_INLINE double count() const { return double(x2 - x1 + 1) * double(y2 - y1 + 1); }
  };

  static double median(std::vector<double>& values) {
    const auto middle = values.begin() + values.size() / 2;
    std::nth_element(values.begin(), middle, values.end());
    return *middle;
  }

  YC_INLINE double size_of(const Bounds& bounds) const {
    return greater(bounds.width * per_width_, bounds.height * per_height_);
  }

  YC_INLINE const Level& level_for(double size) {
    for (const Level& level : levels_) {
      if (size >= level.least_size && size < kLevelRatio * level.least_size) return level;
    }
    const double least = ldexp(1.0, kLevelOctaves * int(floor(ilogb(size) / double(kLevelOctaves))));
    return levels_.emplace_back(Level{least, per_width_ / (kCellSize * least), per_height_ / (kCellSize * least)});
  }

  YC_INLINE Cells cells_of(const Bounds& bounds, const Level& level, double inset) const {
    const auto cell = [](double position) { return int64_t(lesser(greater(position, -0x1p61), 0x1p61)); };
    const double cut_x = inset * bounds.width, cut_y = inset * bounds.height;
    return {cell((bounds.x1 + cut_x) * level.cells_per_x), cell((bounds.y1 + cut_y) * level.cells_per_y),
            cell((bounds.x2 - cut_x) * level.cells_per_x), cell((bounds.y2 - cut_y) * level.cells_per_y),
            uint64_t(&level - levels_.data())};
  }

  // Stops at the first bucket for which `visit` returns true.
  template <class Visit>
  YC_INLINE bool any_bucket(const Cells& cells, const Visit& visit) const {
    // Irrational fractions of 2^64, which spread neighbouring cells evenly (Fibonacci hashing).
    constexpr uint64_t kPerX = 0xc13fa9a902a6328f, kPerY = 0x91e10da5c79e7b1d, kPerLevel = 0x9e3779b97f4a7c15;
    for (int64_t y = cells.y1; y <= cells.y2; ++y) {
      for (int64_t x = cells.x1; x <= cells.x2; ++x) {
        if (visit((x * kPerX + y * kPerY + cells.level * kPerLevel) >> hash_shift_)) return true;
      }
    }
    return false;
  }

  Locality locality_;
  std::vector<BoxList<Overlap>> buckets_;
  int hash_shift_;
  double per_width_ = 1, per_height_ = 1;
  std::vector<Level> levels_;
  BoxList<Overlap> extreme_;
};

}  // namespace yolo
