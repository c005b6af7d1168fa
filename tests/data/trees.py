"""Writes sets of photos that all differ, in any format, for tests that mix and divide datasets."""

import io
import json
import zlib

from PIL import Image

from tests.data.samples import HEIGHT, NAMES, WIDTH, coco_content, voc_text, write, yolo_text

_buffer = io.BytesIO()
Image.new("RGB", (WIDTH, HEIGHT), "teal").save(_buffer, "JPEG")
JPEG = _buffer.getvalue()
CAT = [(8, 4, 24, 20, 0)]


def unique_photo(path, like=None):
    """Its bytes are those of no other photo, or those of the one it is `like`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(like.read_bytes() if like else JPEG + b"%d" % zlib.crc32(bytes(path)))
    return path


def labelme_text(shapes, name="gone.jpg"):
    """From shapes of a kind, a label, points and perhaps a group."""
    keys = ("shape_type", "label", "points", "group_id")
    shapes = [dict(zip(keys, shape, strict=False)) for shape in shapes]
    size = {"imageHeight": HEIGHT, "imageWidth": WIDTH}
    return json.dumps({"version": "5.5.0", "flags": {}, "shapes": shapes, "imagePath": name, "imageData": None, **size})


def cvat_text(body, names=NAMES):
    labels = "".join(f"<label><name>{name}</name><type>any</type></label>" for name in names)
    meta = f"<version>1.1</version><meta><task><labels>{labels}</labels></task></meta>"
    return f'<?xml version="1.0" encoding="utf-8"?>\n<annotations>{meta}\n{body}</annotations>'


def _each(photos, folder, labels, suffix, text):
    return {
        unique_photo(folder / f"{stem}.jpg"): write(labels / f"{stem}{suffix}", text(rows))
        for stem, rows in photos.items()
    }


def _all_in(file, text, photos, folder):
    write(file, text)
    return {unique_photo(folder / f"{stem}.jpg"): file for stem in photos}


# Each of these takes a folder and each photo's rows by its stem, and returns each photo's label file.


def yolo(root, photos):
    write(root / "classes.txt", "\n".join(NAMES))
    return _each(photos, root / "images", root / "labels", ".txt", yolo_text)


def yolo_beside(root, photos):
    write(root / "classes.txt", "\n".join(NAMES))
    return _each(photos, root, root, ".txt", yolo_text)


def yaml(root, photos):
    write(root / "data.yaml", f"train: train.txt\nnames: {NAMES}")
    write(root / "train.txt", "".join(f"./images/{stem}.jpg\n" for stem in photos))
    return _each(photos, root / "images", root / "labels", ".txt", yolo_text)


def voc(root, photos):
    return _each(photos, root / "JPEGImages", root / "Annotations", ".xml", voc_text)


def image_sets(root, photos):
    write(root / "ImageSets/Main/default.txt", "\n".join(photos))
    return voc(root, photos)


def labelme(root, photos):
    def text(rows):
        return labelme_text([("rectangle", NAMES[c], [[x2, y1], [x1, y2]]) for x1, y1, x2, y2, c in rows])

    return _each(photos, root, root, ".json", text)


def coco(root, photos):
    return _all_in(
        root / "annotations/instances_default.json", json.dumps(coco_content(photos)), photos, root / "images"
    )


def cvat(root, photos):
    box = '<box label="{}" xtl="{}" ytl="{}" xbr="{}" ybr="{}"/>'
    images = (
        f'<image name="{stem}.jpg">{"".join(box.format(NAMES[row[4]], *row) for row in rows)}</image>\n'
        for stem, rows in photos.items()
    )
    return _all_in(root / "annotations.xml", cvat_text("".join(images)), photos, root / "images")


def boxed_list(root, photos):
    write(root / "classes.txt", "\n".join(NAMES))
    lines = (" ".join([f"{stem}.jpg", *(",".join(map(str, row)) for row in rows)]) for stem, rows in photos.items())
    return _all_in(root / "boxes.txt", "\n".join(lines), photos, root)


WRITERS = [yolo, yolo_beside, yaml, voc, image_sets, labelme, coco, cvat, boxed_list]


def cats(count, prefix="p"):
    return {f"{prefix}{index}": CAT for index in range(count)}


def named_rows(dataset, split):
    """Each photo's rows of x1, y1, x2, y2 and class name."""
    return {
        photo: [(*box["xyxy"].round(6).tolist(), dataset.names[box["label"]]) for box in split.boxes_of(index)]
        for index, photo in enumerate(split.photos)
    }


def all_rows(dataset):
    return {photo: rows for name in dataset.splits for photo, rows in named_rows(dataset, dataset.read(name)).items()}


def sides(dataset, seen=None):
    """The training and the validation photos."""
    return [set(dataset.read_for_training(name, seen).photos) for name in ("train", "val")]
