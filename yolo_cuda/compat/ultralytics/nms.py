"""A drop-in for the NMS of ultralytics YOLOv8 and later."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from yolo_cuda.common.checks import Classes, check_thresholds, class_list
from yolo_cuda.common.results import strip_padding
from yolo_cuda.compat.common import first_prediction, gather_rows, with_labels
from yolo_cuda.ops.postprocessing import MAX_CANDIDATES, select_rows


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
    max_wh: int = 7680,
    rotated: bool = False,
    end2end: bool = False,
    return_idxs: bool = False,
    *,
    labels: Sequence[Tensor] = (),
    in_place: bool = True,
) -> list[Tensor] | tuple[list[Tensor], list[Tensor]]:
    """`ultralytics.utils.nms.non_max_suppression`: `[n, 6+extra]` rows for each image, and their indices on request.

    `prediction` is `[B, 4+nc+extra, N]`, or an end-to-end model's `[B, N, 6+extra]`, and is not modified.
    `max_time_img` and `max_wh` have no effect: there is no time limit, and classes are not offset. Syncs once.
    `labels` and `in_place` are for the releases that still pass them.
    """
    source = first_prediction(prediction, "[B, 4+nc+extra, N]")
    if end2end or source.shape[2] == 6:
        check_thresholds(conf_thres, iou_thres, max_det)
        detections, indices, counts = _filter_final(source.detach(), conf_thres, max_det, class_list(classes))
    elif rotated:
        raise NotImplementedError("rotated boxes are not supported: keep ultralytics' own NMS for OBB models")
    else:
        num_classes = nc or source.shape[1] - 4
        rows = with_labels(source.transpose(1, 2), labels, num_classes, first_class=4)
        detections, indices, counts = select_rows(
            rows,
            num_classes,
            conf_thres,
            iou_thres,
            classes,
            agnostic,
            multi_label,
            max_det,
            max_nms,
            has_objectness=False,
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
        passing &= torch.isin(
            rows[..., 5].long(), torch.tensor(classes, dtype=torch.int64).to(rows.device, non_blocking=True)
        )
    indices = passing.argsort(dim=1, descending=True, stable=True)[:, :max_det]
    return [gather_rows(rows, indices), indices, passing.sum(1).clamp(max=max_det)]
