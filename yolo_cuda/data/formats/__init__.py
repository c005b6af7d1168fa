"""Recognises a dataset's format from its path."""

from pathlib import Path

from yolo_cuda.data.formats.coco import open_coco, open_coco_folder
from yolo_cuda.data.formats.folders import group_by_split, walk
from yolo_cuda.data.formats.lists import open_list_folder, open_lists
from yolo_cuda.data.formats.settings import open_darknet, open_yaml, read_yaml
from yolo_cuda.data.formats.voc import open_voc_folder
from yolo_cuda.data.formats.yolo import open_yolo_folder
from yolo_cuda.data.records import Listing
from yolo_cuda.utils.errors import InputError

_YAML = (".yaml", ".yml")
_KINDS = "YOLO txt labels, Pascal VOC XML, COCO JSON or a list file"


def open_listing(path: Path) -> Listing:
    if not path.exists():
        raise InputError(f"{path}: no such file or folder")
    if path.name in ("", ".."):  # the folder's own name tells where its labels are
        path = path.resolve()
    return _open_folder(path) if path.is_dir() else _open_file(path)


def _open_file(path: Path) -> Listing:
    suffix = path.suffix.lower()
    if suffix in _YAML:
        return open_yaml(path)
    if suffix == ".data":
        return open_darknet(path)
    if suffix == ".json":
        return open_coco(dict.fromkeys(group_by_split([path], path.parent, by_name=True), path))
    if suffix in (".txt", ".list", ".lst"):
        return open_lists(path.parent, [path])
    raise InputError(f"{path}: a dataset is a folder, or a .yaml, .data, .json or .txt file")


def _open_folder(root: Path) -> Listing:
    settings = sorted(filter(_describes_dataset, root.iterdir()))
    if len(settings) > 1:
        settings = [path for path in settings if path.name.lower() == "data.yaml"] or settings
    if len(settings) > 1:
        raise InputError(f"{root}: both {settings[0].name} and {settings[1].name} describe a dataset; give one of them")
    if settings:
        return _open_file(settings[0])
    files = walk(root)
    # VOC is first because converters leave their YOLO labels and lists in its folder.
    for open_format in (open_voc_folder, open_coco_folder, open_list_folder, open_yolo_folder):
        if listing := open_format(root, files):
            return listing
    raise InputError(f"{root}: found no photos with {_KINDS}")


def _describes_dataset(path: Path) -> bool:
    if path.name.startswith(".") or not path.is_file():
        return False
    if path.suffix.lower() in _YAML:
        return path.stem.lower() in ("data", "dataset") or {"train", "names"} <= read_yaml(path).keys()
    return path.suffix.lower() == ".data"
