// Binds the task-aligned loss. calls/task_aligned.h gives each argument's shape.
#pragma once

#include "bindings/python_values.h"
#include "bindings/run.h"
#include "calls/task_aligned.h"

namespace yolo {

inline TaskAlignedOptions task_aligned_options(py::handle recipe) {
  const Record record(recipe);
  TaskAlignedOptions options = {};
  record.read("strides", options.strides);
  record.read("topk", options.topk);
  record.read("second_topk", options.second_topk);
  record.read("alpha", options.alpha);
  record.read("beta", options.beta);
  record.read("epsilon", options.epsilon);
  record.read("widen_below", options.widen_below);
  record.read("widen_to", options.widen_to);
  record.read("box_weight", options.box_weight);
  record.read("cls_weight", options.cls_weight);
  record.read("dfl_weight", options.dfl_weight);
  return options;
}

inline void bind_task_aligned(py::module_& module) {
  using Extent = std::array<int, 2>;
  module.def("task_aligned_loss",
             [](py::handle where, Tensor boxes, Tensor scores, Tensor targets, Buffer class_weights, Extent image_size,
                const std::vector<Extent>& grids, py::handle recipe, Buffer parts, Buffer weighted_parts,
                Buffer assigned, Buffer target_scores, Buffer decoded, Buffer normaliser) {
               const TaskAlignedCall call = {
                   boxes,    scores,        targets, class_weights, image_size, grids, task_aligned_options(recipe),
                   assigned, target_scores, decoded, normaliser};
               run(where, [&](const auto& backend) { task_aligned_forward(backend, call, {parts, weighted_parts}); });
             });
  module.def("task_aligned_loss_backward",
             [](py::handle where, Tensor boxes, Tensor scores, Tensor targets, Buffer class_weights, Extent image_size,
                const std::vector<Extent>& grids, py::handle recipe, Tensor parts_grad, Tensor weighted_parts_grad,
                Buffer assigned, Buffer target_scores, Buffer decoded, Buffer normaliser, Tensor boxes_grad,
                Tensor scores_grad) {
               const TaskAlignedCall call = {
                   boxes,    scores,        targets, class_weights, image_size, grids, task_aligned_options(recipe),
                   assigned, target_scores, decoded, normaliser};
               run(where, [&](const auto& backend) {
                 task_aligned_backward(backend, call, {parts_grad, weighted_parts_grad, boxes_grad, scores_grad});
               });
             });
}

}  // namespace yolo
