"""Decoding and NMS as ONNX operators, with the results of `decode` and `postprocess`.

ONNX's NonMaxSuppression offers every class of every row, caps each class by itself, and lists its picks class by
class. So all but a row's best class are masked before it, and a TopK after it restores the order and the cap.
"""

import numpy as np
from onnx import TensorProto

from yolo_cuda.common.spec import MAX_SIZE_LOGIT
from yolo_cuda.engine.detection.head_source import ModelInfo
from yolo_cuda.engine.detection.onnx_file import head_shapes
from yolo_cuda.engine.export.onnx_graph import Graph


def end_in_rows(graph: Graph, info: ModelInfo) -> None:
    """Puts the output `rows` in place of the heads."""
    geometry, fields = _row_geometry(info), 5 + info.spec.num_classes
    logits = _take_heads(graph, info)
    centres, sizes = _decode_boxes(graph, logits, geometry, info.spec.wh)
    columns = graph.op("Concat", centres, sizes, graph.op("Sigmoid", graph.slice(logits, 1, 4, fields)), axis=1)
    graph.output("rows", graph.op("Transpose", columns, perm=[0, 2, 1]), ["batch", geometry.shape[1], fields])


def end_in_detections(graph: Graph, info: ModelInfo, conf_thres: float, iou_thres: float, max_det: int) -> None:
    """Puts the outputs `boxes`, `scores`, `labels` and `counts` in place of the heads."""
    geometry, num_classes = _row_geometry(info), info.spec.num_classes
    logits = _take_heads(graph, info)
    centres, sizes = _decode_boxes(graph, logits, geometry, info.spec.wh)
    half = graph.op("Mul", sizes, 0.5)
    corners = graph.op("Concat", graph.op("Sub", centres, half), graph.op("Add", centres, half), axis=1)
    boxes = graph.op("Transpose", corners, perm=[0, 2, 1])  # [B, N, 4]

    objectness, classes = (
        graph.op("Sigmoid", graph.slice(logits, 1, *span)) for span in ((4, 5), (5, 5 + num_classes))
    )
    scores = graph.op("Mul", objectness, classes)  # [B, C, N]
    labels = graph.op("ArgMax", scores, axis=1, keepdims=1)
    is_best = graph.op("Equal", labels, np.arange(num_classes).reshape(1, -1, 1))
    offered = graph.op("Where", is_best, scores, -1.0)
    picks = graph.op("NonMaxSuppression", boxes, offered, [max_det], [float(iou_thres)], [float(conf_thres)])

    labels = graph.op("Squeeze", labels, [1])
    zeros = graph.op("ConstantOfShape", graph.op("Shape", labels))
    image_and_row = graph.op("Gather", picks, [0, 2], axis=1)
    kept_scores = graph.op("ScatterND", zeros, image_and_row, graph.op("GatherND", offered, picks))  # [B, N]
    _add_outputs(graph, boxes, kept_scores, labels, min(max_det, geometry.shape[1]))


def _take_heads(graph: Graph, info: ModelInfo) -> str:
    """The heads stop being outputs. Returns their logits as `[B, 5+C, N]`."""
    fields, by_row = 5 + info.spec.num_classes, []
    for head, anchors in zip(graph.outputs(), info.spec.anchors, strict=True):
        by_field = graph.op("Transpose", graph.op("Reshape", head, [0, len(anchors), fields, -1]), perm=[0, 2, 1, 3])
        by_row.append(graph.op("Reshape", by_field, [0, fields, -1]))
    del graph.model.graph.output[:]
    return graph.op("Concat", *by_row, axis=2)


def _row_geometry(info: ModelInfo) -> np.ndarray:
    """`[6, N]`: each row's origin x and y, the reach of its sigmoids, twice, and its anchor's w and h, in pixels."""
    spec, columns = info.spec, []
    for anchors, stride, scale, (_, *grid) in zip(
        spec.anchors, spec.strides, spec.scale_xy, head_shapes(info), strict=True
    ):
        anchor, row, column = np.indices((len(anchors), *grid)).reshape(3, -1)
        origin = (np.stack([column, row]) - (scale - 1) / 2) * stride
        columns.append(np.vstack([origin, np.full_like(origin, scale * stride), np.array(anchors)[anchor].T]))
    return np.hstack(columns)


def _decode_boxes(graph: Graph, logits: str, geometry: np.ndarray, wh: str) -> tuple[str, str]:
    """Centres and sizes, each `[B, 2, N]`."""
    origin, reach, anchor = np.split(geometry[None], 3, axis=1)
    centres = graph.op("Add", graph.op("Mul", graph.op("Sigmoid", graph.slice(logits, 1, 0, 2)), reach), origin)
    size_logits = graph.op("Clip", graph.slice(logits, 1, 2, 4), -MAX_SIZE_LOGIT, MAX_SIZE_LOGIT)
    if wh == "exp":
        factor = graph.op("Exp", size_logits)
    else:
        root = graph.op("Mul", graph.op("Sigmoid", size_logits), 2.0)
        factor = graph.op("Mul", root, root)
    return centres, graph.op("Mul", factor, anchor)


def _add_outputs(graph: Graph, boxes: str, kept_scores: str, labels: str, count: int) -> None:
    scores, rows = graph.ops(2, "TopK", kept_scores, [count], axis=1)
    found = graph.op("Greater", scores, 0.0)
    top_boxes = graph.op("GatherND", boxes, graph.op("Unsqueeze", rows, [2]), batch_dims=1)
    top_labels = graph.op("GatherElements", labels, rows, axis=1)
    counts = graph.op("ReduceSum", graph.op("Cast", found, to=TensorProto.INT64), [1], keepdims=0)
    graph.output("boxes", graph.op("Where", graph.op("Unsqueeze", found, [2]), top_boxes, 0.0), ["batch", count, 4])
    graph.output("scores", scores, ["batch", count])
    graph.output("labels", graph.op("Where", found, top_labels, -1), ["batch", count], TensorProto.INT64)
    graph.output("counts", counts, ["batch"], TensorProto.INT64)
