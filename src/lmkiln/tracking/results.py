"""A run from its start to its verdict, as MLflow shows it. Each step can be repeated, and then costs nearly nothing."""

import time
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import Metric, Run
from mlflow.entities.model_registry import ModelVersion

from lmkiln.evaluation.stage import Evaluation, read_samples
from lmkiln.evaluation.summary_text import sample_line
from lmkiln.runtime.formatting import shortened
from lmkiln.tracking.changes import Changes
from lmkiln.tracking.claims import Claim
from lmkiln.tracking.client import REVIEW_FILE, REVIEW_TAG, connection, unless_missing
from lmkiln.tracking.description import describe_run, describe_version
from lmkiln.tracking.promotion import OVERRIDE_TAG
from lmkiln.tracking.registry import champion_of
from lmkiln.tracking.review import CHAMPION_TASKS, PLOT_FILE, Headline, loss_plot, write_review
from lmkiln.tracking.runs import EVALUATION_TAG, KEY_TAG, RunDescription, finished_run
from lmkiln.training.stage import TrainedWeights

VERSION_TAG = "lmkiln.version"
LABEL_TAG = "lmkiln.label"
NAME_TAG = "mlflow.runName"


def log_start(claim: Claim, description: RunDescription) -> Run:
    with connection() as client:
        run = claim.start(client, description)
        _show(client, run, claim.name, Headline("Training"), champion_of(client, claim.name), {})
        return client.get_run(run.info.run_id)


def log_evaluation(
    name: str, run: Run, weights: TrainedWeights, evaluation: Evaluation, scores: dict[str, Any], key: str
) -> None:
    run_id, now = run.info.run_id, int(time.time() * 1000)
    values = _flat(scores) | {"train_seconds": weights.train_seconds}
    new = {metric: value for metric, value in values.items() if run.data.metrics.get(metric) != value}
    with connection() as client:
        client.log_batch(run_id, [Metric(metric, value, now, weights.best_step) for metric, value in new.items()])
        client.log_artifacts(run_id, str(evaluation.path))
        client.log_text(run_id, "\n".join(map(sample_line, read_samples(evaluation))) + "\n", "samples.txt")
        client.log_text(run_id, loss_plot(weights.history), PLOT_FILE)
        # As metrics, their lone points would fill the page before the curves.
        if conditions := evaluation.conditions:
            client.log_dict(run_id, conditions, "conditions.json")
        headline = Headline("Evaluated", "It has not been to the gate.")
        if twin := finished_run(client, name, run.data.tags[KEY_TAG], key):
            headline = Headline("Repeated", f"It gave the very model of {twin.info.run_name}, which stands for both.")
        _show(client, client.get_run(run_id), name, headline, champion_of(client, name), {EVALUATION_TAG: key})


def log_champion_scores(client: MlflowClient, run: Run, tasks: dict[str, float]) -> None:
    now = int(time.time() * 1000)
    client.log_batch(
        run.info.run_id, [Metric(name, value, now, 0) for name, value in _flat({CHAMPION_TASKS: tasks}).items()]
    )


def _flat(scores: dict[str, Any], prefix: str = "") -> dict[str, float]:
    flat: dict[str, Any] = {}
    for name, value in scores.items():
        flat |= _flat(value, f"{prefix}{name}.") if isinstance(value, dict) else {prefix + name: value}
    return {name: value for name, value in flat.items() if value is not None}


def log_verdict(version: ModelVersion, outcome: str, reason: str, champion: ModelVersion | None) -> None:
    """A model that meets a later champion gets another version. Its run then changes only its name and headline."""
    with connection() as client:
        run, number = client.get_run(version.run_id), str(version.version)
        if (earlier := run.data.tags.get(VERSION_TAG)) == number:
            return
        headline, tags = Headline(outcome.title(), reason), {VERSION_TAG: number}
        describe_version(client, version, headline)
        if earlier:
            again = f"{reason} This is version {number}. The same model was judged before as version {earlier}."
            tags |= {NAME_TAG: run.info.run_name.replace(": ", f", v{number}: ", 1), OVERRIDE_TAG: ""}
            describe_run(client, run.info.run_id, Headline(headline.state, again), tags)
        else:
            _show(client, run, f"{version.name} v{number}", headline, champion, tags)


def _show(
    client: MlflowClient, run: Run, title: str, headline: Headline, champion: ModelVersion | None, tags: dict[str, str]
) -> None:
    """Writes the review, the description and the name. `tags` arrive last."""
    is_another = champion and champion.run_id and champion.run_id != run.info.run_id
    rival = unless_missing(client.get_run, champion.run_id) if champion and is_another else None
    write_review(client, run, headline, rival, champion.version if champion else "")
    if REVIEW_TAG not in run.data.tags:
        client.set_tag(run.info.run_id, REVIEW_TAG, REVIEW_FILE)
    label = run.data.tags.get(LABEL_TAG) or (Changes(rival, run).in_a_few_words() if rival else _own_words(run))
    describe_run(client, run.info.run_id, headline, tags | {NAME_TAG: shortened(f"{title}: {label}", 200)})


def _own_words(run: Run) -> str:
    """With no champion to differ from."""
    base = run.data.params.get("model.pretrained", "").rstrip("/").rpartition("/")[2] or "scratch"
    names = [found.dataset.name for found in run.inputs.dataset_inputs if found.tags[0].value == "training"]
    return " on ".join([f"from {base}", *names[:1]])
