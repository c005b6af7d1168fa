// Binds the CPU's inference layers. Activations and weights are float32 in channels_last.
#pragma once

#include "bindings/norm_act.h"
#include "calls/inference.h"

namespace yolo {

inline void bind_inference(py::module_& module) {
  module.attr("min_inference_channels") = kMinChannels;
  py::class_<Window>(module, "Window", py::module_local()).def(py::init<int, int, int>());
  py::class_<Convolution>(module, "Convolution", py::module_local())
      .def(py::init([](Tensor weights, Buffer bias, float slope) {
             return Convolution{static_cast<float*>(weights.data), bias.as<float>(), int(weights.size[0]),
                                int(weights.size[1]), slope};
           }),
           py::keep_alive<1, 2>(), py::keep_alive<1, 3>());
  py::class_<InferenceLayer>(module, "InferenceLayer", py::module_local())
      .def_static("pointwise_conv", pointwise_conv)
      .def_static("winograd_conv", winograd_conv)
      .def_static("direct_conv", direct_conv)
      .def_static("depthwise_conv", depthwise_conv)
      .def_static("max_pool", max_pool)
      .def("with_activation", [](const InferenceLayer& layer, std::string_view name) {
        return with_activation(layer, activation_named(name, 0));
      });
  py::class_<LayerChain>(module, "LayerChain", py::module_local())
      .def(py::init<std::vector<InferenceLayer>, std::vector<std::optional<int>>>())
      .def("output_shape", &LayerChain::output_shape)
      .def("run", [](const LayerChain& chain, int threads, Tensor input, Buffer output) {
        const int64_t* size = input.size;
        const py::gil_scoped_release unlocked;
        chain.run({threads}, {static_cast<float*>(input.data), int(size[0]), int(size[2]), int(size[3]), int(size[1])},
                  output.as<float>());
      });
}

}  // namespace yolo
