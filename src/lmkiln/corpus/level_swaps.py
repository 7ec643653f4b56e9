"""Held-out examples under each level of a condition, so that the true level can be scored against the others."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa

from lmkiln.corpus.arrays import as_numpy
from lmkiln.corpus.conditions import UNSEEN
from lmkiln.corpus.documents import on_side, read_documents
from lmkiln.corpus.examples import prompted_examples
from lmkiln.corpus.framing import Framing
from lmkiln.store.artifact import Artifact
from lmkiln.tokenizer.encoder import load_encoder


@dataclass(frozen=True)
class LevelSwap:
    name: str
    levels: list[str]
    true_levels: np.ndarray
    """For each row, the index of its own level."""
    examples: list[list[tuple[np.ndarray, np.ndarray]]]
    """For each level, every row's ids and loss mask with that level in place of its own."""


def level_swaps(
    documents: Artifact, tokenizer_folder: Path, framing: Framing, most_examples: int
) -> Iterator[LevelSwap]:
    """One for each condition. A row whose category training never saw has no true level, and is left out."""
    if not framing.conditions or (held_out := _lowest_hashes(documents, most_examples)) is None:
        return
    encoder = load_encoder(tokenizer_folder)
    for name, condition in framing.conditions.items():
        if not len(rows := held_out.filter(condition.level_indices(held_out) != UNSEEN)):
            continue
        values = framing.values_of(rows)
        swapped = ({name: pa.array([level] * len(rows), pa.large_string())} for level in condition.levels)
        examples = [prompted_examples(rows, values | swap, encoder, framing).each() for swap in swapped]
        yield LevelSwap(name, condition.levels, condition.level_indices(rows), examples)


def _lowest_hashes(documents: Artifact, count: int) -> pa.RecordBatch | None:
    lowest = None
    for batch in read_documents(documents):
        rows = batch.filter(on_side(batch, "holdout"))
        rows = rows if lowest is None else pa.concat_batches([lowest, rows])
        lowest = rows.take(np.argsort(as_numpy(rows["hash"]), kind="stable")[:count])
    return lowest
