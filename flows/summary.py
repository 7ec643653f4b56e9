"""What a run reports: the object of `--json`, of the Python call and of Prefect's artifact."""

import json
import logging
from collections.abc import Callable
from typing import Any

from prefect.artifacts import create_markdown_artifact

from lmkiln.evaluation.stage import read_samples
from lmkiln.evaluation.summary_text import summary_text
from lmkiln.flows.graph import Prepared, Trained
from lmkiln.publishing.release import Published
from lmkiln.tasks.preface import Held, Unchanged
from lmkiln.tasks.stage_task import Stages

log = logging.getLogger(__name__)
SUMMARY_ARTIFACT = "summary"
Summary = dict[str, Any]
STAGES = ("download", "preprocess", "train-tokenizer", "tokenize", "train", "evaluate", "register", "publish")


def summarize_data(name: str, stages: Stages, data: Prepared) -> Summary:
    return {
        "name": name,
        "stages": _all_stages(stages),
        "data": {count: data.tokens.counts[count] for count in ("documents", "train_tokens", "holdout_tokens")},
        "tokenizer_dir": str(data.tokenizer.path),
    }


def summarize_model(trained: Trained) -> Summary:
    scores, speeds, registered = trained.evaluated.evaluation.counts, trained.weights.counts, trained.registered
    return {
        "model_dir": str(trained.evaluated.model.path),
        "model_version": registered.version,
        "mlflow_run_id": registered.run_id,
        "mlflow_url": registered.link,
        "promoted": registered.promoted,
        "outcome": registered.outcome,
        "verdict": registered.verdict,
        "champion_version": registered.champion,
        "published": trained.published and trained.published.summary(),
        "metrics": {name: scores[name] for name in ("holdout_loss", "holdout_bits_per_byte")}
        | {"base_bits_per_byte": trained.evaluated.base_bits_per_byte}
        | {name: speeds[name] for name in ("examples_per_second", "tokens_per_second", "train_seconds")},
        "conditions": scores["conditions"],
        "plan": speeds["plan"],
        "samples": read_samples(trained.evaluated.evaluation),
    }


def summarize_unchanged(name: str, stages: Stages, unchanged: Unchanged, sent: Published | None) -> Summary:
    """The run and the verdict are those that this data and recipe had before."""
    return {
        "name": name,
        "stages": _all_stages(stages),
        "mlflow_run_id": unchanged.run_id,
        "mlflow_url": unchanged.link,
        "promoted": False,
        "outcome": "unchanged",
        "verdict": unchanged.verdict,
        "champion_version": unchanged.champion,
        "published": sent and sent.summary(),
    }


def summarize_held(held: Held) -> Summary:
    """The link is to the champion's run."""
    standing = {"outcome": "held", "verdict": held.reason, "champion_version": held.champion}
    return standing | {"mlflow_run_id": None, "mlflow_url": held.link, "promoted": False, "published": None}


def shown_in_prefect(summary: Summary, in_words: Callable[[Summary], str] = summary_text) -> Summary:
    """A deployment's run has no caller to print it."""
    log.info("%s", in_words(summary), extra={"only_for_prefect": True})
    create_markdown_artifact(f"```json\n{json.dumps(summary, indent=1)}\n```", key=SUMMARY_ARTIFACT)
    return summary


def _all_stages(stages: Stages) -> Stages:
    return {stage: stages.get(stage, {"status": "skipped", "seconds": 0}) for stage in STAGES}
