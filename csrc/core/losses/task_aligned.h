// The inputs of the task-aligned loss, and the geometry that its assignment and its terms share.
//
// A "cell" numbers the centres of one image by head, line and column. A "slot" numbers those of the whole batch.
// A box is held as four distances from a cell's centre, in that head's strides: left, top, right, bottom.
#pragma once

#include <climits>
#include <stdexcept>

#include "calls/task_aligned.h"
#include "core/losses/iou_loss.h"
#include "core/losses/targets.h"

namespace yolo {

constexpr int kSides = 4;
constexpr long long kUnassigned = -1;

// A [B, channels, N] tensor, read in place.
struct CellView {
  void* data;
  DType dtype;
  int64_t image_stride, channel_stride, cell_stride;

  explicit CellView(const Tensor& tensor)
      : data(tensor.data),
        dtype(tensor.dtype),
        image_stride(tensor.stride[0]),
        channel_stride(tensor.stride[1]),
        cell_stride(tensor.stride[2]) {}

  template <class T>
  YC_INLINE T* at(int image, int channel, int cell) const {
    return static_cast<T*>(data) + image * image_stride + channel * channel_stride + cell * cell_stride;
  }

  // For the few elements that are not worth a template instance for each storage type.
  template <class Real, class Visit>
  YC_INLINE auto visit_element(int image, int channel, int cell, const Visit& visit) const {
    if constexpr (std::is_same_v<Real, float>) {
      if (dtype == DType::kFloat16) return visit(*at<Half>(image, channel, cell));
      if (dtype == DType::kBFloat16) return visit(*at<BFloat16>(image, channel, cell));
    }
    return visit(*at<Real>(image, channel, cell));
  }

  template <class Real>
  YC_INLINE Real get(int image, int channel, int cell) const {
    return visit_element<Real>(image, channel, cell, [](auto stored) { return widen(stored); });
  }

  template <class Real>
  YC_INLINE void set(int image, int channel, int cell, Real value) const {
    visit_element<Real>(image, channel, cell,
                        [=](auto& stored) { stored = narrow<std::remove_reference_t<decltype(stored)>>(value); });
  }
};

template <class Real>
struct Sides {
  Real of[kSides];
};

template <class Real>
struct Centre {
  Real x, y;  // in strides
  Real per_stride;

  // `box` is in pixels.
  YC_INLINE Sides<Real> distances_to(Corners<Real> box) const {
    return {{x - box.x1 * per_stride, y - box.y1 * per_stride, box.x2 * per_stride - x, box.y2 * per_stride - y}};
  }
};

template <class Real>
struct Grid {
  int first_cell, height;
  Divisor width;
  float stride;
  Real per_stride;

  YC_INLINE int cell(int line, int column) const { return first_cell + line * width.value + column; }
  YC_INLINE Centre<Real> centre(int line, int column) const {
    return {Real(column) + Real(0.5), Real(line) + Real(0.5), per_stride};
  }
};

// CIoU, with the slope by the predicted cx, cy, w, h. As in ultralytics, heights are padded like the denominators.
template <class Real>
YC_INLINE BoxTerm<Real> complete_iou(Sides<Real> predicted, Sides<Real> truth) {
  constexpr Real kEpsilon = Real(1e-7);
  const auto box = [](Sides<Real> sides) {
    const Real* to = sides.of;
    return Box<Real>{(to[2] - to[0]) / 2, (to[3] - to[1]) / 2, to[0] + to[2], to[1] + to[3] + kEpsilon};
  };
  return iou_score(BoxLoss::kCiou, box(predicted), box(truth), kEpsilon);
}

// The mean bin under a softmax, for several sets of bins at once. A single bin is the distance itself.
template <class Real, int kLanes>
struct BinMeans {
  Real mean[kLanes] = {}, log_sum[kLanes] = {};

  // `read(bin, logits)` gives each lane's logit.
  template <class Read>
  YC_INLINE BinMeans(int bins, const Read& read) {
    if (bins == 1) {
      read(0, mean);
      return;
    }
    Real logit[kLanes] = {}, peak[kLanes] = {}, total[kLanes] = {};
    read(0, peak);
    for (int bin = 1; bin < bins; ++bin) {
      read(bin, logit);
      for (int lane = 0; lane < kLanes; ++lane) peak[lane] = greater(peak[lane], logit[lane]);
    }
    for (int bin = 0; bin < bins; ++bin) {
      read(bin, logit);
      for (int lane = 0; lane < kLanes; ++lane) {
        const Real weight = exponential(logit[lane] - peak[lane]);
        total[lane] += weight;
        mean[lane] += weight * Real(bin);
      }
    }
    for (int lane = 0; lane < kLanes; ++lane) {
      mean[lane] /= total[lane];
      log_sum[lane] = peak[lane] + logarithm(total[lane]);
    }
  }
};

enum AlignedPart { kAlignedBox, kAlignedClass, kAlignedDistance, kAlignedParts };

template <class Real>
struct TaskAligned {
  CellView boxes, scores;
  Targets<Real> targets;
  const Real* class_weights;
  int batch, classes, bins, cells, heads;
  Grid<Real> grid[kMaxHeads] = {};
  Real input_height, input_width;
  Real part_weight[kAlignedParts];
  long long* assigned;
  Real *target_scores, *decoded, *normaliser;

  explicit TaskAligned(const TaskAlignedCall& call)
      : boxes(call.boxes),
        scores(call.scores),
        targets{static_cast<const Real*>(call.targets.data), int(call.targets.size[0])},
        class_weights(call.class_weights.as<Real>()),
        batch(int(call.scores.size[0])),
        classes(int(call.scores.size[1])),
        bins(int(call.boxes.size[1] / kSides)),
        cells(int(call.scores.size[2])),
        heads(int(call.grids.size())),
        input_height(Real(call.image_size[0])),
        input_width(Real(call.image_size[1])),
        part_weight{Real(call.options.box_weight), Real(call.options.cls_weight), Real(call.options.dfl_weight)},
        assigned(call.assigned.as<long long>()),
        target_scores(call.target_scores.as<Real>()),
        decoded(call.decoded.as<Real>()),
        normaliser(call.normaliser.as<Real>()) {
    const int64_t* size = call.scores.size;
    if (std::max({size[0] * size[2], size[1] * size[2], call.targets.size[0]}) > 2'000'000'000) {
      throw std::invalid_argument("a batch's cells, an image's scores and the targets are each limited to 2 billion");
    }
    for (int head = 0, first_cell = 0; head < heads; ++head) {
      const auto [height, width] = call.grids[head];
      const double stride = call.options.strides[head];
      grid[head] = {first_cell, height, Divisor(width), float(stride), Real(1 / stride)};
      first_cell += height * width;
    }
  }

  YC_INLINE int slot(int image, int cell) const { return image * cells + cell; }
  YC_INLINE Real class_weight(int label) const { return class_weights ? class_weights[label] : 1; }

  // Each holds a value for every cell of the image.
  YC_INLINE Real* distances(int image, int side) const {
    return decoded + (int64_t{image} * 2 * kSides + side) * cells;
  }
  YC_INLINE Real* log_sums(int image, int side) const { return distances(image, kSides + side); }

  YC_INLINE Sides<Real> predicted(int image, int cell) const {
    return {
        {distances(image, 0)[cell], distances(image, 1)[cell], distances(image, 2)[cell], distances(image, 3)[cell]}};
  }

  YC_INLINE Centre<Real> centre(int cell) const {
    int head = 0;
    while (head + 1 < heads && cell >= grid[head + 1].first_cell) ++head;
    const int position = cell - grid[head].first_cell;
    return grid[head].centre(grid[head].width.quotient(position), grid[head].width.remainder(position));
  }

  // A target row's box in pixels, rounded to `As` at every step.
  template <class As = Real>
  YC_INLINE Corners<As> corners(int row) const {
    const Box<Real> box = targets.box(row);
    const As width = As(input_width), height = As(input_height);
    return corners_of(Box<As>{rounded_product(As(box.x), width), rounded_product(As(box.y), height),
                              rounded_product(As(box.w), width), rounded_product(As(box.h), height)});
  }
};

// Calls `visit` with the call's TaskAligned.
template <class Visit>
void visit_task_aligned(const TaskAlignedCall& call, const Visit& visit) {
  call.targets.dtype == DType::kFloat64 ? visit(TaskAligned<double>(call)) : visit(TaskAligned<float>(call));
}

// Calls `visit` with a value of the view's storage type. Boxes and scores may differ in it, but not in Real.
template <class Real, class Visit>
void visit_storage(const CellView& view, const Visit& visit) {
  visit_dtype(view.dtype, [&](auto type) {
    if constexpr (std::is_same_v<RealOf<decltype(type)>, Real>) visit(type);
  });
}

}  // namespace yolo
