"""The held-out tokens that a run scores while it trains, cut to the model's context."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from lmkiln.data.batching import Example, Examples
from lmkiln.data.holdout import SCORED_BYTES
from lmkiln.data.tokens import Tokens
from lmkiln.runtime.errors import KilnError


@dataclass(frozen=True)
class ValidationSet:
    examples: Examples
    text_bytes: float

    def scores(self, summed_loss: float) -> dict[str, float]:
        return {
            "holdout_loss": summed_loss / self.examples.supervised,
            "holdout_bits_per_byte": summed_loss / math.log(2) / self.text_bytes,
        }


def validation_set(holdout: Tokens, context_length: int, most_bytes: int = SCORED_BYTES) -> ValidationSet:
    """Those with the lowest hashes, so that the choice depends on neither the order nor the tokenizer."""
    cut: list[Example] = []
    text_bytes = 0.0
    for number in holdout.by_hash():
        ids, loss_mask = holdout.example(number)
        size = holdout.text_bytes_of(number)
        # A whole book must not fill the sample alone.
        length = context_length + 1 if holdout.prompted else max(2, int(len(ids) * most_bytes / 8 / max(size, 1)))
        text_bytes += size * loss_mask[:length].sum() / loss_mask.sum()
        cut += windows(ids[:length], loss_mask[:length], holdout.opening_id, context_length)
        if text_bytes >= most_bytes:
            break
    if not text_bytes:
        raise KilnError(f"The prompts alone fill the {context_length} tokens of model.context_length. Raise it.")
    return ValidationSet(Examples.of(cut), text_bytes)


def windows(ids: np.ndarray, loss_mask: np.ndarray, opening_id: int, context_length: int) -> Iterator[Example]:
    """They overlap by a token, so that each is predicted once."""
    if loss_mask[:1].any():
        ids, loss_mask = np.insert(ids, 0, opening_id), np.insert(loss_mask, 0, False)
    for start in range(0, len(ids) - 1, context_length):
        yield ids[start : start + context_length + 1], loss_mask[start : start + context_length + 1]
