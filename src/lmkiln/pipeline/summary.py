"""What a run reports: the object of `--json`, of the Python call and of Prefect's artifact."""

from typing import Any

from lmkiln.evaluation.stage import read_samples
from lmkiln.pipeline.context import Stages
from lmkiln.pipeline.graph import Trained
from lmkiln.pipeline.preparation import Prepared

Summary = dict[str, Any]
STAGES = (
    "download",
    "preprocess",
    "exclude",
    "train-tokenizer",
    "tokenize",
    "mix",
    "replay",
    "tasks",
    "reference",
    "train",
    "evaluate",
    "register",
    "export",
    "publish",
)

ONLY_SOME_HAVE = ("exclude", "mix", "replay", "tasks", "reference", "export")


def summarize_data(name: str, stages: Stages, data: Prepared) -> Summary:
    return {
        "name": name,
        "stages": all_stages(stages),
        "data": data.tokens.sizes,
        "tokenizer_dir": str(data.tokenizer.path),
    }


def summarize_model(trained: Trained) -> Summary:
    evaluated, weights, registered = trained.candidate.evaluated, trained.candidate.weights, trained.registered
    return {
        "model_dir": str(evaluated.model.path),
        "gguf_file": trained.exported and str(trained.exported.file),
        "model_version": registered.version,
        "mlflow_run_id": registered.run_id,
        "mlflow_url": registered.link,
        "promoted": registered.promoted,
        "outcome": registered.outcome,
        "verdict": registered.verdict,
        "champion_version": registered.champion,
        "published": trained.published and trained.published.summary(),
        "metrics": {"preference_accuracy": None}
        | evaluated.metrics
        | {"base_bits_per_byte": evaluated.base_bits_per_byte}
        | evaluated.breakdown(weights)
        | {"champion_tasks": registered.champion_tasks, "trained_tokens": sum(map(weights.tokens_of, evaluated.parts))}
        | weights.metrics,
        "conditions": evaluated.evaluation.conditions,
        "plan": weights.plan,
        "samples": read_samples(evaluated.evaluation),
    }


def all_stages(stages: Stages) -> Stages:
    names = [stage for stage in STAGES if stage not in ONLY_SOME_HAVE or stage in stages]
    return {stage: stages.get(stage, {"status": "skipped", "seconds": 0}) for stage in names}
