// Binds NMS and post-processing.
#pragma once

#include "bindings/run.h"
#include "calls/suppression.h"

namespace yolo {

inline void bind_suppression(py::module_& module) {
  module.def("nms", [](py::handle where, Tensor boxes, Tensor scores, Buffer labels, double threshold, Buffer keep) {
    return run(where, [&](const auto& backend) { return nms(backend, {boxes, scores, labels, threshold, keep}); });
  });
  module.def("postprocess",
             [](py::handle where, const Spec* spec, const Tensors& inputs, int classes, bool has_objectness,
                int max_detections, int64_t max_candidates, double conf_threshold, double iou_threshold,
                bool multi_label, bool agnostic, const std::optional<std::vector<int64_t>>& wanted_classes,
                Buffer boxes, Buffer scores, Buffer labels, Buffer packed, Buffer indices, Buffer counts) {
               run(where, [&](const auto& backend) {
                 postprocess(backend, {spec, inputs, classes, has_objectness, conf_threshold, iou_threshold,
                                       max_detections, max_candidates, multi_label, agnostic, wanted_classes, boxes,
                                       scores, labels, packed, indices, counts});
               });
             });
}

}  // namespace yolo
