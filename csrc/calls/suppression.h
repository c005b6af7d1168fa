// The calls of NMS and post-processing. "Real" is float32, or float64 for float64 input.
#pragma once

#include <variant>

#include "calls/backend.h"

namespace yolo {

struct IouOptions {
  double threshold;
  std::optional<double> diou_beta;  // the exponent of a penalty for distant centres
};

struct ProbIouOptions {
  double threshold;
};

// When one box suppresses another.
using OverlapOptions = std::variant<IouOptions, ProbIouOptions>;

struct NmsCall {
  Tensor boxes;   // [N, 4] of x1, y1, x2, y2; for ProbIoU [N, 5] of cx, cy, w, h, angle
  Tensor scores;  // [N]
  Buffer labels;  // int64 [N], or None for one class
  OverlapOptions overlap;
  Buffer keep;  // int64 [N]
};

// Returns how many boxes it kept.
int nms(const Cpu&, const NmsCall&);
int nms(const Gpu&, const NmsCall&);

struct SelectionOptions {
  double conf_threshold;
  OverlapOptions overlap;
  bool multi_label, agnostic;
  std::optional<std::vector<int64_t>> wanted_classes;
  int max_detections;
};

struct PostprocessCall {
  const Spec& spec;
  const Tensors& heads;
  SelectionOptions options;
  Buffer boxes, scores;    // Real [B, max_detections, 4] and [B, max_detections]
  Buffer labels, indices;  // int64 [B, max_detections]
  Buffer counts;           // int64 [B]
};

void postprocess(const Cpu&, const PostprocessCall&);
void postprocess(const Gpu&, const PostprocessCall&);

// The fields are explained in yolo_cuda/common/suppression.py.
struct RowFormat {
  int classes;
  bool has_objectness, rotated, round_corners;
};

struct SelectRowsCall {
  Tensor rows;  // [B, N, channels], decoded
  RowFormat format;
  SelectionOptions options;
  int max_candidates;
  Buffer detections;  // Real [B, max_detections, 6]: box, score, class
  Buffer indices;     // int64 [B, max_detections]
  Buffer counts;      // int64 [B]
};

void select_rows(const Cpu&, const SelectRowsCall&);
void select_rows(const Gpu&, const SelectRowsCall&);

}  // namespace yolo
