"""The files under one folder, and what the folders' names say about them."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from yolo_cuda.data.formats.claims import Claims
from yolo_cuda.data.formats.folders import Folders, suffix_of
from yolo_cuda.data.formats.splits import UNSPLIT, is_role, splits_among
from yolo_cuda.data.identity import normalized
from yolo_cuda.data.records import Problem, Record
from yolo_cuda.media.photos import PHOTO_SUFFIXES
from yolo_cuda.utils.walk import walk

LABEL_SUFFIXES = (".txt", ".xml", ".json", ".csv")

_MASK_FOLDERS = ("segmentationclass", "segmentationobject")


@dataclass
class Search:
    """What the readers of all formats share while they look through the given paths."""

    yolo_rows: str | None
    problems: list[Problem]
    folders: Folders = field(default_factory=Folders)
    default_split: str = UNSPLIT  # of the path in hand

    @cached_property
    def claims(self) -> Claims:
        return Claims(self.folders)


class Tree:
    """Leaves out hidden files and archive litter, and sets the folders of our own results aside."""

    def __init__(self, root: Path, search: Search) -> None:
        self.root, self.search = root, search
        self.results: list[Path] = []
        self.yaml_names: dict[Path, list[str]] = {}  # by folder, from YAML files that name no photos
        self.listings = walk(root, self._is_skipped)
        self._splits: dict[Path, str | None] = {root: None}
        self._homes = {root: root}
        subfolders: dict[Path, list[Path]] = {}
        for folder in self.listings:
            if folder != root:
                subfolders.setdefault(folder.parent, []).append(folder)
        for parent, folders in subfolders.items():
            splits = splits_among(folder.name for folder in folders)
            for folder in folders:
                self._splits[folder] = self._splits[parent] or splits.get(folder.name)
                is_home = self._homes[parent] == parent and not (folder.name in splits or is_role(folder.name))
                self._homes[folder] = folder if is_home else self._homes[parent]

    def _is_skipped(self, folder: Path, names: list[str]) -> bool:
        if is_ours := folder.name == "runs" or "last.safetensors" in names:
            self.results.append(folder)
        return is_ours or folder.name == "__MACOSX"

    def files(self, *suffixes: str) -> list[Path]:
        return [
            folder / name for folder, names in self.listings.items() for name in names if suffix_of(name) in suffixes
        ]

    @cached_property
    def photos_by_folder(self) -> dict[Path, list[Path]]:
        photos = {
            folder: [folder / name for name in names if suffix_of(name) in PHOTO_SUFFIXES]
            for folder, names in self.listings.items()
            if folder.name.lower() not in _MASK_FOLDERS
        }
        return {folder: found for folder, found in photos.items() if found}

    @cached_property
    def photos(self) -> list[Path]:
        return [photo for photos in self.photos_by_folder.values() for photo in photos]

    @cached_property
    def _photo_stems(self) -> set[str]:
        return {normalized(photo.stem) for photo in self.photos}

    def has_photo_for(self, file: Path) -> bool:
        """Whether any photo has this file's stem."""
        return normalized(file.stem) in self._photo_stems

    def has_photos_below(self, folder: Path) -> bool:
        return folder in self._above_photos

    @cached_property
    def _above_photos(self) -> set[Path]:
        return {each for folder in self.photos_by_folder for each in (folder, *folder.parents)}

    def is_in_split(self, folder: Path) -> bool:
        return self._splits[folder] is not None

    def split_of(self, folder: Path) -> str:
        """The first folder on the way that names a split decides."""
        return self._splits[folder] or self.search.default_split

    def splits_of_files(self, files: list[Path]) -> dict[Path, str]:
        """For files that each hold a whole split, whose own names count too."""
        splits: dict[Path, str] = {}
        for folder, group in by_folder(files).items():
            by_name = splits_among(file.stem for file in group)
            splits |= {file: self._splits[folder] or by_name.get(file.stem) or self.split_of(folder) for file in group}
        return splits

    def home_of(self, folder: Path) -> Path:
        """The folder of the dataset that this one belongs to: the last above `images`, `train` and their like."""
        return self._homes.get(folder, self.root)

    @cached_property
    def labelled_homes(self) -> set[Path]:
        """The datasets' folders that may have labels, going by their files' endings."""
        folders = (folder for folder, names in self.listings.items() if {*map(suffix_of, names)} & {*LABEL_SUFFIXES})
        return set(map(self.home_of, folders))

    def background_beside(self, records: list[Record]) -> list[Record]:
        """The other photos in the folders of the records' photos."""
        labelled = {record.photo for record in records}
        folders = {photo.parent for photo in labelled}
        photos = (photo for folder in folders for photo in self.photos_by_folder.get(folder, ()))
        return [Record.background(photo) for photo in sorted(photos) if photo not in labelled]


def by_folder(files: Iterable[Path]) -> dict[Path, list[Path]]:
    groups: dict[Path, list[Path]] = {}
    for file in files:
        groups.setdefault(file.parent, []).append(file)
    return groups
