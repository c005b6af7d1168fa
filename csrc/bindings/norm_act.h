// Binds the fused norm and activation.
#pragma once

#include "bindings/run.h"
#include "calls/norm_act.h"

namespace yolo {

inline Activation activation_named(std::string_view name, double slope) {
  if (name == "leaky") return {ActivationKind::kLeaky, slope};
  if (name == "silu") return {ActivationKind::kSilu, 0};
  if (name == "mish") return {ActivationKind::kMish, 0};
  throw py::value_error("unknown activation");
}

// `statistics` is [2, C] in the input's working type: the batch's means, then its variances.
inline NormInputs with_statistics(NormInputs norm, Buffer statistics) {
  const bool is_double = norm.input.dtype == DType::kFloat64;
  norm.mean = {statistics.data, is_double ? DType::kFloat64 : DType::kFloat32};
  norm.variance = {statistics.as<char>() + norm.input.size[1] * (is_double ? 8 : 4), norm.mean.dtype};
  return norm;
}

inline void bind_norm_act(py::module_& module) {
  module.def("batch_norm_act", [](py::handle where, Tensor input, AnyArray weight, AnyArray bias, double epsilon,
                                  std::string_view activation, double slope, Buffer residual, int64_t pitch,
                                  AnyArray running_mean, AnyArray running_variance, Buffer batches_tracked,
                                  std::optional<double> momentum, Buffer statistics, Buffer output) {
    const NormInputs norm = {input, {}, {}, weight, bias, epsilon, activation_named(activation, slope)};
    const NormActCall forward = {with_statistics(norm, statistics), {residual, pitch}, output};
    run(where, [&](const auto& backend) {
      batch_norm_act(backend, {forward, running_mean, running_variance, batches_tracked, momentum});
    });
  });
  module.def("batch_norm_act_backward", [](py::handle where, Tensor input, AnyArray weight, AnyArray bias,
                                           double epsilon, std::string_view activation, double slope, Buffer statistics,
                                           Buffer upstream, int64_t pitch, Buffer input_grad, AnyArray weight_grad,
                                           AnyArray bias_grad) {
    const NormInputs norm = {input, {}, {}, weight, bias, epsilon, activation_named(activation, slope)};
    run(where, [&](const auto& backend) {
      norm_act_backward(
          backend, {with_statistics(norm, statistics), true, {upstream, pitch}, input_grad, weight_grad, bias_grad});
    });
  });
  module.def("norm_act", [](py::handle where, Tensor input, AnyArray weight, AnyArray bias, double epsilon,
                            std::string_view activation, double slope, AnyArray mean, AnyArray variance,
                            Buffer residual, int64_t pitch, Buffer output) {
    const NormInputs norm = {input, mean, variance, weight, bias, epsilon, activation_named(activation, slope)};
    run(where, [&](const auto& backend) { norm_act(backend, {norm, {residual, pitch}, output}); });
  });
  module.def("norm_act_backward", [](py::handle where, Tensor input, AnyArray weight, AnyArray bias, double epsilon,
                                     std::string_view activation, double slope, AnyArray mean, AnyArray variance,
                                     Buffer upstream, int64_t pitch, Buffer input_grad, AnyArray weight_grad,
                                     AnyArray bias_grad) {
    const NormInputs norm = {input, mean, variance, weight, bias, epsilon, activation_named(activation, slope)};
    run(where, [&](const auto& backend) {
      norm_act_backward(backend, {norm, false, {upstream, pitch}, input_grad, weight_grad, bias_grad});
    });
  });
}

}  // namespace yolo
