"""How well a model has learned what people prefer.

An answer's reward is how much likelier the model makes it than its base does, in nats. A pair is ranked right if the
chosen answer has the higher reward, and its margin is the difference. A chat with a label is held against every chat
with the other label, so neither a threshold nor the labels' shares matter.
"""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa

from lmkiln.data.chats import feedback_of
from lmkiln.data.holdout import has_good_answer

# A difference of under a hundredth of a nat may be rounding, and is a tie.
DECIMALS = 2


@dataclass(frozen=True)
class Preferences:
    """Of each row. Within each group, the mean is that of the whole."""

    right: np.ndarray
    margins: np.ndarray
    groups: np.ndarray

    @classmethod
    def of(cls, rows: pa.RecordBatch, scores: np.ndarray, base: np.ndarray) -> Self | None:
        """From a model's scores of some rows, and its base's."""
        good, bad = (base[name] - scores[name] for name in ("nats", "rejected_nats"))
        # A chat with a label has only one of the two.
        return (
            cls.of_pairs(good, bad) if feedback_of(rows) == "pairs" else cls.of_marks(good + bad, has_good_answer(rows))
        )

    @classmethod
    def of_pairs(cls, chosen: np.ndarray, rejected: np.ndarray) -> Self:
        """From rewards. A tie counts half."""
        margins = chosen - rejected
        return cls((np.sign(margins.round(DECIMALS)) + 1) / 2, margins, np.zeros(len(margins), bool))

    @classmethod
    def of_marks(cls, rewards: np.ndarray, desirable: np.ndarray) -> Self | None:
        """None unless there are both kinds."""
        if desirable.all() or not desirable.any():
            return None
        rewards, (right, margins) = rewards.round(DECIMALS), np.empty((2, len(rewards)))
        for own, sign in ((desirable, 1), (~desirable, -1)):
            these, others = sign * rewards[own], np.sort(sign * rewards[~own])
            right[own] = (others.searchsorted(these) + others.searchsorted(these, "right")) / 2 / len(others)
            margins[own] = these - others.mean()
        return cls(right, margins, desirable)

    @property
    def accuracy(self) -> float:
        return float(self.right.mean())

    @property
    def margin(self) -> float:
        return float(self.margins.mean())

    @property
    def metrics(self) -> dict[str, float]:
        return {"preference_accuracy": self.accuracy, "preference_margin": self.margin}

    def __str__(self) -> str:
        return (
            f"a preference accuracy of {self.accuracy:.1%} and a margin of {self.margin:.2f} nats on "
            f"{len(self.right):,} held-out rows"
        )

    def is_above_zero(self, values: np.ndarray, confidence: float) -> bool:
        """Whether Student's interval for the mean of some value of each row is. For labels, this is DeLong's test."""
        from scipy.special import stdtrit

        parts = [values[self.groups == group] for group in np.unique(self.groups)]
        if (fewest := min(map(len, parts))) < 2:
            return False
        error = math.sqrt(sum(part.var(ddof=1) / len(part) for part in parts))
        return bool(values.mean() > stdtrit(fewest - 1, (1 + confidence) / 2) * error)
