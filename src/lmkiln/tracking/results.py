"""A run from its start to its verdict, as MLflow shows it. Each step can be repeated, and then costs nearly nothing."""

import time
from io import StringIO

from mlflow.entities import Metric, Run
from mlflow.entities.model_registry import ModelVersion

from lmkiln.evaluation.stage import Evaluation, read_samples
from lmkiln.evaluation.summary_text import sample_line
from lmkiln.tracking.claims import Claim
from lmkiln.tracking.client import connection
from lmkiln.tracking.description import BASE_SCORE, PLOT_FILE, write_description
from lmkiln.tracking.markdown import headline
from lmkiln.tracking.registry import champion_of
from lmkiln.tracking.runs import RunDescription
from lmkiln.training.job import Event
from lmkiln.training.stage import TrainedWeights

EVALUATION_TAG = "lmkiln.evaluation"
VERSION_TAG = "lmkiln.version"


def log_start(claim: Claim, description: RunDescription) -> Run:
    with connection() as client:
        run = claim.start(client, description)
        # A run that trains again, since its weights were pruned, is described again too.
        outdated = {tag: "" for tag in (EVALUATION_TAG, VERSION_TAG) if tag in run.data.tags}
        write_description(client, run, claim.name, headline("Training"), champion_of(client, claim.name), outdated)
        return client.get_run(run.info.run_id)


def log_evaluation(
    name: str, run: Run, weights: TrainedWeights, evaluation: Evaluation, base_score: float | None
) -> None:
    if run.data.tags.get(EVALUATION_TAG) == evaluation.key:
        return
    run_id, now = run.info.run_id, int(time.time() * 1000)
    values = evaluation.metrics | {"train_seconds": weights.train_seconds}
    values |= {BASE_SCORE: base_score} if base_score else {}
    new = {key: value for key, value in values.items() if run.data.metrics.get(key) != value}
    with connection() as client:
        client.log_batch(run_id, [Metric(key, value, now, weights.best_step) for key, value in new.items()])
        client.log_artifacts(run_id, str(evaluation.path))
        client.log_text(run_id, "\n".join(map(sample_line, read_samples(evaluation))) + "\n", "samples.txt")
        client.log_text(run_id, loss_plot(weights.history), PLOT_FILE)
        # As metrics, their lone points would fill the page before the curves.
        if conditions := evaluation.conditions:
            client.log_dict(run_id, conditions, "conditions.json")
        run, champion = client.get_run(run_id), champion_of(client, name)
        done = {EVALUATION_TAG: evaluation.key} | ({VERSION_TAG: ""} if VERSION_TAG in run.data.tags else {})
        write_description(client, run, name, headline("Evaluated", "It has not been to the gate."), champion, done)


def log_verdict(version: ModelVersion, outcome: str, reason: str, champion: ModelVersion | None) -> None:
    with connection() as client:
        run, number = client.get_run(version.run_id), str(version.version)
        if run.data.tags.get(VERSION_TAG) != number:
            title, verdict = f"{version.name} v{number}", headline(outcome.title(), reason)
            write_description(client, run, title, verdict, champion, {VERSION_TAG: number})


def loss_plot(history: list[Event]) -> str:
    """As SVG."""
    from matplotlib.figure import Figure

    figure, svg = Figure(figsize=(6.4, 2.6), layout="constrained"), StringIO()
    axes = figure.add_subplot(xlabel="step", ylabel="loss")
    for name, label, style in (("loss", "training", "-"), ("interim_holdout_loss", "held out", "o-")):
        points = [event for event in history if event["kind"] == "point" and name in event["values"]]
        axes.plot([each["step"] for each in points], [each["values"][name] for each in points], style, label=label)
    axes.legend(loc="upper right")
    figure.savefig(svg, format="svg")
    return svg.getvalue()
