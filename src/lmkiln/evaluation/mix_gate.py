"""The gate over the parts of a mix: no part may lose, one must win, and their weighted mean must not be worse."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from lmkiln.data.fingerprints import union
from lmkiln.data.rereading import Corpus
from lmkiln.evaluation.comparison import NotComparable
from lmkiln.evaluation.data_record import Baseline, DataRecord, Records
from lmkiln.evaluation.gate import Entrant, Finding
from lmkiln.evaluation.scored_model import ScoredModel


@dataclass(frozen=True)
class MixEntrant:
    version: int
    model: ScoredModel
    records: Records
    baselines: Sequence[Baseline] = ()

    def on(self, part: str, today: DataRecord) -> Entrant:
        """On a part that it never had, it has no holdout of its own but today's."""
        if not (record := self.records.get(part)):
            own = list(self.records.values())
            seen = union(each.trained for each in own), union(each.held_out for each in own)
            record = DataRecord(*seen, today.sample, today.text_bytes, {}, own[0].recipe)
        return Entrant(self.version, self.model, record, [each for each in self.baselines if each.part == part])


def hold_mix_against(
    candidate: MixEntrant,
    champion: MixEntrant,
    parts: Mapping[str, tuple[Corpus, float]],
    on_part: Callable[[Entrant, Entrant, Corpus], Finding],
    tolerance: float,
    device: str,
) -> Finding:
    """`parts` has each one's corpus and share."""
    findings = {}
    for name, (corpus, _) in parts.items():
        today = candidate.records[name]
        findings[name] = on_part(candidate.on(name, today), champion.on(name, today), corpus)
    for name in champion.records.keys() - parts.keys():
        findings[name] = _on_former_part(candidate, champion, name, next(iter(parts.values()))[0], tolerance, device)
    named = {name: f"In the part {name}: {each.reason}" if name else each.reason for name, each in findings.items()}
    if lost := [name for name, each in findings.items() if each.loses]:
        return Finding(False, named[lost[0]])
    baselines = [replace(kept, part=name) for name, each in findings.items() for kept in each.baselines]
    excess = sum(share * findings[name].excess for name, (_, share) in parts.items())
    won = [name for name, each in findings.items() if each.wins]
    if won and excess <= 0:
        return Finding(True, " ".join(named[name] for name in won), baselines)
    reasons = " ".join(named[name] for name in parts)
    overall = f"By the parts' weights it is {excess:.1%} worse. " if won else ""
    return Finding(False, overall + reasons, baselines, is_close=True)


def _on_former_part(
    candidate: MixEntrant, champion: MixEntrant, name: str, corpus: Corpus, tolerance: float, device: str
) -> Finding:
    """The champion's sample of a part that has gone, or has another name now."""
    rows = champion.records[name].sample
    ours, theirs = (each.model.bits([rows], corpus, device)[0] for each in (candidate, champion))
    if not (both := ~np.isnan(ours + theirs)).any():
        raise NotComparable("none of its held-out text suits this recipe")
    excess = ours[both].sum() / theirs[both].sum() - 1
    loss = f"by {excess:.1%}, where gate.tolerance allows {tolerance:.1%}"
    reason = f"Worse than version {champion.version} on its own held-out text {loss}."
    return Finding(False, reason, is_close=excess <= tolerance)
