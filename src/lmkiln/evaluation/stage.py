"""The evaluate stage: the held-out score and samples of the exported model, as loaded from its folder."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lmkiln.evaluation.reference import write_reference
from lmkiln.sources.repos import Repo
from lmkiln.store.artifact import Artifact, Counts
from lmkiln.store.keys import Unhashed
from lmkiln.store.stage import stage

if TYPE_CHECKING:
    from lmkiln.corpus.held_out import HeldOut

SAMPLES_FILE = "samples.json"
ROWS_FOR_CONDITIONS = 128


@stage("evaluate", version=4)
def evaluated(
    model: Artifact, held_out: "HeldOut", sample: Artifact, tokens: Artifact, device: Unhashed[str], *, out: Path
) -> Counts:
    from lmkiln.corpus.held_out import sample_rows
    from lmkiln.corpus.level_swaps import level_swaps
    from lmkiln.corpus.tokens import open_tokens
    from lmkiln.evaluation.conditions import judge_conditions
    from lmkiln.evaluation.scores import summarize_scores
    from lmkiln.evaluation.scoring import Scorer
    from lmkiln.evaluation.writer import Writer

    writer, context_length = Writer.load(model.path, device.value), model.counts["context_length"]
    samples = writer.showcase(open_tokens(tokens, "holdout"))
    (out / SAMPLES_FILE).write_text(json.dumps(samples, ensure_ascii=False, indent=1), "utf-8")

    rows, scorer = sample_rows(sample), Scorer(writer.model, writer.encoder, writer.framing, context_length)
    write_reference(model.path, rows, scorer, out)
    swaps = level_swaps(rows[:ROWS_FOR_CONDITIONS], writer.encoder, writer.framing)
    conditions = judge_conditions(swaps, scorer.summed_losses, context_length)
    scores = scorer.scores(rows)
    return summarize_scores(scores, held_out.sizes(rows)) | {"conditions": conditions, "scores": scores.tolist()}


@stage("evaluate-base", version=1)
def evaluated_base(
    base: Repo,
    tokenizer: Artifact,
    tokens: Artifact,
    context_length: int,
    held_out: "HeldOut",
    sample: Artifact,
    device: Unhashed[str],
    *,
    out: Path,
) -> Counts:
    """As training found it: with the recipe's tokenizer and template."""
    from lmkiln.corpus.framing import load_framing
    from lmkiln.corpus.held_out import sample_rows
    from lmkiln.evaluation.contender import Contender
    from lmkiln.evaluation.scores import summarize_scores
    from lmkiln.models.files import fetch_model

    model, rows = (
        Contender(fetch_model(base), tokenizer.path, load_framing(tokens.path), context_length),
        sample_rows(sample),
    )
    return summarize_scores(model.score([rows], device.value)[0], held_out.sizes(rows))


def read_samples(evaluation: Artifact) -> list[dict[str, Any]]:
    """Each has the `conditions` that it was asked for, and its `text`; some have the prompt that it came `after`."""
    return json.loads((evaluation.path / SAMPLES_FILE).read_bytes())
