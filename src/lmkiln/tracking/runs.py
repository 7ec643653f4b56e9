"""MLflow runs, found by their training key.

A run is continued until it finishes, and is then a record. If its weights are evaluated in another way, or trained
again after they were pruned, that is a new run with the same key.
"""

import json
import platform
import re
import shutil
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass, field
from importlib.metadata import version
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import Dataset, DatasetInput, InputTag, Param, Run, RunTag
from mlflow.exceptions import MlflowException
from mlflow.utils.validation import MAX_DATASET_NAME_SIZE, MAX_ENTITY_KEY_LENGTH, MAX_PARAM_VAL_LENGTH

from lmkiln.runtime.environment import project_folder
from lmkiln.runtime.errors import KilnError
from lmkiln.runtime.formatting import shortened
from lmkiln.store.checksums import value_checksum
from lmkiln.tracking.client import SWEEP_TAG, find_experiment, require_mlflow_3
from lmkiln.tracking.description import describe_run
from lmkiln.tracking.review import Headline
from lmkiln.tracking.server import artifact_root, external_tracking_uri

KEY_TAG = "lmkiln.training_key"
EVALUATION_TAG = "lmkiln.evaluation"
HOLDER_TAG = "lmkiln.holder"

LIBRARIES = ("lmkiln", "torch", "transformers", "tokenizers", "accelerate", "prefect", "mlflow")


@dataclass(frozen=True)
class DataSet:
    context: str
    places: list[str]
    checksum: str
    profile: dict[str, int]


@dataclass(frozen=True)
class RunDescription:
    parameters: dict[str, Any] = field(default_factory=dict)
    tags: dict[str, str] = field(default_factory=dict)
    texts: dict[str, str] = field(default_factory=dict)
    data_sets: list[DataSet] = field(default_factory=list)


def runs_of(client: MlflowClient, name: str, key: str) -> list[Run]:
    """Oldest first."""
    experiment = find_experiment(client, name)
    return client.search_runs([experiment.experiment_id], f"tags.`{KEY_TAG}` = '{key}'")[::-1] if experiment else []


def finished_run(client: MlflowClient, name: str, key: str, evaluation: str | None = None) -> Run | None:
    """The first that has these weights, and that evaluation of them if one is named."""
    finished = (run for run in runs_of(client, name, key) if run.info.status == "FINISHED")
    return next((run for run in finished if evaluation in (None, run.data.tags.get(EVALUATION_TAG))), None)


def start_run(client: MlflowClient, name: str, key: str, holder: str, description: RunDescription) -> Run:
    """A new run, or the one that an earlier attempt left. A sweep has one run, since its trials are the records."""
    tags, experiment_id = {KEY_TAG: key, HOLDER_TAG: holder}, _experiment_id(client, name)
    if external_tracking_uri():
        require_mlflow_3(client, experiment_id)
    open_runs = (
        run for run in runs_of(client, name, key) if run.info.status != "FINISHED" or SWEEP_TAG in run.data.tags
    )
    if run := next(open_runs, None):
        set_tags(client, run.info.run_id, tags)
        client.update_run(run.info.run_id, "RUNNING")
    else:
        run = client.create_run(experiment_id, tags=tags, run_name=name)
    run_id = run.info.run_id
    client.log_batch(run_id, params=_new_parameters(run, description.parameters), tags=_tags(description.tags))
    if description.data_sets and not run.inputs.dataset_inputs:
        _log_inputs(client, run_id, list(map(_input, description.data_sets)))
    for file, text in description.texts.items():
        client.log_text(run_id, _storable(text), file)
    return client.get_run(run_id)


def end_run(client: MlflowClient, name: str, key: str, holder: str, status: str, cause: str) -> None:
    """Unless another process has taken the run over since."""
    for run in runs_of(client, name, key):
        if run.data.tags.get(HOLDER_TAG) == holder:
            client.set_terminated(run.info.run_id, status)
            if status != "FINISHED":
                describe_run(client, run.info.run_id, Headline(status.title(), cause))


def set_tags(client: MlflowClient, run_id: str, tags: dict[str, str]) -> None:
    client.log_batch(run_id, tags=_tags(tags))


def log_parameters(client: MlflowClient, run_id: str, values: dict[str, Any]) -> None:
    client.log_batch(run_id, params=_new_parameters(client.get_run(run_id), values))


def _new_parameters(run: Run, values: dict[str, Any]) -> list[Param]:
    """Parameters cannot change, so a resumed run keeps those that it began with."""
    return [Param(name, text) for name, text in dict(_flatten(values)).items() if name not in run.data.params]


def _flatten(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for name, value in values.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{name}.")
        elif value is not None:
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            # MLflow takes few characters in a name.
            key = re.sub(r"[^\w.\- ]", "_", f"{prefix}{name}")
            yield _fitted(key, MAX_ENTITY_KEY_LENGTH), _fitted(_storable(text), MAX_PARAM_VAL_LENGTH)


def _fitted(text: str, most: int) -> str:
    """Two texts that differ only past the cut still differ."""
    return text if len(text) <= most else f"{text[: most - 12]}... {value_checksum(text)[:8]}"


def _storable(text: str) -> str:
    """PostgreSQL takes no NUL, and UTF-8 no file name that was in another encoding."""
    return text.replace("\0", r"\0").encode(errors="backslashreplace").decode()


def _tags(tags: dict[str, str]) -> list[RunTag]:
    return [RunTag(name, _storable(value)) for name, value in tags.items()]


def _log_inputs(client: MlflowClient, run_id: str, inputs: list[DatasetInput]) -> None:
    """MLflow looks a data set up and then inserts it, so another run can come between: once for each data set."""
    for _ in inputs:
        try:
            return client.log_inputs(run_id, inputs)
        except MlflowException as error:
            if error.error_code != "BAD_REQUEST":
                raise
    return client.log_inputs(run_id, inputs)


def _input(data: DataSet) -> DatasetInput:
    first, *others = map(_storable, data.places)
    name = first.rstrip("/").rpartition("/")[2] + (f" and {len(others):,} more" if others else "")
    kind, source = ("external", "url") if "://" in first else ("local", "uri")
    dataset = Dataset(
        shortened(name, MAX_DATASET_NAME_SIZE) or "data",
        data.checksum[:32],
        kind,
        json.dumps({source: shortened(first, 4000)}),
        profile=json.dumps(data.profile),
    )
    return DatasetInput(dataset, [InputTag("mlflow.data.context", data.context)])


def _experiment_id(client: MlflowClient, name: str) -> str:
    if not (experiment := find_experiment(client, name)):
        # Without this tag the UI opens in its GenAI mode, which hides training runs.
        tags = {"mlflow.experimentKind": "custom_model_development"}
        try:
            return client.create_experiment(name, (root := artifact_root()) and f"{root}/{name}", tags)
        except MlflowException:
            # Another run, here or on another machine, may have been first.
            if not (experiment := find_experiment(client, name)):
                raise
    if experiment.lifecycle_stage == "deleted":
        raise KilnError(
            f"The MLflow experiment {name} was deleted, and keeps its name. Give the recipe another name, or run "
            f"`mlflow experiments restore -x {experiment.experiment_id}`."
        )
    return experiment.experiment_id


def code_tags() -> dict[str, str]:
    tags = {f"version.{name}": version(name) for name in LIBRARIES} | {"version.python": platform.python_version()}
    if commit := _git("rev-parse", "--verify", "HEAD"):
        has_changes = bool(_git("status", "--porcelain", "--untracked-files=no"))
        tags |= {"mlflow.source.git.commit": commit, "mlflow.source.git.dirty": str(has_changes).lower()}
    return tags


def _git(*arguments: str) -> str:
    if not shutil.which("git"):
        return ""
    return subprocess.run(["git", *arguments], cwd=project_folder(), capture_output=True, text=True).stdout.strip()
