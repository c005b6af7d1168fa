"""A drop-in for the detection loss of ultralytics YOLOv8 and later."""

import sys
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any, get_args

from torch import Tensor

from yolo_cuda.common.task_aligned import check_strides
from yolo_cuda.compat.common import unwrapped
from yolo_cuda.compat.ultralytics.fused_loss import FusedLoss, Returns, SmallBoxes
from yolo_cuda.compat.ultralytics.releases import example_criterion, matching_loss


class v8DetectionLoss:
    """`ultralytics.utils.loss.v8DetectionLoss`, also as the `loss_fn` of `E2ELoss`. It never syncs.

    As there, `hyp`, `class_weights` and the options in `assigner` are read at every call. The last two arguments differ
    between releases. They default to the behaviour of the ultralytics that is imported, and else to that of 8.4.190.

    Args:
        model: Gives its head's strides, classes and bins, the gains in its `args`, and any `class_weights`.
        tal_topk: How many of its candidates a box takes.
        tal_topk2: How many matches a box keeps once contested cells are settled. None or `tal_topk` keeps all.
        small_boxes: Sides shorter than the "second_stride" (8.4.190) or the "first_stride" (8.4.0) are widened to the
            second, or all are left "unchanged" (8.3.0).
        returns: A call gives the three parts times the batch size, and for the log a "dict" of them (8.4.190) or a
            "tensor" (8.4.0); or it gives their "sum" and that tensor (8.3.0).
    """

    def __init__(
        self,
        model: Any,
        tal_topk: int = 10,
        tal_topk2: int | None = None,
        *,
        small_boxes: SmallBoxes | None = None,
        returns: Returns | None = None,
    ) -> None:
        model = unwrapped(model)
        head = model.model[-1]
        self.device, self.hyp, self.stride = next(model.parameters()).device, model.args, head.stride
        self.nc, self.reg_max, self.no = head.nc, head.reg_max, head.nc + 4 * head.reg_max
        self.loss_names = ("box_loss", "cls_loss", "dfl_loss" if head.reg_max > 1 else "l1_loss")
        weights = getattr(model, "class_weights", None)
        self.class_weights = None if weights is None else weights.to(self.device)
        self.assigner = SimpleNamespace(topk=tal_topk, topk2=tal_topk2 or tal_topk, alpha=0.5, beta=6.0, eps=1e-9)

        strides = tuple(float(stride) for stride in head.stride.tolist())
        check_strides(strides)
        if small_boxes is None or returns is None:
            imported = _imported_form()
            small_boxes, returns = small_boxes or imported[0], returns or imported[1]
        for name, value, choices in (("small_boxes", small_boxes, SmallBoxes), ("returns", returns, Returns)):
            if value not in get_args(choices):
                raise ValueError(f"{name} must be one of {get_args(choices)}, got {value!r}")
        self._fused = FusedLoss(strides, small_boxes, returns)

    def __call__(self, preds: Any, batch: Mapping[str, Any]) -> tuple[Tensor, Any]:
        """Computes the loss.

        Args:
            preds: The model's output in training or in validation.
            batch: Holds the targets as `batch_idx`, `cls` and `bboxes`.

        Returns:
            Box, cls and dfl, times their gains and the batch size, and the same without the batch size or a gradient.
        """
        return self._fused.loss(self, preds, batch)

    loss = __call__

    def parse_output(self, preds: Any) -> Any:
        """The training outputs, which a model in validation mode returns second in a tuple."""
        return preds[1] if isinstance(preds, tuple) else preds

    def get_assigned_targets_and_loss(
        self, preds: Mapping[str, Any], batch: Mapping[str, Any]
    ) -> tuple[tuple[Tensor, ...], Tensor, Any]:
        """The loss with its assignment, for losses that add masks or keypoints.

        Args:
            preds: The model's output in training.
            batch: As for a call.

        Returns:
            The assignment, the three parts times their gains, and those for the log. The assignment holds whether each
            cell is matched, `[B, N]`; its box's number within the image, `[B, N]`; that box's corners in pixels,
            `[B, N, 4]`; the cells' centres in strides, `[N, 2]`; and their strides, `[N, 1]`.
        """
        return self._fused.get_assigned_targets_and_loss(self, preds, batch)


def _imported_form() -> tuple[SmallBoxes, Returns]:
    module = sys.modules.get("ultralytics.utils.loss")
    if module is None:
        return "second_stride", "dict"
    original = module.v8SegmentationLoss.__base__  # the program may have put this adapter under the original's name
    found = matching_loss(example_criterion(original), original.__call__, FusedLoss.loss)
    if found is None:
        raise ValueError(
            "the loss of the imported ultralytics is none of those that this adapter knows; "
            "pass small_boxes and returns to use it all the same"
        )
    return found.small_boxes, found.returns
