"""Whether a condition works: held-out text should be likelier under its true level than under the others."""

from collections.abc import Callable
from typing import Any

import numpy as np

from lmkiln.batching.examples import Example, Examples, cut_to_context
from lmkiln.corpus.level_swaps import LevelSwap

# The rows are scored in groups, whose spread tells a gain from chance.
GROUPS = 8
# Student's t for seven degrees of freedom, which chance exceeds once in a hundred.
CONVINCING = 3.0
MOST_OTHER_LEVELS = 3


def judge_condition(swap: LevelSwap, summed_loss: Callable[[Examples], float], context_length: int) -> dict[str, Any]:
    def loss_and_tokens(examples: list[Example]) -> tuple[float, int]:
        cut = Examples.of([cut_to_context(example, context_length) for example in examples])
        return summed_loss(cut), max(cut.supervised, 1)

    count = len(swap.levels)
    shifts = range(1, min(count, MOST_OTHER_LEVELS + 1))
    scores = []
    for rows in np.array_split(np.arange(len(swap.true_levels)), min(GROUPS, len(swap.true_levels))):
        true = [swap.examples[swap.true_levels[row]][row] for row in rows]
        others = [swap.examples[(swap.true_levels[row] + shift) % count][row] for row in rows for shift in shifts]
        scores.append([loss_and_tokens(true), loss_and_tokens(others)])
    losses, tokens = np.moveaxis(np.array(scores), 2, 0)
    gains = np.diff(losses / tokens, axis=1)
    works = len(gains) == GROUPS and gains.mean() > CONVINCING * gains.std(ddof=1) / GROUPS**0.5
    true_loss, other_loss = (losses.sum(axis=0) / tokens.sum(axis=0)).tolist()
    return {"true_level_loss": true_loss, "other_levels_loss": other_loss, "works": bool(works)}
