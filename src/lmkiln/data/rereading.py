"""Goes back to a corpus's files: for the columns that another model's template needs, and to find where a text lies."""

from collections import defaultdict, deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lmkiln.data.arrays import join_rows
from lmkiln.data.cleaning import resolve_cleaning
from lmkiln.data.documents import Part, column_field
from lmkiln.data.fingerprints import Fingerprint
from lmkiln.data.holdout import MOST_CHARACTERS, HeldOut
from lmkiln.data.preprocessing import needs_of, read_shards
from lmkiln.data.readers.reading import ReadReport, read_shard
from lmkiln.data.shards import file_shard
from lmkiln.data.split_rule import content_hashes
from lmkiln.data.splitting import ColumnNeeds
from lmkiln.data.templates import PromptFormat
from lmkiln.recipe.data import Reading
from lmkiln.recipe.schema import Data
from lmkiln.sources.source import Source, SourceFile

# Files are searched only to name them in a message.
MOST_SEARCHED_BYTES = 256 << 20


@dataclass(frozen=True)
class Corpus:
    held_out: HeldOut
    sources: Sequence[Source]
    """The data, and a holdout of the user's own."""
    data: Data

    @property
    def files(self) -> dict[str, str]:
        return {file.name: file.checksum[:16] for source in self.sources for file in source.files}

    @property
    def text_bytes(self) -> int:
        return self.held_out.documents.text_bytes

    def changed_files(self, before: Mapping[str, str]) -> list[SourceFile]:
        """Those with bytes that no earlier file had, the largest first."""
        known = set(before.values())
        changed = (file for source in self.sources for file in source.files if file.checksum[:16] not in known)
        return sorted(changed, key=lambda file: -file.size)

    def files_with(self, rows: pa.RecordBatch, before: Mapping[str, str]) -> list[str]:
        """Of the changed files, those that hold some of the rows. All of them, if cleaning has hidden which."""
        changed, texts = self.changed_files(before), rows.select(["text"])
        searched = changed[: int((np.cumsum([file.size for file in changed]) < MOST_SEARCHED_BYTES).sum())]
        return [file.name for file in [file for file in searched if self._holds_any(file, texts)] or changed]

    def for_template(self, rows: pa.RecordBatch, prompt_format: PromptFormat) -> tuple[np.ndarray, pa.RecordBatch]:
        """Which rows that template can be filled for, and those rows with the columns that it needs."""
        needs = _needs_of(prompt_format)
        present = [name for name in needs.all_columns if _has_column(rows, name, name in needs.scores)]
        if present == needs.all_columns or not len(rows):
            return np.ones(len(rows), bool), rows
        reading, cleaning = self.data.part(Reading), resolve_cleaning(self.data)
        shards = read_shards(self.sources[-1], "holdout", reading, cleaning, needs)
        matched = _matches(rows, (batch for shard in shards for batch in Part(shard).batches()), present)
        found = np.isin(np.arange(len(rows)), list(matched))
        kept = {name: rows[name].filter(found) for name in ("text", "hash", "opens", "closes")}
        fields = map(column_field, needs.all_columns if matched else ())
        columns = {field: pa.concat_arrays([matched[number][field] for number in sorted(matched)]) for field in fields}
        return found, pa.record_batch(kept | columns)

    def _holds_any(self, file: SourceFile, texts: pa.RecordBatch) -> bool:
        own_map = resolve_cleaning(self.data).load_map()
        columns = needs_of(self.held_out.prompt).all_columns
        batches = read_shard(file_shard(file), self.data.part(Reading), columns, (), ReadReport(), own_map)
        return any(
            Fingerprint.of(pa.record_batch({"text": some.text.drop_null()})).holds(texts).any() for some in batches
        )


def _matches(rows: pa.RecordBatch, others: Iterable[pa.RecordBatch], columns: list[str]) -> dict[int, pa.RecordBatch]:
    """For each row's number, one of the others with the same text and columns. A text's second copy gets the second."""
    waiting: dict[int, deque[int]] = defaultdict(deque)
    for number, key in enumerate(_keys(rows, columns).tolist()):
        waiting[key].append(number)
    matched = {}
    for batch in others:
        keys = _keys(batch, columns)
        wanted = np.array([key for key, numbers in waiting.items() if numbers], np.uint64)
        for place in np.flatnonzero(np.isin(keys, wanted)).tolist():
            if numbers := waiting[int(keys[place])]:
                matched[numbers.popleft()] = batch.take([place])
    return matched


def _keys(rows: pa.RecordBatch, columns: Sequence[str]) -> np.ndarray:
    """What two readings of one row have in common. Cleaners change spacing and punctuation, but leave the letters."""
    text = pc.replace_substring_regex(pc.utf8_slice_codeunits(rows["text"], 0, MOST_CHARACTERS), r"[^\pL\pN]+", "")
    values = (rows[column_field(name)].cast(pa.large_string()) for name in columns)
    return content_hashes(join_rows(*(part for value in values for part in (value, "\x1f")), text))


def _has_column(rows: pa.RecordBatch, name: str, is_score: bool) -> bool:
    field = column_field(name)
    return field in rows.schema.names and pa.types.is_floating(rows[field].type) == is_score


def _needs_of(prompt_format: PromptFormat) -> ColumnNeeds:
    conditions = prompt_format.conditions.values()
    scores = {condition.column for condition in conditions if condition.thresholds}
    categories = {(condition.column, ()) for condition in conditions if not condition.thresholds}
    return ColumnNeeds(True, tuple(sorted(prompt_format.columns)), tuple(sorted(scores)), tuple(sorted(categories)))
