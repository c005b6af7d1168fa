"""YOLO labels: for each photo a text file with `class cx cy w h` lines, as fractions of the photo's sides."""

from functools import partial
from pathlib import Path

import numpy as np

from yolo_cuda.data.formats.folders import (
    MAX_LABEL_BYTES,
    Folders,
    group_by_split,
    is_folder,
    is_names_file,
    names_among,
    numbered_lines,
    photos_among,
)
from yolo_cuda.data.records import BOX, Box, Listing, Problem, Record, background, to_label, to_number
from yolo_cuda.utils.errors import InputError

_PHOTO_FOLDERS = ("images", "jpegimages")


def open_yolo_folder(root: Path, files: list[Path], names: list[str] | None = None) -> Listing | None:
    """`images/` with `labels/`, or labels beside their photos. Folders at any level may name the splits."""
    photos = photos_among(files)
    with_labels_folder = {folder for folder in {photo.parent for photo in photos} if _has_labels_folder(folder)}
    if with_labels_folder:
        photos = [photo for photo in photos if photo.parent in with_labels_folder]
    folders = Folders()
    if not any(label_of(photo, folders) for photo in photos):
        return None
    beside = root.parent.iterdir() if root.name.lower() in _PHOTO_FOLDERS else ()
    names = names or names_among([*files, *beside])
    groups = group_by_split(photos, root)
    return Listing("YOLO", {split: partial(read_yolo_split, group, names) for split, group in groups.items()}, names)


def read_yolo_split(
    photos: list[Path], names: list[str] | None, problems: list[Problem], listed: bool = False, keypoints: bool = False
) -> list[Record]:
    """`listed` photos are a choice from their folders, so other labels there are not at fault."""
    folders = Folders()
    pairs = [(photo, label_of(photo, folders)) for photo in photos]
    records = [_read_record(photo, label, names, keypoints) for photo, label in pairs if label]
    if not listed:
        orphans = _orphans({record.source for record in records}, folders)
        problems += (Problem(f"{path}: there is no photo for it", is_error=False) for path in orphans)
    return records + background([photo for photo, label in pairs if not label], problems)


def label_of(photo: Path, folders: Folders) -> Path | None:
    for folder in _label_folders(photo.parent):
        if found := folders.find(folder, photo.stem, (".txt",)):
            return found[0]
    return None


def _label_folders(folder: Path) -> list[Path]:
    """The folder with `labels` in place of the last `images` in its path, then the folder itself."""
    parts = folder.parts
    for index in reversed(range(len(parts))):
        if parts[index].lower() in _PHOTO_FOLDERS:
            return [*(Path(*parts[:index], word, *parts[index + 1 :]) for word in ("labels", "Labels")), folder]
    return [folder]


def _has_labels_folder(folder: Path) -> bool:
    """A folder of background photos may lack its own, so the folders above it count too."""
    return any(is_folder(labels) for each in (folder, *folder.parents) for labels in _label_folders(each)[:-1])


def _orphans(used: set[Path], folders: Folders) -> list[Path]:
    listings = map(folders.listing, {label.parent for label in used})
    files = (path for listing in listings for paths in listing.values() for path in paths)
    return sorted(
        path
        for path in files
        if path.suffix.lower() == ".txt"
        and path not in used
        and not (is_names_file(path) or path.name.startswith((".", "README")))
    )


def _read_record(photo: Path, label: Path, names: list[str] | None, keypoints: bool) -> Record:
    record, boxes = Record(photo, label, normalized=True), []
    with record.noting_errors():
        for number, line in numbered_lines(label, MAX_LABEL_BYTES):
            with record.noting_errors(number):
                fields = line.partition("#")[0].split()
                corners = _corners(fields[1:5] if keypoints else fields[1:])
                boxes.append(Box(corners, to_label(fields[0], names), number))
    record.boxes = np.array(boxes, BOX)
    return record


def _corners(fields: list[str]) -> tuple[float, float, float, float]:
    """A box from its centre and size, or the one around a polygon, as segmentation exports hold."""
    if len(fields) != 4 and (len(fields) < 6 or len(fields) % 2):
        raise InputError(
            f"expected `class cx cy w h` or a polygon, parted by spaces, but found {len(fields) + 1} values"
        )
    values = [to_number(field) for field in fields]
    if max(values) > 2:
        raise InputError(f"{max(values):g} looks like pixels; YOLO labels are fractions of the photo's sides, 0 to 1")
    if len(values) > 4:
        return min(values[0::2]), min(values[1::2]), max(values[0::2]), max(values[1::2])
    x, y, width, height = values
    return x - width / 2, y - height / 2, x + width / 2, y + height / 2
