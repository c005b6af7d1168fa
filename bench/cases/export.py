"""An int8 export beside the float32 one, from the input tensor to boxes, in each runtime."""

import tempfile
import warnings
from functools import cache, partial
from pathlib import Path

import yolo_cuda as yc
from bench.case import OURS, Case, Work
from tests.conftest import find_real_data
from tests.fixtures.runtimes import RUNTIMES
from tests.models.support import as_batch
from yolo_cuda.media.photos import read_photo
from yolo_cuda.media.resizing import letterbox

FLOAT32 = "float32 export"
WEIGHTS = {"tiny": "yolov3-tiny.weights", "fastest": "yolo-fastest-1.1.weights"}
_folder = tempfile.TemporaryDirectory()


@cache
def network(model):
    """The full model has random weights here."""
    return yc.load(find_real_data() / "darknet" / WEIGHTS[model]) if model in WEIGHTS else yc.YOLOv3(80, model).eval()


@cache
def exported(model, precision):
    path, data = Path(_folder.name, f"{model}-{precision}.onnx"), find_real_data() / "coco_sample"
    with warnings.catch_warnings(action="ignore"):  # that Yolo-Fastest's graph compares plain IoU
        return yc.export(network(model), path, precision=precision, data=data, quiet=True)[0]


def int8_export(model, runtime):
    def contender(precision):
        return RUNTIMES[runtime](exported(model, precision))

    image, _ = letterbox(read_photo(find_real_data() / "darknet/images/dog.jpg"), network(model).input_size)
    contenders = {OURS: partial(contender, "int8"), FLOAT32: partial(contender, "float32")}
    return Work([(as_batch(image).contiguous(),)], contenders, incomparable=(FLOAT32,), images=1)


def cases():
    for model in ("tiny", "yolov3", "fastest"):
        for runtime in RUNTIMES:
            yield Case("int8 export", int8_export, (OURS, FLOAT32), {"model": model, "runtime": runtime})
