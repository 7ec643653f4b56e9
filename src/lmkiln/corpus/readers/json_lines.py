"""JSON Lines. Arrow parses each block; one that it cannot parse exactly is read again, line by line."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from io import BytesIO
from itertools import islice
from typing import Any

import pyarrow as pa
import pyarrow.json

from lmkiln.corpus.readers.columns import SAMPLE_ROWS
from lmkiln.corpus.readers.decoding import Block, line_blocks, utf8_chunks
from lmkiln.corpus.readers.entries import WHOLE, Entry, count_lines
from lmkiln.corpus.readers.records import Record, as_record, rows_of_records, select_in_records
from lmkiln.corpus.readers.request import Fault, Request
from lmkiln.corpus.readers.rows import Rows
from lmkiln.corpus.readers.scores import Number
from lmkiln.corpus.readers.selection import MOST_KEYS, Selection
from lmkiln.corpus.readers.strings import is_valid, unchecked_strings

DECODER = json.JSONDecoder(
    parse_int=Number,
    parse_float=Number,
    parse_constant=lambda name: None if name == "NaN" else Number(name),
    # A raw tab in a string is against the standard, but can mean only one thing.
    strict=False,
)
SCALAR_TYPES = {str: pa.large_string(), Number: pa.float64(), bool: pa.bool_()}
DEEPEST_TYPE = 8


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
    if selection.chats or (kind := _type_of(sample)) is None:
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
