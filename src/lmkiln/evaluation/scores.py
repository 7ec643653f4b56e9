"""A model's scores on some text, and how two models' scores on the same text differ."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

# What it costs to spell a byte out. With this charge, a lossy tokenizer's bits restore the whole text like any other's.
BITS_PER_LOST_BYTE = 8
CONFIDENCE = 0.95
# One has no spread to tell chance by.
FEWEST_TEXTS = 2


class NotComparable(Exception):
    """Its message says why, to follow a colon."""


@dataclass(frozen=True)
class Scores:
    """The lists have a value for each block of the text."""

    nats: list[float]
    lost_bytes: list[int]
    sizes: list[int]
    tokens: int

    @property
    def bits(self) -> np.ndarray:
        return np.array(self.nats) / math.log(2) + BITS_PER_LOST_BYTE * np.array(self.lost_bytes)

    @property
    def bits_per_byte(self) -> float:
        return float(self.bits.sum() / sum(self.sizes))

    def summary(self) -> dict[str, Any]:
        return {
            "holdout_loss": sum(self.nats) / max(self.tokens, 1),
            "holdout_bits_per_byte": self.bits_per_byte,
            "scored_tokens": self.tokens,
            "scored_bytes": sum(self.sizes),
            "lost_bytes": sum(self.lost_bytes),
        }


@dataclass(frozen=True)
class Comparison:
    """In bits per byte. The interval is that of the candidate's less the champion's, so below zero is better."""

    candidate: float
    champion: float
    low: float
    high: float
    scored_bytes: int

    @property
    def difference(self) -> float:
        return self.candidate - self.champion


def compare(candidate: Scores, champion: Scores) -> Comparison:
    """Paired by block, so how hard a text is cancels out. Student's interval, with the jackknife's error."""
    from scipy.special import stdtrit

    sizes, differences = np.array(candidate.sizes), candidate.bits - champion.bits
    mean, count = float(differences.sum() / sizes.sum()), len(sizes)
    # Among a few blocks, the residuals' own spread is too small: a long block draws the mean to itself.
    without_each = (differences.sum() - differences) / (sizes.sum() - sizes)
    error = np.std(without_each) * math.sqrt(count - 1)
    margin = float(stdtrit(count - 1, (1 + CONFIDENCE) / 2) * error)
    return Comparison(candidate.bits_per_byte, champion.bits_per_byte, mean - margin, mean + margin, int(sizes.sum()))
