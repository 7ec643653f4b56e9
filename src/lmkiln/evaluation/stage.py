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
PROMPT_CHARACTERS_SHOWN = 100


@stage("evaluate", version=2)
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


def bits_line(scores: dict[str, Any]) -> str:
    share = scores["lost_bytes"] / scores["scored_bytes"]
    lost = f" (the tokenizer loses {share:.2%} of the bytes, which count 8 bits each)" if share else ""
    return f"{scores['holdout_bits_per_byte']:.4f} bits per byte{lost}"


def sample_line(sample: dict[str, Any]) -> str:
    conditions = " ".join(f"{name}={level}" for name, level in sample["conditions"].items())
    return (
        f"{conditions}: {sample['text']}"
        if conditions
        else sample.get("after", "")[-PROMPT_CHARACTERS_SHOWN:] + sample["text"]
    )


def condition_line(name: str, scores: dict[str, Any]) -> str:
    verdict = "works" if scores["works"] else "shows no clear effect"
    losses = f"{scores['true_level_loss']:.4f} under the true level, {scores['other_levels_loss']:.4f} under the others"
    return f"Condition {name} {verdict}: held-out loss {losses}"
