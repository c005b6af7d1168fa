// Binds the fused norm and activation.
#pragma once

#include "bindings/run.h"
#include "calls/norm_act.h"

namespace yolo {

inline void bind_norm_act(py::module_& module) {
  module.def("batch_statistics", [](py::handle where, Tensor input, Buffer mean, Buffer variance, Tensor running_mean,
                                    Tensor running_variance, Buffer batches_tracked, std::optional<double> momentum) {
    run(where, [&](const auto& backend) {
      batch_statistics(backend, {input, mean, variance, running_mean, running_variance, batches_tracked, momentum});
    });
  });
  module.def("norm_act", [](py::handle where, Tensor input, Tensor mean, Tensor variance, Tensor weight, Tensor bias,
                            double epsilon, double slope, Buffer residual, Buffer output) {
    run(where, [&](const auto& backend) {
      norm_act(backend, {input, mean, variance, weight, bias, epsilon, slope, residual, output});
    });
  });
  module.def("norm_act_backward", [](py::handle where, Tensor input, Tensor mean, Tensor variance, Tensor weight,
                                     Tensor bias, double epsilon, double slope, Buffer upstream, bool batch_statistics,
                                     Buffer input_grad, Tensor weight_grad, Tensor bias_grad) {
    const NormActCall forward = {input, mean, variance, weight, bias, epsilon, slope, {}, upstream};
    run(where, [&](const auto& backend) {
      norm_act_backward(backend, {forward, batch_statistics, input_grad, weight_grad, bias_grad});
    });
  });
}

}  // namespace yolo
