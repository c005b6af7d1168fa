// The calls of the task-aligned loss.
#pragma once

#include "calls/backend.h"

namespace yolo {

// Python's TaskAlignedRecipe, which documents the fields.
struct TaskAlignedOptions {
  std::vector<double> strides;
  int topk;
  std::optional<int> second_topk;
  double alpha, beta, epsilon, widen_below, widen_to, box_weight, cls_weight, dfl_weight;
};

// What both directions work on. Real is float64 for float64 inputs, else float32.
struct TaskAlignedCall {
  Tensor boxes;                           // [B, 4R, N]
  Tensor scores;                          // [B, C, N]
  Tensor targets;                         // Real [T, 6], contiguous
  Buffer class_weights;                   // Real [C], or None
  std::array<int, 2> image_size;          // height, width
  std::vector<std::array<int, 2>> grids;  // each head's height and width
  TaskAlignedOptions options;

  // Written going forward, and read going backward.
  Buffer assigned;       // int64 [B, N]: each cell's target row, or -1
  Buffer target_scores;  // Real [B, N]
  Buffer decoded;        // Real [B, 2, 4, N]: the four distances, then the log-sum-exp of their bins
  Buffer normaliser;     // Real []: what the parts were divided by
};

struct TaskAlignedResults {
  Buffer parts, weighted_parts;  // Real [3]: box, cls, dfl
};

struct TaskAlignedGradients {
  Tensor parts, weighted_parts;  // given: Real [3] or None
  Tensor boxes, scores;          // written: dense, in the inputs' shapes and types
};

void task_aligned_forward(const Cpu&, const TaskAlignedCall&, const TaskAlignedResults&);
void task_aligned_forward(const Gpu&, const TaskAlignedCall&, const TaskAlignedResults&);
void task_aligned_backward(const Cpu&, const TaskAlignedCall&, const TaskAlignedGradients&);
void task_aligned_backward(const Gpu&, const TaskAlignedCall&, const TaskAlignedGradients&);

}  // namespace yolo
