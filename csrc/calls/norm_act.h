// The calls of the fused norm and activation.
#pragma once

#include "calls/backend.h"

namespace yolo {

// The activations of the three calls below are channels_last [B, C, H, W].
struct StatisticsCall {
  Tensor input;
  Buffer mean, variance;
  Tensor running_mean, running_variance;  // may be None
  Buffer batches_tracked;                 // int64, may be None
  std::optional<double> momentum;         // None keeps a cumulative average
};

struct NormActCall {
  Tensor input, mean, variance, weight, bias;  // all but `input` may be None
  double epsilon, negative_slope;
  Buffer residual, output;  // `output` may be `input`
};

struct NormActGradientCall {
  NormActCall forward;  // its `output` is the upstream gradient
  bool batch_statistics;
  Buffer input_grad;
  Tensor weight_grad, bias_grad;  // may be None
};

void batch_statistics(const Cpu&, const StatisticsCall&);
void batch_statistics(const Gpu&, const StatisticsCall&);
void norm_act(const Cpu&, const NormActCall&);
void norm_act(const Gpu&, const NormActCall&);
void norm_act_backward(const Cpu&, const NormActGradientCall&);
void norm_act_backward(const Gpu&, const NormActGradientCall&);

}  // namespace yolo
