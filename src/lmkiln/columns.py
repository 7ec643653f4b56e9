"""A table as plain text, which reads the same on a terminal, in a pipe and in a log."""

from collections.abc import Sequence

from rich.cells import cell_len, set_cell_size

from lmkiln.printable import printable


def columns(rows: Sequence[Sequence[str]]) -> str:
    cells = [list(map(printable, row)) for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(set_cell_size, row, widths)).rstrip() for row in cells)
