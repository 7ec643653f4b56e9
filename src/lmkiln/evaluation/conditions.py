"""Whether a condition works: held-out text should be likelier under its true level than under the others."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from lmkiln.data.batching import Example, cut_to_context
from lmkiln.data.examples import prompted_examples
from lmkiln.data.templates import UNSEEN, PromptFormat
from lmkiln.tokenizer.encoder import Encoder

# The rows are scored in groups, whose spread tells a gain from chance.
GROUPS = 8
# Student's t for seven degrees of freedom, which chance exceeds once in a hundred.
CONVINCING = 3.0
MOST_OTHER_LEVELS = 3


@dataclass(frozen=True)
class LevelSwap:
    name: str
    levels: list[str]
    true_levels: np.ndarray
    """For each row, the index of its own level."""
    examples: list[list[tuple[np.ndarray, np.ndarray]]]
    """For each level, every row's ids and loss mask with that level in place of its own."""


def level_swaps(held_out: pa.RecordBatch, encoder: Encoder, prompt_format: PromptFormat) -> Iterator[LevelSwap]:
    """One for each condition. A row whose category training never saw has no true level, and is left out."""
    for name, condition in prompt_format.conditions.items():
        if not len(rows := held_out.filter(condition.level_indices(held_out) != UNSEEN)):
            continue
        values = prompt_format.values_of(rows)
        swapped = ({name: pa.array([level] * len(rows), pa.large_string())} for level in condition.levels)
        examples = [prompted_examples(rows, values | swap, encoder, prompt_format).each() for swap in swapped]
        yield LevelSwap(name, condition.levels, condition.level_indices(rows), examples)


def judge_conditions(
    swaps: Iterable[LevelSwap], summed_losses: Callable[[Sequence[Sequence[Example]]], np.ndarray], context_length: int
) -> dict[str, dict[str, Any]]:
    known: dict[bytes, np.ndarray] = {}

    def losses_and_tokens(groups: list[list[Example]]) -> np.ndarray:
        """Under their true levels the rows are the same for every condition, and are scored once."""
        cut = [[cut_to_context(example, context_length) for example in group] for group in groups]
        keys = [b"".join(ids.tobytes() for ids, _ in group) for group in cut]
        new = {key: examples for key, examples in zip(keys, cut, strict=True) if key not in known}
        known.update(zip(new, summed_losses(list(new.values())).T, strict=True))
        return np.maximum([known[key] for key in keys], [0, 1]).T

    return {swap.name: _judge(*losses_and_tokens(_groups(swap))) for swap in swaps if len(swap.levels) > 1}


def _groups(swap: LevelSwap) -> list[list[Example]]:
    """In turn, some rows under their true levels and the same rows under the others."""
    count, groups = len(swap.levels), []
    shifts = range(1, min(count, MOST_OTHER_LEVELS + 1))
    for rows in np.array_split(np.arange(len(swap.true_levels)), min(GROUPS, len(swap.true_levels))):
        groups.append([swap.examples[swap.true_levels[row]][row] for row in rows])
        groups.append([swap.examples[(swap.true_levels[row] + shift) % count][row] for row in rows for shift in shifts])
    return groups


def _judge(losses: np.ndarray, tokens: np.ndarray) -> dict[str, Any]:
    losses, tokens = losses.reshape(-1, 2), tokens.reshape(-1, 2)
    gains = np.diff(losses / tokens, axis=1)
    works = len(gains) == GROUPS and gains.mean() > CONVINCING * gains.std(ddof=1) / GROUPS**0.5
    true_loss, other_loss = (losses.sum(axis=0) / tokens.sum(axis=0)).tolist()
    return {"true_level_loss": true_loss, "other_levels_loss": other_loss, "works": bool(works)}
