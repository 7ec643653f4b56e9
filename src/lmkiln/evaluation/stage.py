"""The evaluate stage: the held-out score and samples of the exported model, as loaded from its folder."""

import json
from pathlib import Path
from typing import Any

from lmkiln.store.artifact import Artifact, Counts
from lmkiln.store.keys import Unhashed
from lmkiln.store.stage import stage

SAMPLES_FILE = "samples.json"
ROWS_FOR_CONDITIONS = 128
PROMPT_CHARACTERS_SHOWN = 100


@stage("evaluate", version=1)
def evaluated(model: Artifact, documents: Artifact, tokens: Artifact, device: Unhashed[str], *, out: Path) -> Counts:
    from lmkiln.corpus.level_swaps import level_swaps
    from lmkiln.corpus.tokens import open_tokens
    from lmkiln.evaluation.conditions import judge_condition
    from lmkiln.evaluation.scoring import Scorer
    from lmkiln.evaluation.writer import Writer

    writer, holdout = Writer.load(model.path, device.value), open_tokens(tokens, "holdout")
    (out / SAMPLES_FILE).write_text(json.dumps(writer.showcase(holdout), ensure_ascii=False, indent=1), "utf-8")
    context_length = model.counts["context_length"]
    scorer = Scorer(writer.model, holdout, context_length)
    swaps = level_swaps(documents, model.path, writer.framing, ROWS_FOR_CONDITIONS)
    conditions = {
        swap.name: judge_condition(swap, scorer.summed_loss, context_length) for swap in swaps if len(swap.levels) > 1
    }
    return scorer.holdout_scores() | {"conditions": conditions}


def read_samples(evaluation: Artifact) -> list[dict[str, Any]]:
    """Each has the `conditions` that it was asked for, and its `text`; some have the prompt that it came `after`."""
    return json.loads((evaluation.path / SAMPLES_FILE).read_bytes())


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
