"""Finds the table in a mapping, such as a JSON object or the dict in a .pt file."""

from collections.abc import Collection, Iterator
from typing import Any

from lmkiln.corpus.readers.chats import are_lists
from lmkiln.corpus.readers.columns import SAMPLE_ROWS, Table, plain
from lmkiln.corpus.readers.entries import Entry
from lmkiln.corpus.readers.records import MOST_ROWS, read_records
from lmkiln.corpus.readers.request import BrokenFile, Request
from lmkiln.corpus.readers.rows import Rows
from lmkiln.corpus.readers.selection import Selection
from lmkiln.corpus.readers.shapes import CHATS
from lmkiln.errors import KilnError
from lmkiln.wording import listed


def read_mapping(entry: Entry, format: str, mapping: dict[Any, Any], request: Request) -> Iterator[Rows]:
    mapping = _indexed_as_lists({str(key).encode(errors="replace").decode(): item for key, item in mapping.items()})
    wanted = plain(request.reading.text or "text")
    named = next((value for key, value in mapping.items() if plain(key) == wanted), None)
    lists = {key: value for key, value in mapping.items() if isinstance(value, list) and value}
    tables = {key: value for key, value in lists.items() if isinstance(value[0], dict)}
    if isinstance(named, str) or _is_one_chat(tables, wanted):
        return read_records(entry, f"one {format} record", [mapping], request)
    if tables and not isinstance(named, list):
        key = _choose_table(entry, tables, wanted)
        layout = "COCO annotations" if key == "annotations" else f'{format} records under "{key}"'
        _report_others(entry, mapping, [key], request)
        return read_records(entry, layout, tables[key], request)
    if lists and (named or request.reading.text or not any(isinstance(value, str) for value in mapping.values())):
        _report_others(entry, mapping, lists, request)
        return _read_columns(entry, f"{format} columns", lists, request)
    if lists:
        raise KilnError(f"{entry.name} holds {listed(list(mapping))}. Name the one with the text in data.text.")
    if all(isinstance(value, dict) for value in mapping.values()):
        return read_records(entry, f"{format} records by key", mapping.values(), request)
    return read_records(entry, f"one {format} record", [mapping], request)


def _is_one_chat(tables: dict[str, list[Any]], wanted: str) -> bool:
    firsts = (records[0] for key, records in tables.items() if plain(key) in (wanted, *CHATS))
    return any("role" in first or {"from", "value"} <= first.keys() for first in firsts)


def _report_others(entry: Entry, mapping: dict[str, Any], used: Collection[str], request: Request) -> None:
    for key in mapping:
        if key not in used:
            request.report.unused(key, entry.name)


def _indexed_as_lists(mapping: dict[str, Any]) -> dict[str, Any]:
    """pandas writes each column as a mapping from row numbers."""
    first = next(iter(mapping.values()), None)
    if not (isinstance(first, dict) and first and all(str(key).isdigit() for key in first)):
        return mapping
    if not all(isinstance(column, dict) and column.keys() == first.keys() for column in mapping.values()):
        return mapping
    return {name: [column[row] for row in first] for name, column in mapping.items()}


def _choose_table(entry: Entry, tables: dict[str, list[Any]], wanted: str) -> str:
    with_text = [key for key, records in tables.items() if wanted in map(plain, map(str, records[0]))]
    candidates = with_text or (["annotations"] if "annotations" in tables else list(tables))
    if len(candidates) > 1:
        raise KilnError(
            f"{entry.name} holds several lists of records: {listed(candidates)}.\n"
            "Set data.text to a column that only one of them has, or save that one by itself."
        )
    return candidates[0]


def _read_columns(entry: Entry, layout: str, columns: dict[str, list[Any]], request: Request) -> Iterator[Rows]:
    sample = {name: cells[:SAMPLE_ROWS] for name, cells in columns.items()}
    table = Table(entry.name, "row 1", list(columns), lambda: sample, lambda name: are_lists(sample[name]))
    selection = Selection(entry, layout, table, request)
    count = len(columns[selection.text])
    for name in selection.names:
        if len(columns[name]) != count:
            raise BrokenFile(entry.name, f"{selection.text} has {count:,} rows, but {name} has {len(columns[name]):,}")
    for start in range(0, count, MOST_ROWS):
        cells = {name: columns[name][start : start + MOST_ROWS] for name in selection.names}
        yield selection.rows_of_values(cells, entry.numbered("row", range(start, count)))
