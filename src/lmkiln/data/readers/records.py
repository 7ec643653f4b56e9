"""Tables that come as Python values: a mapping for each row, or one mapping that holds the table."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from typing import Any

from lmkiln.data.readers.columns import SAMPLE_ROWS, Table, are_lists, plain
from lmkiln.data.readers.interface import BATCH_BYTES, BrokenFile, Entry, Fault, Place, Request, Rows
from lmkiln.data.readers.row_formats import CHATS, CHOSEN, QUESTIONS, matching_formats
from lmkiln.data.readers.tables import Selection, WholeRows, select_columns
from lmkiln.runtime.errors import KilnError
from lmkiln.runtime.formatting import excerpt, listed

Record = Mapping[str, Any]
DEEPEST_COLUMN = 4
MOST_ROWS = 65_536


def as_record(value: Any, request: Request) -> Record | Fault:
    """A bare string is a record too."""
    if isinstance(value, dict):
        return value
    if type(value) is str:
        return {request.reading.text or "text": value}
    return Fault("records that are not objects", f"{excerpt(value)} is neither an object nor a string")


def select_in_records(entry: Entry, layout: str, unit: str, sample: Sequence[Record], request: Request) -> Selection:
    names = _names_in(sample)
    table = Table(
        entry.name,
        f"{unit} 1",
        names,
        lambda: _cells(sample, names),
        lambda name: are_lists(_cells(sample, [name])[name]),
    )
    return select_columns(entry, layout, table, request)


def rows_of_records(selection: Selection, records: Sequence[Record], place: Place) -> Rows:
    if isinstance(selection, WholeRows):
        return selection.rows_of_records(records, place)
    selection.add_columns(_names_in(records))
    return selection.rows_of_values(_cells(records, selection.names), place)


def read_records(entry: Entry, layout: str, values: Iterable[Any], request: Request) -> Iterator[Rows]:
    numbered = _numbered_records(entry, values, request)
    if not (sample := list(islice(numbered, SAMPLE_ROWS))):
        request.report.passed_over("files without records", entry.name)
        return
    selection = select_in_records(entry, layout, "record", [record for _, record in sample], request)
    for batch in _batches(chain(sample, numbered), None if selection.chats or request.map else selection.text):
        numbers, records = zip(*batch, strict=True)
        yield rows_of_records(selection, records, entry.numbered("record", numbers))


def _numbered_records(entry: Entry, values: Iterable[Any], request: Request) -> Iterator[tuple[int, Record]]:
    for number, value in enumerate(values):
        if isinstance(record := as_record(value, request), Fault):
            request.broken(f"{entry.name}, record {number + 1:,}", record)
        else:
            yield number, record


def _batches(numbered: Iterable[tuple[int, Record]], text: str | None) -> Iterator[list[tuple[int, Record]]]:
    """Sized by their text, or else by all that they hold."""
    batch, size = [], 0
    for item in numbered:
        batch.append(item)
        size += len(str(_lookup(item[1], text) if text else item[1]))
        if size >= BATCH_BYTES or len(batch) >= MOST_ROWS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _cells(records: Sequence[Record], names: Sequence[str]) -> dict[str, list[Any]]:
    return {name: [_lookup(record, name) for record in records] for name in names}


def _names_in(records: Sequence[Record]) -> list[str]:
    kinds = set(map(type, chain.from_iterable(record.values() for record in records)))
    if not any(issubclass(kind, dict) for kind in kinds):
        records = [dict.fromkeys(chain.from_iterable(records))]
    return list(dict.fromkeys(name for record in records for name in _dotted_names(record)))


def _dotted_names(record: Record, depth: int = 1) -> Iterator[str]:
    for key, value in record.items():
        if isinstance(value, dict) and depth < DEEPEST_COLUMN:
            yield from (f"{key}.{inner}" for inner in _dotted_names(value, depth + 1))
        elif isinstance(key, str):
            yield key.encode(errors="replace").decode()


def _lookup(record: Record, name: str) -> Any:
    if name in record:
        return record[name]
    outer, _, inner = name.partition(".")
    return _lookup(nested, inner) if isinstance(nested := record.get(outer), dict) else None


def read_mapping(entry: Entry, format: str, mapping: dict[Any, Any], request: Request) -> Iterator[Rows]:
    mapping = _indexed_as_lists({str(key).encode(errors="replace").decode(): item for key, item in mapping.items()})
    wanted = plain(request.reading.text or "text")
    named = next((value for key, value in mapping.items() if plain(key) == wanted), None)
    lists = {key: value for key, value in mapping.items() if isinstance(value, list) and value}
    tables = {key: value for key, value in lists.items() if isinstance(value[0], dict)}
    if _are_columns_of_chats(lists):
        tables = {}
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


def _are_columns_of_chats(lists: dict[str, list[Any]]) -> bool:
    """Their answers may be single messages, which look like the records of a table."""
    prompts = (cells[0] for key, cells in lists.items() if plain(key) in (*CHATS, *QUESTIONS))
    return bool(matching_formats(list(lists))) and any(not isinstance(prompt, dict) for prompt in prompts)


def _is_one_chat(tables: dict[str, list[Any]], wanted: str) -> bool:
    firsts = (records[0] for key, records in tables.items() if plain(key) in (wanted, *CHATS, *CHOSEN, *QUESTIONS))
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
    selection = select_columns(entry, layout, table, request)
    count = len(columns[selection.text])
    for name in selection.names:
        if len(columns[name]) != count:
            raise BrokenFile(entry.name, f"{selection.text} has {count:,} rows, but {name} has {len(columns[name]):,}")
    for start in range(0, count, MOST_ROWS):
        cells = {name: columns[name][start : start + MOST_ROWS] for name in selection.names}
        yield selection.rows_of_values(cells, entry.numbered("row", range(start, count)))
