"""Strict parsing of delimited lines into records."""

import csv
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lmkiln.corpus.readers.rows import MAX_RECORD_BYTES

# For a table of one column: a control character that text does not hold.
NO_DELIMITER = "\x1f"
UNCLOSED = "a quote opens here and is never closed"


@dataclass(frozen=True)
class Syntax:
    delimiter: str
    quoting: bool = True
    padded: bool = False
    """Whether each delimiter is followed by a space that is no part of the cell."""


class Record(NamedTuple):
    line: int
    stop: int
    cells: list[str]
    error: str | None = None


def parse_records(lines: Sequence[str], syntax: Syntax) -> Iterator[Record]:
    """Every line is in exactly one record. After an error, parsing starts afresh on the next line."""
    csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_RECORD_BYTES))
    start = 0
    while start < len(lines):
        first = start
        reader = csv.reader(
            map(lines.__getitem__, range(first, len(lines))),
            delimiter=syntax.delimiter,
            quoting=csv.QUOTE_MINIMAL if syntax.quoting else csv.QUOTE_NONE,
            skipinitialspace=syntax.padded,
            strict=True,
        )
        try:
            for cells in reader:
                yield Record(start, stop := first + reader.line_num, cells)
                start = stop
        except csv.Error as error:
            cause = UNCLOSED if "end of data" in str(error) else "a quoted cell goes on after its closing quote"
            yield Record(start, start + 1, [], cause)
            start += 1


def is_well_quoted(data: bytes, delimiter: str) -> bool:
    """Whether each quote that opens follows a cell's border, and each that closes comes before one, or is doubled."""
    values = np.frombuffer(data, np.uint8)
    quotes = np.flatnonzero(values == ord('"'))
    # At either end of the data, a quote stands in for its own neighbour.
    neighbours = values.take(np.concatenate([quotes[::2] - 1, quotes[1::2] + 1]), mode="clip")
    is_border = (neighbours == ord('"')) | (neighbours == ord("\n")) | (neighbours == ord(delimiter))
    return len(quotes) % 2 == 0 and bool(is_border.all())


def split_lines(data: bytes) -> list[str]:
    return [line.decode(errors="surrogateescape") for line in data.splitlines(keepends=True)]


def filled(cells: Sequence[str]) -> int:
    return sum(1 for cell in cells if cell.strip())


def fits(cells: Sequence[str], width: int) -> bool:
    """Spreadsheets pad rows with empty cells."""
    return len(cells) == width or (len(cells) > width and not filled(cells[width:]))


def swallows_rows(record: Record, lines: Sequence[str], syntax: Syntax, width: int) -> bool:
    """Two stray quotes in an unquoted TSV make one cell of all between them. Each of its lines is then a whole row."""
    return (
        syntax.delimiter in "\t|"
        and width > 1
        and record.stop - record.line > 1
        and all(line.count(syntax.delimiter) == width - 1 for line in lines[record.line : record.stop] if line.strip())
    )
