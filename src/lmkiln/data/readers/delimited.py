"""CSV and TSV. Arrow parses each block that is provably regular; any other is parsed strictly, record by record."""

import re
from collections.abc import Iterator
from functools import cache
from itertools import chain

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from lmkiln.data.arrays import is_valid, unchecked_strings
from lmkiln.data.readers.columns import Table
from lmkiln.data.readers.decoding import Block, first_invalid_byte, line_blocks, utf8_chunks
from lmkiln.data.readers.delimited_layout import (
    UNCLOSED,
    Dialect,
    Record,
    choose_dialect,
    fits,
    is_total,
    is_well_quoted,
    parse_records,
    split_lines,
    swallows_rows,
)
from lmkiln.data.readers.interface import MAX_RECORD_BYTES, Entry, Fault, Request, Rows, count_byte, count_lines
from lmkiln.data.readers.tables import select_columns
from lmkiln.runtime.formatting import counted, excerpt

SAMPLE_LINES = 2000
# Below this, setting Arrow up takes longer than parsing in Python.
LEAST_BYTES_FOR_ARROW = 1 << 14


def read_delimited(entry: Entry, request: Request) -> Iterator[Rows]:
    blocks = line_blocks(entry, utf8_chunks(entry, request.reading.encoding))
    skipped = request.reading.skip_rows or 0
    first = _from_line(skipped, blocks)
    *head, rest = first.data.split(b"\n", SAMPLE_LINES)
    is_whole = first.is_last and len(head) < SAMPLE_LINES
    lines = split_lines(b"\n".join([*head, rest if is_whole else b""]))
    dialect = choose_dialect(entry, lines, is_whole, skipped, request)
    if not dialect or (is_whole and not dialect.sample):
        request.report.passed_over("files without records", entry.name)
        return
    if dialect.title_lines:
        title = excerpt("".join(lines[: dialect.title_lines - skipped]).strip()) if not skipped else "data.skip_rows"
        request.report.passed_over("lines above a table", f"{entry.name}: {title}", dialect.title_lines)
    yield from _Table(entry, dialect, request).rows(chain([_from_line(dialect.first_row_line, iter([first]))], blocks))


def _from_line(line: int, blocks: Iterator[Block]) -> Block:
    for block in blocks:
        count = line - block.first_line
        *dropped, rest = block.data.split(b"\n", count)
        if len(dropped) == count and rest:
            return Block(rest, line, block.is_last)
    return Block(b"", line, block.is_last)


class _Table:
    def __init__(self, entry: Entry, dialect: Dialect, request: Request) -> None:
        self.entry, self.dialect, self.request = entry, dialect, request
        self.syntax, self.width = dialect.syntax, len(dialect.names)
        table = Table(entry.name, f"line {dialect.first_row_line + 1:,}", dialect.names, self._sample)
        self.selection = select_columns(entry, dialect.describe(), table, request)
        self.indices = {name: dialect.names.index(name) for name in self.selection.names}
        for score in self.selection.scores.values():
            score.may_use_commas = self.syntax.delimiter == ";"

    def rows(self, blocks: Iterator[Block]) -> Iterator[Rows]:
        rest, line = b"", self.dialect.first_row_line
        for block in blocks:
            data = rest + block.data
            if block.is_last:
                data = self._without_total(data, line)
            whole = data if block.is_last else data[: self._end_of_records(data)]
            lines = count_lines(whole)
            if rows := self._parse_regular(whole, line, lines):
                used = len(whole)
            else:
                rows, used = self._parse_strictly(data, line, block.is_last)
                lines = data.count(b"\n", 0, used)
            yield rows
            rest, line = data[used:], line + lines

    def _sample(self) -> dict[str, list[str]]:
        rows = [cells for cells in self.dialect.sample if fits(cells, self.width) and not self._is_header(cells)]
        return {name: [cells[index] for cells in rows] for index, name in enumerate(self.dialect.names)}

    def _without_total(self, data: bytes, line: int) -> bytes:
        """A spreadsheet's last row of sums, unless its label could be a value of that column."""
        start = data.rstrip().rfind(b"\n") + 1
        if len(data) - start > 1000 or not (records := list(parse_records(split_lines(data[start:]), self.syntax))):
            return data
        if not is_total(records[0].cells, self.dialect.sample):
            return data
        self.request.report.passed_over("rows of totals", self.entry.line(line + count_lines(data[:start])))
        return data[:start]

    def _end_of_records(self, data: bytes) -> int:
        """In a regular block, a line end lies outside quotes if an even number of them come before it."""
        end, quotes = len(data), count_byte(data, b'"') if self.syntax.quoting else 0
        while quotes % 2:
            start = data.rfind(b"\n", 0, data.rfind(b'"', 0, end)) + 1
            end, quotes = start, quotes - data.count(b'"', start, end)
        return end

    def _parse_regular(self, data: bytes, line: int, lines: int) -> Rows | None:
        if len(data) < LEAST_BYTES_FOR_ARROW or self.syntax.padded or not self._is_regular(data):
            return None
        numbers = [str(index) for index in range(self.width)]
        wanted = [str(index) for index in self.indices.values()]
        try:
            table = pyarrow.csv.read_csv(
                pa.BufferReader(data),
                pyarrow.csv.ReadOptions(column_names=numbers, use_threads=False, block_size=len(data) + 1),
                pyarrow.csv.ParseOptions(
                    delimiter=self.syntax.delimiter,
                    quote_char=self.syntax.quoting and '"',
                    newlines_in_values=True,
                    ignore_empty_lines=False,
                ),
                pyarrow.csv.ConvertOptions(
                    check_utf8=False, include_columns=wanted, column_types=dict.fromkeys(wanted, pa.large_string())
                ),
            )
        except pa.ArrowException:
            return None
        cells = {name: column.combine_chunks() for name, column in zip(self.indices, table.columns, strict=True)}
        has_long_cells = len(table) < lines
        if self._may_hold_no_row(cells[self.selection.text]) or (has_long_cells and self.syntax.delimiter in "\t|"):
            return None
        if not has_long_cells:
            return self.selection.rows_of_arrays(cells, self.entry.lines(range(line, line + len(table))))
        starts = cache(lambda: [record.line for record in parse_records(split_lines(data), self.syntax)])
        return self.selection.rows_of_arrays(cells, lambda index: self.entry.line(line + starts()[index]))

    def _is_regular(self, data: bytes) -> bool:
        """Arrow lets text follow a closing quote, and drops a byte-order mark wherever a block begins."""
        if not is_valid(unchecked_strings([data])) or data.startswith("\ufeff".encode()):
            return False
        return not self.syntax.quoting or is_well_quoted(data, self.syntax.delimiter)

    def _may_hold_no_row(self, texts: pa.Array) -> bool:
        """An empty row and a repeated header both show in the text column."""
        name = self.dialect.header[self.indices[self.selection.text]] if self.dialect.header else ""
        pattern = rf"\A[\s\pZ\x1c-\x1f\x85\v\x{{feff}}]*(?:{re.escape(name.encode(errors='replace').decode())})?\z"
        return pc.any(pc.match_substring_regex(texts, pattern)).as_py()

    def _parse_strictly(self, data: bytes, line: int, is_last: bool) -> tuple[Rows, int]:
        """The rows, and how many bytes they took. The rest is a record that the next block completes."""
        lines, used, kept = split_lines(data), len(data), []
        decodes = first_invalid_byte(data) is None
        for record in parse_records(lines, self.syntax):
            if record.error == UNCLOSED and not is_last:
                rest = len("".join(lines[record.line :]).encode(errors="surrogateescape"))
                if rest <= MAX_RECORD_BYTES:
                    used -= rest
                    break
            if self._is_row(record, lines, line, decodes):
                kept.append(record)
        cells = {name: [record.cells[index] for record in kept] for name, index in self.indices.items()}
        starts = [line + record.line for record in kept]
        return self.selection.rows_of_values(cells, self.entry.lines(starts)), used

    def _is_row(self, record: Record, lines: list[str], first_line: int, decodes: bool) -> bool:
        if not record.error and not "".join(record.cells).strip():
            self.request.report.passed_over("empty rows", self.entry.line(first_line + record.line))
        elif self._is_header(record.cells):
            self.request.report.passed_over("repeated headers", self.entry.line(first_line + record.line))
        elif fault := self._fault(record, lines, decodes):
            for line in range(record.line, record.stop):
                self.request.broken(self.entry.line(first_line + line), fault)
        else:
            return True
        return False

    def _is_header(self, cells: list[str]) -> bool:
        """Files that were joined repeat it. In a table of one column, the word may as well be a text."""
        header = self.dialect.header
        return self.width > 1 and bool(header and cells[1:] == header[1:] and cells[0].lstrip("\ufeff") == header[0])

    def _fault(self, record: Record, lines: list[str], decodes: bool) -> Fault | None:
        label, as_text = "lines that do not fit the table", "Repair it, or set data.quoting=false if quotes are text"
        if not decodes and first_invalid_byte("".join(record.cells).encode(errors="surrogatepass")) is not None:
            return self.request.undecodable("lines")
        if record.error:
            return Fault(label, record.error, as_text)
        if self.request.reading.quoting is None and swallows_rows(record, lines, self.syntax, self.width):
            return Fault(label, "a quote here joins several rows into one cell", f"{as_text} (true if they are not)")
        if fits(record.cells, self.width):
            return None
        cause = (
            f"{excerpt(lines[record.line].rstrip())} has {counted(len(record.cells), 'cell')}, "
            f"but the file was taken for {self.dialect.describe()} that has {self.width}"
        )
        return Fault(label, cause, "Repair it, or set data.delimiter (none for one column) or data.skip_rows")
