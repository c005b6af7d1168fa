"""Decodes every photo once and compares it with its labels, so that nothing breaks in the middle of a run."""

from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

import numpy as np

from yolo_cuda.data.boxes import boxes_in_pixels
from yolo_cuda.data.formats.drawings import drawings_left_out
from yolo_cuda.data.formats.parsing import read_bytes
from yolo_cuda.data.identity import content_id
from yolo_cuda.data.records import BOX, Problem, Record, warning
from yolo_cuda.data.split import Split
from yolo_cuda.media.photos import PhotoInfo, photo_info
from yolo_cuda.utils.errors import InputError
from yolo_cuda.utils.threads import run_ahead, usable_cores

Advance = Callable[[str, int, int], None]

MAX_PHOTO_BYTES = 2 << 30
_SHOWN_PATH = 500  # characters; a damaged list may give any text as a path
_CHUNK = 16  # photos in one job: a job for each would cost a tenth of a small photo's time


class Scanner:
    """Remembers what it has learnt of each photo. Faults go to `problems`."""

    def __init__(self, problems: list[Problem], advance: Advance) -> None:
        self._problems, self._advance = problems, advance
        self._named: set[Path] = set()  # background photos and drawings, which one warning is enough for
        self._ids: dict[Path, int] = {}
        self._infos: dict[Path, PhotoInfo | InputError] = {}

    def ids(self, records: list[Record]) -> dict[Path, int]:
        """Each photo's content id. This decodes nothing."""
        self._read("all", (record.photo for record in records if record.photo not in self._ids), decode=False)
        return {record.photo: self._ids[record.photo] for record in records}

    def inspect(self, name: str, records: list[Record]) -> None:
        self._read(name, (record.photo for record in records if record.photo not in self._infos), decode=True)

    def checked(self, name: str, records: list[Record]) -> Split:
        """The sound photos among the records."""
        self.inspect(name, records)
        sound, drawings = [], []
        for record in records:
            photo = self._infos[record.photo]
            if isinstance(photo, PhotoInfo) and photo.is_drawing:
                drawings.append(record.photo)
                continue
            problems = [*map(Problem, record.errors), *map(warning, record.warnings)]
            if isinstance(photo, PhotoInfo):
                boxes = boxes_in_pixels(record, photo, problems)
                if not any(problem.is_error for problem in problems):
                    sound.append((record, (photo.width, photo.height), boxes))
            elif not (record.errors and record.photo == record.source):  # its reader has said that there is no photo
                problems.append(Problem(record.blame(photo)))
            self._problems += problems
        self._problems += drawings_left_out(self._not_yet_named(drawings))
        if background := self._not_yet_named(record.photo for record, _, _ in sound if record.is_background):
            others = f" (as are {len(background) - 1:,} more)" if len(background) > 1 else ""
            self._problems.append(warning(f"{background[0]}: no label file, so it is taken as background{others}"))
        return self._pack(name, sound)

    def _not_yet_named(self, photos: Iterable[Path]) -> list[Path]:
        new = [photo for photo in photos if photo not in self._named]
        self._named.update(new)
        return new

    def _pack(self, name: str, sound: list[tuple[Record, tuple[int, int], np.ndarray]]) -> Split:
        records, sizes, boxes = list(zip(*sound, strict=True)) or ((), (), ())
        return Split(
            name,
            [record.photo for record in records],
            np.array(sizes, np.int64).reshape(-1, 2),
            np.array([self._ids[record.photo] for record in records], np.int64),
            [record.image_id for record in records],
            np.frombuffer(b"".join(rows.tobytes() for rows in boxes), BOX),  # concatenate is slow on structured arrays
            np.cumsum([0, *map(len, boxes)]),
        )

    def _read(self, name: str, photos: Iterable[Path], decode: bool) -> None:
        paths = list(dict.fromkeys(photos))

        def read_chunk(start: int) -> int:
            for path in paths[start : start + _CHUNK]:
                self._read_photo(path, decode)
            return start

        jobs, workers = (partial(read_chunk, start) for start in range(0, len(paths), _CHUNK)), usable_cores()
        for done in run_ahead(jobs, workers, depth=2 * workers):
            self._advance(name, done, len(paths))

    def _read_photo(self, path: Path, decode: bool) -> None:
        content = ascii(path).encode()  # stands in for a file that cannot be read, which is nobody's twin
        try:
            content = read_bytes(path, MAX_PHOTO_BYTES)
            if decode:
                self._infos[path] = photo_info(path, decode=True, content=content)
        except InputError as error:
            # A new error, since this one's traceback holds the photo's bytes.
            self._infos[path] = InputError(str(error).replace(str(path), str(path)[:_SHOWN_PATH]))
        except OSError as error:
            self._infos[path] = InputError(f"{str(path)[:_SHOWN_PATH]}: {error.strerror}")
        self._ids[path] = content_id(content)
