"""Decoding and NMS as ONNX operators, with the results of `postprocess`.

ONNX's NonMaxSuppression offers every class of every row, caps each class by itself, and lists its picks class by
class. So all but a row's best class are masked before it, and a TopK after it restores the order and the cap.
"""

import numpy as np
from onnx import TensorProto

from yolo_cuda.common.spec import MAX_SIZE_LOGIT
from yolo_cuda.engine.export.onnx_graph import Graph
from yolo_cuda.models import Architecture


def add_detections(
    graph: Graph, architecture: Architecture, heads: list[str], conf_thres: float, iou_thres: float, max_det: int
) -> None:
    """Adds the outputs `boxes`, `scores`, `labels` and `counts`."""
    fields = 5 + architecture.num_classes
    by_anchor = [
        graph.op("Reshape", head, [0, len(anchors), fields, -1])
        for head, anchors in zip(heads, architecture.spec.anchors, strict=True)
    ]
    by_row = [graph.op("Reshape", graph.op("Transpose", h, perm=[0, 2, 1, 3]), [0, fields, -1]) for h in by_anchor]
    logits = graph.op("Concat", *by_row, axis=2)  # [B, 5+C, N]
    geometry = _row_geometry(architecture)
    boxes = _decode_boxes(graph, logits, geometry, architecture.wh)  # [B, N, 4]

    objectness, classes = (graph.op("Sigmoid", graph.slice(logits, 1, *span)) for span in ((4, 5), (5, fields)))
    scores = graph.op("Mul", objectness, classes)  # [B, C, N]
    labels = graph.op("ArgMax", scores, axis=1, keepdims=1)
    is_best = graph.op("Equal", labels, np.arange(architecture.num_classes).reshape(1, -1, 1))
    offered = graph.op("Where", is_best, scores, -1.0)
    picks = graph.op("NonMaxSuppression", boxes, offered, [max_det], [float(iou_thres)], [float(conf_thres)])

    labels = graph.op("Squeeze", labels, [1])
    zeros = graph.op("ConstantOfShape", graph.op("Shape", labels))
    image_and_row = graph.op("Gather", picks, [0, 2], axis=1)
    kept_scores = graph.op("ScatterND", zeros, image_and_row, graph.op("GatherND", offered, picks))  # [B, N]
    _add_outputs(graph, boxes, kept_scores, labels, min(max_det, geometry.shape[1]))


def _row_geometry(architecture: Architecture) -> np.ndarray:
    """`[6, N]`: each row's origin x and y, the reach of its sigmoids, twice, and its anchor's w and h, in pixels."""
    columns = []
    for (index, head), stride in zip(architecture.heads.items(), architecture.spec.strides, strict=True):
        shape = architecture.shapes[index]
        anchor, row, column = np.indices((len(head.anchors), shape.height, shape.width)).reshape(3, -1)
        origin = (np.stack([column, row]) - (head.scale_xy - 1) / 2) * stride
        columns.append(
            np.vstack([origin, np.full_like(origin, head.scale_xy * stride), np.array(head.anchors)[anchor].T])
        )
    return np.hstack(columns)


def _decode_boxes(graph: Graph, logits: str, geometry: np.ndarray, wh: str) -> str:
    origin, reach, anchor = np.split(geometry, 3)
    centre = graph.op("Add", graph.op("Mul", graph.op("Sigmoid", graph.slice(logits, 1, 0, 2)), reach), origin)
    size_logits = graph.op("Clip", graph.slice(logits, 1, 2, 4), -MAX_SIZE_LOGIT, MAX_SIZE_LOGIT)
    if wh == "exp":
        factor = graph.op("Exp", size_logits)
    else:
        root = graph.op("Mul", graph.op("Sigmoid", size_logits), 2.0)
        factor = graph.op("Mul", root, root)
    half = graph.op("Mul", factor, anchor / 2)
    corners = graph.op("Concat", graph.op("Sub", centre, half), graph.op("Add", centre, half), axis=1)
    return graph.op("Transpose", corners, perm=[0, 2, 1])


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
