"""The gate for a model that was trained on preferences. In doubt the champion stays.

Such training makes even the chosen answers somewhat less likely, so bits per byte cannot say which model is better.
They say only whether it has gone so far that the model no longer writes good answers at all.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa

from lmkiln.data.rereading import Corpus
from lmkiln.evaluation.comparison import NotComparable
from lmkiln.evaluation.gate import Entrant, Finding, evidence_for
from lmkiln.evaluation.preferences import Preferences
from lmkiln.evaluation.scored_model import ScoredModel

# Chosen answers have collapsed if they take this share more bits, and at least this many more for each byte.
COLLAPSE_SHARE, COLLAPSE_BITS = 0.25, 0.05


def has_collapsed(bits_per_byte: float, before: float) -> bool:
    return bits_per_byte - before > max(COLLAPSE_SHARE * before, COLLAPSE_BITS)


def collapse(bits_per_byte: float, before: float, rival: str) -> Finding | None:
    if not has_collapsed(bits_per_byte, before):
        return None
    return Finding(
        False,
        f"Good answers have collapsed in likelihood: {bits_per_byte:.4f} bits per byte, where {rival} has "
        f"{before:.4f}. Try a lower train.lr or a higher train.beta.",
    )


def hold_against_base(ranked: Preferences | None, bits_per_byte: float, base: float) -> Finding:
    """The base itself gives every answer a reward of zero: an accuracy of a half, and no margin."""
    if collapsed := collapse(bits_per_byte, base, "its base"):
        return collapsed
    if not ranked:
        return Finding(False, "The held-out chats that it has not seen all have one label, so it cannot be judged.")
    if ranked.accuracy > 0.5 and ranked.margin > 0:
        return Finding(True, f"Better than its base: {ranked}.")
    return Finding(False, f"No better than its base: {ranked}.")


def hold_against_champion(
    candidate: Entrant, champion: Entrant, base: ScoredModel, corpus: Corpus, tolerance: float, device: str
) -> Finding:
    """Both are measured from the candidate's base. In the difference of their margins, that cancels."""
    evidence, rival = evidence_for(candidate, champion, corpus), f"version {champion.version}"
    if isinstance(evidence, Finding):
        return evidence
    samples = [evidence.whole, evidence.new, evidence.own]
    bits = [entrant.model.bits(samples, corpus, device) for entrant in (candidate, champion)]
    for rows, ours, theirs in zip(samples, *bits, strict=True):
        if np.isnan(ours + theirs).any():
            raise NotComparable("it has a prompt template, and takes no chats")
        size = corpus.held_out.sizes(rows).sum() if rows else 0
        if size and (collapsed := collapse(ours.sum() / size, theirs.sum() / size, rival)):
            return collapsed

    whole, new, own = (_Contrast.on(rows, candidate.model, champion.model, base, device) for rows in samples)
    if not whole:
        raise NotComparable("too little of the holdout is unseen by both")
    for where, each in (("", whole), (" on its own held-out rows", own)):
        if each and each.theirs.accuracy - each.ours.accuracy > tolerance:
            return Finding(False, f"Worse than {rival}{where}, by more than gate.tolerance: {each}.")
    for where, each in (("", whole), (" on the new rows", new)):
        if each and each.is_clear_gain(evidence.confidence):
            return Finding(True, f"Better than {rival}{where}: {each}.")
    return Finding(False, f"Not clearly better than {rival}: {whole}.", is_close=True)


@dataclass(frozen=True)
class _Contrast:
    ours: Preferences
    theirs: Preferences

    @classmethod
    def on(
        cls, rows: pa.RecordBatch | None, ours: ScoredModel, theirs: ScoredModel, base: ScoredModel, device: str
    ) -> Self | None:
        first, second = (model.preferences(rows, base, device) for model in (ours, theirs))
        return cls(first, second) if first and second else None

    def is_clear_gain(self, confidence: float) -> bool:
        """A margin also grows by being surer of the same choices, so it counts only if accuracy has not fallen."""
        ours, theirs = self.ours, self.theirs
        return ours.is_above_zero(ours.right - theirs.right, confidence) or (
            ours.accuracy >= theirs.accuracy and ours.is_above_zero(ours.margins - theirs.margins, confidence)
        )

    def __str__(self) -> str:
        ours, theirs = self.ours, self.theirs
        return (
            f"a preference accuracy of {ours.accuracy:.1%} against {theirs.accuracy:.1%}, and a margin of "
            f"{ours.margin:.2f} nats against {theirs.margin:.2f}, on {len(ours.right):,} held-out rows"
        )
