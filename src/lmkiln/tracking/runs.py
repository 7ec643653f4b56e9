"""One training key is one MLflow run, found by its tag."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import Param, Run, RunTag

from lmkiln.errors import KilnError
from lmkiln.services.mlflow_server import artifact_root
from lmkiln.store.folder import open_store

KEY_TAG = "lmkiln.training_key"
MOST_PARAMETER_CHARACTERS = 6000
PARAMETERS_PER_REQUEST = 100


@dataclass(frozen=True)
class RunDescription:
    name: str
    key: str
    parameters: dict[str, Any] = field(default_factory=dict)
    tags: dict[str, str] = field(default_factory=dict)
    texts: dict[str, str] = field(default_factory=dict)


def find_run(client: MlflowClient, name: str, key: str) -> Run | None:
    if not (experiment := client.get_experiment_by_name(name)):
        return None
    return next(
        iter(client.search_runs([experiment.experiment_id], f"tags.`{KEY_TAG}` = '{key}'", max_results=1)), None
    )


@contextmanager
def running(client: MlflowClient, description: RunDescription) -> Iterator[Run]:
    """The run, new or resumed, whose state follows how the block ends."""
    run = find_run(client, description.name, description.key) or _create_run(client, description)
    run_id, status = run.info.run_id, "KILLED"
    client.update_run(run_id, "RUNNING")
    try:
        _describe(client, run, description)
        yield run
        status = "FINISHED"
    except Exception:
        status = "FAILED"
        raise
    finally:
        client.set_terminated(run_id, status)


def log_parameters(client: MlflowClient, run_id: str, values: dict[str, Any]) -> None:
    """Parameters cannot change, so a resumed run keeps those that it began with."""
    known = client.get_run(run_id).data.params
    new = [Param(name, text[:MOST_PARAMETER_CHARACTERS]) for name, text in _flatten(values) if name not in known]
    for start in range(0, len(new), PARAMETERS_PER_REQUEST):
        client.log_batch(run_id, params=new[start : start + PARAMETERS_PER_REQUEST])


def _safe_key(name: str) -> str:
    """MLflow takes few characters in the name of a parameter."""
    return re.sub(r"[^\w.\- ]", "_", name)[:250]


def _describe(client: MlflowClient, run: Run, description: RunDescription) -> None:
    run_id = run.info.run_id
    log_parameters(client, run_id, description.parameters)
    client.log_batch(run_id, tags=[RunTag(name, value) for name, value in description.tags.items()])
    for file, text in description.texts.items():
        client.log_text(run_id, text, file)


def _create_run(client: MlflowClient, description: RunDescription) -> Run:
    name, key = description.name, description.key
    return client.create_run(_experiment_id(client, name), tags={KEY_TAG: key}, run_name=f"{name}-{key[:8]}")


def _experiment_id(client: MlflowClient, name: str) -> str:
    with open_store().lock("experiment", name):
        if not (experiment := client.get_experiment_by_name(name)):
            # Without this tag the UI opens in its GenAI mode, which hides training runs.
            tags = {"mlflow.experimentKind": "custom_model_development"}
            return client.create_experiment(name, (root := artifact_root()) and f"{root}/{name}", tags)
    if experiment.lifecycle_stage == "deleted":
        raise KilnError(
            f"The MLflow experiment {name} was deleted, and keeps its name. Give the recipe another name, or run "
            f"`mlflow experiments restore -x {experiment.experiment_id}`."
        )
    return experiment.experiment_id


def _flatten(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for name, value in values.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{name}.")
        elif value is not None:
            yield (
                _safe_key(f"{prefix}{name}"),
                value if isinstance(value, str) else json.dumps(value),
            )
