"""COCO JSON in CVAT's layout: `images/SPLIT` and `annotations/instances_SPLIT.json`."""

import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from yolo_cuda.data.formats.splits import UNSPLIT
from yolo_cuda.data.split import Split
from yolo_cuda.data.writers.photos import add_photo


def write_coco(
    folder: Path,
    splits: Sequence[Split],
    names: Sequence[str],
    advance: Callable[[], None],
    category_ids: Sequence[int | str] | None = None,
) -> None:
    """Image and category ids are kept where they can be, so that result files still fit. Else they count from 1."""
    ids = list(category_ids or ())
    if not (ids and all(isinstance(each, int) for each in ids) and ids == sorted(set(ids))):
        ids = list(range(1, len(names) + 1))
    (folder / "annotations").mkdir(parents=True)
    for split in splits:
        name = "default" if split.name == UNSPLIT else split.name
        has_ids = None not in split.image_ids and len(set(split.image_ids)) == len(split)
        image_ids: list[Any] = split.image_ids if has_ids else list(range(1, len(split) + 1))
        images = []
        for image_id, photo, (width, height) in zip(image_ids, split.photos, split.sizes.tolist(), strict=True):
            path = add_photo(photo, photo.name, folder / "images" / name)
            images.append({"id": image_id, "file_name": path.name, "width": width, "height": height})
            advance()
        content = {
            "info": {},
            "licenses": [],
            "categories": [{"id": each, "name": name} for each, name in zip(ids, names, strict=True)],
            "images": images,
            "annotations": list(_annotations(split, image_ids, ids)),
        }
        (folder / "annotations" / f"instances_{name}.json").write_text(json.dumps(content) + "\n")


def _annotations(split: Split, image_ids: list[Any], category_ids: list[Any]) -> Iterator[dict[str, Any]]:
    boxes = split.boxes
    xywh = np.hstack([boxes["xyxy"][:, :2], boxes["xyxy"][:, 2:] - boxes["xyxy"][:, :2]]).round(8)
    areas = np.where(np.isnan(boxes["area"]), xywh[:, 2] * xywh[:, 3], boxes["area"]).round(8)
    columns = (split.owners(), boxes["label"], xywh, areas, boxes["crowd"], boxes["difficult"])
    rows = zip(*(column.tolist() for column in columns), strict=True)
    for number, (photo, label, bbox, area, crowd, difficult) in enumerate(rows, 1):
        yield {
            "id": number,
            "image_id": image_ids[photo],
            "category_id": category_ids[label],
            "bbox": bbox,
            "area": area,
            "iscrowd": int(crowd),
            "segmentation": [],
            **({"attributes": {"difficult": True}} if difficult else {}),
        }
