"""What every reader is given and gives back: a file and a request; batches of rows, and a report of what it chose."""

import re
import shutil
from bisect import bisect_right
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from io import BufferedReader
from itertools import accumulate
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa

from lmkiln.recipe.data import Reading
from lmkiln.runtime.errors import KilnError
from lmkiln.runtime.formatting import listed, printable, shortened
from lmkiln.sources.source import Kind, SourceFile
from lmkiln.store.opening import open_store

# Documents up to this size come whole, which the bound on data.max_chars relies on.
BATCH_BYTES = 4 << 20
MAX_RECORD_BYTES = 64 << 20
# Names the file and line of the row with this index.
Place = Callable[[int], str]

LINE_COUNT_STRIDE = 64 << 20

OF_CHATS = ("chats", "rejected", "labels")
MOST_EXAMPLES = 50
MOST_SHOWN = 10
MOST_COLUMNS_SHOWN = 200
# Section, then what happened, then {"count": ..., "examples": [places]}.
ReadCounts = dict[str, dict[str, dict[str, Any]]]
RowFunction = Callable[[dict[str, Any]], Any]


class Number(str):
    """A JSON number as it was spelled, so that no digit of a long id or of a text such as 1.50 is lost."""


def without_spelled_numbers(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: without_spelled_numbers(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(without_spelled_numbers, value))
    if type(value) is Number:
        return int(value) if re.fullmatch(r"-?\d{1,999}", value) else float(value)
    return value


@dataclass(frozen=True)
class Rows:
    """A long document comes in pieces: it `continues` in one batch's last text, and is `continued` in the next."""

    text: pa.LargeStringArray
    place: Place
    columns: dict[str, pa.Array] = field(default_factory=dict)
    continued: bool = False
    continues: bool = False
    chats: pa.Array | None = None
    """If the rows are chats, their messages. The text is then what is said in them."""
    rejected: pa.Array | None = None
    labels: pa.Array | None = None
    records: Sequence[dict[str, Any]] = ()
    """For data.map, a table's whole rows. There is no text yet."""

    @property
    def kind(self) -> tuple[bool, bool]:
        return self.chats is None, self.rejected is None

    def take(self, kept: np.ndarray) -> "Rows":
        columns = {name: column.take(kept) for name, column in self.columns.items()}
        of_chats = {name: column.take(kept) for name in OF_CHATS if (column := getattr(self, name)) is not None}
        return Rows(self.text.take(kept), lambda index: self.place(int(kept[index])), columns, **of_chats)


def gathered(batches: Iterable[Rows]) -> Iterator[Rows]:
    """Small batches joined, so that later steps pay for bytes and not for files."""
    held: list[Rows] = []
    size = 0
    for rows in filter(lambda rows: len(rows.text), batches):
        if held and rows.kind != held[0].kind:
            yield _joined(held)
            held, size = [], 0
        held.append(rows)
        size += (rows.text if rows.chats is None else rows.chats).get_total_buffer_size()
        if size >= BATCH_BYTES // 2 or rows.continues:
            yield _joined(held)
            held, size = [], 0
    if held:
        yield _joined(held)


def _joined(batches: list[Rows]) -> Rows:
    if len(batches) == 1:
        return batches[0]
    starts = [0, *accumulate(len(rows.text) for rows in batches)]
    places = [rows.place for rows in batches]

    def place(index: int) -> str:
        batch = bisect_right(starts, index) - 1
        return places[batch](index - starts[batch])

    text = pa.concat_arrays([rows.text for rows in batches])
    columns = {name: pa.concat_arrays([rows.columns[name] for rows in batches]) for name in batches[0].columns}
    names = [name for name in OF_CHATS if getattr(batches[0], name) is not None]
    of_chats = {name: pa.concat_arrays([getattr(rows, name) for rows in batches]) for name in names}
    return Rows(text, place, columns, batches[0].continued, batches[-1].continues, **of_chats)


@dataclass(frozen=True)
class Span:
    """A part of a file: bytes, or for Parquet row groups. The last part has no stop."""

    start: int = 0
    stop: int | None = None


WHOLE = Span()


@dataclass(frozen=True)
class Entry:
    name: str
    kind: Kind
    stream: BufferedReader
    file: SourceFile | None = None
    """Set when the stream is this file on disk, as it lies there."""
    span: Span = WHOLE

    def line(self, index: int) -> str:
        """The place of a line, given how many lie between the start of the span and it."""
        earlier = _lines_before(self.file, self.span.start) if self.file and self.span.start else 0
        return f"{self.name}, line {earlier + index + 1:,}"

    def lines(self, indices: Sequence[int]) -> Place:
        return lambda row: self.line(indices[row])

    def numbered(self, unit: str, indices: Sequence[int]) -> Place:
        """For formats that have records or rows, and no lines to speak of."""
        return lambda row: f"{self.name}, {unit} {indices[row] + 1:,}"

    @contextmanager
    def seekable(self) -> Iterator[IO[bytes]]:
        if self.file:
            yield self.stream
            return
        with open_store().scratch() as scratch, (scratch / "copy").open("w+b") as copy:
            shutil.copyfileobj(self.stream, copy, BATCH_BYTES)
            copy.seek(0)
            yield copy


def count_lines(data: bytes) -> int:
    return count_byte(data, b"\n")


def count_byte(data: bytes, byte: bytes) -> int:
    # In steps that stay in the processor's cache, this is several times as fast as bytes.count.
    values, step = np.frombuffer(data, np.uint8), 1 << 17
    return sum(int(np.count_nonzero(values[at : at + step] == ord(byte))) for at in range(0, len(data), step))


def _lines_before(file: SourceFile, offset: int) -> int:
    """Counted only when a place is asked for, and in strides that are remembered, so no byte is counted twice."""
    starts = range(0, offset, LINE_COUNT_STRIDE)
    return sum(_lines_in(file.path, file.checksum, at, min(LINE_COUNT_STRIDE, offset - at)) for at in starts)


@lru_cache(maxsize=1 << 16)
def _lines_in(path: Path, checksum: str, start: int, size: int) -> int:
    with path.open("rb") as file:
        file.seek(start)
        return sum(count_lines(file.read(min(BATCH_BYTES, size - at))) for at in range(0, size, BATCH_BYTES))


@dataclass
class ReadReport:
    tallies: ReadCounts = field(default_factory=dict)

    def chose(self, choice: str, file: str) -> None:
        self.add("chosen", choice, 1, [file])

    def passed_over(self, what: str, place: str, count: int = 1) -> None:
        """For what holds no document, such as a title or an empty row."""
        self.add("passed_over", what, count, [place])

    def skipped(self, what: str, place: str) -> None:
        """For what is broken, and would have stopped the run but for data.on_error."""
        self.add("skipped", what, 1, [place])

    def unused(self, column: str, file: str) -> None:
        name = column.encode(errors="replace").decode()
        self.tallies.setdefault("unused", {}).setdefault(name, {"count": 1, "examples": [file]})

    def left_empty(self, column: str, first_place: str, count: int) -> None:
        self.add("empty", column, count, [first_place])

    def add(self, section: str, what: str, count: int, examples: list[str]) -> None:
        tally = self.tallies.setdefault(section, {}).setdefault(what, {"count": 0, "examples": []})
        tally["count"] += count
        tally["examples"] += examples[: MOST_EXAMPLES - len(tally["examples"])]

    def counts(self) -> ReadCounts:
        return self.tallies


def merge_read_counts(reports: Iterable[ReadCounts]) -> ReadCounts:
    merged = ReadReport()
    for counts in reports:
        for section, tallies in counts.items():
            for what, tally in tallies.items():
                merged.add(section, what, tally["count"], tally["examples"])
    return merged.counts()


def describe_reading(counts: ReadCounts) -> list[str]:
    choices = sorted(counts.get("chosen", {}).items(), key=lambda item: -item[1]["count"])
    lines = [f"Read {_files(tally)} as {choice}." for choice, tally in choices[:MOST_SHOWN]]
    if rest := sum(tally["count"] for _, tally in choices[MOST_SHOWN:]):
        lines.append(f"Read {rest:,} more files in other ways.")
    if unused := [printable(shortened(name, 80)) for name in counts.get("unused", {})]:
        lines.append(f"Columns and keys that were not used: {listed(unused, MOST_COLUMNS_SHOWN)}.")
    for column, tally in counts.get("empty", {}).items():
        lines.append(f"{column} is empty in {tally['count']:,} of the rows, such as {tally['examples'][0]}.")
    for section, verb in (("passed_over", "Passed over"), ("skipped", "Skipped")):
        lines += [f"{verb} {what}: {_places(tally)}." for what, tally in counts.get(section, {}).items()]
    return lines


def _files(tally: dict[str, Any]) -> str:
    return tally["examples"][0] if tally["count"] == 1 else f"{tally['count']:,} files"


def _places(tally: dict[str, Any]) -> str:
    shown = tally["examples"][:MOST_SHOWN]
    return f"{tally['count']:,} ({'; '.join(shown)}{'; ...' if len(tally['examples']) > len(shown) else ''})"


@dataclass(frozen=True)
class Fault:
    label: str
    """What the report counts it under."""
    cause: str
    way_out: str = "Repair it"


SURROGATES = Fault("records with invalid Unicode", "the text holds half of a surrogate pair, which is no character")


class BrokenFile(Exception):
    """Nothing more can be read from this file."""

    def __init__(self, place: str, cause: str, way_out: str = "Repair it") -> None:
        self.place, self.fault = place, Fault("broken files, or the rest of them", cause, way_out)


@dataclass(frozen=True)
class Request:
    reading: Reading
    columns: Sequence[str]
    numeric: Collection[str]
    report: ReadReport
    has_template: bool = False
    """Whether some of the columns are a prompt's. Otherwise prompts and answers are read as chats."""
    marked: bool = False
    """Whether a label in the corpus is false, so that each is about its chat's last answer."""
    map: RowFunction | None = None

    def broken(self, place: str, fault: Fault) -> None:
        """Returns only if the user chose to skip what is broken."""
        if self.reading.on_error == "stop":
            raise KilnError(
                f"{place}: {fault.cause}.\n{fault.way_out}, or leave it out with data.on_error=skip."
            ) from None
        self.report.skipped(fault.label, place)

    def undecodable(self, what: str) -> Fault:
        return Fault(
            f"{what} that do not decode",
            f"the text is not valid {self.reading.encoding or 'UTF-8'}",
            "Name the encoding, as in data.encoding=cp1252",
        )


def too_large(place: str) -> KilnError:
    return KilnError(f"{place}: this line or record is over the limit of {MAX_RECORD_BYTES >> 20} MB. Split it up.")
