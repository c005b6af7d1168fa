"""Building, loading and saving models, whatever the kind of file."""

from collections.abc import Sequence
from pathlib import Path

import torch

from yolo_cuda.models.architecture import Anchors, Architecture, Resize, Size
from yolo_cuda.models.builtin import builtin_architecture, is_builtin
from yolo_cuda.models.network import Network
from yolo_cuda.utils.errors import InputError
from yolo_cuda.utils.files import PathLike
from yolo_cuda.weights.cfg.reader import read_cfg
from yolo_cuda.weights.checkpoint import read_checkpoint, write_checkpoint
from yolo_cuda.weights.darknet import measure_weights, read_weights
from yolo_cuda.weights.download import locate_weights
from yolo_cuda.weights.metadata import official_metadata
from yolo_cuda.weights.names import given_names, read_names_for
from yolo_cuda.weights.official import COCO_NAMES, OfficialFile, recognise
from yolo_cuda.weights.sidecars import read_metadata, write_darknet

_PICKLE_SUFFIXES = (".pt", ".pth", ".ckpt", ".pkl")


def find_architecture(model: PathLike, default_resize: Resize = "letterbox") -> Architecture:
    """The architecture of a built-in model or of a cfg file.

    Args:
        model: "yolov3", "tiny", "spp" or a cfg file.
        default_resize: Holds unless a cfg file sets `letter_box`. New models are letterboxed.
    """
    if isinstance(model, str) and is_builtin(model):
        return builtin_architecture(model).adapted(resize=default_resize)
    if not Path(model).exists():
        raise InputError(f"{model}: no such file; a model is a .cfg file or one of yolov3, tiny, spp")
    return read_cfg(model, default_resize)


def build(
    model: PathLike | Architecture,
    num_classes: int | None = None,
    anchors: Anchors | None = None,
    size: Size | None = None,
    names: Sequence[str] | None = None,
) -> Network:
    """A network with random weights. None keeps what `model` says.

    Args:
        model: "yolov3", "tiny", "spp", a cfg file or an architecture.
        num_classes: The number of classes, by default that of `names`.
        anchors: One list of (w, h) for each head, or one flat list as from `kmeans_anchors`.
        size: The input size, N or (H, W).
        names: One name for each class.
    """
    architecture = model if isinstance(model, Architecture) else find_architecture(model)
    if num_classes is None and names is not None:
        num_classes = len(names)
    return Network(architecture.adapted(num_classes, anchors, size), names)


def load(
    weights: PathLike,
    cfg: PathLike | None = None,
    num_classes: int | None = None,
    device: str | torch.device = "cpu",
    names: PathLike | Sequence[str] | None = None,
    resize: str | None = None,
) -> Network:
    """Opens a model.

    Args:
        weights: A `.safetensors` checkpoint, Darknet weights, or "yolov3", "yolov3-spp" or "yolov3-tiny" to download.
        cfg: The network of Darknet weights: a cfg file, or "yolov3", "tiny" or "spp". It is needed unless they are
            official or have a `.cfg` of the same stem beside them.
        num_classes: The count that Darknet weights were trained for, where it differs from the cfg's.
        device: Where the model goes.
        names: Class names in place of the model's own: a list, or a file with one on each line.
        resize: "letterbox" or "stretch", in place of the model's own way to fit photos to its input.

    Returns:
        The model in eval mode.
    """
    path = locate_weights(weights)
    if is_checkpoint(path):
        model = _load_checkpoint(path, cfg, num_classes)
    else:
        official = recognise(path)
        architecture = require_architecture(path, cfg, official).adapted(num_classes)
        model = Network.from_state(architecture, read_weights(path, architecture), None)
        model.metadata = official_metadata(model) if official else read_metadata(path)
        if names is None:
            names = COCO_NAMES if official else _find_names(path, cfg, architecture.num_classes)
    if names is not None:
        model.names = given_names(names, model.spec.num_classes)
    if resize is not None:
        model.resize = resize
    return model.to(device)


def save(model: Network, path: PathLike) -> list[Path]:
    """Writes a model with its names and metadata.

    Args:
        model: A yolo_cuda network.
        path: Ends in `.safetensors` for a checkpoint, or in `.weights` for Darknet's files.

    Returns:
        The files that now hold the model.
    """
    path = Path(path)
    if not isinstance(model, Network):
        raise TypeError(f"model must be a yolo_cuda network, got {type(model).__name__}; unwrap it first")
    if path.suffix.lower() == ".safetensors":
        write_checkpoint(path, model)
        return [path]
    if path.suffix.lower() == ".weights":
        return write_darknet(model, path)
    raise InputError(f"{path}: a model is saved as .safetensors or .weights")


def is_checkpoint(path: Path) -> bool:
    """Whether a file is a checkpoint. Darknet's files go by many endings, such as `.backup` and `.conv.74`."""
    if path.suffix.lower() in _PICKLE_SUFFIXES:
        raise InputError(f"{path}: pickled files can run code and are never opened; give .safetensors or .weights")
    if path.suffix.lower() == ".onnx":
        raise InputError(
            f"{path}: an ONNX export can only detect and be scored; give the weights that it was made from"
        )
    return path.suffix.lower() == ".safetensors"


def darknet_architecture(path: Path, cfg: PathLike | None, official: OfficialFile | None) -> Architecture | None:
    """The network that Darknet weights belong to, if anything says so."""
    if official:  # trained by the original Darknet, which letterboxed without being told
        return official.architecture() if cfg is None else official.corrected(find_architecture(cfg, "letterbox"))
    if cfg is not None:
        return find_architecture(cfg, "stretch")
    return read_cfg(path.with_suffix(".cfg")) if path.with_suffix(".cfg").is_file() else None


def require_architecture(path: Path, cfg: PathLike | None, official: OfficialFile | None) -> Architecture:
    if official and official.variant is None:
        raise InputError(f"{path}: this is a backbone without heads; it can start a training run but cannot detect")
    if (architecture := darknet_architecture(path, cfg, official)) is None:
        size = sum(measure_weights(path))
        raise InputError(
            f"{path}: its {size} bytes are not official weights and there is no {path.with_suffix('.cfg').name} beside "
            "it; cfg (--cfg) takes a .cfg file or the name of a built-in model: yolov3, tiny, spp"
        )
    return architecture


def _load_checkpoint(path: Path, cfg: PathLike | None, num_classes: int | None) -> Network:
    if cfg is not None:
        raise InputError(f"{path}: a checkpoint carries its own architecture, so leave cfg out")
    model = read_checkpoint(path, extra_tensors=False).model
    if num_classes not in (None, model.spec.num_classes):
        raise InputError(f"{path}: the model has {model.spec.num_classes} classes, not num_classes={num_classes}")
    return model


def _find_names(weights: Path, cfg: PathLike | None, num_classes: int) -> Path | None:
    """The `.names` of the weights' or the cfg's stem, else the folder's only `.names` file if it fits."""
    for path in (weights,) if cfg is None or is_builtin(cfg) else (weights, Path(cfg)):
        if path.with_suffix(".names").is_file():
            return path.with_suffix(".names")
    others = [path for path in weights.parent.glob("*.names") if path.is_file()]
    return others[0] if len(others) == 1 and len(read_names_for(others[0], num_classes)) == num_classes else None
