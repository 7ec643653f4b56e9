"""JSON Lines, and JSON that is an array of records or an object that holds a table, as COCO's annotations do.

Arrow parses each block of lines. One that it cannot parse exactly is read again, line by line.
"""

import codecs
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from io import BytesIO
from itertools import chain, islice
from typing import Any

import pyarrow as pa
import pyarrow.json

from lmkiln.data.arrays import is_valid, unchecked_strings
from lmkiln.data.readers.columns import SAMPLE_ROWS
from lmkiln.data.readers.decoding import Block, line_blocks, utf8_chunks
from lmkiln.data.readers.interface import (
    MAX_RECORD_BYTES,
    WHOLE,
    BrokenFile,
    Entry,
    Fault,
    Number,
    Request,
    Rows,
    count_lines,
    too_large,
)
from lmkiln.data.readers.records import (
    Record,
    as_record,
    read_mapping,
    read_records,
    rows_of_records,
    select_in_records,
)
from lmkiln.data.readers.tables import MOST_KEYS, Selection, WholeRows
from lmkiln.runtime.errors import KilnError

DECODER = json.JSONDecoder(
    parse_int=Number,
    parse_float=Number,
    parse_constant=lambda name: None if name == "NaN" else Number(name),
    # A raw tab in a string is against the standard, but can mean only one thing.
    strict=False,
)
SCALAR_TYPES = {str: pa.large_string(), Number: pa.float64(), bool: pa.bool_()}
DEEPEST_TYPE = 8

MAX_OBJECT_BYTES = 256 << 20
SPACE = re.compile(r"\s*")
AFTER_ELEMENT = re.compile(r"\s*([,\]])")
# An object that closes on its first line and has another after it. Many JSON Lines files are named .json.
OBJECT_A_LINE = re.compile(rb"\s*\{[^\n]*\}[ \t]*\n\s*\{")


def read_json_lines(entry: Entry, request: Request, chunks: Iterable[bytes] | None = None) -> Iterator[Rows]:
    # Every range of a file takes its columns from the head of the file.
    sample = _sample(_head_blocks(entry, request), request) if entry.span.start else []
    selection = schema = None
    for block in line_blocks(entry, chunks or utf8_chunks(entry, request.reading.encoding)):
        if not selection and (sample := sample or _sample([block], request)):
            selection = select_in_records(entry, "JSON Lines", "line", sample, request)
            schema = _schema(selection, sample)
        if selection and schema and (rows := _parse_whole(entry, block, schema, selection)):
            yield rows
            continue
        lines, records = _parse_by_line(entry, block, request)
        if selection:
            yield rows_of_records(selection, records, entry.lines(lines))
            # The block may have brought a new key.
            schema = schema and (_schema(selection, [*sample, *records]) or schema)
    if not selection:
        request.report.passed_over("files without records", entry.name)


def _head_blocks(entry: Entry, request: Request) -> Iterator[Block]:
    head = replace(entry, span=WHOLE)
    return line_blocks(head, utf8_chunks(head, request.reading.encoding))


def _sample(blocks: Iterable[Block], request: Request) -> Sequence[Record]:
    for block in blocks:
        parsed = (_parse_line(line, request) for line in BytesIO(block.data))
        if records := list(islice((record for record in parsed if isinstance(record, dict)), SAMPLE_ROWS)):
            break
    return records


def _schema(selection: Selection, sample: Sequence[Record]) -> pa.Schema | None:
    """It has the keys that are not used too, so that Arrow refuses a block with one that nobody has looked at."""
    if selection.chats or isinstance(selection, WholeRows) or (kind := _type_of(sample)) is None:
        return None
    fields = {field.name: field.type for field in kind}
    scores = {selection.others[asked] for asked in selection.scores}
    for name in selection.used:
        if fields.get(name) == pa.float64() and name != selection.text:
            fields[name] = pa.float64() if name in scores else pa.int64()
        elif fields.get(name) != pa.large_string():
            return None
    return pa.schema(fields)


def _type_of(values: Sequence[Any], depth: int = 0) -> pa.DataType | None:
    """None if no one type holds them all."""
    values = [value for value in values if value is not None]
    if len(kinds := set(map(type, values))) > 1 or depth > DEEPEST_TYPE:
        return None
    if kinds == {list}:
        inner = _type_of([item for value in values for item in value], depth + 1)
        return None if inner is None else pa.list_(inner)
    if kinds != {dict}:
        return SCALAR_TYPES[kinds.pop()] if kinds else pa.null()
    keys = dict.fromkeys(key for value in values for key in value)
    if len(keys) > MOST_KEYS or any(key.encode(errors="replace").decode() != key for key in keys):
        return None
    fields = {key: _type_of([value.get(key) for value in values], depth + 1) for key in keys}
    return None if any(kind is None for kind in fields.values()) else pa.struct(fields)


def _parse_whole(entry: Entry, block: Block, schema: pa.Schema, selection: Selection) -> Rows | None:
    data, first_line = block.data, block.first_line
    if not set(selection.names) <= set(schema.names):
        return None
    # Arrow's parser crashes if a block begins with a bare null.
    if not data.startswith(b"{") or not is_valid(unchecked_strings([data])):
        return None
    try:
        table = pyarrow.json.read_json(
            pa.BufferReader(data),
            pyarrow.json.ReadOptions(use_threads=False, block_size=len(data) + 1),
            pyarrow.json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="error"),
        )
    except pa.ArrowException:
        return None
    cells = {name: table[name].combine_chunks() for name in selection.names}
    if len(table) != count_lines(data) + (not data.endswith(b"\n")) or cells[selection.text].null_count:
        return None
    return selection.rows_of_arrays(cells, entry.lines(range(first_line, first_line + len(table))))


def _parse_by_line(entry: Entry, block: Block, request: Request) -> tuple[list[int], list[Record]]:
    lines, records = [], []
    for line, text in enumerate(block.data.splitlines(), block.first_line):
        if not text.strip():
            request.report.passed_over("empty lines", entry.line(line))
        elif isinstance(record := _parse_line(text, request), Fault):
            request.broken(entry.line(line), record)
        else:
            lines.append(line)
            records.append(record)
    return lines, records


def _parse_line(line: bytes, request: Request) -> Record | Fault:
    try:
        # Files that were joined keep their byte-order marks.
        return as_record(DECODER.decode(line.decode("utf-8-sig")), request)
    except UnicodeDecodeError:
        return request.undecodable("lines")
    except (json.JSONDecodeError, RecursionError) as error:
        return Fault("lines that are not JSON", describe_json_error(error), _way_out(line))


def _way_out(line: bytes) -> str:
    return "If the file is one JSON document, set data.format=json" if line.strip() in (b"[", b"{") else "Repair it"


def describe_json_error(error: json.JSONDecodeError | RecursionError) -> str:
    if isinstance(error, RecursionError):
        return "the JSON is nested too deeply"
    return f"this is not JSON ({error.msg.removesuffix(' at')}, near {error.doc[error.pos : error.pos + 20]!r})"


def read_json(entry: Entry, request: Request) -> Iterator[Rows]:
    chunks = utf8_chunks(entry, request.reading.encoding)
    head = next(chunks, b"")
    chunks = chain([head], chunks)
    if not head.strip() or OBJECT_A_LINE.match(head):
        return read_json_lines(entry, request, chunks)
    texts = _decoded(entry, chunks, request)
    if head.lstrip().startswith(b"["):
        return read_records(entry, "a JSON array", _Array(entry, texts).elements(), request)
    if not isinstance(value := _load(entry, texts), dict):
        return read_records(entry, "JSON", [value], request)
    return read_mapping(entry, "JSON", value, request)


def _decoded(entry: Entry, chunks: Iterator[bytes], request: Request) -> Iterator[str]:
    decoder, line = codecs.getincrementaldecoder("utf-8")(), 0
    for chunk in chain(chunks, [b""]):
        try:
            yield decoder.decode(chunk, final=not chunk)
        except UnicodeDecodeError as error:
            fault, line = request.undecodable("files"), line + error.object.count(b"\n", 0, error.start)
            raise BrokenFile(entry.line(line), fault.cause, fault.way_out) from None
        line += count_lines(chunk)


def _load(entry: Entry, texts: Iterator[str]) -> Any:
    text = ""
    for more in texts:
        text += more
        if len(text) > MAX_OBJECT_BYTES:
            raise KilnError(
                f"{entry.name} is one JSON object of over {MAX_OBJECT_BYTES >> 20} MB, the limit for those.\n"
                "Save its records as JSON Lines or as an array, which may have any size."
            )
    try:
        return DECODER.decode(text)
    except (json.JSONDecodeError, RecursionError) as error:
        raise _not_json(entry, error, 0) from None


class _Array:
    """Holds only the elements of one chunk at a time."""

    def __init__(self, entry: Entry, texts: Iterator[str]) -> None:
        self.entry, self.texts = entry, texts
        self.text, self.lines_dropped = next(texts), 0
        self.at = self.text.index("[") + 1

    def elements(self) -> Iterator[Any]:
        closed = False
        if empty := re.compile(r"\s*\]").match(self.text, self.at):
            self.at, closed = empty.end(), True
        while not closed:
            try:
                value, closed = self._next()
            except (json.JSONDecodeError, RecursionError) as error:
                # The element may only be cut off by the end of the chunk.
                if not self._read_more():
                    raise _not_json(self.entry, error, self.lines_dropped) from None
            else:
                yield value
        self._require_end()

    def _next(self) -> tuple[Any, bool]:
        value, end = DECODER.raw_decode(self.text, self._after_space())
        if not (after := AFTER_ELEMENT.match(self.text, end)):
            raise json.JSONDecodeError("Expecting ',' or ']'", self.text, end)
        self.at = after.end()
        return value, after[1] == "]"

    def _read_more(self) -> bool:
        if (more := next(self.texts, None)) is None:
            return False
        self.lines_dropped += self.text.count("\n", 0, self.at)
        self.text, self.at = self.text[self.at :] + more, 0
        if len(self.text) - len(more) > MAX_RECORD_BYTES:
            raise too_large(f"{self.entry.line(self.lines_dropped)} (unless its JSON is broken)")
        return True

    def _require_end(self) -> None:
        while (end := self._after_space()) == len(self.text):
            self.at = end
            if not self._read_more():
                return
        raise _not_json(self.entry, json.JSONDecodeError("Extra data", self.text, end), self.lines_dropped)

    def _after_space(self) -> int:
        return SPACE.match(self.text, self.at).end()  # type: ignore[union-attr]


def _not_json(entry: Entry, error: json.JSONDecodeError | RecursionError, lines_before: int) -> BrokenFile:
    return BrokenFile(entry.line(lines_before + getattr(error, "lineno", 1) - 1), describe_json_error(error))
