"""From the cells of any table to rows: the text, scores as numbers and the other columns as strings."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import compress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lmkiln.data.arrays import as_numpy, is_valid, lengths_of
from lmkiln.data.chats import dialogues
from lmkiln.data.readers.chats import read_chats
from lmkiln.data.readers.columns import (
    MISSING,
    Table,
    find_column,
    find_format,
    find_text_column,
    plain,
    reads_as_chats,
)
from lmkiln.data.readers.interface import (
    MAX_RECORD_BYTES,
    SURROGATES,
    Entry,
    Fault,
    Number,
    Place,
    Request,
    Rows,
    too_large,
    without_spelled_numbers,
)
from lmkiln.data.readers.messages import MARKS, TRUTHS, is_filled, without_nulls
from lmkiln.data.readers.row_formats import CHAT, CHATS, CHOSEN, CONTEXT, QUESTIONS, REJECTED, RowFormat, key_of
from lmkiln.runtime.errors import KilnError
from lmkiln.runtime.formatting import excerpt

NUMBER = r"^[+-]?((\d+{mark}?\d*|{mark}\d+)([eE][+-]?\d+)?|[1-9]\d{{0,2}}({group}\d{{3}})+({mark}\d*)?)$"
SPACED_THOUSANDS = r"^[+-]?\d{1,3}([\pZ'’]\d{3})+([.,]\d*)?$"
WITH_POINT = NUMBER.format(mark=r"\.", group=",")
WITH_COMMA = NUMBER.format(mark=",", group=r"\.")
# For objects whose keys are data, such as ids.
MOST_KEYS = 1000


@dataclass
class ScoreColumn:
    """One column of one file. 1,234 is read only if other values, or data.decimal, say which mark is the decimal."""

    name: str
    decimal: str | None
    may_use_commas: bool = False
    """True between semicolons, where even 1.234 needs such evidence."""
    has_points: bool = False
    has_commas: bool = False
    read_unproven: tuple[str, str] | None = None

    def read(self, cells: pa.Array, place: Place) -> tuple[pa.Array, np.ndarray]:
        """Float64 with null for missing values, and the indices of the cells that are no numbers."""
        if pa.types.is_large_string(cells.type):
            values, unread = self._parse(pc.utf8_trim_whitespace(cells.fill_null("")), place)
        else:
            values = cells.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
            unread = np.zeros(len(cells), bool)
        return pa.array(values, mask=np.isnan(values)), np.flatnonzero(unread | np.isinf(values))

    def _parse(self, cells: pa.Array, place: Place) -> tuple[np.ndarray, np.ndarray]:
        if (spaced := _matches(cells, SPACED_THOUSANDS)).any():
            cells = pc.if_else(spaced, pc.replace_substring_regex(cells, r"[\pZ'’]", ""), cells)
        point = _matches(cells, WITH_POINT) & (self.decimal != "comma")
        comma = _matches(cells, WITH_COMMA) & (self.decimal != "point")
        self.has_points |= bool((point & ~comma).any())
        self.has_commas |= bool((comma & ~point).any())
        two_ways = point & comma & _matches(cells, ",")
        self._refuse_ambiguous(cells, two_ways, point & comma & _matches(cells, r"\."), place)
        comma &= two_ways | ~point
        spelled = pc.replace_substring(cells, ",", "")
        if comma.any():
            spelled = pc.if_else(comma, pc.replace_substring(pc.replace_substring(cells, ".", ""), ",", "."), spelled)
        values = pc.if_else(point | comma, spelled, None).cast(pa.float64()).to_numpy(zero_copy_only=False)
        missing = pc.is_in(pc.ascii_lower(cells), pa.array(MISSING, cells.type)).to_numpy(zero_copy_only=False)
        return values, ~(point | comma | missing)

    def _refuse_ambiguous(self, cells: pa.Array, commas: np.ndarray, points: np.ndarray, place: Place) -> None:
        def first(where: np.ndarray) -> tuple[str, str] | None:
            index = int(where.argmax())
            return (place(index), cells[index].as_py()) if where.any() else None

        self.read_unproven = self.read_unproven or first(points)
        points_in_doubt = self.has_commas or (self.may_use_commas and not self.has_points)
        commas_in_doubt = self.has_points or not self.has_commas
        if doubt := (points_in_doubt and self.read_unproven) or (commas_in_doubt and first(commas)):
            raise KilnError(
                f"{doubt[0]}: {doubt[1]} in the column {self.name} may have a decimal mark or a thousands mark.\n"
                "Say which mark is the decimal one: data.decimal=point or data.decimal=comma."
            )


def _matches(cells: pa.Array, pattern: str) -> np.ndarray:
    return pc.match_substring_regex(cells, pattern).to_numpy(zero_copy_only=False)


NUMBER_TYPES = (Number, float, int)


class Selection:
    """The columns chosen in one file, and the others that each row is checked against."""

    def __init__(self, entry: Entry, layout: str, table: Table, request: Request) -> None:
        table = replace(table, sample=cache(table.sample))
        self.file, self.request = entry.name, request
        match = find_format(table)
        self.text = find_text_column(table, match, request)
        self.format: RowFormat | None = None
        if match and match.answer == self.text and reads_as_chats(match, request):
            self.format = match.format
        elif request.reading.text and table.holds_chats(self.text):
            self.format = CHAT
        self.chats = self.text if self.format else None
        self.chat_keys = self.format.keys if self.format else frozenset[str]()
        # Whoever names the column of chats has chosen among the answers.
        self.chat_keys -= {*CHOSEN, *REJECTED} if request.reading.text else set()
        self.of_chats = [self.text] if self.format else []
        way_out = "Correct the name in the recipe's prompt or holdout."
        self.others = {asked: find_column(asked, table.names, entry.name, way_out) for asked in request.columns}
        if self.chats in self.others.values():
            raise KilnError(f"{entry.name}: the column {self.chats} holds chats, not single values. {way_out}")
        self.used = list(dict.fromkeys([self.text, *self.others.values()]))
        self.scores = {asked: ScoreColumn(asked, request.reading.decimal) for asked in request.numeric}
        self.fields = [name for asked, name in self.others.items() if asked not in self.scores]

        self.question = match and match.prompt
        has_question = any(plain(name) in QUESTIONS for name in self.fields)
        self.is_answer = bool(has_question or (match and match.answer == self.text))
        has_prompt = any(key_of(name) in (*QUESTIONS, *CONTEXT) for name in self.fields)
        self.prompt_keys = (*CONTEXT, *QUESTIONS, *CHATS) if self.is_answer and has_prompt else ()
        self.known = {self.text} if self.chats else set(self.used)
        self.marks: list[str] = []
        self.prompt: list[str] = []
        # For each column that is used, those never seen filled beside it. They may be it under another name.
        self.synonyms: dict[str, list[str]] = {name: [] for name in (self.text, *self.fields) if not self.chats}
        self.never_filled: set[str] = set()
        self.add_columns(table.names)
        if any(self.synonyms.values()):
            sample = table.sample()
            self.synonyms = {name: [o for o in others if o in sample] for name, others in self.synonyms.items()}
            self.never_filled = set(self.synonyms)
            self._rule_out_synonyms(sample)
        if not entry.span.start:
            what = self.format.name if self.format else "the text"
            column = self.text.partition(".")[0] if self.format and not request.reading.text else self.text
            request.report.chose(f'{layout}, with {what} in the column "{column}"', entry.name)

    @property
    def names(self) -> list[str]:
        """The columns to read."""
        synonyms = (other for others in self.synonyms.values() for other in others)
        return list(dict.fromkeys([*self.used, *self.of_chats, *self.marks, *self.prompt, *synonyms]))

    def add_columns(self, names: Iterable[str]) -> None:
        """In JSON, any row may bring a new key."""
        for name in names:
            if name in self.known:
                continue
            if self.chats:
                self._add_beside_chats(name)
                continue
            if self.is_answer and plain(name) in MARKS:
                self.marks.append(name)
            elif len(self.known) >= MOST_KEYS and plain(name) not in self.prompt_keys:
                continue
            elif key_of(name) in self.prompt_keys:
                self.prompt.append(name)
            else:
                for others in self.synonyms.values():
                    others.append(name)
            self.known.add(name)
            self.request.report.unused(name, self.file)

    def _add_beside_chats(self, name: str) -> None:
        if key_of(name) in self.chat_keys:
            self.of_chats.append(name)
        elif len(self.known) >= MOST_KEYS:
            return
        elif name not in self.used:
            self.request.report.unused(name, self.file)
        self.known.add(name)

    def rows_of_values(self, cells: Mapping[str, Sequence[Any]], place: Place) -> Rows:
        """From Python values of any type."""
        faults: dict[int, Fault] = {}
        scores = {self.others[asked] for asked in self.scores} - {self.text}
        names = [name for name in self.used if name != self.chats]
        arrays = {name: (_numbers if name in scores else _strings)(name, cells[name], faults) for name in names}
        return self._rows({**cells, **arrays}, place, faults)

    def rows_of_arrays(self, cells: Mapping[str, pa.Array], place: Place) -> Rows:
        return self._rows(cells, place, {})

    def _rows(self, cells: Mapping[str, Any], place: Place, faults: dict[int, Fault]) -> Rows:
        rows = self._read_chats(cells, place, faults) if self.chats else Rows(cells[self.text], place)
        text = self._as_strings(self.text, rows.text, place, faults)
        columns = {}
        for asked, name in self.others.items():
            column = cells[name]
            if not (asked in self.scores and (pa.types.is_floating(column.type) or pa.types.is_integer(column.type))):
                column = self._as_strings(name, column, place, faults)
            columns[asked] = self._as_scores(asked, column, place, faults) if asked in self.scores else column
        if not self.chats:
            strings = {name: columns[asked] for asked, name in self.others.items() if asked not in self.scores}
            self._check_gaps({**cells, **strings, self.text: text}, place, faults)
            self._check_prompts(cells, faults)
            self._check_marks(cells, faults)
        for index in sorted(faults):
            self.request.broken(place(index), faults[index])
        rows = replace(rows, text=text, columns=columns)
        return rows.take(np.delete(np.arange(len(text)), list(faults))) if faults else rows

    def _read_chats(self, cells: Mapping[str, Any], place: Place, faults: dict[int, Fault]) -> Rows:
        assert self.format
        unused: dict[str, None] = {}
        values = {name: _without_padding(cells[name]) for name in self.of_chats}
        if self.format is CHAT and key_of(self.text) != "messages":
            values |= {"conversation": values["messages"]} if "messages" in values else {}
            values["messages"] = values.pop(self.text)
        found = read_chats(self.format, values, self.request.marked, faults, unused)
        for key in list(unused)[:MOST_KEYS]:
            self.request.report.unused(key, self.file)
        text = dialogues(found.chats, found.rejected)
        return Rows(text, place, chats=found.chats, rejected=found.rejected, labels=found.labels)

    def _check_marks(self, cells: Mapping[str, Any], faults: dict[int, Fault]) -> None:
        for name in self.marks:
            for index, value in enumerate(_values(cells[name])):
                if is_filled(value) and not TRUTHS.get(plain(str(value))):
                    cause = f"the row has {name} {excerpt(value)}, so its answer is not to be learned as the others are"
                    way_out = f"Leave data.text and the prompt out to read chats, remove {name} with data.map"
                    faults.setdefault(index, Fault("answers that are marked as bad, or weighted", cause, way_out))

    def _check_prompts(self, cells: Mapping[str, Any], faults: dict[int, Fault]) -> None:
        for name in self.prompt:
            for index, value in enumerate(_values(cells[name])):
                if is_filled(value) and index not in faults:
                    cause = f"{name} holds {excerpt(value)}, which belongs to the prompt but is not in the template"
                    way_out = f"Add {{{name}}} to prompt.template" if isinstance(value, str) else "Write it as a chat"
                    faults[index] = Fault("rows with a part of the prompt that the template lacks", cause, way_out)

    def _check_gaps(self, cells: Mapping[str, Any], place: Place, faults: dict[int, Fault]) -> None:
        """A field may be empty, unless it is the question, or the row seems to have it under another key."""
        self._rule_out_synonyms(cells)
        optional = set(map(plain, self.request.reading.optional))
        for name, synonyms in self.synonyms.items():
            is_field = name != self.text
            if not (is_field or synonyms) or not (gaps := np.flatnonzero(~_are_filled(cells[name])).tolist()):
                continue
            is_question = is_field and (name == self.question or plain(name) in QUESTIONS)
            if plain(name) not in optional and (is_question or plain(name) not in CONTEXT):
                rivals = {other: _values(cells[other]) for other in synonyms if name not in self.never_filled}
                rivals |= {other: _values(cells[other]) for other in self.prompt if is_question}
                for index in gaps:
                    other = next((other for other, values in rivals.items() if _is_text(values[index])), None)
                    if other or is_question:
                        faults.setdefault(index, _gap(name, other))
            if is_field and (kept := [index for index in gaps if index not in faults]):
                self.request.report.left_empty(name, place(kept[0]), len(kept))

    def _rule_out_synonyms(self, cells: Mapping[str, Any]) -> None:
        for name, others in self.synonyms.items():
            if (others or name in self.never_filled) and name in cells:
                if (filled := _are_filled(cells[name])).any():
                    self.never_filled.discard(name)
                others[:] = [other for other in others if not any(compress(_are_filled(cells[other]), filled))]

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


class WholeRows(Selection):
    """Every column, for data.map."""

    def __init__(self, table: Table) -> None:
        self.used, self.text, self.scores, self.chats = list(table.names), next(iter(table.names), ""), {}, None

    @property
    def names(self) -> list[str]:
        return self.used

    def rows_of_values(self, cells: Mapping[str, Sequence[Any]], place: Place) -> Rows:
        return self.rows_of_records(
            [dict(zip(cells, row, strict=True)) for row in zip(*cells.values(), strict=True)], place
        )

    def rows_of_arrays(self, cells: Mapping[str, pa.Array], place: Place) -> Rows:
        return self.rows_of_values({name: _without_padding(column) for name, column in cells.items()}, place)

    def rows_of_records(self, records: Sequence[Mapping[str, Any]], place: Place) -> Rows:
        return Rows(pa.nulls(len(records), pa.large_string()), place, records=without_spelled_numbers(list(records)))


def select_columns(entry: Entry, layout: str, table: Table, request: Request) -> Selection:
    return WholeRows(table) if request.map else Selection(entry, layout, table, request)


def _without_padding(cells: Any) -> Sequence[Any]:
    if not isinstance(cells, pa.Array):
        return cells
    values = cells.to_pylist(maps_as_pydicts="lossy")
    return without_nulls(values) if "struct" in str(cells.type) else values


def _values(cells: Any) -> Sequence[Any]:
    return cells.to_pylist() if isinstance(cells, pa.Array) else cells


def _are_filled(cells: Any) -> np.ndarray:
    if not isinstance(cells, pa.Array):
        return np.fromiter(map(is_filled, cells), bool)
    if cells.null_count == len(cells):
        return np.zeros(len(cells), bool)
    if not pa.types.is_large_string(cells.type):
        return _are_filled(cells.to_pylist())
    strings = cells.fill_null("")
    return (lengths_of(strings) > 0) & ~as_numpy(pc.utf8_is_space(strings))


def _is_text(value: Any) -> bool:
    return type(value) in (str, list) and is_filled(value)


def _gap(name: str, other: str | None) -> Fault:
    cause = f"the recipe reads {name}, but this row has {f'{other} in its place' if other else 'none'}"
    repair = "Give the key one name in all rows" if other else "Fill it in"
    return Fault(f"rows without {name}", cause, f"{repair}, set 'data.optional=[{name}]' if it may be empty")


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
