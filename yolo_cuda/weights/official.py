"""The weights that Joseph Redmon published: what they are, and how to know them."""

from dataclasses import dataclass
from pathlib import Path

from yolo_cuda.models.architecture import Anchors, Architecture
from yolo_cuda.models.builtin import TINY_ANCHORS, builtin_architecture
from yolo_cuda.weights.metadata import file_sha256

_COCO_NAMES = """
    person, bicycle, car, motorbike, aeroplane, bus, train, truck, boat, traffic light, fire hydrant, stop sign,
    parking meter, bench, bird, cat, dog, horse, sheep, cow, elephant, bear, zebra, giraffe, backpack, umbrella,
    handbag, tie, suitcase, frisbee, skis, snowboard, sports ball, kite, baseball bat, baseball glove,
    skateboard, surfboard, tennis racket, bottle, wine glass, cup, fork, knife, spoon, bowl, banana, apple,
    sandwich, orange, broccoli, carrot, hot dog, pizza, donut, cake, chair, sofa, pottedplant, bed, diningtable,
    toilet, tvmonitor, laptop, mouse, remote, keyboard, cell phone, microwave, oven, toaster, sink,
    refrigerator, book, clock, vase, scissors, teddy bear, hair drier, toothbrush
"""
COCO_NAMES = tuple(name.strip() for name in _COCO_NAMES.split(","))


@dataclass(frozen=True)
class OfficialFile:
    filename: str
    size: int
    sha256: str | None
    variant: str | None  # None for a backbone, which has no heads
    anchors: Anchors | None = None

    def architecture(self) -> Architecture | None:
        return builtin_architecture(self.variant).adapted(anchors=self.anchors) if self.variant else None

    def corrected(self, given: Architecture) -> Architecture:
        """Where `given` has the anchors of the upstream cfg, it gets those that the weights were trained with."""
        is_upstream = self.variant and given.spec.anchors == builtin_architecture(self.variant).spec.anchors
        return given.adapted(anchors=self.anchors) if is_upstream else given

    def matches(self, path: Path) -> bool:
        return path.stat().st_size == self.size and (self.sha256 is None or file_sha256(path) == self.sha256)


OFFICIAL_FILES = {
    "yolov3": OfficialFile(
        "yolov3.weights", 248_007_048, "523e4e69e1d015393a1b0a441cef1d9c7659e3eb2d7e15f793f060a21b32f297", "yolov3"
    ),
    "yolov3-spp": OfficialFile(
        "yolov3-spp.weights", 252_209_544, "87a1e8c85c763316f34e428f2295e1db9ed4abcec59dd9544f8052f50de327b4", "spp"
    ),
    "yolov3-tiny": OfficialFile(
        "yolov3-tiny.weights",
        35_434_956,
        "dccea06f59b781ec1234ddf8d1e94b9519a97f4245748a7d4db75d5b7080a42c",
        "tiny",
        # Trained with mask=1,2,3 on the second head, although the upstream cfg now says 0,1,2.
        anchors=(TINY_ANCHORS[0], ((23, 27), (37, 58), (81, 82))),
    ),
    "darknet53": OfficialFile("darknet53.conv.74", 162_482_580, None, None),
}


def recognise(path: Path) -> OfficialFile | None:
    """The official file that `path` is a copy of, whatever it is called."""
    return next((official for official in OFFICIAL_FILES.values() if official.matches(path)), None)
