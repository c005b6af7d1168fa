"""Tables of figures on stdout."""

from collections.abc import Iterable, Sequence

from yolo_cuda.utils.text import plain


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Names on the left, figures on the right. Nothing is cut or wrapped, so the output can be searched."""
    from rich.cells import cell_len

    lines = [[f"{cell:.3f}" if isinstance(cell, float) else plain(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        gaps = [" " * (width - cell_len(cell)) for cell, width in zip(line, widths, strict=True)]
        print(line[0] + gaps[0], *map(str.__add__, gaps[1:], line[1:]), sep="  ")
