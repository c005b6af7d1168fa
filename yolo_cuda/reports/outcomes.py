"""What became of each box and detection, as tables and contact sheets."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from yolo_cuda.media.fonts import class_caption
from yolo_cuda.media.photos import read_photo
from yolo_cuda.reports.pictures import MAX_TILES, Tile, spread, write_contact_sheet
from yolo_cuda.reports.tables import write_csv
from yolo_cuda.utils.text import plain

# A true box and the detection on it. Where either is lacking, its label is BACKGROUND.
OUTCOME = np.dtype(
    [("photo", "i4"), ("true_label", "i4"), ("true_xyxy", "f8", 4), ("label", "i4"), ("score", "f8"), ("xyxy", "f8", 4)]
)
BACKGROUND = -1

FOUND, MISSED, FALSE_ALARM, WRONG_CLASS = range(4)
_KINDS = ("found", "missed", "false alarm", "wrong class")
_COLOURS = ((80, 230, 140), (255, 225, 50), (255, 90, 90), (120, 190, 255))
_TITLE_LENGTH = 52


class Outcomes:
    """`OUTCOME` rows in the order of their photos, with the photos' paths and the class names."""

    def __init__(self, rows: np.ndarray, photos: Sequence[Path], names: Sequence[str]) -> None:
        self.rows, self._photos, self._names = rows, photos, names
        truth, found = rows["true_label"], rows["label"]
        cases = [found == BACKGROUND, truth == BACKGROUND, truth != found]
        self._kinds = np.select(cases, [MISSED, FALSE_ALARM, WRONG_CLASS], FOUND)
        self._counts = np.zeros((len(photos), len(_KINDS)), int)
        np.add.at(self._counts, (rows["photo"], self._kinds), 1)
        self._errors = self._counts.sum(axis=1) - self._counts[:, FOUND]
        self._worst_first = np.argsort(-self._errors, kind="stable").tolist()

    def write_photo_table(self, path: Path) -> None:
        """One row for each photo, the worst first."""
        header = ("photo", "errors", *(kind.replace(" ", "_") for kind in _KINDS))
        rows = ((str(self._photos[at]), self._errors[at], *self._counts[at]) for at in self._worst_first)
        write_csv(path, header, rows)

    def write_error_table(self, path: Path) -> None:
        """One row for each error."""
        corners = ("x1", "y1", "x2", "y2")
        write_csv(path, ("photo", "error", "true_class", "detected_class", "score", *corners), self._error_rows())

    def draw_worst(self, path: Path) -> None:
        """The photos with the most errors. If there is no error at all, it shows the first."""
        worst = [photo for photo in self._worst_first[:MAX_TILES] if self._errors[photo]] or self._worst_first[:1]
        write_contact_sheet(path, map(self._error_tile, worst), self._names, [*zip(_KINDS, _COLOURS, strict=True)])

    def draw_detections(self, path: Path) -> None:
        """The detections in photos from all over the split."""
        write_contact_sheet(path, map(self._detection_tile, spread(len(self._photos))), self._names)

    def _of_photo(self, photo: int) -> slice:
        return slice(*np.searchsorted(self.rows["photo"], [photo, photo + 1]))

    def _error_rows(self) -> Iterator[Sequence[object]]:
        names = [*self._names, None]  # BACKGROUND is the last
        is_error = self._kinds != FOUND
        for row, kind in zip(self.rows[is_error], self._kinds[is_error], strict=True):
            score = None if kind == MISSED else row["score"].round(6)
            classes = (names[row["true_label"]], names[row["label"]])
            yield str(self._photos[row["photo"]]), _KINDS[kind], *classes, score, *_box(row, kind).round(2)

    def _error_tile(self, photo: int) -> Tile:
        span = self._of_photo(photo)
        errors_first = np.argsort(self._kinds[span] == FOUND, kind="stable")
        boxes = [*zip(self.rows[span][errors_first], self._kinds[span][errors_first], strict=True)]
        counts = (f"{kind}: {count}" for kind, count in zip(_KINDS, self._counts[photo], strict=True) if count)
        return Tile(
            read_photo(self._photos[photo]),
            [_box(row, kind) for row, kind in boxes],
            [0] * len(boxes),
            title=f"{shortened(plain(self._photos[photo].name), _TITLE_LENGTH)}\n{', '.join(counts)}",
            colours=[_COLOURS[kind] for _, kind in boxes],
            captions=[self._caption(row, kind) for row, kind in boxes],
        )

    def _caption(self, row: np.void, kind: int) -> str:
        truth, found = (class_caption(self._names[label], label) for label in (row["true_label"], row["label"]))
        detection = f"{found} {row['score']:.2f}"
        return {FOUND: "", MISSED: truth, FALSE_ALARM: detection, WRONG_CLASS: f"{detection}, not {truth}"}[kind]

    def _detection_tile(self, photo: int) -> Tile:
        rows = self.rows[self._of_photo(photo)]
        rows = np.sort(rows[rows["label"] != BACKGROUND], order="score")[::-1]
        path = self._photos[photo]
        return Tile(
            read_photo(path), rows["xyxy"], rows["label"], rows["score"], shortened(plain(path.name), _TITLE_LENGTH)
        )


def _box(row: np.void, kind: int) -> np.ndarray:
    return row["xyxy" if kind == FALSE_ALARM else "true_xyxy"]


def shortened(text: str, length: int) -> str:
    """Cuts the middle out: long names often differ only at their ends."""
    tail = length // 3
    return text if len(text) <= length else f"{text[: length - tail - 3]}...{text[-tail:]}"
