"""A drop-in for the NMS of ultralytics YOLOv8 and later."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from yolo_cuda.common.checks import Classes, check_thresholds, class_list
from yolo_cuda.common.results import strip_padding
from yolo_cuda.common.suppression import RowFormat, is_among
from yolo_cuda.compat.common import first_prediction, with_labels
from yolo_cuda.ops.postprocessing import MAX_CANDIDATES, gather_rows, select_rows

MAX_WH = 7680  # the original's offset between classes
_UPRIGHT_ROWS = RowFormat(has_objectness=False, round_corners=True)
_ROTATED_ROWS = RowFormat(has_objectness=False, rotated=True)


def non_max_suppression(
    prediction: Tensor | Sequence[Any],
    conf_thres: float = 0.25,
    iou_thres: float = 0.45,
    classes: Classes = None,
    agnostic: bool = False,
    multi_label: bool = False,
    max_det: int = 300,
    nc: int = 0,
    max_time_img: float = 0.05,
    max_nms: int = MAX_CANDIDATES,
    max_wh: int = MAX_WH,
    rotated: bool = False,
    end2end: bool = False,
    return_idxs: bool = False,
    *,
    labels: Sequence[Tensor] = (),
    in_place: bool = True,
) -> list[Tensor] | tuple[list[Tensor], list[Tensor]]:
    """`ultralytics.utils.nms.non_max_suppression`. Syncs once.

    Args:
        prediction: `[B, 4+nc+extra, N]` of cx, cy, w, h, class probabilities and extra channels; or an end-to-end
            model's `[B, N, 6+extra]`; or a sequence that starts with either. It is not modified.
        conf_thres: A candidate's class probability must be above this.
        iou_thres: A candidate is dropped if its overlap with a better one of its class is above this.
        classes: If given, the only classes that stay candidates.
        agnostic: Whether candidates of different classes suppress each other too.
        multi_label: Whether a row offers every class as a candidate, or only its best.
        max_det: The most detections for one image.
        nc: The number of classes. 0 means that there are no extra channels.
        max_time_img: Has no effect: there is no time limit.
        max_nms: Only this many of an image's best candidates are considered.
        max_wh: Has no effect: classes are told apart by label, not by an offset.
        rotated: Whether the last channel is an angle. Then the rule of `nms_rotated` applies.
        end2end: Whether the rows are final and only need filtering, as they also are if the last axis has length 6.
        return_idxs: Whether to return each detection's row too.
        labels: For each image, known upright boxes to add as candidates: `[n, 5]` of class, cx, cy, w, h.
        in_place: Has no effect. Older releases pass it, and `labels`.

    Returns:
        For each image, `[n, 6+extra]` rows of x1, y1, x2, y2 (cx, cy, w, h if rotated), score, class and the extra
        channels. With `return_idxs`, a pair of that list and one of int64 `[n]` row indices.
    """
    source = first_prediction(prediction, "[B, 4+nc+extra, N]")
    check_thresholds(conf_thres, iou_thres, max_det)
    if end2end or source.shape[2] == 6:
        detections, indices, counts = _filter_final(source, conf_thres, max_det, class_list(classes))
    else:
        if source.element_size() == 2:  # the original compares scores in their own type
            conf_thres = torch.tensor(float(conf_thres), dtype=source.dtype, device="cpu").item()
        num_classes = nc or source.shape[1] - 4
        rows = source.mT if rotated else with_labels(source.mT, labels, num_classes, first_class=4)
        row_format = _ROTATED_ROWS if rotated else _UPRIGHT_ROWS
        detections, indices, counts = select_rows(
            rows, num_classes, conf_thres, iou_thres, classes, agnostic, multi_label, max_det, max_nms, row_format
        )
        if rows.shape[2] > 4 + num_classes:
            detections = torch.cat((detections, gather_rows(rows[..., 4 + num_classes :], indices)), dim=2)
    sizes = counts.tolist()
    output = strip_padding(detections, sizes)
    return (output, strip_padding(indices, sizes)) if return_idxs else output


def _filter_final(rows: Tensor, conf_thres: float, max_det: int, classes: list[int] | None) -> list[Tensor]:
    """An end-to-end model's rows need no NMS: those that pass move to the front, in their order."""
    passing = rows[..., 4] > conf_thres
    if classes is not None:
        passing &= is_among(rows[..., 5], classes)
    indices = passing.argsort(dim=1, descending=True, stable=True)[:, :max_det]
    return [gather_rows(rows, indices), indices, passing.sum(1).clamp(max=max_det)]
