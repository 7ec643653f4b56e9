"""The recent runs, for `lmkiln runs`."""

from datetime import UTC, datetime
from itertools import islice
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import Run

from lmkiln.runtime.errors import KilnError, did_you_mean
from lmkiln.tracking.claims import close_abandoned_runs
from lmkiln.tracking.client import DEFAULT_EXPERIMENT_ID, all_pages, connection, run_link
from lmkiln.tracking.promotion import OUTCOME_TAG, OVERRIDE_TAG, VERDICT_TAG
from lmkiln.tracking.registry import champion_of
from lmkiln.tracking.results import VERSION_TAG
from lmkiln.tracking.review import SCORE
from lmkiln.tracking.runs import KEY_TAG
from lmkiln.tracking.sweeps import BEST_SCORE, STANDING_TAG

PAGE = 1000


def recent_runs(name: str | None, limit: int) -> list[dict[str, Any]]:
    """Newest first. A limit of 0 means all."""
    close_abandoned_runs()
    with connection() as client:
        names = _experiment_names(client, name)
        found = all_pages(
            client.search_runs,
            list(names),
            f"tags.`{KEY_TAG}` != ''",
            max_results=min(limit or PAGE, PAGE),
            order_by=["attributes.start_time DESC"],
        )
        runs = list(islice(found, limit or None))
        champions = (champion_of(client, names[each]) for each in {run.info.experiment_id for run in runs})
        crowned = {champion.run_id: int(champion.version) for champion in champions if champion}
    return [_fields(run, names[run.info.experiment_id], crowned.get(run.info.run_id)) for run in runs]


def _experiment_names(client: MlflowClient, name: str | None) -> dict[str, str]:
    names = {each.experiment_id: each.name for each in all_pages(client.search_experiments)}
    if name and name not in names.values():
        chosen_by_someone = (each for number, each in names.items() if number != DEFAULT_EXPERIMENT_ID)
        raise KilnError(f"MLflow has no runs of {name}. {did_you_mean(name, chosen_by_someone)}")
    return {number: each for number, each in names.items() if each == (name or each)}


def _fields(run: Run, name: str, champion_version: int | None) -> dict[str, Any]:
    tags, metrics = run.data.tags, run.data.metrics
    return {
        "name": name,
        "run_name": run.info.run_name,
        "started": datetime.fromtimestamp(run.info.start_time / 1000, UTC).isoformat(timespec="seconds"),
        "status": run.info.status.lower(),
        SCORE: metrics.get(SCORE, metrics.get(BEST_SCORE)),
        "model_version": champion_version or int(tags.get(VERSION_TAG) or 0) or None,
        "champion": champion_version is not None,
        "outcome": tags.get(OUTCOME_TAG) or tags.get(STANDING_TAG),
        "verdict": tags.get(VERDICT_TAG),
        "override": tags.get(OVERRIDE_TAG) or None,
        "mlflow_run_id": run.info.run_id,
        "mlflow_url": run_link(run),
    }
