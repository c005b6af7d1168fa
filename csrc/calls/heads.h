// The calls of decode and of the anchor-based losses.
#pragma once

#include "calls/backend.h"

namespace yolo {

struct DecodeCall {
  const Spec& spec;
  const Tensors& heads;
  Buffer rows;           // [B, N, 5+C]: the result going forward, its gradient going backward
  const Tensors& grads;  // empty going forward
};

struct LossCall {
  const Spec& spec;
  const Tensors& heads;
  Tensor targets;                      // [T, 6]
  Buffer cell_anchors;                 // [heads, A, 2] selects RatioRecipe, None BestAnchorRecipe
  const std::vector<double>& options;  // in the order of the recipe's Options
  Buffer state;                        // int32 [state_size]: what the forward pass leaves for the backward pass
  int64_t state_size;
  std::array<Buffer, 4> losses;  // box, obj, cls, total: results, or going backward their gradients; each may be None
  Buffer report;                 // None, or box, obj, cls, total and each head's mean objectness loss
  const Tensors& grads;          // empty going forward
};

void decode(const Cpu&, const DecodeCall&);
void decode(const Gpu&, const DecodeCall&);
void loss_forward(const Cpu&, const LossCall&);
void loss_forward(const Gpu&, const LossCall&);
void loss_backward(const Cpu&, const LossCall&);
void loss_backward(const Gpu&, const LossCall&);

// The first row of host targets that a loss must refuse, or -1.
int64_t first_bad_target(const Tensor& targets, int batch, int classes);

}  // namespace yolo
