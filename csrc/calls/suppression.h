// The calls of NMS and post-processing.
#pragma once

#include "calls/backend.h"

namespace yolo {

struct NmsCall {
  Tensor boxes, scores;  // [N, 4] and [N]
  Buffer labels;         // int64 [N] or None
  double iou_threshold;
  Buffer keep;  // int64 [N]
};

struct PostprocessCall {
  const Spec* spec;       // null when `inputs` is one tensor of decoded rows
  const Tensors& inputs;  // raw heads, or [B, N, channels]
  int classes;
  bool has_objectness;
  double conf_threshold, iou_threshold;
  int64_t max_detections, max_candidates;
  bool multi_label, agnostic;
  const std::optional<std::vector<int64_t>>& wanted_classes;
  Buffer boxes, scores, labels;  // either these three,
  Buffer packed;                 // or [B, max_detections, 6]
  Buffer indices, counts;
};

int nms(const Cpu&, const NmsCall&);
int nms(const Gpu&, const NmsCall&);
void postprocess(const Cpu&, const PostprocessCall&);
void postprocess(const Gpu&, const PostprocessCall&);

}  // namespace yolo
