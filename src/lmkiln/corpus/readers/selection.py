"""From the cells of any table to rows: the text, scores as numbers and the other columns as strings."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from lmkiln.corpus.messages import dialogues
from lmkiln.corpus.readers.chats import HoldsLists, find_chat_column, read_chats
from lmkiln.corpus.readers.columns import Sample, find_column, find_text_column
from lmkiln.corpus.readers.entries import Entry
from lmkiln.corpus.readers.request import SURROGATES, Fault, Request, too_large
from lmkiln.corpus.readers.rows import MAX_RECORD_BYTES, Place, Rows
from lmkiln.corpus.readers.scores import Number, ScoreColumn
from lmkiln.corpus.readers.strings import is_valid
from lmkiln.errors import KilnError
from lmkiln.wording import excerpt

NUMBER_TYPES = (Number, float, int)


class Selection:
    """The columns chosen in one file."""

    def __init__(
        self,
        entry: Entry,
        layout: str,
        names: Sequence[str],
        sample: Sample,
        request: Request,
        holds_lists: HoldsLists = lambda name: False,
    ) -> None:
        self.file, self.request = entry.name, request
        self.chats = find_chat_column(names, sample, holds_lists, request)
        self.text = self.chats or find_text_column(names, sample, entry.name, request)
        way_out = "Correct the name in the recipe's prompt or holdout."
        self.others = {asked: find_column(asked, names, entry.name, way_out) for asked in request.columns}
        if self.chats in self.others.values():
            raise KilnError(f"{entry.name}: the column {self.chats} holds chats, not single values. {way_out}")
        self.names = list(dict.fromkeys([self.text, *self.others.values()]))

        self.scores = {asked: ScoreColumn(asked, request.reading.decimal) for asked in request.numeric}
        if not entry.span.start:
            what = "chats" if self.chats else "the text"
            request.report.chose(f'{layout}, with {what} in the column "{self.text}"', entry.name)

    def rows_of_values(self, cells: Mapping[str, Sequence[Any]], place: Place) -> Rows:
        """From Python values of any type."""
        faults: dict[int, Fault] = {}
        scores = {self.others[asked] for asked in self.scores} - {self.text}
        names = [name for name in self.names if name != self.chats]
        arrays = {name: (_numbers if name in scores else _strings)(name, cells[name], faults) for name in names}
        return self._rows(arrays, place, faults, read_chats(cells[self.chats], faults) if self.chats else None)

    def rows_of_arrays(self, cells: Mapping[str, pa.Array], place: Place) -> Rows:
        faults: dict[int, Fault] = {}
        chats = read_chats(cells[self.chats].to_pylist(), faults) if self.chats else None
        return self._rows(cells, place, faults, chats)

    def _rows(
        self, cells: Mapping[str, pa.Array], place: Place, faults: dict[int, Fault], chats: pa.Array | None
    ) -> Rows:
        text = self._as_strings(self.text, cells[self.text] if chats is None else dialogues(chats), place, faults)
        columns = {}
        for asked, name in self.others.items():
            column = cells[name]
            if not (asked in self.scores and (pa.types.is_floating(column.type) or pa.types.is_integer(column.type))):
                column = self._as_strings(name, column, place, faults)
            columns[asked] = self._as_scores(asked, column, place, faults) if asked in self.scores else column
        if not faults:
            return Rows(text, place, columns, chats=chats)
        for index in sorted(faults):
            self.request.broken(place(index), faults[index])
        kept = np.delete(np.arange(len(text)), list(faults))
        columns = {name: column.take(kept) for name, column in columns.items()}
        chats = None if chats is None else chats.take(kept)
        return Rows(text.take(kept), lambda index: place(int(kept[index])), columns, chats=chats)

    def _as_scores(self, name: str, cells: pa.Array, place: Place, faults: dict[int, Fault]) -> pa.Array:
        values, unread = self.scores[name].read(cells, place)
        for index in unread.tolist():
            cause = f"{excerpt(cells[index].as_py())} in the column {name} is not a finite number"
            faults.setdefault(index, Fault("rows whose score is not a number", cause))
        return values

    def _as_strings(self, name: str, cells: pa.Array, place: Place, faults: dict[int, Fault]) -> pa.Array:
        try:
            if pa.types.is_dictionary(cells.type):
                cells = cells.dictionary_decode()
            if "binary" in str(cells.type):
                cells = cells.cast(pa.large_binary()).view(pa.large_string())
            strings = cells if pa.types.is_large_string(cells.type) else cells.cast(pa.large_string())
        except pa.ArrowNotImplementedError:
            raise KilnError(
                f"{self.file}: the column {name} holds {cells.type}, not single values. Name another."
            ) from None
        if strings.get_total_buffer_size() > MAX_RECORD_BYTES:
            lengths = np.diff(np.frombuffer(strings.buffers()[1], np.int64, len(strings) + 1, strings.offset * 8))
            if lengths.max(initial=0) > MAX_RECORD_BYTES:
                raise too_large(place(int(lengths.argmax())))
        if is_valid(strings):
            return strings
        invalid = {index for index in range(len(strings)) if not is_valid(strings.slice(index, 1))}
        faults.update(dict.fromkeys(invalid, Fault("rows that do not decode", f"the column {name} is not UTF-8")))
        return strings.take(
            pa.array([None if index in invalid else index for index in range(len(strings))], pa.int64())
        )


def _numbers(name: str, values: Sequence[Any], faults: dict[int, Fault]) -> pa.Array:
    """What is a number already has no marks to misread. Among strings, an exponent keeps it so."""
    if set(map(type, values)) <= {*NUMBER_TYPES, type(None)}:
        return pa.array([None if value is None else float(str(value)) for value in values], pa.float64())
    return _strings(name, [f"{float(str(v)):.17e}" if type(v) in NUMBER_TYPES else v for v in values], faults)


def _strings(name: str, values: Sequence[Any], faults: dict[int, Fault]) -> pa.Array:
    try:
        return pa.array(values, pa.large_string())
    except (pa.ArrowException, UnicodeError):
        spelled = [_spell(name, value) for value in values]
    faults.update({index: cell for index, cell in enumerate(spelled) if isinstance(cell, Fault)})
    return pa.array([None if isinstance(cell, Fault) else cell for cell in spelled], pa.large_string())


def _spell(name: str, value: Any) -> str | Fault | None:
    if value is None or (isinstance(value, float) and np.isnan(value)):
        return None
    if isinstance(value, int | float):
        return str(value).lower()
    if not isinstance(value, str):
        return Fault("records with a nested value", f"{name} holds {excerpt(value)}, and not a single value")
    return value if value.encode(errors="replace").decode() == value else SURROGATES
