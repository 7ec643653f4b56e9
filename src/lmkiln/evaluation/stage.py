"""The evaluate stage: the held-out score and samples of the exported model, as loaded from its folder."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lmkiln.evaluation.reference import write_reference
from lmkiln.sources.repos import Repo
from lmkiln.store.artifact import Artifact, Counts
from lmkiln.store.stage import Unhashed, stage

if TYPE_CHECKING:
    from lmkiln.data.holdout import HeldOut, HoldoutSample
    from lmkiln.data.tokens import TokenFiles
    from lmkiln.models.export import ExportedModel

SAMPLES_FILE = "samples.json"
ROWS_FOR_CONDITIONS = 128


@dataclass(frozen=True, kw_only=True)
class Evaluation(Artifact):
    holdout_loss: float
    holdout_bits_per_byte: float
    scored_tokens: int
    scored_bytes: int
    lost_bytes: int
    conditions: dict[str, Any] = field(default_factory=dict)
    scores: list[list[float]] = field(default_factory=list)
    """Of each row of the sample."""

    @property
    def metrics(self) -> dict[str, float]:
        return {"holdout_loss": self.holdout_loss, "holdout_bits_per_byte": self.holdout_bits_per_byte}


@stage("evaluate", version=5, result=Evaluation)
def evaluated(
    model: "ExportedModel",
    held_out: "HeldOut",
    sample: "HoldoutSample",
    tokens: "TokenFiles",
    device: Unhashed[str],
    *,
    out: Path,
) -> Counts:
    from lmkiln.data.holdout import has_good_answer, sample_rows
    from lmkiln.data.tokens import open_desirable
    from lmkiln.evaluation.comparison import summarize_scores
    from lmkiln.evaluation.conditions import judge_conditions, level_swaps
    from lmkiln.evaluation.generation import TextGenerator
    from lmkiln.evaluation.scoring import Scorer

    writer, context_length = TextGenerator.load(model.path, device.value), model.context_length
    rows = sample_rows(sample)
    good = rows.filter(has_good_answer(rows))
    samples, greeting = writer.showcase(open_desirable(tokens, "holdout"), good), writer.greeting()
    (out / SAMPLES_FILE).write_text(json.dumps(samples, ensure_ascii=False, indent=1), "utf-8")

    scorer = Scorer(writer.model, writer.encoder, writer.prompt_format, context_length)
    write_reference(model.path, good, scorer, out, greeting)
    swaps = level_swaps(rows[:ROWS_FOR_CONDITIONS], writer.encoder, writer.prompt_format)
    conditions = judge_conditions(swaps, scorer.summed_losses, context_length)
    scores = scorer.scores(rows)
    return summarize_scores(scores, held_out.sizes(rows)) | {"conditions": conditions, "scores": scores.tolist()}


@stage("evaluate-base", version=2, result=Evaluation)
def evaluated_base(
    base: Repo,
    tokenizer: Artifact,
    tokens: "TokenFiles",
    context_length: int,
    held_out: "HeldOut",
    sample: "HoldoutSample",
    device: Unhashed[str],
    *,
    out: Path,
) -> Counts:
    from lmkiln.data.holdout import sample_rows
    from lmkiln.evaluation.comparison import summarize_scores
    from lmkiln.evaluation.scored_model import ScoredModel

    model, rows = ScoredModel.base(base, tokenizer, tokens, context_length), sample_rows(sample)
    (scores,) = model.score([rows], device.value)
    return summarize_scores(scores, held_out.sizes(rows)) | {"scores": scores.tolist()}


def read_samples(evaluation: Artifact) -> list[dict[str, Any]]:
    """Each has the `conditions` that it was asked for, and its `text`; some have the prompt that it came `after`.

    A chat's has its `messages` and `tools`, and one from a template with columns has their values as `fields`.
    """
    return json.loads((evaluation.path / SAMPLES_FILE).read_bytes())
