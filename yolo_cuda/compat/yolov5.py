"""Drop-ins for ultralytics yolov3 and yolov5."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from yolo_cuda.common.checks import Classes
from yolo_cuda.common.loss_options import RatioRecipe
from yolo_cuda.common.results import strip_padding
from yolo_cuda.compat.common import first_prediction, unwrapped, with_labels
from yolo_cuda.ops.loss import ratio_loss
from yolo_cuda.ops.postprocessing import gather_rows, select_rows


class ComputeLoss:
    """`utils.loss.ComputeLoss`. As there, the gains in `hyp` and the model's anchors are read at every call.

    Args:
        model: A yolov5 or ultralytics yolov3 model, perhaps in DistributedDataParallel, with `hyp` set.
        autobalance: Whether to adapt each head's objectness weight to its recent losses. That syncs at every call.
    """

    sort_obj_iou = False

    def __init__(self, model: Any, autobalance: bool = False) -> None:
        detect = unwrapped(model).model[-1]
        self.hyp = model.hyp if hasattr(model, "hyp") else unwrapped(model).hyp
        self.na, self.nc, self.nl, self.anchors = detect.na, detect.nc, detect.nl, detect.anchors
        self.cn = self.hyp.get("label_smoothing", 0.0) / 2
        self.cp = 1 - self.cn
        self.gr = 1.0
        self.balance = [4.0, 1.0, 0.4] if self.nl == 3 else [4.0, 1.0, 0.25, 0.06, 0.02]
        self.autobalance = autobalance
        self.ssi = [float(stride) for stride in detect.stride].index(16) if autobalance else 0
        self._gamma, self._obj_pw, self._cls_pw = (float(self.hyp[key]) for key in ("fl_gamma", "obj_pw", "cls_pw"))

    def __call__(self, p: Sequence[Tensor], targets: Tensor) -> tuple[Tensor, Tensor]:
        """Computes the loss.

        Args:
            p: The raw heads, each `[B, na, gh, gw, 5+nc]` or `[B, na*(5+nc), gh, gw]`.
            targets: `[T, 6]` rows of image index, class, and cx, cy, w, h as fractions of the input size.

        Returns:
            The loss times the batch size, `[1]`, and its box, objectness and class parts without gradient.
        """
        recipe = RatioRecipe(
            scale_xy=2.0,
            wh="square",
            neighbours=True,
            ratio_limit=float(self.hyp["anchor_t"]),
            epsilon=1e-7,
            balance=tuple(self.balance),
            box_gain=float(self.hyp["box"]),
            obj_gain=float(self.hyp["obj"]),
            cls_gain=float(self.hyp["cls"]),
            total_gain=float(len(p[0])),
            focal_gamma=self._gamma,
            obj_positive_weight=self._obj_pw,
            cls_positive_weight=self._cls_pw,
            positive_target=self.cp,
            negative_target=self.cn,
            iou_share=min(self.gr, 1.0),
            best_iou_wins=self.sort_obj_iou,
        )
        total, report = ratio_loss(p, targets, self.anchors, self.nc, recipe)
        if self.autobalance:
            for head, objectness in enumerate(report[4:].tolist()):
                self.balance[head] = 0.9999 * self.balance[head] + 0.0001 / objectness
            self.balance = [weight / self.balance[self.ssi] for weight in self.balance]
        return total, report[:3]


def non_max_suppression(
    prediction: Tensor | Sequence[Any],
    conf_thres: float = 0.25,
    iou_thres: float = 0.45,
    classes: Classes = None,
    agnostic: bool = False,
    multi_label: bool = False,
    labels: Sequence[Tensor] = (),
    max_det: int = 300,
    nm: int = 0,
) -> list[Tensor]:
    """`utils.general.non_max_suppression`, without its time limit. Syncs once.

    Args:
        prediction: `[B, N, 5+nc+nm]` decoded rows, or a tuple that starts with them. They are not modified.
        conf_thres: The score, objectness times class probability, that a candidate must exceed.
        iou_thres: A candidate is dropped if its IoU with a kept box is above this.
        classes: The classes to keep, or None for all.
        agnostic: Whether boxes of different classes suppress each other.
        multi_label: Whether a row offers every class above `conf_thres` rather than its best.
        labels: Known boxes to add: for each image, `[n, 5]` rows of class, cx, cy, w, h.
        max_det: The most detections for an image.
        nm: The number of mask coefficients at the end of each row.

    Returns:
        For each image, `[n, 6+nm]` rows of x1, y1, x2, y2, score, class and mask coefficients, by falling score.
    """
    rows = first_prediction(prediction, "[B, N, 5+nc+nm]")
    if nm < 0:
        raise ValueError(f"nm must not be negative, got {nm}")
    num_classes = rows.shape[2] - 5 - nm
    rows = with_labels(rows, labels, num_classes, first_class=5)
    detections, indices, counts = select_rows(
        rows, num_classes, conf_thres, iou_thres, classes, agnostic, multi_label, max_det
    )
    if nm:  # the original scales mask coefficients by objectness, along with the classes
        masks = gather_rows(rows[..., -nm:], indices) * gather_rows(rows[..., 4:5], indices)
        detections = torch.cat((detections, masks), dim=2)
    return strip_padding(detections, counts.tolist())
