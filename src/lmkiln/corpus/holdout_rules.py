"""A model's holdout rule, kept so that it can be applied to later data: which of that did the model never train on?

A side follows from the text as it was read, cleaned and cut, so all of that is part of the rule.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Self

import numpy as np
import pyarrow as pa
from pydantic import BaseModel

from lmkiln.corpus.arrays import as_numpy
from lmkiln.corpus.cleaning import Cleaning, resolve_cleaning
from lmkiln.corpus.documents import Part, read_documents
from lmkiln.corpus.held_out import rows_on
from lmkiln.corpus.holdout import RULE_VERSION, Side
from lmkiln.corpus.own_cleaner import OwnCleaner
from lmkiln.corpus.preprocessing import needs_of, read_shards, split_of
from lmkiln.corpus.splitting import Needs, Split
from lmkiln.errors import KilnError
from lmkiln.recipe.prompt import Prompt
from lmkiln.recipe.reading import Reading
from lmkiln.recipe.schema import Data
from lmkiln.sources.source import Source
from lmkiln.store.artifact import Artifact

# Scoring takes the lowest hashes, so a list of those serves a corpus of any size.
MOST_HASHES = 2**16
OWN = "own:"


class HoldoutRule(BaseModel):
    version: int = RULE_VERSION
    reading: Reading
    cleaners: list[str]
    """A user's own stands here by its checksum, and is never run from this record."""
    needs: Needs
    """Only what the hash of an example depends on."""
    split: Split | None
    """None for a holdout of the user's own."""
    held_out: list[int] = []
    """The lowest hashes that were held out, where the settings alone cannot tell them later."""
    trained: list[int] = []
    """The lowest hashes that were trained on, for a holdout of the user's own."""

    @classmethod
    def of(cls, documents: Artifact, data: Data, prompt: Prompt | None) -> Self:
        needs = needs_of(prompt)
        return cls(
            reading=data.part(Reading),
            cleaners=_names(resolve_cleaning(data)),
            needs=Needs(needs.prompted, needs.columns, tuple(name for name in needs.scores if name in needs.columns)),
            split=split_of(documents),
        )

    def with_hashes(self, documents: Artifact, cleaning: Cleaning) -> Self:
        """Files move between a user's own sides, and a user's own cleaner gets edited."""
        if self.split and not any(isinstance(cleaner, OwnCleaner) for cleaner in cleaning.cleaners):
            return self
        held_out, trained = _lowest(self._hashes(documents, "holdout")), np.empty(0, np.uint64)
        for hashes in () if self.split else self._hashes(documents, "train"):
            held_out, trained = held_out[~np.isin(held_out, hashes)], _lowest([trained, hashes])
        return self.model_copy(update={"held_out": held_out.tolist(), "trained": trained.tolist()})

    def has_settings_of(self, other: "HoldoutRule") -> bool:
        lists = {"held_out", "trained"}
        return self.model_dump(exclude=lists) == other.model_dump(exclude=lists)

    def after(self, ancestor: Self) -> Self:
        """One rule for two with the same settings, so that a year of warm starts does not leave 365."""
        if self.split:
            return self
        held_out = _as_hashes(self.held_out)
        trained = _lowest(map(_as_hashes, (self.trained, ancestor.trained)))
        lists = {"held_out": held_out[ancestor._never_saw(held_out)].tolist(), "trained": trained.tolist()}
        return self.model_copy(update=lists)

    def kept_out(self, source: Source, today: Cleaning, needs: Needs) -> Iterator[pa.RecordBatch]:
        """The rows of `source` that this rule keeps out of training, with the scores and categories of `needs`."""
        if self.version != RULE_VERSION:
            raise KilnError("another release of lmkiln chose its holdout, in another way")
        cleaning = self.cleaning(today)
        split: Split | Side = self.split or "holdout"
        for rows in read_held_out(source, split, self.reading, cleaning, with_conditions(self.needs, needs)):
            hashes = as_numpy(rows["hash"])
            if _names(cleaning) != self.cleaners and not self._is_by_group:
                yield rows.filter(np.isin(hashes, _as_hashes(self.held_out)))
            else:
                yield rows if self.split else rows.filter(self._never_saw(hashes))

    def cleaning(self, today: Cleaning) -> Cleaning:
        """Today's, where it makes no difference or the rule's own can no longer be had."""
        own = {cleaner.checksum: cleaner for cleaner in today.cleaners if isinstance(cleaner, OwnCleaner)}
        cleaners = tuple(own.get(name.removeprefix(OWN), name) for name in self.cleaners)
        is_lost = any(isinstance(cleaner, str) and cleaner.startswith(OWN) for cleaner in cleaners)
        return today if is_lost or self._is_by_group else replace(today, cleaners=cleaners)

    @property
    def _is_by_group(self) -> bool:
        return bool(self.split and self.split.group_by)

    def _never_saw(self, hashes: np.ndarray) -> np.ndarray:
        trained = _as_hashes(self.trained)
        is_covered = hashes <= trained[-1] if len(trained) == MOST_HASHES else True
        return np.isin(hashes, _as_hashes(self.held_out)) | (is_covered & ~np.isin(hashes, trained))

    def _hashes(self, documents: Artifact, side: Side) -> Iterator[np.ndarray]:
        return (as_numpy(rows["hash"]) for rows in rows_on(side, read_documents(documents), self.needs.prompted))


def inherited_rules(own: HoldoutRule, ancestors: Sequence[HoldoutRule]) -> list[HoldoutRule]:
    """A warm start has seen whatever its ancestors trained on. Its own rule comes first."""
    for ancestor in filter(own.has_settings_of, ancestors):
        own = own.after(ancestor)
    return [own, *(ancestor for ancestor in ancestors if not own.has_settings_of(ancestor))]


def read_held_out(
    source: Source, split: Split | Side, reading: Reading, cleaning: Cleaning, needs: Needs
) -> Iterator[pa.RecordBatch]:
    shards = read_shards(source, split, reading, cleaning, needs)
    return rows_on("holdout", (batch for shard in shards for batch in Part(shard).batches()), needs.prompted)


def with_conditions(needs: Needs, others: Needs) -> Needs:
    """Also the others' scores and categories, which change no hash and tell rows of one text apart."""
    if not needs.prompted:
        return needs
    scores = {*needs.scores, *(name for name in others.scores if name not in needs.all_columns)}
    categories = {*needs.categories, *(each for each in others.categories if each[0] not in needs.all_columns)}
    return replace(needs, scores=tuple(sorted(scores)), categories=tuple(sorted(categories)))


def _names(cleaning: Cleaning) -> list[str]:
    return [OWN + cleaner.checksum if isinstance(cleaner, OwnCleaner) else cleaner for cleaner in cleaning.cleaners]


def _as_hashes(values: list[int]) -> np.ndarray:
    return np.array(values, np.uint64)


def _lowest(batches: Iterable[np.ndarray]) -> np.ndarray:
    lowest = np.empty(0, np.uint64)
    for hashes in batches:
        lowest = np.union1d(lowest, hashes[hashes < lowest[-1]] if len(lowest) == MOST_HASHES else hashes)[:MOST_HASHES]
    return lowest
