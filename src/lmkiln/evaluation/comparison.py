"""A model's scores on some text, and how two models' scores on the same text differ."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from lmkiln.runtime.errors import KilnError

# What it costs to spell a byte out. With this charge, a lossy tokenizer's bits restore the whole text like any other's.
BITS_PER_LOST_BYTE = 8
CONFIDENCE = 0.95
# One has no spread to tell chance by.
FEWEST_TEXTS = 2
MOST_BLOCKS = 16
# Of one row. Lost bytes are those that its tokens do not give back. Only the last is of a bad answer.
SCORE = np.dtype([("nats", "<f8"), ("tokens", "<i8"), ("lost_bytes", "<i8"), ("rejected_nats", "<f8")])


class NotComparable(KilnError):
    """Its message says why, to follow a colon."""


def as_scores(stored: list[list[float]]) -> np.ndarray:
    return np.array(list(map(tuple, stored)), SCORE)


def bits_of(scores: np.ndarray) -> np.ndarray:
    return scores["nats"] / math.log(2) + BITS_PER_LOST_BYTE * scores["lost_bytes"]


def summarize_scores(scores: np.ndarray, sizes: np.ndarray) -> dict[str, Any]:
    return {
        "holdout_loss": float(scores["nats"].sum() / max(scores["tokens"].sum(), 1)),
        "holdout_bits_per_byte": float(bits_of(scores).sum() / sizes.sum()),
        "scored_tokens": int(scores["tokens"].sum()),
        "scored_bytes": int(sizes.sum()),
        "lost_bytes": int(scores["lost_bytes"].sum()),
    }


@dataclass(frozen=True)
class Comparison:
    """In bits per byte. The interval is that of the candidate's less the champion's, so below zero is better."""

    candidate: float
    champion: float
    low: float
    high: float
    scored_bytes: int
    confidence: float

    @property
    def excess(self) -> float:
        """By what share the candidate is worse."""
        return self.candidate / self.champion - 1

    def __str__(self) -> str:
        scores = (
            f"{self.candidate:.4f} bits per byte against {self.champion:.4f} on {self.scored_bytes:,} held-out bytes"
        )
        interval = f" ({self.confidence:.0%} interval {self.low:+.4f} to {self.high:+.4f})" * math.isfinite(self.low)
        return f"{scores}, a difference of {self.candidate - self.champion:+.4f}{interval}"


def compare(
    candidate: np.ndarray, champion: np.ndarray, sizes: np.ndarray, hashes: np.ndarray, confidence: float = CONFIDENCE
) -> Comparison:
    """From each row's bits. Paired, so a text's difficulty cancels. Student's interval, with the jackknife's error."""
    from scipy.special import stdtrit

    # Copies of one text are one observation, and so lie in one block.
    distinct, ranks = np.unique(hashes, return_inverse=True)
    count, total, margin = min(MOST_BLOCKS, len(distinct)), int(sizes.sum()), math.inf
    differences, sizes = (np.bincount(ranks % count, values) for values in (candidate - champion, sizes))
    if count >= FEWEST_TEXTS:
        # Among a few blocks, the residuals' own spread is too small: a long block draws the mean to itself.
        error = np.std((differences.sum() - differences) / (total - sizes)) * math.sqrt(count - 1)
        margin = float(stdtrit(count - 1, (1 + confidence) / 2) * error)
    mean = float(differences.sum() / total)
    return Comparison(
        float(candidate.sum() / total), float(champion.sum() / total), mean - margin, mean + margin, total, confidence
    )
