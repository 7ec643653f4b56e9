"""A run's final scores and samples."""

import time

from mlflow import MlflowClient
from mlflow.entities import Metric

from lmkiln.evaluation.stage import SAMPLES_FILE, read_samples, sample_line
from lmkiln.store.artifact import Artifact


def log_results(client: MlflowClient, run_id: str, weights: Artifact, evaluation: Artifact) -> None:
    known, now = client.get_run(run_id).data.metrics, int(time.time() * 1000)
    values = {name: evaluation.counts[name] for name in ("holdout_loss", "holdout_bits_per_byte")}
    values["train_seconds"] = weights.counts["train_seconds"]
    step = weights.counts["best_step"]
    client.log_batch(run_id, [Metric(name, value, now, step) for name, value in values.items() if name not in known])
    client.log_text(run_id, "\n".join(map(sample_line, read_samples(evaluation))) + "\n", "samples.txt")
    client.log_artifact(run_id, str(evaluation.path / SAMPLES_FILE))
    # As metrics, their lone points would fill the page before the curves.
    if conditions := evaluation.counts["conditions"]:
        client.log_dict(run_id, conditions, "conditions.json")
