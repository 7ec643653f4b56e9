"""Leaves more rows out of prepared documents. The shards stay as they are, and only the bits beside them change."""

import shutil
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from lmkiln.data.arrays import as_numpy, join_rows, lengths_of
from lmkiln.data.counts import add_counts, drop_counts, sum_counts
from lmkiln.data.dedup import drop_duplicates
from lmkiln.data.documents import DROPPED_FILE, HOLDOUT_FILE, Documents, Part, column_field, in_split, parts_of
from lmkiln.data.executor import batch_done, map_shards
from lmkiln.data.fingerprints import Fingerprint, normalized
from lmkiln.data.preprocessing import EMPTY_SPLITS, refuse_empty_split
from lmkiln.data.splitting import ColumnNeeds
from lmkiln.runtime.formatting import excerpt
from lmkiln.store.artifact import Artifact, Composite, Counts
from lmkiln.store.checksums import value_checksum
from lmkiln.store.stage import stage

VERSION = 1
# In bytes without spaces and punctuation. A shorter question may be asked anywhere, and counts only with its answer.
TELLING_QUESTION = 40
SHORTEST_TEXT = 12


@dataclass(frozen=True)
class Questions:
    """Of one task: the texts that each shows, and its answer."""

    task: str
    asked: Sequence[tuple[Sequence[str], str]] = field(repr=False)

    @cached_property
    def checksum(self) -> str:
        return value_checksum([self.task, self.asked])

    def found_in(self, batch: pa.RecordBatch) -> np.ndarray:
        """Which rows hold a question, whatever its case, spacing and punctuation. It may run on into the next row."""
        columns = (
            batch[name].cast(pa.large_string()) for name in batch.schema.names if name.startswith(column_field(""))
        )
        data, borders, _ = normalized(join_rows(*(column.fill_null("") for column in columns), batch["text"]))
        text, found = data.tobytes(), np.zeros(len(batch), bool)
        companions, searcher = self._search
        for number, start, stop in searcher.find_matches_as_indexes(text, overlapping=True) if companions else ():
            first, last = np.searchsorted(borders, [start, stop - 1], side="right") - 1
            around = text[
                borders[first] : borders[last + 1 + (not batch["closes"][last].as_py() and last + 1 < len(batch))]
            ]
            found[first : last + 1] |= any(all(each in around for each in others) for others in companions[number])
        return found

    @cached_property
    def _search(self) -> tuple[list[list[list[bytes]]], Any]:
        """The longest text of each question is searched for. With each, the texts that must lie beside it."""
        from ahocorasick_rs import BytesAhoCorasick

        flat = [text for shown, answer in self.asked for text in (*shown, answer)]
        data, borders, _ = normalized(pa.array(flat, pa.large_string()))
        texts = iter(map(np.ndarray.tobytes, np.split(data, borders[1:-1])))
        by_longest: dict[bytes, list[list[bytes]]] = {}
        for shown, _ in self.asked:
            *needed, answer = (next(texts) for _ in range(len(shown) + 1))
            *others, longest = sorted(
                needed if sum(map(len, needed)) >= TELLING_QUESTION else [*needed, answer], key=len
            )
            if len(longest) + sum(map(len, others)) >= SHORTEST_TEXT:
                by_longest.setdefault(longest, []).append(others)
        return list(by_longest.values()), BytesAhoCorasick(list(by_longest))


@stage("without-questions", VERSION, Documents)
def without_questions(documents: Documents, tasks: Sequence[Questions], *, out: Path) -> Composite:
    calls = [(part, tasks) for part in parts_of(documents.parts, documents.path)]
    result = with_marks(documents, map_shards(mark_questions, calls, "Searching for questions"), out)
    refuse_empty_split(result.counts, "bytes", own_holdout=False)
    return result


@stage("questions-shard", VERSION)
def mark_questions(part: Part, tasks: Sequence[Questions], *, out: Path) -> Counts:
    reasons = {f"holds a question of the task {each.task}": each.found_in for each in tasks}
    return mark_training_rows(part, reasons, out)


@stage("without-duplicates", VERSION, Documents)
def without_duplicates(documents: Documents, earlier: Sequence[Documents], kind: str, *, out: Path) -> Composite:
    """Of a part of a mix: also without the documents that an earlier part has."""
    shutil.copyfile(documents.path / HOLDOUT_FILE, out / HOLDOUT_FILE)
    counts = deepcopy(documents.counts) | sum_counts(
        [EMPTY_SPLITS, *(each.counts["sides"] for each in documents.parts)]
    )
    counts["dropped"].pop(f"{kind} duplicate", None)
    others = [shard for each in earlier for shard in each.parts]
    add_counts(counts, drop_duplicates(documents.parts, kind, ColumnNeeds(), out, others))
    refuse_empty_split(counts, "bytes", own_holdout=False)
    return Composite(counts, documents.parts)


@stage("by-age", VERSION, Documents)
def by_age(documents: Documents, seen: Fingerprint, is_new: bool, *, out: Path) -> Composite:
    """With only the training text that is new to a model, or only the rest. The holdout stays whole."""
    calls = [(part, seen, is_new) for part in parts_of(documents.parts, documents.path)]
    return with_marks(documents, map_shards(mark_by_age, calls, "Finding the new text"), out)


@stage("age-shard", VERSION)
def mark_by_age(part: Part, seen: Fingerprint, is_new: bool, *, out: Path) -> Counts:
    return mark_training_rows(part, {"of another age": lambda batch: seen.lacks(batch) != is_new}, out)


def mark_training_rows(part: Part, reasons: Mapping[str, Callable[[pa.RecordBatch], np.ndarray]], out: Path) -> Counts:
    """Writes the part's bits, with those rows set too. What that takes away is counted negative."""
    counts: Counts = {}
    marks = [np.empty(0, bool)]
    for batch in part.batches():
        left = in_split(batch, "train")
        for reason, is_unwanted in reasons.items():
            unwanted = is_unwanted(batch) & left
            add_counts(counts, drop_counts(reason, np.flatnonzero(unwanted), lambda row: excerpt(batch["text"][row])))  # noqa: B023
            left = left & ~unwanted
        marks.append(gone := in_split(batch, "train") & ~left)
        whole = gone & as_numpy(batch["opens"]) & as_numpy(batch["closes"])
        add_counts(counts, {"documents": -whole.sum(), "train_bytes": -lengths_of(batch["text"])[gone].sum()})
        batch_done(lengths_of(batch["text"]).sum())
    dropped = ~part.kept
    dropped[part.kept] = np.concatenate(marks)
    (out / DROPPED_FILE).write_bytes(np.packbits(dropped).tobytes())
    return counts


def with_marks(documents: Documents, marked: Sequence[Artifact], out: Path) -> Composite:
    shutil.copyfile(documents.path / HOLDOUT_FILE, out / HOLDOUT_FILE)
    (out / DROPPED_FILE).write_bytes(b"".join((each.path / DROPPED_FILE).read_bytes() for each in marked))
    return Composite(
        add_counts(deepcopy(documents.counts), sum_counts(each.counts for each in marked)), documents.parts
    )
