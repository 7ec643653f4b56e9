"""Whether a candidate should replace the champion. In doubt the champion stays.

It must be better on today's holdout, or on the part of it that is new. And it must not be worse by more than the
tolerance there, on the champion's own holdout, or on that of an earlier champion, so that small losses do not add up.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from lmkiln.data.arrays import as_numpy, lengths_of
from lmkiln.data.chats import MESSAGES
from lmkiln.data.documents import column_field
from lmkiln.data.holdout import has_good_answer, plain_rows
from lmkiln.data.rereading import Corpus
from lmkiln.evaluation.comparison import CONFIDENCE, FEWEST_TEXTS, Comparison, NotComparable, compare
from lmkiln.evaluation.data_record import Baseline, DataRecord
from lmkiln.evaluation.scored_model import ScoredModel
from lmkiln.evaluation.screening import Screening
from lmkiln.runtime.formatting import listed, shortened

# Raised whenever the same models on the same data may get another verdict.
GATE_VERSION = 2
MOST_BASELINES = 8
# With this share of new text a model is likely to be better, and its gain is small. So less evidence will do.
MORE_TEXT, CONFIDENCE_WITH_MORE_TEXT = 0.05, 0.8
# Fewer texts than this are scored in pieces, or no gain could be told from chance.
FEW_TEXTS = 8
SHORTEST_PIECE = 64
# With less of a sample unseen, a small loss could not be told from chance.
FEW_BYTES = 8192


@dataclass(frozen=True)
class Entrant:
    version: int
    model: ScoredModel
    record: DataRecord
    baselines: Sequence[Baseline] = ()


@dataclass(frozen=True)
class Finding:
    wins: bool
    reason: str
    baselines: Sequence[Baseline] = ()
    """Those that the candidate has not beaten, and that its successors must keep up with."""
    is_close: bool = False
    """It does not win, but nothing speaks against it."""
    excess: float = 0.0
    """By what share it is worse on today's holdout, unless it wins on the new text."""
    waits: bool = False
    """For a person's word."""

    @property
    def loses(self) -> bool:
        return not (self.wins or self.is_close)


class Evidence(NamedTuple):
    """The held-out rows that two models are compared on, and how sure of a gain the gate must be."""

    whole: pa.RecordBatch | None
    new: pa.RecordBatch | None
    own: pa.RecordBatch
    """The champion's."""
    confidence: float


def evidence_for(candidate: Entrant, champion: Entrant, corpus: Corpus) -> Evidence | Finding:
    """A finding, if the data alone decides."""
    screening, same_recipe = Screening(corpus, champion.record), _same_recipe(candidate, champion)
    # It may well score better, having had more steps. But junk is no reason for a new champion.
    if screening.new and same_recipe and (junk := screening.junk_in(screening.new)).share > 0.5:
        return Finding(
            False, f"Most of the text that is new since version {champion.version} {screening.describe(junk)}."
        )
    (whole, new), own = _todays_text(candidate.record, screening), _champions_text(candidate.record, screening)
    return Evidence(whole, new, own, CONFIDENCE_WITH_MORE_TEXT if screening.new_share > MORE_TEXT else CONFIDENCE)


def _same_recipe(candidate: Entrant, champion: Entrant) -> bool:
    return champion.record.recipe in (None, candidate.record.recipe)


def hold_against(candidate: Entrant, champion: Entrant, corpus: Corpus, tolerance: float, device: str) -> Finding:
    if isinstance(evidence := evidence_for(candidate, champion, corpus), Finding):
        return evidence
    (whole, new, own, confidence), same_recipe = evidence, _same_recipe(candidate, champion)
    earlier = [each.only(_in_corpus(each.rows, candidate.record)) for each in champion.baselines if same_recipe]
    earlier = [each.only(_fair_to(candidate.record, each.rows)) for each in earlier if len(each.rows)]

    samples = [whole, new, own, *(each.rows for each in earlier)]
    ours = candidate.model.bits(samples, corpus, device)
    theirs = [*champion.model.bits(samples[:3], corpus, device), *(each.bits for each in earlier)]
    on_whole, on_new, *on_kept = (
        _compare(*each, corpus, confidence) for each in zip(samples, ours, theirs, strict=True)
    )
    if not on_whole or not on_kept[0]:
        what = "of its held-out text suits this recipe's template" if on_whole else "of the holdout is unseen by both"
        raise NotComparable(f"none {what}")

    kept = zip([Baseline(champion.version, own, theirs[2]), *earlier], on_kept, strict=True)
    unbeaten = sorted(((each, on) for each, on in kept if on and on.excess > 0), key=lambda pair: -pair[1].excess)
    finding = _decide(champion.version, on_whole, on_new, unbeaten[:1], tolerance)
    if not finding.loses and same_recipe:
        finding = replace(finding, baselines=[each for each, _ in unbeaten[:MOST_BASELINES]])
    if finding.wins:
        return finding
    return replace(finding, reason=f"{finding.reason} {_changes(corpus, champion.record)}".strip())


def hold_against_start(bits_per_byte: float, base: float | None, guessing: float) -> Finding:
    """For a first version. `base` is a pretrained model's score; a new one starts out `guessing` among its tokens."""
    start, name = (guessing, "an untrained model") if base is None else (base, "its base")
    scores = f"{bits_per_byte:.4f} bits per byte against {start:.4f}"
    if bits_per_byte < start:
        return Finding(True, "There was no champion." if base is None else f"Better than {name}: {scores}.")
    return Finding(False, f"No better than {name}: {scores}.")


def _decide(
    version: int, whole: Comparison, new: Comparison | None, worst: list[tuple[Baseline, Comparison]], tolerance: float
) -> Finding:
    if whole.excess > tolerance and whole.low > 0:
        return Finding(False, f"Worse than version {version}: {whole}.")
    for baseline, scores in worst:
        if scores.excess > tolerance:
            loss = f"by {scores.excess:.1%}, where gate.tolerance allows {tolerance:.1%}"
            return Finding(False, f"Worse than version {baseline.version} on its own held-out text {loss}: {scores}.")
    if whole.high < 0:
        return Finding(True, f"Better than version {version}: {whole}.", excess=whole.excess)
    if new and new.high < 0 and whole.excess <= tolerance:
        return Finding(True, f"Better than version {version} on the new text: {new}. On all text: {whole.excess:+.1%}.")
    reason = f"{'Worse' if whole.low > 0 else 'Not clearly better'} than version {version}: {whole}."
    return Finding(False, reason, is_close=whole.excess <= tolerance, excess=whole.excess)


def _todays_text(candidate: DataRecord, screening: Screening) -> list[pa.RecordBatch | None]:
    """Held-out text that neither has seen, and the new part of it. Both without new junk."""
    champion, samples = screening.champion, []
    beside = screening.new and screening.new.filter(~candidate.held_out.holds(screening.new))
    for also_unknown_to in ([], [champion.held_out]):
        if rows := screening.corpus.held_out.sample(candidate.trained, champion.trained, *also_unknown_to):
            rows = rows.filter(champion.held_out.holds(rows) | ~screening.junk_in(rows, beside).marks)
        samples.append(_in_pieces(rows))
    return samples


def _champions_text(candidate: DataRecord, screening: Screening) -> pa.RecordBatch:
    """Its sample, without junk that has since been removed."""
    rows = screening.champion.sample
    if (stays := _in_corpus(rows, candidate)).sum() >= FEWEST_TEXTS:
        rows = rows.filter(stays | ~screening.junk_in(rows, usual=rows.filter(stays)).marks)
    return rows.filter(_fair_to(candidate, rows))


def _in_corpus(rows: pa.RecordBatch, record: DataRecord) -> np.ndarray:
    return ~(record.held_out.lacks(rows) & record.trained.lacks(rows))


def _fair_to(candidate: DataRecord, rows: pa.RecordBatch) -> np.ndarray:
    """Those that it has not seen. If they are few, all: a loss on text that it has seen is a loss all the more."""
    unseen, sizes = ~candidate.trained.holds(rows), lengths_of(rows["text"])
    return unseen | (sizes[unseen].sum() < min(FEW_BYTES, sizes.sum() / 2))


def _in_pieces(rows: pa.RecordBatch | None) -> pa.RecordBatch | None:
    has_prompts = rows and any(name.startswith((MESSAGES, column_field(""))) for name in rows.schema.names)
    if not rows or has_prompts or len(rows["hash"].unique()) >= FEW_TEXTS:
        return rows
    texts = rows["text"].to_pylist()
    length = max(SHORTEST_PIECE, sum(map(len, texts)) // (2 * FEW_TEXTS))
    piece = re.compile(rf".{{{length},{2 * length}}}?(?=\s.{{{length // 2}}})|.{{1,{2 * length}}}", re.DOTALL)
    return plain_rows([found for text in texts for found in piece.findall(text)])


def _compare(
    rows: pa.RecordBatch | None, ours: np.ndarray, theirs: np.ndarray, corpus: Corpus, confidence: float
) -> Comparison | None:
    if not rows or not (both := ~np.isnan(ours + theirs) & has_good_answer(rows)).any():
        return None
    return compare(
        ours[both], theirs[both], corpus.held_out.sizes(rows)[both], as_numpy(rows["hash"])[both], confidence
    )


def _changes(corpus: Corpus, champion: DataRecord) -> str:
    changed = [file.name for file in corpus.changed_files(champion.files)] if champion.files else []
    return f"New or changed: {shortened(listed(changed, 5), 500)}." if changed else ""
