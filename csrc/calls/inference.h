// Layers that run a folded network on the CPU. Each holds its weights, packed for this processor.
#pragma once

#include "calls/norm_act.h"

namespace yolo {

// The layers work on whole vectors of channels, the narrowest of which has this many.
constexpr int kMinChannels = 4;

// Dense float32 [batch, height, width, channels].
struct Activations {
  float* data;
  int batch, height, width, channels;

  int64_t pixels() const { return int64_t{batch} * height * width; }
  int64_t offset(int64_t image, int y, int x) const { return ((image * height + y) * width + x) * channels; }
};

// A square window. `padding` is the total for an axis, of which the smaller half goes first.
struct Window {
  int size, stride, padding;

  int positions(int length) const { return (length + padding - size) / stride + 1; }
};

// leaky_relu(convolution + bias, slope). The weights are [filters, size, size, inputs of a filter].
struct Convolution {
  const float *weights, *bias;
  int filters, depth;
  float slope;
};

struct InferenceLayer {
  Window window;
  int filters;
  // `residual` is added to a convolution's result. It is shaped like the output, or null.
  std::function<void(const Cpu&, const Activations& input, const float* residual, const Activations& output)> run;
};

InferenceLayer pointwise_conv(const Convolution&);
InferenceLayer winograd_conv(const Convolution&);  // 3 x 3, with stride 1 and one pixel of padding all round
// For few input channels. It takes the weights with their two axes of the window swapped.
InferenceLayer direct_conv(const Convolution&, Window);
InferenceLayer depthwise_conv(const Convolution&, Window);
InferenceLayer max_pool(int channels, Window);
// Puts an activation between a linear convolution and its residual, at the price of a second pass.
InferenceLayer with_activation(const InferenceLayer&, Activation);

// Layers of which each reads the one before it, run in one call.
struct LayerChain {
  std::vector<InferenceLayer> layers;
  std::vector<std::optional<int>> residuals;  // for each layer, the layer whose input it adds

  std::array<int, 3> output_shape(int height, int width) const;  // channels, height, width
  void run(const Cpu&, const Activations& input, float* output) const;
};

}  // namespace yolo
