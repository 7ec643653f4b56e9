"""The part of a recipe's holdout that other rules keep out of training too, and its columns for any template."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lmkiln.corpus.arrays import join_rows
from lmkiln.corpus.cleaning import resolve_cleaning
from lmkiln.corpus.documents import column_field
from lmkiln.corpus.framing import Framing
from lmkiln.corpus.held_out import MOST_CHARACTERS, HeldOut, lowest_hashes
from lmkiln.corpus.holdout import Side, content_hashes
from lmkiln.corpus.holdout_rules import HoldoutRule, read_held_out, with_conditions
from lmkiln.corpus.preprocessing import needs_of
from lmkiln.corpus.splitting import Needs, Split
from lmkiln.recipe.schema import Data
from lmkiln.sources.source import Source


@dataclass(frozen=True)
class CommonText:
    held_out: HeldOut
    source: Source
    """The one that holds the holdout."""
    data: Data

    def rows(self, rules: Sequence[HoldoutRule]) -> pa.RecordBatch | None:
        own = HoldoutRule.of(self.held_out.documents, self.data, self.held_out.prompt)
        others = {rule.model_dump_json(): rule for rule in rules if not (rule.split and rule.has_settings_of(own))}
        tests = [self._test_of(rule) for rule in others.values()]
        return lowest_hashes(_passing(rows, tests) for rows in self.held_out.batches())

    def for_template(
        self, rows: pa.RecordBatch, framing: Framing, rule: HoldoutRule | None = None
    ) -> tuple[pa.RecordBatch, pa.RecordBatch]:
        """The rows for which that template can be filled: as they are, and with the columns that it needs.

        Columns that the recipe lacks are read anew, from rows of the same text. With a `rule`, from those it keeps out.
        """
        ours, theirs = needs_of(self.held_out.prompt), _needs_of(framing)
        if set(_shared_columns(theirs, ours)) == set(theirs.all_columns):
            return rows, rows
        needs, cleaning = with_conditions(theirs, ours), resolve_cleaning(self.data)
        others = rule.kept_out(self.source, cleaning, needs) if rule else self._read_again(needs)
        loosely = bool(rule and rule.cleaning(cleaning) != cleaning)
        found, matched = _matches(rows, others, partial(_keys, columns=_shared_columns(ours, needs), loosely=loosely))
        rows = rows.filter(found)
        columns = {field: matched[field] for field in map(column_field, theirs.all_columns) if matched}
        return rows, pa.record_batch({name: rows[name] for name in ("text", "hash", "opens", "closes")} | columns)

    def _read_again(self, needs: Needs) -> Iterator[pa.RecordBatch]:
        """Only a group gives a row the same side whatever its columns."""
        rule = HoldoutRule.of(self.held_out.documents, self.data, None)
        split: Split | Side = rule.split if rule.split and rule.split.group_by else "holdout"
        return read_held_out(self.source, split, rule.reading, resolve_cleaning(self.data), needs)

    def _test_of(self, rule: HoldoutRule) -> Callable[[pa.RecordBatch], np.ndarray]:
        cleaning, needs = resolve_cleaning(self.data), needs_of(self.held_out.prompt)
        shared = _shared_columns(needs, with_conditions(rule.needs, needs))
        loosely = rule.cleaning(cleaning) != cleaning
        keys = (_keys(rows, shared, loosely) for rows in rule.kept_out(self.source, cleaning, needs))
        kept_out = np.unique(np.concatenate([np.empty(0, np.uint64), *keys]))
        return lambda rows: _are_among(_keys(rows, shared, loosely), kept_out)


def _passing(rows: pa.RecordBatch, tests: Iterable[Callable[[pa.RecordBatch], np.ndarray]]) -> pa.RecordBatch:
    for test in tests:
        rows = rows.filter(test(rows))
    return rows


def _matches(
    rows: pa.RecordBatch, others: Iterable[pa.RecordBatch], keys_of: Callable[[pa.RecordBatch], np.ndarray]
) -> tuple[np.ndarray, pa.RecordBatch | None]:
    """Which rows have one of the others, and those in the rows' order. The second copy of a text gets the second."""
    waiting: dict[int, deque[int]] = defaultdict(deque)
    for number, key in enumerate(keys_of(rows).tolist()):
        waiting[key].append(number)
    matched: dict[int, pa.RecordBatch] = {}
    for batch in others:
        keys = keys_of(batch)
        wanted = np.array([key for key, numbers in waiting.items() if numbers], np.uint64)
        for place in np.flatnonzero(np.isin(keys, wanted)).tolist():
            if numbers := waiting[int(keys[place])]:
                matched[numbers.popleft()] = batch.take([place])
    found = np.isin(np.arange(len(rows)), list(matched))
    return found, pa.concat_batches([matched[number] for number in sorted(matched)]) if matched else None


def _are_among(keys: np.ndarray, ordered: np.ndarray) -> np.ndarray:
    return np.searchsorted(ordered, keys, "right") > np.searchsorted(ordered, keys, "left")


def _keys(rows: pa.RecordBatch, columns: Sequence[str], loosely: bool = False) -> np.ndarray:
    """What two readings of one row have in common. Cleaners change spacing and punctuation, but leave the letters."""
    text = pc.utf8_slice_codeunits(rows["text"], 0, MOST_CHARACTERS)
    text = pc.replace_substring_regex(text, r"[^\pL\pN]+", "") if loosely else text
    values = (rows[column_field(name)].cast(pa.large_string()) for name in columns)
    return content_hashes(join_rows(*(part for value in values for part in (value, "\x1f")), text))


def _shared_columns(one: Needs, other: Needs) -> list[str]:
    """Those that both read, and as the same type."""
    names = (name for name in one.all_columns if name in other.all_columns)
    return sorted(name for name in names if (name in one.scores) == (name in other.scores))


def _needs_of(framing: Framing) -> Needs:
    conditions = framing.conditions.values()
    scores = {condition.column for condition in conditions if condition.thresholds}
    categories = {(condition.column, ()) for condition in conditions if not condition.thresholds}
    return Needs(True, tuple(sorted(framing.columns)), tuple(sorted(scores)), tuple(sorted(categories)))
