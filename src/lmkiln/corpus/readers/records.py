"""Tables that come as one mapping for each row, as in JSON."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from typing import Any

from lmkiln.corpus.readers.chats import are_lists
from lmkiln.corpus.readers.columns import SAMPLE_ROWS, Table
from lmkiln.corpus.readers.entries import Entry
from lmkiln.corpus.readers.request import Fault, Request
from lmkiln.corpus.readers.rows import BATCH_BYTES, Place, Rows
from lmkiln.corpus.readers.selection import Selection
from lmkiln.wording import excerpt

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
    return Selection(entry, layout, table, request)


def rows_of_records(selection: Selection, records: Sequence[Record], place: Place) -> Rows:
    selection.add_columns(_names_in(records))
    return selection.rows_of_values(_cells(records, selection.names), place)


def read_records(entry: Entry, layout: str, values: Iterable[Any], request: Request) -> Iterator[Rows]:
    numbered = _numbered_records(entry, values, request)
    if not (sample := list(islice(numbered, SAMPLE_ROWS))):
        request.report.passed_over("files without records", entry.name)
        return
    selection = select_in_records(entry, layout, "record", [record for _, record in sample], request)
    for batch in _batches(chain(sample, numbered), selection.text):
        numbers, records = zip(*batch, strict=True)
        yield rows_of_records(selection, records, entry.numbered("record", numbers))


def _numbered_records(entry: Entry, values: Iterable[Any], request: Request) -> Iterator[tuple[int, Record]]:
    for number, value in enumerate(values):
        if isinstance(record := as_record(value, request), Fault):
            request.broken(f"{entry.name}, record {number + 1:,}", record)
        else:
            yield number, record


def _batches(numbered: Iterable[tuple[int, Record]], text: str) -> Iterator[list[tuple[int, Record]]]:
    batch, size = [], 0
    for item in numbered:
        batch.append(item)
        size += len(str(_lookup(item[1], text)))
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
