"""The evaluate stage: the held-out score and samples of the exported model, as loaded from its folder."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lmkiln.evaluation.reference import write_reference
from lmkiln.store.artifact import Artifact, Counts
from lmkiln.store.keys import Unhashed
from lmkiln.store.stage import stage

if TYPE_CHECKING:
    from lmkiln.corpus.held_out import HeldOut

SAMPLES_FILE = "samples.json"
ROWS_FOR_CONDITIONS = 128


@stage("evaluate", version=3)
def evaluated(model: Artifact, held_out: "HeldOut", tokens: Artifact, device: Unhashed[str], *, out: Path) -> Counts:
    from lmkiln.corpus.held_out import rows_checksum
    from lmkiln.corpus.level_swaps import level_swaps
    from lmkiln.corpus.tokens import open_tokens
    from lmkiln.evaluation.conditions import judge_conditions
    from lmkiln.evaluation.scoring import Scorer
    from lmkiln.evaluation.writer import Writer

    writer, context_length = Writer.load(model.path, device.value), model.counts["context_length"]
    samples = writer.showcase(open_tokens(tokens, "holdout"))
    (out / SAMPLES_FILE).write_text(json.dumps(samples, ensure_ascii=False, indent=1), "utf-8")
    rows = held_out.scored_rows()
    scorer = Scorer(writer.model, writer.encoder, writer.framing, context_length, rows)
    write_reference(model.path, scorer.blocks[0].examples, scorer.summed_loss, out)
    swaps = level_swaps(held_out.documents, model.path, writer.framing, ROWS_FOR_CONDITIONS)
    conditions = judge_conditions(swaps, scorer.summed_losses, context_length)
    scores = scorer.scores(held_out.sizes(rows))
    return scores.summary() | {"conditions": conditions, "rows": rows_checksum(rows), "scores": asdict(scores)}


def read_samples(evaluation: Artifact) -> list[dict[str, Any]]:
    """Each has the `conditions` that it was asked for, and its `text`; some have the prompt that it came `after`."""
    return json.loads((evaluation.path / SAMPLES_FILE).read_bytes())
