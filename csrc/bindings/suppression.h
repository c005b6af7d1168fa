// Binds NMS and post-processing. calls/suppression.h gives the tensors' shapes.
#pragma once

#include "bindings/python_values.h"
#include "bindings/run.h"
#include "calls/suppression.h"

namespace yolo {

inline SelectionOptions selection_options(py::handle python_options, int max_detections) {
  const Record record(python_options);
  SelectionOptions options = {};
  IouOptions overlap = {};
  record.read("conf_thres", options.conf_threshold);
  record.read("iou_thres", overlap.threshold);
  record.read("diou_beta", overlap.diou_beta);
  record.read("multi_label", options.multi_label);
  record.read("agnostic", options.agnostic);
  record.read("classes", options.wanted_classes);
  options.overlap = overlap;
  options.max_detections = max_detections;
  return options;
}

inline RowFormat row_format(py::handle python_format, int classes) {
  const Record record(python_format);
  RowFormat format = {classes};
  record.read("has_objectness", format.has_objectness);
  record.read("rotated", format.rotated);
  record.read("round_corners", format.round_corners);
  return format;
}

inline void bind_nms(py::module_& module) {
  module.def(
      "nms",
      [](py::handle where, Tensor boxes, Tensor scores, Buffer labels, Buffer keep, double threshold,
         std::optional<double> diou_beta) {
        const NmsCall call = {boxes, scores, labels, IouOptions{threshold, diou_beta}, keep};
        return run(where, [&](const auto& backend) { return nms(backend, call); });
      },
      py::arg("where"), py::arg("boxes"), py::arg("scores"), py::arg("labels"), py::arg("keep"), py::kw_only(),
      py::arg("threshold"), py::arg("diou_beta"));
  module.def(
      "nms_rotated",
      [](py::handle where, Tensor boxes, Tensor scores, Buffer labels, Buffer keep, double threshold) {
        const NmsCall call = {boxes, scores, labels, ProbIouOptions{threshold}, keep};
        return run(where, [&](const auto& backend) { return nms(backend, call); });
      },
      py::arg("where"), py::arg("boxes"), py::arg("scores"), py::arg("labels"), py::arg("keep"), py::kw_only(),
      py::arg("threshold"));
}

inline void bind_postprocess(py::module_& module) {
  module.def("postprocess",
             [](py::handle where, const Spec& spec, const Tensors& heads, py::handle options, int max_detections,
                Buffer boxes, Buffer scores, Buffer labels, Buffer indices, Buffer counts) {
               const PostprocessCall call = {
                   spec, heads, selection_options(options, max_detections), boxes, scores, labels, indices, counts};
               run(where, [&](const auto& backend) { postprocess(backend, call); });
             });
  module.def("select_rows",
             [](py::handle where, Tensor rows, int classes, py::handle format, py::handle options, int max_detections,
                int max_candidates, Buffer detections, Buffer indices, Buffer counts) {
               SelectRowsCall call = {rows,
                                      row_format(format, classes),
                                      selection_options(options, max_detections),
                                      max_candidates,
                                      detections,
                                      indices,
                                      counts};
               OverlapOptions& overlap = call.options.overlap;
               if (call.format.rotated) overlap = ProbIouOptions{std::get<IouOptions>(overlap).threshold};
               run(where, [&](const auto& backend) { select_rows(backend, call); });
             });
}

inline void bind_suppression(py::module_& module) {
  bind_nms(module);
  bind_postprocess(module);
}

}  // namespace yolo
