"""`nms` and `batched_nms` as ONNX's NonMaxSuppression, in the form that each of torch's two exporters needs.

That operator takes a row of scores for each class. So with classes, the boxes are sorted, and each gets its rank from
the end as its score in its own class's row, and 0 in the others. No offset is added to the coordinates.
"""

from typing import Any

import torch
from torch import Tensor

OLDEST_OPSET = 11
_NO_LIMIT = 2**31 - 1
_FLOAT, _DOUBLE = 1, 11  # ONNX's numbers for the types
_NO_DIOU = "ONNX's NonMaxSuppression has no DIoU: export with diou_beta=None, or suppress outside the graph"


def decomposed(
    boxes: Tensor, scores: Tensor, idxs: Tensor | None, iou_threshold: float, diou_beta: float | None
) -> Tensor:
    """For the exporter that is built on torch.export."""
    if diou_beta is not None:
        raise ValueError(_NO_DIOU)

    def select(boxes: Tensor, class_scores: Tensor, *score_threshold: Tensor) -> Tensor:
        limits = (torch.tensor([_NO_LIMIT]), torch.tensor([iou_threshold], dtype=torch.float32), *score_threshold)
        inputs = (boxes.float()[None], class_scores.float()[None], *limits)
        # The result needs a length that depends on the data. Any serves, since the last line finds the true one.
        length = class_scores.nonzero().shape[0]
        triples = torch.onnx.ops.symbolic("NonMaxSuppression", inputs, dtype=torch.int64, shape=(length, 3))
        return triples[:, 2][triples[:, 2] >= 0]

    if idxs is None:
        return select(boxes, scores[None])
    order = scores.argsort(descending=True)
    idxs = idxs[order].double()
    class_scores = (idxs.unique()[:, None] == idxs) * torch.arange(order.shape[0], 0, -1, device=order.device)
    return order[select(boxes[order], class_scores, torch.tensor([0.5])).sort().values]


def symbolic(graph: Any, boxes: Any, scores: Any, idxs: Any, iou_threshold: Any, diou_beta: Any) -> Any:
    """For the exporter that is built on TorchScript. The arguments are values of its graph."""
    if not diou_beta.node().mustBeNone():
        raise ValueError(_NO_DIOU)
    op = graph.op

    def constant(value: Any) -> Any:
        return op("Constant", value_t=torch.tensor(value))

    def floats(values: Any, *shape: int) -> Any:
        return op("Reshape", op("Cast", values, to_i=_FLOAT), constant(shape))

    def sort(values: Any, descending: bool) -> Any:
        return op("TopK", values, op("Shape", values), largest_i=descending, outputs=2)

    def select(boxes: Any, class_scores: Any, *score_threshold: Any) -> Any:
        limits = (constant([_NO_LIMIT]), floats(iou_threshold, 1), *score_threshold)
        triples = op("NonMaxSuppression", floats(boxes, 1, -1, 4), class_scores, *limits)
        return op("Gather", triples, constant(2), axis_i=1)

    if idxs.node().mustBeNone():
        return select(boxes, floats(scores, 1, 1, -1))
    order = sort(scores, descending=True)[1]
    idxs = op("Cast", op("Gather", idxs, order), to_i=_DOUBLE)  # runtimes lack Unique for most types
    own_class = op("Equal", op("Reshape", op("Unique", idxs), constant([1, -1, 1])), idxs)
    ranks = op("Range", op("Size", order), constant(0), constant(-1))
    class_scores = op("Where", own_class, floats(ranks, -1), constant(0.0))
    picked = select(op("Gather", boxes, order), class_scores, constant([0.5]))
    return op("Gather", order, sort(picked, descending=False)[0])
