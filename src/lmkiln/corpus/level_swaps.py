"""Held-out examples under each level of a condition, so that the true level can be scored against the others."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from lmkiln.corpus.conditions import UNSEEN
from lmkiln.corpus.examples import prompted_examples
from lmkiln.corpus.framing import Framing
from lmkiln.tokenizer.encoder import Encoder


@dataclass(frozen=True)
class LevelSwap:
    name: str
    levels: list[str]
    true_levels: np.ndarray
    """For each row, the index of its own level."""
    examples: list[list[tuple[np.ndarray, np.ndarray]]]
    """For each level, every row's ids and loss mask with that level in place of its own."""


def level_swaps(held_out: pa.RecordBatch, encoder: Encoder, framing: Framing) -> Iterator[LevelSwap]:
    """One for each condition. A row whose category training never saw has no true level, and is left out."""
    for name, condition in framing.conditions.items():
        if not len(rows := held_out.filter(condition.level_indices(held_out) != UNSEEN)):
            continue
        values = framing.values_of(rows)
        swapped = ({name: pa.array([level] * len(rows), pa.large_string())} for level in condition.levels)
        examples = [prompted_examples(rows, values | swap, encoder, framing).each() for swap in swapped]
        yield LevelSwap(name, condition.levels, condition.level_indices(rows), examples)
