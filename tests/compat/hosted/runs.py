"""Real `train`, `val` and `predict` runs of ultralytics on a few BCCD photos."""

import random
import shutil
from types import SimpleNamespace
from xml.etree import ElementTree

import numpy as np
import torch
import yaml
from PIL import Image

NAMES = ["Platelets", "RBC", "WBC"]
SIZE = 224  # enough cells that torch.topk fills up with the first ones, and not with any
PHOTOS = 3  # one batch; 8.4.0 cannot train a segment model on batches of two
TASKS = {"seg": "segment", "pose": "pose", "obb": "obb"}


def task_of(model):
    return TASKS.get(model.rpartition("-")[2], "detect")


def label_line(task, label, x1, y1, x2, y2):
    """Masks, keypoints and rotated boxes are made up from the box."""
    x, y, w, h = (x1 + x2) / 2, (y1 + y2) / 2, x2 - x1, y2 - y1
    values = {
        "detect": [x, y, w, h],
        "segment": [x, y1, x2, y, x, y2, x1, y],
        "pose": [x, y, w, h, x, y, 2, x1, y, 2],
        "obb": [x1 + w / 4, y1, x2, y1 + h / 4, x2 - w / 4, y2, x1, y2 - h / 4],
    }
    return " ".join(map(str, [label, *values[task]]))


def write_dataset(bccd, folder, task):
    for kind in ("images", "labels"):
        (folder / kind).mkdir(parents=True)
    for annotation in sorted(bccd.glob("**/*.xml"))[:PHOTOS]:
        shutil.copy(next(bccd.glob(f"**/{annotation.stem}.jpg")), folder / "images")
        lines = []
        for cell in ElementTree.parse(annotation).iter("object"):
            corners = [int(cell.findtext(f"bndbox/{key}")) for key in ("xmin", "ymin", "xmax", "ymax")]
            lines.append(label_line(task, NAMES.index(cell.findtext("name")), *np.divide(corners, [640, 480] * 2)))
        (folder / "labels" / f"{annotation.stem}.txt").write_text("\n".join(lines))
    settings = {"path": str(folder), "train": "images", "val": "images", "names": NAMES}
    (folder / "data.yaml").write_text(yaml.safe_dump(settings | ({"kpt_shape": [2, 3]} if task == "pose" else {})))
    return folder / "data.yaml"


def train(model, data, project, epochs):
    """Returns the trained YOLO, with the loss parts of each step as `steps`."""
    from ultralytics import YOLO

    torch.manual_seed(0)
    yolo, steps = YOLO(f"{model}.yaml", task=task_of(model)), []

    def record(trainer):
        parts = trainer.loss_items
        steps.append(torch.stack(list(parts.values())) if isinstance(parts, dict) else parts.clone())

    # In some releases, only the first run on a dataset draws random numbers before this.
    yolo.add_callback("on_train_start", lambda _: random.seed(0))
    yolo.add_callback("on_train_batch_end", record)
    options = {"imgsz": SIZE, "batch": PHOTOS, "nbs": 1, "workers": 0, "device": "cpu", "amp": False, "plots": False}
    # Adam's first steps would turn rounding errors in gradients of nearly zero into whole steps.
    yolo.train(data=data, project=project, epochs=epochs, optimizer="SGD", lr0=1e-4, warmup_epochs=0, **options)
    return SimpleNamespace(yolo=yolo, steps=torch.stack(steps), checkpoint=yolo.trainer.last)


def validate_and_predict(checkpoint, data, project):
    """The metrics, the detections that validation writes, and those that prediction returns."""
    from ultralytics import YOLO

    yolo, photos = YOLO(checkpoint), sorted((data.parent / "images").iterdir())
    # Barely trained, a model gives all cells the same score. With the photos' own statistics there are no ties.
    for layer in yolo.model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1.0
    pixels = np.stack([Image.open(photo).resize((SIZE, SIZE * 3 // 4)) for photo in photos])
    images = torch.from_numpy(pixels).permute(0, 3, 1, 2).contiguous() / 255
    with torch.no_grad():
        yolo.model.train()(torch.nn.functional.pad(images, (0, 0, SIZE // 8, SIZE // 8), value=114 / 255))
    yolo.model.eval()

    options = {"imgsz": SIZE, "device": "cpu", "project": project, "conf": 1e-3, "max_det": 20}
    metrics = yolo.val(
        data=data, batch=2, workers=0, plots=False, save_txt=True, save_conf=True, **options
    ).results_dict
    written = [[float(word) for word in file.read_text().split()] for file in sorted(project.glob("*/labels/*.txt"))]
    boxes = [(result.boxes if result.obb is None else result.obb).data for result in yolo.predict(photos, **options)]
    return {name: float(value) for name, value in metrics.items()}, written, boxes
