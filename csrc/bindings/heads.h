// Binds decode and the anchor-based losses. calls/heads.h gives the tensors' shapes.
#pragma once

#include "bindings/python_values.h"
#include "bindings/run.h"
#include "calls/heads.h"

namespace yolo {

inline BestAnchorOptions best_anchor_options(py::handle recipe) {
  const Record record(recipe);
  BestAnchorOptions options = {};
  record.read("anchor_thresh", options.anchor_thresh);
  record.read("ignore_thresh", options.ignore_thresh);
  record.read("ignore_scope", options.ignore_whole_image, {{"head", false}, {"image", true}});
  record.read("focal_gamma", options.focal_gamma);
  record.read("owned_alpha", options.owned_alpha);
  record.read("other_alpha", options.other_alpha);
  record.read("box_loss", options.box_loss,
              {{"giou", BoxLoss::kGiou},
               {"iou", BoxLoss::kIou},
               {"diou", BoxLoss::kDiou},
               {"ciou", BoxLoss::kCiou},
               {"mse", BoxLoss::kMse}});
  record.read("label_smoothing", options.label_smoothing);
  record.read("box_weight", options.box_weight);
  record.read("obj_weight", options.obj_weight);
  record.read("cls_weight", options.cls_weight);
  return options;
}

inline RatioOptions ratio_options(py::handle recipe) {
  const Record record(recipe);
  RatioOptions options = {};
  record.read("scale_xy", options.scale_xy);
  record.read("wh", options.square, {{"exp", false}, {"square", true}});
  record.read("neighbours", options.neighbours);
  record.read("ratio_limit", options.ratio_limit);
  record.read("epsilon", options.epsilon);
  record.read("balance", options.balance);
  record.read("box_gain", options.box_gain);
  record.read("obj_gain", options.obj_gain);
  record.read("cls_gain", options.cls_gain);
  record.read("total_gain", options.total_gain);
  record.read("focal_gamma", options.focal_gamma);
  record.read("obj_positive_weight", options.obj_positive_weight);
  record.read("cls_positive_weight", options.cls_positive_weight);
  record.read("positive_target", options.positive_target);
  record.read("negative_target", options.negative_target);
  record.read("iou_share", options.iou_share);
  record.read("best_iou_wins", options.best_iou_wins);
  return options;
}

inline void bind_decode(py::module_& module) {
  module.def("decode", [](py::handle where, const Spec& spec, const Tensors& heads, Buffer rows) {
    run(where, [&](const auto& backend) { decode(backend, spec, heads, rows); });
  });
  module.def("decode_backward",
             [](py::handle where, const Spec& spec, const Tensors& heads, Buffer upstream, const Tensors& grads) {
               run(where, [&](const auto& backend) { decode_backward(backend, spec, heads, upstream, grads); });
             });
}

inline void bind_yolo_loss(py::module_& module) {
  module.def("yolo_loss_state_size", [](py::object batch, py::object rows, py::object targets, int real_bytes,
                                        int anchors, double anchor_thresh) {
    const SymbolicSize entries = SymbolicSize{targets} * choices_per_box(anchors, anchor_thresh);
    return LossStateLayout<SymbolicSize>({batch}, {rows}, entries, real_bytes).size.value;
  });
  module.def("yolo_loss", [](py::handle where, const Spec& spec, const Tensors& heads, Tensor targets,
                             py::handle recipe, Buffer total, Buffer box, Buffer obj, Buffer cls, Buffer state) {
    const YoloLossCall call = {spec, heads, targets, best_anchor_options(recipe), state};
    run(where, [&](const auto& backend) { yolo_loss(backend, call, {total, box, obj, cls}); });
  });
  module.def("yolo_loss_backward", [](py::handle where, const Spec& spec, const Tensors& heads, Tensor targets,
                                      py::handle recipe, Buffer total_grad, Buffer box_grad, Buffer obj_grad,
                                      Buffer cls_grad, Buffer state, const Tensors& grads) {
    const YoloLossCall call = {spec, heads, targets, best_anchor_options(recipe), state};
    const LossParts upstream = {total_grad, box_grad, obj_grad, cls_grad};
    run(where, [&](const auto& backend) { yolo_loss_backward(backend, call, upstream, grads); });
  });
}

inline void bind_ratio_loss(py::module_& module) {
  module.def("ratio_loss_state_size", [](py::object batch, py::object rows, py::object targets, int real_bytes,
                                         py::object anchors, bool neighbours) {
    const SymbolicSize entries = SymbolicSize{targets * anchors} * cells_per_anchor(neighbours);
    return LossStateLayout<SymbolicSize>({batch}, {rows}, entries, real_bytes).size.value;
  });
  module.def("ratio_loss", [](py::handle where, const Tensors& heads, Tensor targets, Tensor anchors, int classes,
                              py::handle recipe, Buffer total, Buffer report, Buffer state) {
    const RatioLossCall call = {heads, targets, anchors, classes, ratio_options(recipe), state};
    run(where, [&](const auto& backend) { ratio_loss(backend, call, total, report); });
  });
  module.def("ratio_loss_backward",
             [](py::handle where, const Tensors& heads, Tensor targets, Tensor anchors, int classes, py::handle recipe,
                Buffer total_grad, Buffer state, const Tensors& grads) {
               const RatioLossCall call = {heads, targets, anchors, classes, ratio_options(recipe), state};
               run(where, [&](const auto& backend) { ratio_loss_backward(backend, call, total_grad, grads); });
             });
}

inline void bind_decode_and_loss(py::module_& module) {
  py::class_<Spec>(module, "Spec", py::module_local())
      .def(py::init<decltype(Spec::anchors), std::vector<double>, int, std::vector<double>, bool>(), py::kw_only(),
           py::arg("anchors"), py::arg("strides"), py::arg("classes"), py::arg("scale_xy"), py::arg("square"));
  module.def("first_bad_target", &first_bad_target);
  bind_decode(module);
  bind_yolo_loss(module);
  bind_ratio_loss(module);
}

}  // namespace yolo
