// The calls of the fused norm and activation. All activations are channels_last [B, C, H, W].
#pragma once

#include "calls/backend.h"

namespace yolo {

enum class ActivationKind { kLeaky, kSilu, kMish };

struct Activation {
  ActivationKind kind;
  double negative_slope;  // of kLeaky
};

// Channels that may be a slice of a wider tensor's, as the gradient of a concatenation is.
struct ChannelSlice {
  Buffer values;
  int64_t pitch;  // elements from one pixel to the next
};

struct NormInputs {
  Tensor input;
  AnyArray mean, variance, weight, bias;  // [C]; each may be null
  double epsilon;
  Activation activation;
};

struct NormActCall {
  NormInputs norm;
  ChannelSlice residual;  // may be None
  Buffer output;          // may be the input
};

// First writes `forward.norm`'s mean and variance, from the input.
struct BatchNormActCall {
  NormActCall forward;
  AnyArray running_mean, running_variance;  // may be null
  Buffer batches_tracked;                   // int64, may be None
  std::optional<double> momentum;           // None keeps a cumulative average
};

struct NormActGradientCall {
  NormInputs norm;
  bool batch_statistics;
  ChannelSlice upstream;
  Buffer input_grad;
  AnyArray weight_grad, bias_grad;  // may be null
};

void batch_norm_act(const Cpu&, const BatchNormActCall&);
void batch_norm_act(const Gpu&, const BatchNormActCall&);
void norm_act(const Cpu&, const NormActCall&);
void norm_act(const Gpu&, const NormActCall&);
void norm_act_backward(const Cpu&, const NormActGradientCall&);
void norm_act_backward(const Gpu&, const NormActGradientCall&);

}  // namespace yolo
