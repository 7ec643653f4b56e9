"""Registered models: their versions, and which of them is the champion."""

from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import LoggedModelOutput, Run
from mlflow.entities.model_registry import ModelVersion, RegisteredModel
from mlflow.exceptions import MlflowException

from lmkiln.errors import KilnError
from lmkiln.store.artifact import Artifact, Counts
from lmkiln.store.keys import Unhashed
from lmkiln.store.stage import stage
from lmkiln.tracking.client import all_pages, unless_missing
from lmkiln.wording import listed

CHAMPION = "champion"
CHECKSUM_TAG = "lmkiln.checksum"
MODEL_ID_TAG = "lmkiln.model_id"


def find_registered(client: MlflowClient, name: str) -> RegisteredModel | None:
    return unless_missing(client.get_registered_model, name)


def find_version(client: MlflowClient, name: str, model: Artifact, run_id: str) -> ModelVersion | None:
    query = f"name = '{name}' AND run_id = '{run_id}' AND tags.`{CHECKSUM_TAG}` = '{model.checksum}'"
    return next(iter(client.search_model_versions(query, max_results=1)), None)


def champion_of(client: MlflowClient, name: str) -> ModelVersion | None:
    registered = find_registered(client, name)
    return client.get_model_version_by_alias(name, CHAMPION) if registered and CHAMPION in registered.aliases else None


def versions_of(client: MlflowClient, name: str, condition: str = "") -> list[ModelVersion]:
    """Oldest first. `condition` is a further part of MLflow's filter."""
    query = " AND ".join(filter(None, [f"name = '{name}'", condition]))
    return sorted(all_pages(client.search_model_versions, query), key=lambda each: int(each.version))


def add_version(
    client: MlflowClient, name: str, run: Run, model: Artifact, tags: dict[str, str], add_files: Callable[[Path], None]
) -> ModelVersion:
    """The model is copied, so pruning the store never breaks it. `add_files` is given the folder around it."""
    run_id = run.info.run_id
    logged = client.create_logged_model(run.info.experiment_id, name="model", source_run_id=run_id)
    with TemporaryDirectory() as scratch:
        _save_flavored(model.path, Path(scratch))
        add_files(Path(scratch))
        client.log_model_artifacts(logged.model_id, scratch)
    client.finalize_logged_model(logged.model_id, "READY")
    client.log_outputs(run_id, [LoggedModelOutput(logged.model_id, step=0)])
    _ensure_registered(client, name)
    tags = tags | {CHECKSUM_TAG: model.checksum, MODEL_ID_TAG: logged.model_id}
    return client.create_model_version(name, logged.artifact_location, run_id, tags, model_id=logged.model_id)


def remove_version(client: MlflowClient, chosen: ModelVersion) -> None:
    """MLflow only marks what it deletes, and would keep the files."""
    from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

    place = client.get_model_version_download_uri(chosen.name, chosen.version)
    # The version first, so that none is ever left without its files.
    client.delete_model_version(chosen.name, chosen.version)
    get_artifact_repository(place, tracking_uri=client.tracking_uri).delete_artifacts()
    client.delete_logged_model(chosen.tags[MODEL_ID_TAG])


def named_version(client: MlflowClient, name: str, label: str) -> ModelVersion:
    """`label` is a version's number, an alias or "latest"."""
    if not name or not (registered := find_registered(client, name)):
        names = ", ".join(model.name for model in all_pages(client.search_registered_models)) or "none yet"
        raise KilnError(f"No model {name} is registered. The registered ones are: {names}.")
    numbers = [str(each.version) for each in versions_of(client, registered.name)]
    labels = {**registered.aliases, **({"latest": numbers[-1]} if numbers else {}), **{n: n for n in numbers[::-1]}}
    if label not in labels:
        raise KilnError(f"{name} has no version {label}. It has {listed(list(labels))}.")
    return client.get_model_version(name, str(labels[label]))


def model_folder(client: MlflowClient, chosen: ModelVersion) -> Path:
    """The exported folder inside MLflow's own wrapping."""
    return version_folder(client, chosen, "model")


def version_folder(client: MlflowClient, chosen: ModelVersion, part: str) -> Path:
    """One on this machine is not copied. Any other is fetched once, into the store."""
    from mlflow.artifacts import download_artifacts
    from mlflow.utils.uri import is_local_uri

    place = f"{client.get_model_version_download_uri(chosen.name, chosen.version)}/{part}"
    if is_local_uri(place, is_tracking_or_registry_uri=False):
        return Path(download_artifacts(artifact_uri=place, tracking_uri=client.tracking_uri))
    identity = [chosen.name, str(chosen.version), chosen.creation_timestamp, part]
    return _fetched(identity, Unhashed((place, client.tracking_uri))).path / part


@stage("registered-model", version=1)
def _fetched(identity: list[Any], whence: Unhashed[tuple[str, str]], *, out: Path) -> Counts:
    from mlflow.artifacts import download_artifacts

    download_artifacts(artifact_uri=whence.value[0], dst_path=str(out), tracking_uri=whence.value[1])
    return {}


def _ensure_registered(client: MlflowClient, name: str) -> None:
    try:
        client.create_registered_model(name)
    except MlflowException as error:
        if error.error_code != "RESOURCE_ALREADY_EXISTS":
            raise


def _save_flavored(model: Path, target: Path) -> None:
    from mlflow.transformers import save_model

    requirements = [f"{name}=={version(name).partition('+')[0]}" for name in ("torch", "transformers")]
    save_model(str(model), str(target), task="text-generation", pip_requirements=requirements)
    # MLflow writes a guess at a Hub address into this, made from the local path.
    (target / "LICENSE.txt").unlink(missing_ok=True)
