"""Tables of figures, on stdout or as CSV."""

import csv
from collections.abc import Iterable, Sequence
from pathlib import Path

from yolo_cuda.utils.files import replacing
from yolo_cuda.utils.text import plain


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Names on the left, figures on the right. Nothing is cut or wrapped, so the output can be searched."""
    from rich.cells import cell_len

    lines = [[f"{cell:.3f}" if isinstance(cell, float) else plain(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        gaps = [" " * (width - cell_len(cell)) for cell, width in zip(line, widths, strict=True)]
        print(line[0] + gaps[0], *map(str.__add__, gaps[1:], line[1:]), sep="  ")


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Writes UTF-8. None is an empty cell, and a string stays text in a spreadsheet."""
    with replacing(path) as partial, partial.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(header)
        writer.writerows([_as_text(cell) if isinstance(cell, str) else cell for cell in row] for row in rows)


def _as_text(cell: str) -> str:
    """Spreadsheets run a cell that starts like a formula, unless an apostrophe comes first."""
    return "'" * cell.lstrip().startswith(("=", "+", "-", "@")) + plain(cell)
