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
    from lmkiln.data.holdout import sample_rows
    from lmkiln.data.tokens import open_tokens
    from lmkiln.evaluation.comparison import summarize_scores
    from lmkiln.evaluation.conditions import judge_conditions, level_swaps
    from lmkiln.evaluation.generation import TextGenerator
    from lmkiln.evaluation.scoring import Scorer

    writer, context_length = TextGenerator.load(model.path, device.value), model.context_length
    rows = sample_rows(sample)
    samples, greeting = writer.showcase(open_tokens(tokens, "holdout"), rows), writer.greeting()
    (out / SAMPLES_FILE).write_text(json.dumps(samples, ensure_ascii=False, indent=1), "utf-8")

    scorer = Scorer(writer.model, writer.encoder, writer.prompt_format, context_length)
    write_reference(model.path, rows, scorer, out, greeting)
    swaps = level_swaps(rows[:ROWS_FOR_CONDITIONS], writer.encoder, writer.prompt_format)
    conditions = judge_conditions(swaps, scorer.summed_losses, context_length)
    scores = scorer.scores(rows)
    return summarize_scores(scores, held_out.sizes(rows)) | {"conditions": conditions, "scores": scores.tolist()}


@stage("evaluate-base", version=1, result=Evaluation)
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
    """As training found it: with the recipe's tokenizer and template."""
    from lmkiln.data.holdout import sample_rows
    from lmkiln.data.templates import load_prompt_format
    from lmkiln.evaluation.comparison import summarize_scores
    from lmkiln.evaluation.scored_model import ScoredModel
    from lmkiln.models.files import fetch_model

    model, rows = (
        ScoredModel(fetch_model(base), tokenizer.path, load_prompt_format(tokens.path), context_length),
        sample_rows(sample),
    )
    return summarize_scores(model.score([rows], device.value)[0], held_out.sizes(rows))


def read_samples(evaluation: Artifact) -> list[dict[str, Any]]:
    """Each has the `conditions` that it was asked for, and its `text`; some have the prompt that it came `after`.

    A chat's has its `messages` and `tools`, and one from a template with columns has their values as `fields`.
    """
    return json.loads((evaluation.path / SAMPLES_FILE).read_bytes())
