"""Conditions, fitted to the training side: the cuts of a score, or the values of a category."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lmkiln.corpus.arrays import as_labels, as_numpy
from lmkiln.corpus.documents import column_field, on_side, read_documents
from lmkiln.errors import KilnError
from lmkiln.recipe.prompt import MOST_FOUND_LEVELS, Condition
from lmkiln.store.artifact import Artifact
from lmkiln.store.opening import open_store

# The level of a held-out row whose category no training row has.
UNSEEN = -1


@dataclass(frozen=True)
class FittedCondition:
    """One without cuts is a category. A published model lacks the thresholds or levels that came from its data."""

    column: str
    percentiles: list[float]
    thresholds: list[float]
    levels: list[str]

    def level_indices(self, batch: pa.RecordBatch) -> np.ndarray:
        """A score at a threshold takes the lower level."""
        values = batch[column_field(self.column)]
        if self.thresholds:
            return np.searchsorted(self.thresholds, as_numpy(values), side="left")
        return category_indices(values, self.levels)

    def level_names(self, batch: pa.RecordBatch) -> pa.Array:
        if not self.levels:
            return as_labels(batch[column_field(self.column)])
        indices = self.level_indices(batch)
        names = pa.array(self.levels, pa.large_string()).take(indices.clip(0))
        if (indices == UNSEEN).any():
            return pc.if_else(indices == UNSEEN, as_labels(batch[column_field(self.column)]), names)
        return names


def category_indices(values: pa.Array, levels: Sequence[str]) -> np.ndarray:
    return as_numpy(pc.index_in(as_labels(values), as_labels(pa.array(levels))).fill_null(UNSEEN))


def fit_condition(documents: Artifact, name: str, condition: Condition) -> FittedCondition:
    thresholds, training = condition.thresholds or [], _training_values(documents, condition.column)
    # Retraining gives both: the champion's thresholds, and the percentiles that they came from.
    if condition.percentiles and not thresholds:
        thresholds = _percentiles(training, condition.percentiles)
    levels = condition.levels or _find_levels(name, condition.column, training)
    return FittedCondition(condition.column, condition.percentiles or [], thresholds, levels)


def _percentiles(batches: Iterator[pa.Array], percentiles: list[float]) -> list[float]:
    """Exact, and found in a file, so that the number of rows asks for no memory."""
    with open_store().scratch() as scratch, (scratch / "scores").open("w+b") as file:
        for values in batches:
            file.write(as_numpy(values).astype(np.float64).data)
        file.flush()
        return np.percentile(np.memmap(file, np.float64, "r+"), percentiles, overwrite_input=True).tolist()


def _training_values(documents: Artifact, column: str) -> Iterator[pa.Array]:
    for batch in read_documents(documents, [column_field(column), "holdout"]):
        yield batch[column_field(column)].filter(on_side(batch, "train"))


def _find_levels(name: str, column: str, training: Iterator[pa.Array]) -> list[str]:
    found: set[str] = set()
    for values in training:
        found.update(as_labels(values.unique()).to_pylist())
        if len(found) > MOST_FOUND_LEVELS:
            raise KilnError(
                f"prompt.conditions.{name}: the column {column} has over {MOST_FOUND_LEVELS} values, too many to take "
                "as levels.\nCut it with percentiles or thresholds, list the levels, or use it as a plain placeholder."
            )
    # Padded, so that 2 comes before 10.
    return sorted(found, key=lambda level: (level.zfill(20) if level.isdigit() else level, level))
