"""Building, loading and saving models, whatever the kind of file."""

from collections.abc import Sequence
from pathlib import Path

import torch

from yolo_cuda.models.architecture import Anchors, Architecture, Size
from yolo_cuda.models.builtin import builtin_architecture, is_builtin
from yolo_cuda.models.network import Network
from yolo_cuda.utils.errors import InputError
from yolo_cuda.utils.files import PathLike
from yolo_cuda.weights.cfg.reader import read_cfg
from yolo_cuda.weights.checkpoint import read_checkpoint, write_checkpoint
from yolo_cuda.weights.darknet import measure_weights, read_names, read_weights, write_darknet
from yolo_cuda.weights.download import locate_weights
from yolo_cuda.weights.official import COCO_NAMES, OfficialFile, recognise

_PICKLE_SUFFIXES = (".pt", ".pth", ".ckpt", ".pkl")


def find_architecture(model: PathLike) -> Architecture:
    """The architecture of a built-in model ("yolov3", "tiny", "spp") or of a cfg file."""
    if isinstance(model, str) and is_builtin(model):
        return builtin_architecture(model)
    if not Path(model).exists():
        raise InputError(f"{model}: no such file; a model is a .cfg file or one of yolov3, tiny, spp")
    return read_cfg(model)


def build(
    model: PathLike | Architecture,
    num_classes: int | None = None,
    anchors: Anchors | None = None,
    size: Size | None = None,
    names: Sequence[str] | None = None,
) -> Network:
    """A network with random weights from a built-in name, cfg file or architecture. None keeps what that says."""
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
) -> Network:
    """A model in eval mode from a checkpoint, Darknet weights, or the name of official weights.

    Darknet weights do not describe their network. Unless they are official or have a `.cfg` of the same stem beside
    them, `cfg` must give a cfg file or the name of a built-in model. `num_classes` is the count that the weights were
    trained for, where it differs from the cfg's. `names` is a list or a `.names` file.
    """
    path = locate_weights(weights)
    if is_checkpoint(path):
        model = _load_checkpoint(path, cfg, num_classes)
    else:
        official = recognise(path)
        architecture = require_architecture(path, cfg, official).adapted(num_classes)
        model = Network.from_state(architecture, read_weights(path, architecture), None)
        if names is None:
            names = COCO_NAMES if official else _find_names(path, cfg, architecture.num_classes)
    if names is not None:
        _set_names(model, names)
    return model.to(device)


def save(model: Network, path: PathLike) -> None:
    """Writes a `.safetensors` checkpoint, or Darknet `.weights` with their `.cfg` and `.names`."""
    path = Path(path)
    if not isinstance(model, Network):
        raise TypeError(f"model must be a yolo_cuda network, got {type(model).__name__}; unwrap it first")
    if path.suffix.lower() == ".safetensors":
        write_checkpoint(path, model)
    elif path.suffix.lower() == ".weights":
        write_darknet(model, path)
    else:
        raise InputError(f"{path}: a model is saved as .safetensors or .weights")


def is_checkpoint(path: Path) -> bool:
    """Whether a file is a checkpoint. Darknet's files go by many endings, such as `.backup` and `.conv.74`."""
    if path.suffix.lower() in _PICKLE_SUFFIXES:
        raise InputError(f"{path}: pickled files can run code and are never opened; give .safetensors or .weights")
    return path.suffix.lower() == ".safetensors"


def darknet_architecture(path: Path, cfg: PathLike | None, official: OfficialFile | None) -> Architecture | None:
    """The network that Darknet weights belong to, if anything says so."""
    trained = official.architecture() if official else None
    if cfg is not None:
        given = find_architecture(cfg)
        # A built-in name gives the layers. The anchors that official weights were trained with still hold.
        return trained if trained and is_builtin(cfg) and given.convs == trained.convs else given
    if official is None and path.with_suffix(".cfg").is_file():
        return read_cfg(path.with_suffix(".cfg"))
    return trained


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
    return others[0] if len(others) == 1 and len(read_names(others[0])) == num_classes else None


def _set_names(model: Network, names: PathLike | Sequence[str]) -> None:
    if isinstance(names, Sequence) and not isinstance(names, str):
        model.names = names
    elif len(listed := read_names(names)) == model.spec.num_classes:
        model.names = listed
    else:
        raise InputError(f"{names}: {len(listed)} names, but the model has {model.spec.num_classes} classes")
