"""Registered models: their versions, and which of them is the champion."""

from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory

from mlflow import MlflowClient
from mlflow.entities import LoggedModelOutput, Run
from mlflow.entities.model_registry import ModelVersion, RegisteredModel
from mlflow.exceptions import MlflowException

from lmkiln.errors import KilnError
from lmkiln.store.artifact import Artifact

CHAMPION = "champion"
CHECKSUM_TAG = "lmkiln.checksum"


def find_registered(client: MlflowClient, name: str) -> RegisteredModel | None:
    try:
        return client.get_registered_model(name)
    except MlflowException as error:
        if error.error_code == "RESOURCE_DOES_NOT_EXIST":
            return None
        raise


def find_version(client: MlflowClient, name: str, model: Artifact, run_id: str) -> ModelVersion | None:
    query = f"name = '{name}' AND run_id = '{run_id}' AND tags.`{CHECKSUM_TAG}` = '{model.checksum}'"
    return next(iter(client.search_model_versions(query, max_results=1)), None)


def champion_of(client: MlflowClient, name: str) -> ModelVersion | None:
    registered = find_registered(client, name)
    return client.get_model_version_by_alias(name, CHAMPION) if registered and CHAMPION in registered.aliases else None


def add_version(client: MlflowClient, name: str, run: Run, model: Artifact, tags: dict[str, str]) -> ModelVersion:
    """The model is copied, so pruning the store never breaks it."""
    run_id = run.info.run_id
    logged = client.create_logged_model(run.info.experiment_id, name="model", source_run_id=run_id)
    with TemporaryDirectory() as scratch:
        _save_flavored(model.path, Path(scratch))
        client.log_model_artifacts(logged.model_id, scratch)
    client.finalize_logged_model(logged.model_id, "READY")
    client.log_outputs(run_id, [LoggedModelOutput(logged.model_id, step=0)])
    if not find_registered(client, name):
        client.create_registered_model(name)
    tags = tags | {CHECKSUM_TAG: model.checksum}
    return client.create_model_version(name, logged.artifact_location, run_id, tags, model_id=logged.model_id)


def named_version(client: MlflowClient, name: str, label: str) -> ModelVersion:
    """`label` is a version's number, an alias or "latest"."""
    if not (registered := find_registered(client, name)):
        known = ", ".join(model.name for model in client.search_registered_models()) or "none yet"
        raise KilnError(f"No model {name} is registered. The registered ones are: {known}.")
    numbers = sorted(int(found.version) for found in client.search_model_versions(f"name = '{registered.name}'"))
    labels = (
        {str(number): number for number in numbers} | registered.aliases | ({"latest": numbers[-1]} if numbers else {})
    )
    if label not in labels:
        raise KilnError(f"{name} has no version {label}. It has {', '.join(labels) or 'none'}.")
    return client.get_model_version(name, str(labels[label]))


def model_folder(client: MlflowClient, chosen: ModelVersion) -> Path:
    """The exported folder inside MLflow's own wrapping. A local one is not copied."""
    from mlflow.artifacts import download_artifacts

    place = client.get_model_version_download_uri(chosen.name, chosen.version)
    return Path(download_artifacts(artifact_uri=f"{place}/model", tracking_uri=client.tracking_uri))


def _save_flavored(model: Path, target: Path) -> None:
    from mlflow.transformers import save_model

    requirements = [f"{name}=={version(name).partition('+')[0]}" for name in ("torch", "transformers")]
    save_model(str(model), str(target), task="text-generation", pip_requirements=requirements)
    # MLflow writes a guess at a Hub address into this, made from the local path.
    (target / "LICENSE.txt").unlink(missing_ok=True)
