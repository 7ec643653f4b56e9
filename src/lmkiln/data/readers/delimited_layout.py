"""How a delimited file is laid out: its separator, quoting, title, header and total, proposed from its first lines.

The reader then holds every line to that. A wrong guess loses a row or adds one, so only evidence decides.
"""

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from lmkiln.data.readers.columns import MISSING, SAMPLE_ROWS, is_figure, is_prose, plain
from lmkiln.data.readers.interface import MAX_RECORD_BYTES, Entry, Request
from lmkiln.recipe.data import Reading
from lmkiln.runtime.errors import KilnError
from lmkiln.runtime.formatting import excerpt

# For a table of one column: a control character that text does not hold.
NO_DELIMITER = "\x1f"
UNCLOSED = "a quote opens here and is never closed"

MOST_TITLE_ROWS = 30
TOTAL_LABELS = ("Total", "TOTAL", "Totals", "Grand Total", "Grand total", "Sum")
USUAL_NAMES = {
    *("messages", "conversations", "conversation", "instruction", "chosen", "rejected"),
    *("text", "texts", "caption", "captions", "content", "body", "sentence", "document", "prompt", "completion"),
    *("question", "answer", "comment", "review", "message", "tweet", "description", "summary", "abstract"),
    *("article", "title", "story", "id", "label", "score", "url"),
}

DELIMITERS = {",": "commas", "\t": "tabs", ";": "semicolons", "|": "bars", NO_DELIMITER: "one column"}
EXCEL_HINT = re.compile(r'"?sep=([ -~\t])"?\s*')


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


def find_header(rows: Sequence[Record], asked: Collection[str], may_have_title: bool) -> int | None:
    """The index of the row that is certainly the header. `rows` holds no empty ones."""
    for index, row in enumerate(rows[: MOST_TITLE_ROWS if may_have_title else 1]):
        if _are_titles(rows[:index], row) and _heads_table(row.cells, rows[index + 1 :], asked, is_first=not index):
            return index
    # Names alone suffice on the first row, so that a table of broken rows is refused and not read as one column.
    first, body = rows[0].cells if rows else [], [row.cells for row in rows[1:]]
    return 0 if len(first) > 1 and names_a_column(first, asked) and _has_name(first, body, asked) else None


def may_be_header(rows: Sequence[Record], asked: Collection[str]) -> Record | None:
    """A row that cannot be kept as data without asking."""
    body = [row.cells for row in rows[1:]]
    if _are_names(rows[0].cells) or _heads_figures(rows[0].cells, body):
        return rows[0]
    for row in rows[:MOST_TITLE_ROWS]:
        if (row is rows[0] or _are_names(row.cells)) and _has_name(row.cells, body, asked):
            return row
    return None


def is_total(cells: Sequence[str], body: Sequence[Sequence[str]]) -> bool:
    values = [(index, cell.strip()) for index, cell in enumerate(cells) if cell.strip()]
    if len(values) < 2 or values[0][1].rstrip(":") not in TOTAL_LABELS or not all(is_figure(v) for _, v in values[1:]):
        return False
    above = [row[values[0][0]] for row in body if len(row) == len(cells) and row != cells]
    return 2 * sum(is_prose(cell) or is_figure(cell) for cell in above) > len(above) > 1


def width_of(header: Sequence[str]) -> int:
    return max((index + 1 for index, name in enumerate(header) if name.strip()), default=1)


def names_a_column(cells: Sequence[str], asked: Collection[str]) -> bool:
    names = set(map(plain, cells))
    return bool(names & set(asked)) or (_are_names(cells) and bool(names & USUAL_NAMES))


def _heads_table(cells: list[str], rows: Sequence[Record], asked: Collection[str], is_first: bool) -> bool:
    is_asked_for = not set(asked).isdisjoint(map(plain, cells))
    if not (is_asked_for or _are_names(cells)):
        return False
    width, below = width_of(cells), [row.cells for row in rows if row.cells != cells]
    body = [row for row in below if fits(row, width)]
    # A title is followed by rows of another shape, which a header is not.
    if 2 * len(body) <= len(below) and (below or not is_first):
        return False
    return is_asked_for or _has_name(cells, body, asked) or _heads_figures(cells, body)


def _are_titles(rows: Sequence[Record], header: Record) -> bool:
    if not rows:
        return True
    is_set_apart = rows[-1].stop < header.line and len(rows) <= 5
    return is_set_apart or all(row.error or _differ_in_shape(row.cells, header.cells) for row in rows)


def _differ_in_shape(cells: Sequence[str], header: Sequence[str]) -> bool:
    return filled(cells) < filled(header) or not fits(cells, width_of(header)) or cells[0].startswith("#")


def _are_names(cells: Sequence[str]) -> bool:
    names = [cell.strip() for cell in cells if cell.strip()]
    return bool(names) and all(
        len(name) <= 40 and len(name.split()) <= 4 and name[-1] not in ".!" and not is_figure(name) for name in names
    )


def _has_name(cells: Sequence[str], body: list[list[str]], asked: Collection[str]) -> bool:
    """A label such as "comment" is no name if it comes again further down."""
    return any(
        (name in USUAL_NAMES or name in asked)
        and not any(name == plain(row[i]) for row in body if i < len(row) and row != cells)
        for i, name in enumerate(map(plain, cells))
    )


def _heads_figures(cells: Sequence[str], body: list[list[str]]) -> bool:
    for index, name in enumerate(cells):
        below = [row[index] for row in body if index < len(row) and plain(row[index]) not in MISSING]
        is_word = plain(name) not in MISSING and not is_figure(name)
        if is_word and len(below) > 1 and all(map(is_figure, below)):
            return True
    return False


@dataclass(frozen=True)
class Dialect:
    syntax: Syntax
    names: list[str]
    header: list[str] | None
    title_lines: int
    first_row_line: int
    sample: list[list[str]]

    def describe(self) -> str:
        delimiter = DELIMITERS.get(self.syntax.delimiter, f"{self.syntax.delimiter!r} between cells")
        header = f"the header on line {self.title_lines + 1:,}" if self.header else "no header"
        return f"a table ({delimiter}, {header}{'' if self.syntax.quoting else ', quotes as text'})"


@dataclass(frozen=True)
class _Proposal:
    syntax: Syntax
    rows: list[Record]
    header: int | None
    width: int
    agreement: float


def choose_dialect(
    entry: Entry, lines: Sequence[str], is_whole: bool, skipped: int, request: Request
) -> Dialect | None:
    """`lines` follow the `skipped` ones. None if they hold no cell."""
    reading = request.reading
    asked = {plain(name) for name in (reading.text, *request.columns) if name}
    delimiters = _candidates(entry, reading)
    if lines and (hint := EXCEL_HINT.fullmatch(lines[0])):
        delimiters, lines, skipped = delimiters if reading.delimiter else [hint[1]], lines[1:], skipped + 1
    # A delimiter that the sample lacks would only say what NO_DELIMITER does.
    delimiters = [d for d in delimiters[:-1] if any(d in line for line in lines)] + delimiters[-1:]
    proposals = [_propose(lines, is_whole, delimiter, asked, reading) for delimiter in delimiters]
    if not all(proposal.rows for proposal in proposals):
        return None
    best = max(proposals, key=lambda proposal: _merit(proposal, asked))
    index = 0 if best.header is None and reading.header else best.header
    if index is None:
        if reading.header is None and (row := may_be_header(best.rows, asked)):
            raise _header_in_doubt(
                entry.line(skipped + row.line), lines[row.line], skipped + row.line, row is best.rows[0]
            )
        names = [f"column{number}" for number in range(1, best.width + 1)]
        return Dialect(best.syntax, names, None, skipped, skipped, [row.cells for row in best.rows])
    header, body = best.rows[index], [row.cells for row in best.rows[index + 1 :]]
    if header.error:
        raise KilnError(f"{entry.line(skipped + header.line)}: {header.error}. Repair it, or set data.quoting=false.")
    width = max(width_of(header.cells), min(len(header.cells), max(map(width_of, body), default=0)))
    names = [_printable(name) or f"column{number}" for number, name in enumerate(header.cells[:width], 1)]
    return Dialect(best.syntax, names, header.cells, skipped + header.line, skipped + header.stop, body)


def _candidates(entry: Entry, reading: Reading) -> list[str]:
    if reading.delimiter:
        return [NO_DELIMITER if reading.delimiter == "none" else reading.delimiter]
    return list(dict.fromkeys(["\t" if entry.kind.format == "tsv" else ",", *DELIMITERS]))


def _propose(lines: Sequence[str], is_whole: bool, delimiter: str, asked: set[str], reading: Reading) -> _Proposal:
    syntax = Syntax(delimiter, reading.quoting is not False)
    rows = _rows(lines, is_whole, syntax)
    if reading.quoting is None and _quotes_are_text(rows, lines, syntax):
        rows = _rows(lines, is_whole, syntax := replace(syntax, quoting=False))
    header = None if reading.header is False else find_header(rows, asked, may_have_title=reading.skip_rows is None)
    if header is not None and _is_padded(rows[header].cells):
        rows = _rows(lines, is_whole, syntax := replace(syntax, padded=True))
        header = find_header(rows, asked, may_have_title=reading.skip_rows is None)
    widths = Counter(len(row.cells) for row in rows[header or 0 :] if not row.error).most_common(1) or [(1, 0)]
    return _Proposal(syntax, rows, header, widths[0][0], widths[0][1] / max(1, len(rows) - (header or 0)))


def _merit(proposal: _Proposal, asked: set[str]) -> tuple[int, float]:
    """Ties go to the first delimiter, which is the one that the file's name suggests."""
    is_single = proposal.syntax.delimiter == NO_DELIMITER
    if proposal.header is not None:
        cells = proposal.rows[proposal.header].cells
        if len(cells) > 1 or is_single:
            # Sentences with commas can be cut into anything, so a name counts for more than a shape.
            rank = (4 if is_single else 5) if names_a_column(cells, asked) else (1 if is_single else 3)
            return rank, proposal.agreement
    if is_single:
        return 1, 0
    return (2 if proposal.width > 1 and proposal.agreement > 0.5 else 0), proposal.agreement


def _rows(lines: Sequence[str], is_whole: bool, syntax: Syntax) -> list[Record]:
    rows: list[Record] = []
    for record in parse_records(lines, syntax):
        if record.error == UNCLOSED and not is_whole and rows:
            break
        if record.error or filled(record.cells):
            rows.append(record)
        if len(rows) == SAMPLE_ROWS:
            break
    return rows


def _quotes_are_text(rows: list[Record], lines: Sequence[str], syntax: Syntax) -> bool:
    """Files of tabs, bars or one column are often written without quoting. Those of commas cannot be."""
    if syntax.delimiter not in ("\t", "|", NO_DELIMITER):
        return False
    misread = sum(1 for row in rows if row.error or swallows_rows(row, lines, syntax, len(row.cells)))
    escaped = sum(1 for row in rows if '""' in lines[row.line] and not row.error)
    quoted = sum(1 for row in rows if lines[row.line].startswith('"') and not row.error)
    return misread > escaped and (syntax.delimiter != NO_DELIMITER or 4 * misread > quoted)


def _is_padded(header: Sequence[str]) -> bool:
    return len(header) > 1 and all(name.startswith(" ") for name in header[1:])


def _printable(name: str) -> str:
    return name.strip().encode(errors="replace").decode()


def _header_in_doubt(place: str, line: str, lines_above: int, is_first: bool) -> KilnError:
    if_header = "data.header=true" if is_first else f"data.skip_rows={lines_above}"
    return KilnError(
        f"{place}: {excerpt(line.rstrip())} may be the header, or may be data.\n"
        f"Set {if_header} if it names the columns, or data.header=false to keep it as a row. "
        "data.skip_rows passes over a title."
    )
