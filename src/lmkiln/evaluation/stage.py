"""The evaluate stage: the held-out score and samples of the exported model, as loaded from its folder."""

import json
from pathlib import Path
from typing import Any

from lmkiln.store.artifact import Artifact, Counts
from lmkiln.store.keys import Unhashed
from lmkiln.store.stage import stage

SAMPLES_FILE = "samples.json"


@stage("evaluate", version=1)
def evaluated(model: Artifact, tokens: Artifact, device: Unhashed[str], *, out: Path) -> Counts:
    from lmkiln.corpus.tokens import open_tokens
    from lmkiln.evaluation.scoring import score_holdout
    from lmkiln.evaluation.writer import Writer

    writer, holdout = Writer.load(model.path, device.value), open_tokens(tokens, "holdout")
    (out / SAMPLES_FILE).write_text(json.dumps(writer.showcase(holdout), ensure_ascii=False, indent=1), "utf-8")
    return score_holdout(writer.model, holdout, model.counts["context_length"])


def read_samples(evaluation: Artifact) -> list[dict[str, Any]]:
    """Each has the `conditions` that it was asked for, and its `text`."""
    return json.loads((evaluation.path / SAMPLES_FILE).read_bytes())


def sample_line(sample: dict[str, Any]) -> str:
    conditions = " ".join(f"{name}={level}" for name, level in sample["conditions"].items())
    return f"{conditions}: {sample['text']}" if conditions else sample["text"]
