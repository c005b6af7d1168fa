// Binds decode and the anchor-based losses.
#pragma once

#include "bindings/run.h"
#include "calls/heads.h"

namespace yolo {

inline void bind_decode_and_loss(py::module_& module) {
  py::class_<Spec>(module, "Spec", py::module_local())
      .def(py::init<decltype(Spec::anchors), std::vector<double>, int, std::vector<double>, bool>())
      .def_readonly("classes", &Spec::classes);
  module.def("decode", [](py::handle where, const Spec& spec, const Tensors& heads, Buffer rows, const Tensors& grads) {
    run(where, [&](const auto& backend) { decode(backend, {spec, heads, rows, grads}); });
  });
  module.def("loss", [](py::handle where, const Spec& spec, const Tensors& heads, Tensor targets, Buffer cell_anchors,
                        const std::vector<double>& options, Buffer state, int64_t state_size,
                        std::array<Buffer, 4> losses, Buffer report, const Tensors& grads) {
    const LossCall call = {spec, heads, targets, cell_anchors, options, state, state_size, losses, report, grads};
    run(where,
        [&](const auto& backend) { grads.empty() ? loss_forward(backend, call) : loss_backward(backend, call); });
  });
  module.def("first_bad_target", &first_bad_target);
}

}  // namespace yolo
