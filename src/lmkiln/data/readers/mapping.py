"""data.map: the user's function turns each whole row of a file into another, which is then read as any table's."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from lmkiln.data.cleaners import describe_failure
from lmkiln.data.readers.columns import SAMPLE_ROWS
from lmkiln.data.readers.interface import Entry, Request, Rows
from lmkiln.data.readers.records import rows_of_records, select_in_records
from lmkiln.runtime.errors import KilnError
from lmkiln.runtime.formatting import excerpt


def whole_rows(record: dict[str, Any]) -> dict[str, Any]:
    """In the place of a map: the rows are wanted as they are, and no column of text is looked for."""
    return record


def mapped_rows(entry: Entry, batches: Iterable[Rows], request: Request) -> Iterator[Rows]:
    selection = None
    for rows in batches:
        results = [_apply(request, record, rows, index) for index, record in enumerate(records_in(rows))]
        kept = [index for index, result in enumerate(results) if result is not None]
        if dropped := len(results) - len(kept):
            request.report.passed_over("rows for which data.map gave None", rows.place(results.index(None)), dropped)
        if records := [results[index] for index in kept]:
            selection = selection or select_in_records(
                entry, "rows from data.map", "mapped row", records[:SAMPLE_ROWS], replace(request, map=None)
            )
            yield rows_of_records(selection, records, lambda index, rows=rows, kept=kept: rows.place(kept[index]))  # type: ignore[misc]


def records_in(rows: Rows) -> Iterable[dict[str, Any]]:
    if rows.continued or rows.continues:
        raise KilnError(
            f"{rows.place(len(rows.text) - 1)} is far too long for data.map. "
            "Cut the file into documents with data.document=line or data.separator."
        )
    return rows.records or ({"text": text} for text in rows.text.to_pylist())


def _apply(request: Request, record: dict[str, Any], rows: Rows, index: int) -> Any:
    assert request.map
    try:
        result = request.map(record)
    except Exception as error:
        raise KilnError(f"{rows.place(index)}: your data.map failed. {describe_failure(error)}") from None
    if not isinstance(result, dict | None):
        raise KilnError(
            f"{rows.place(index)}: your data.map gave {excerpt(result)}. Return a dict, or None to drop it."
        )
    return result
