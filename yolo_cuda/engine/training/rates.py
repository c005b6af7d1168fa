"""The learning rates of a run."""

from yolo_cuda.models import Network


def default_lr(steps: int, fine_tuning: bool, knows_all_classes: bool) -> float:
    """A short run needs long strides to get anywhere. A long one ends lower with the smaller noise of short ones."""
    from_scratch = min(max(3e-3 * (400 / steps) ** 0.25, 5e-4), 3e-3)
    return from_scratch / 3 if fine_tuning else from_scratch


def lr_factors(model: Network, fine_tuning: bool) -> dict[str, float]:
    return {name: 1.0 for name, _ in model.named_parameters()}
