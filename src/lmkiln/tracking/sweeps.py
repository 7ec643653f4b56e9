"""A sweep's own MLflow run, and its ranking."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import Metric, Run
from mlflow.utils.mlflow_tags import MLFLOW_PARENT_RUN_ID, MLFLOW_RUN_NAME

from lmkiln.evaluation.summary_text import score_cells, shown_scores
from lmkiln.runtime.errors import KilnError
from lmkiln.runtime.formatting import shortened
from lmkiln.tracking.claims import Claim, close_abandoned_runs, ending_as_the_block_does, holding
from lmkiln.tracking.client import SWEEP_TAG, connection, run_link
from lmkiln.tracking.description import as_text, describe_run, table
from lmkiln.tracking.results import LABEL_TAG, VERSION_TAG
from lmkiln.tracking.review import SCORE, Headline
from lmkiln.tracking.runs import RunDescription, finished_run, set_tags

STANDING_TAG = "lmkiln.standing"
BEST_SCORE = f"best_{SCORE}"
Row = dict[str, Any]


@contextmanager
def sweep_run(name: str, key: str, grid: dict[str, Any], tags: dict[str, str]) -> Iterator[Run]:
    """The same sweep on the same data is the same run."""
    close_abandoned_runs()
    claim = Claim(name, key)
    tags = tags | {
        MLFLOW_RUN_NAME: shortened(f"{name}: sweep of {', '.join(grid)}", 200),
        SWEEP_TAG: "true",
    }
    with holding(claim), ending_as_the_block_does(claim):
        with connection() as client:
            run = claim.start(client, RunDescription({"grid": grid}, tags))
            describe_run(client, run.info.run_id, Headline("Training"))
        yield run


def child_tags(sweep: Run, label: str) -> dict[str, str]:
    return {MLFLOW_PARENT_RUN_ID: sweep.info.run_id, LABEL_TAG: shortened(label, 200)}


def adopt(sweep: Run, name: str, key: str, evaluation: str) -> dict[str, str]:
    """A run from before the sweep becomes its child too, unless another sweep has it. Says where the run is."""
    with connection() as client:
        if not (run := finished_run(client, name, key, evaluation)):
            raise KilnError("The MLflow run was deleted while the sweep ran. The same command records it again.")
        if MLFLOW_PARENT_RUN_ID not in run.data.tags:
            set_tags(client, run.info.run_id, {MLFLOW_PARENT_RUN_ID: sweep.info.run_id})
    return {"mlflow_run_id": run.info.run_id, "mlflow_url": run_link(run)}


def log_ranking(sweep: Run, rows: list[Row], outcome: str, reason: str) -> None:
    """The best comes first, and the outcome is its."""
    best, count = rows[0], len(rows)
    shown = {name: column for name, column in shown_scores(best).items() if name != "holdout_loss"}
    titles = (title.capitalize() for title, _ in shown.values())
    ranking = table(["Rank", "Settings", *titles], (_cells(row, shown) for row in rows))
    winner = Headline(outcome.title(), f"The best of {count} is {best['label']}. {reason}")
    with connection() as client:
        if sweep.data.metrics.get(BEST_SCORE) != best[SCORE]:
            client.log_batch(sweep.info.run_id, [Metric(BEST_SCORE, best[SCORE], int(time.time() * 1000), 0)])
        describe_run(client, sweep.info.run_id, winner, {STANDING_TAG: f"sweep of {count}"}, ranking)
        client.log_dict(sweep.info.run_id, {"trials": rows}, "ranking.json")
        for row in rows[1:]:
            if row["mlflow_run_id"]:
                _mark_loser(client, row["mlflow_run_id"], f"rank {row['rank']} of {count}")


def _mark_loser(client: MlflowClient, run_id: str, standing: str) -> None:
    """One that has been to the gate keeps its verdict."""
    if not client.get_run(run_id).data.tags.get(VERSION_TAG):
        loser = Headline(standing.capitalize(), "Only the best of a sweep goes to the gate.")
        describe_run(client, run_id, loser, {STANDING_TAG: standing})


def _cells(row: Row, shown: dict[str, tuple[str, str]]) -> list[str]:
    label = as_text(shortened(row["label"], 200))
    if row["error"]:
        return ["failed", label, as_text(shortened(row["error"], 200)), *[""] * (len(shown) - 1)]
    return [str(row["rank"]), f"[{label}](#{row['mlflow_url'].partition('#')[2]})", *score_cells(row, shown)]
