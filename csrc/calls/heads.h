// The calls of decode and of the anchor-based losses. "Real" is float32, or float64 for float64 heads.
#pragma once

#include "calls/backend.h"

namespace yolo {

// `rows` and `upstream` are Real [B, N, 5+C]. `grads` have the heads' shapes and type, and are dense.
void decode(const Cpu&, const Spec&, const Tensors& heads, Buffer rows);
void decode(const Gpu&, const Spec&, const Tensors& heads, Buffer rows);
void decode_backward(const Cpu&, const Spec&, const Tensors& heads, Buffer upstream, const Tensors& grads);
void decode_backward(const Gpu&, const Spec&, const Tensors& heads, Buffer upstream, const Tensors& grads);

// Where the arrays of LossState start, in int32 words. `Int` may be a symbolic size, which adds and multiplies.
template <class Int>
struct LossStateLayout {
  Int bad_row, blocks_done, head_matches, row_range, last_entry, entry_slot, previous_entry, size;

  LossStateLayout(Int batch, Int rows, Int entries, int real_bytes)
      : bad_row(batch * rows * (real_bytes / 4)),
        blocks_done(bad_row + 1),
        head_matches(blocks_done + 1),
        row_range(head_matches + kMaxHeads),
        last_entry(row_range + batch * 2),
        entry_slot(last_entry + batch * rows),
        previous_entry(entry_slot + entries),
        size(previous_entry + entries) {}
};

enum class BoxLoss : int { kGiou, kIou, kDiou, kCiou, kMse };

// The fields of both kinds of options are explained in yolo_cuda/common/loss_options.py.
struct BestAnchorOptions {
  double anchor_thresh, ignore_thresh;
  bool ignore_whole_image;
  double focal_gamma, owned_alpha, other_alpha;
  BoxLoss box_loss;
  double label_smoothing, box_weight, obj_weight, cls_weight;
};

// The anchors that a box may match: its best one, and perhaps each of the others.
constexpr int choices_per_box(int anchors, double anchor_thresh) { return anchor_thresh < 1 ? 1 + anchors : 1; }

struct YoloLossCall {
  const Spec& spec;
  const Tensors& heads;
  Tensor targets;  // Real [T, 6], contiguous
  BestAnchorOptions options;
  Buffer state;  // int32: what the forward pass leaves for the backward pass
};

// Real scalars. As gradients, each may be None.
struct LossParts {
  Buffer total, box, obj, cls;
};

void yolo_loss(const Cpu&, const YoloLossCall&, const LossParts& results);
void yolo_loss(const Gpu&, const YoloLossCall&, const LossParts& results);
void yolo_loss_backward(const Cpu&, const YoloLossCall&, const LossParts& upstream, const Tensors& grads);
void yolo_loss_backward(const Gpu&, const YoloLossCall&, const LossParts& upstream, const Tensors& grads);

struct RatioOptions {
  double scale_xy;
  bool square, neighbours;
  double ratio_limit, epsilon;
  std::vector<double> balance;
  double box_gain, obj_gain, cls_gain, total_gain, focal_gamma, obj_positive_weight, cls_positive_weight;
  double positive_target, negative_target, iou_share;
  bool best_iou_wins;
};

// The cells in which a box may match each anchor: its own, and perhaps those on its four sides.
constexpr int cells_per_anchor(bool neighbours) { return neighbours ? 5 : 1; }

struct RatioLossCall {
  const Tensors& heads;
  Tensor targets;  // Real [T, 6], contiguous
  Tensor anchors;  // float32 [heads, A, 2], contiguous, in cells
  int classes;
  RatioOptions options;
  Buffer state;  // int32: what the forward pass leaves for the backward pass
};

// `total` and its gradient are Real [1]. `report` is Real: box, obj, cls, total, and each head's mean objectness loss.
void ratio_loss(const Cpu&, const RatioLossCall&, Buffer total, Buffer report);
void ratio_loss(const Gpu&, const RatioLossCall&, Buffer total, Buffer report);
void ratio_loss_backward(const Cpu&, const RatioLossCall&, Buffer total_grad, const Tensors& grads);
void ratio_loss_backward(const Gpu&, const RatioLossCall&, Buffer total_grad, const Tensors& grads);

// The first row of host targets that a loss must refuse, or -1.
int64_t first_bad_target(const Tensor& targets, int batch, int classes);

}  // namespace yolo
