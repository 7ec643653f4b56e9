"""Parquet and Arrow."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import chain, islice

import pyarrow as pa
import pyarrow.parquet as pq

from lmkiln.data.readers.columns import SAMPLE_ROWS, Sample, Table, plain
from lmkiln.data.readers.interface import BATCH_BYTES, BrokenFile, Entry, Request, Rows
from lmkiln.data.readers.records import MOST_ROWS
from lmkiln.data.readers.row_formats import CHATS
from lmkiln.data.readers.tables import Selection, WholeRows, select_columns
from lmkiln.runtime.errors import KilnError, first_line

# Rows may be whole books, and their size is not known before they are read.
FIRST_ROWS = 64


def read_parquet(entry: Entry, request: Request) -> Iterator[Rows]:
    with entry.seekable() as stream, _explaining_damage(entry, "Parquet"):
        file = pq.ParquetFile(stream, pre_buffer=False, buffer_size=1 << 20, page_checksum_verification=True)
        if not file.metadata.num_rows:
            request.report.passed_over("files without records", entry.name)
            return
        table = _table(entry, request, file.schema_arrow, lambda: _sample(file.iter_batches(FIRST_ROWS)))
        selection = select_columns(entry, "Parquet", table, request)
        groups = range(file.num_row_groups)[entry.span.start : entry.span.stop]
        first_row = sum(file.metadata.row_group(group).num_rows for group in range(groups.start))
        yield from _rows(entry, _parquet_batches(file, groups, selection.names), first_row, selection)


def read_arrow(entry: Entry, request: Request) -> Iterator[Rows]:
    with _explaining_damage(entry, "Arrow"):
        batches = map(_checked, filter(len, _arrow_batches(entry)))
        if (first := next(batches, None)) is None:
            request.report.passed_over("files without records", entry.name)
            return
        selection = select_columns(
            entry, "Arrow", _table(entry, request, first.schema, lambda: _sample([first])), request
        )
        yield from _rows(entry, chain([first], batches), 0, selection)


def _parquet_batches(file: pq.ParquetFile, groups: range, names: list[str]) -> Iterator[pa.RecordBatch]:
    for group in groups:
        if (probe := next(file.iter_batches(FIRST_ROWS, [group], names, use_threads=False), None)) is not None:
            metadata = file.metadata.row_group(group)
            # Encoded, repeated texts look smaller than they are, and the first rows may be the short ones.
            row_bytes = max(probe.nbytes / len(probe), metadata.total_byte_size / metadata.num_rows)
            yield from file.iter_batches(_rows_in_a_batch(row_bytes), [group], names, use_threads=False)


def _arrow_batches(entry: Entry) -> Iterator[pa.RecordBatch]:
    if not entry.stream.peek(6).startswith(b"ARROW1"):
        yield from pa.ipc.open_stream(entry.stream)
        return
    with entry.seekable() as stream:
        file = pa.ipc.open_file(stream)
        yield from map(file.get_batch, range(file.num_record_batches))


def _checked(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Arrow takes a file's offsets on trust. Text that does not decode is left for a check that can place it."""
    for column in batch.columns:
        try:
            column.validate(full=True)
        except pa.ArrowInvalid as error:
            if "UTF8" not in str(error):
                raise
    return batch


def _rows(entry: Entry, batches: Iterable[pa.RecordBatch], row: int, selection: Selection) -> Iterator[Rows]:
    for batch in batches:
        table = pa.Table.from_batches([batch])
        table = (table if isinstance(selection, WholeRows) else _flat(table)).select(names := selection.names)
        for part in table.to_batches(2 * _rows_in_a_batch(table.nbytes / len(table))):
            cells = dict(zip(names, part.columns, strict=True))
            yield selection.rows_of_arrays(cells, entry.numbered("row", range(row, row + len(part))))
            row += len(part)


def _rows_in_a_batch(row_bytes: float) -> int:
    return max(1, min(MOST_ROWS, int(BATCH_BYTES / (row_bytes + 1))))


def _table(entry: Entry, request: Request, schema: pa.Schema, sample: Callable[[], Sample]) -> Table:
    flat = schema if request.map else _flat(schema.empty_table()).schema
    lists = [field for field in flat if isinstance(field.type, pa.ListType | pa.LargeListType)]
    chats = {each.name for each in lists if pa.types.is_struct(each.type.value_type) or plain(each.name) in CHATS}
    return Table(entry.name, "row 1", flat.names, sample, chats.__contains__)


def _flat(table: pa.Table) -> pa.Table:
    """The fields of a struct become columns with dotted names."""
    while any(pa.types.is_struct(field.type) for field in table.schema):
        table = table.flatten()
    return table


def _sample(batches: Iterable[pa.RecordBatch]) -> dict[str, list[object]]:
    table = _flat(pa.Table.from_batches(list(islice(batches, 1))).slice(0, SAMPLE_ROWS))
    columns = zip(table.column_names, table.columns, strict=True)
    return {name: _decoded(column) for name, column in columns if "string" in str(column.type)}


def _decoded(column: pa.ChunkedArray) -> list[object]:
    """Text that does not decode is left for a check that can place it."""
    try:
        return column.to_pylist()
    except UnicodeDecodeError:
        return []


@contextmanager
def _explaining_damage(entry: Entry, format: str) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise KilnError(f"{entry.name} is damaged, or has a batch too large for memory. Save it again.") from None
    except (pa.ArrowException, ValueError) as error:
        cause = first_line(error).rstrip(".")
        raise BrokenFile(entry.name, f"it cannot be read as {format} ({cause})", "Get it again") from None
