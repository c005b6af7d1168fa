// Joins inference layers. A chain lets go of each result as soon as its last reader has run.
#include <stdexcept>

#include "cpu/inference/vectors.h"

namespace yolo {

InferenceLayer with_activation(const InferenceLayer& conv, Activation activation) {
  const auto run = [=](const Cpu& cpu, const Activations& input, const float* residual, const Activations& output) {
    conv.run(cpu, input, nullptr, output);
    const Tensor sums = {output.data, DType::kFloat32, 4, {output.batch, output.channels, output.height, output.width}};
    const ChannelSlice added = {{const_cast<float*>(residual)}, output.channels};
    norm_act(cpu, {{sums, {}, {}, {}, {}, 0, activation}, added, {output.data}});
  };
  return {conv.window, conv.filters, run};
}

std::array<int, 3> LayerChain::output_shape(int height, int width) const {
  for (const InferenceLayer& layer : layers) {
    if (at_most(height, width) + layer.window.padding < layer.window.size) {
      throw std::invalid_argument("the images are too small for a window of this network; give the size as (H, W)");
    }
    height = layer.window.positions(height);
    width = layer.window.positions(width);
  }
  return {layers.back().filters, height, width};
}

void LayerChain::run(const Cpu& cpu, const Activations& input, float* output) const {
  const auto unowned = [](float* data) { return Floats(data, [](float*) {}); };
  std::vector<Floats> held_residuals(layers.size());
  Floats held_input = unowned(input.data);
  Activations from = input;
  for (size_t index = 0; index < layers.size(); ++index) {
    for (size_t later = index; later < layers.size(); ++later) {
      if (residuals[later] == int(index)) held_residuals[later] = held_input;
    }
    const auto& [window, filters, run_layer] = layers[index];
    Activations to = {nullptr, from.batch, window.positions(from.height), window.positions(from.width), filters};
    const Floats result = index + 1 < layers.size() ? borrow_floats(to.pixels() * filters) : unowned(output);
    to.data = result.get();
    run_layer(cpu, from, held_residuals[index].get(), to);
    held_residuals[index].reset();
    held_input = result;
    from = to;
  }
}

}  // namespace yolo
