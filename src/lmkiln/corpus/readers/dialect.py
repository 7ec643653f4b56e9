"""Proposes how a delimited file is laid out, from its first lines. The reader then holds every line to it."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from lmkiln.corpus.readers.cells import NO_DELIMITER, UNCLOSED, Record, Syntax, filled, parse_records, swallows_rows
from lmkiln.corpus.readers.columns import SAMPLE_ROWS, plain
from lmkiln.corpus.readers.entries import Entry
from lmkiln.corpus.readers.headers import find_header, may_be_header, names_a_column, width_of
from lmkiln.corpus.readers.request import Request
from lmkiln.errors import KilnError
from lmkiln.recipe.reading import Reading
from lmkiln.wording import excerpt

DELIMITERS = {",": "commas", "\t": "tabs", ";": "semicolons", "|": "bars", NO_DELIMITER: "one column"}
EXCEL_HINT = re.compile(r'"?sep=([ -~\t])"?\s*')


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
