"""Registered models: their versions, and which of them is the champion."""

import logging
import shutil
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import LoggedModelOutput, Run
from mlflow.entities.model_registry import ModelVersion, RegisteredModel
from mlflow.exceptions import MlflowException

from lmkiln.exports.gguf_export import MODELFILE, gguf_name
from lmkiln.runtime.errors import KilnError
from lmkiln.runtime.formatting import listed
from lmkiln.store.artifact import Artifact, Counts, content_checksum
from lmkiln.store.checksums import file_checksums, named_checksums, value_checksum
from lmkiln.store.opening import open_store
from lmkiln.store.stage import Unhashed, stage
from lmkiln.tracking.client import all_pages, unless_missing

log = logging.getLogger(__name__)

CHAMPION = "champion"
CHECKSUM_TAG = "lmkiln.checksum"
MODEL_ID_TAG = "lmkiln.model_id"
WEIGHTS_TAG = "lmkiln.weights"
# The folders of a version, and the stage whose artifact each is a copy of.
MODEL, LINEAGE, DATA, BASELINES = "model", "lmkiln", "data", "baselines"
STAGE_OF = {MODEL: "export", LINEAGE: "lineage", DATA: "data-record", BASELINES: "baselines"}
# A further folder, which can always be made again from the model. Its tag names the type.
GGUF, GGUF_TAG = "gguf", "lmkiln.gguf"
WEIGHT_FILES = ("*.safetensors", "*.gguf")


def find_registered(client: MlflowClient, name: str) -> RegisteredModel | None:
    return unless_missing(client.get_registered_model, name)


def find_version(client: MlflowClient, name: str, model: Artifact, run_id: str) -> ModelVersion | None:
    """The latest, since a model is entered again for each champion that it meets."""
    found = versions_of(client, name, f"run_id = '{run_id}' AND tags.`{CHECKSUM_TAG}` = '{model.checksum}'")
    return found[-1] if found else None


def champion_of(client: MlflowClient, name: str) -> ModelVersion | None:
    registered = find_registered(client, name)
    return client.get_model_version_by_alias(name, CHAMPION) if registered and CHAMPION in registered.aliases else None


def versions_of(client: MlflowClient, name: str, condition: str = "") -> list[ModelVersion]:
    """Oldest first. `condition` is a further part of MLflow's filter."""
    query = " AND ".join(filter(None, [f"name = '{name}'", condition]))
    return sorted(all_pages(client.search_model_versions, query), key=lambda each: int(each.version))


def add_version(
    client: MlflowClient, name: str, run: Run, parts: dict[str, Artifact], tags: dict[str, str]
) -> ModelVersion:
    """It has its own names for the parts' files, so pruning the store never breaks it."""
    run_id = run.info.run_id
    logged = client.create_logged_model(run.info.experiment_id, name="model", source_run_id=run_id)
    for part, artifact in parts.items():
        _put(_files_at(client, logged.artifact_location), part, artifact)
    client.finalize_logged_model(logged.model_id, "READY")
    client.log_outputs(run_id, [LoggedModelOutput(logged.model_id, step=0)])
    _ensure_registered(client, name)
    tags = tags | {_checksum_tag(part): artifact.checksum for part, artifact in parts.items()}
    tags |= {WEIGHTS_TAG: weights_checksum(parts[MODEL].path), MODEL_ID_TAG: logged.model_id}
    return client.create_model_version(name, logged.artifact_location, run_id, tags, model_id=logged.model_id)


def add_part(client: MlflowClient, chosen: ModelVersion, part: str, artifact: Artifact) -> None:
    _put(_files_of(client, chosen), part, artifact)
    client.set_model_version_tag(chosen.name, chosen.version, _checksum_tag(part), artifact.checksum)


def has_gguf(client: MlflowClient, chosen: ModelVersion, quantize: str) -> bool:
    if chosen.tags.get(GGUF_TAG) != quantize:
        return False
    there = {file.path for file in _files_of(client, chosen).list_artifacts(GGUF)}
    return there >= {f"{GGUF}/{name}" for name in (gguf_name(quantize), MODELFILE)}


def set_gguf(client: MlflowClient, chosen: ModelVersion, quantize: str, artifact: Artifact) -> None:
    """It takes the place of one of another type."""
    files = _files_of(client, chosen)
    _put(files, GGUF, artifact)
    client.set_model_version_tag(chosen.name, chosen.version, GGUF_TAG, quantize)
    if (earlier := chosen.tags.get(GGUF_TAG, quantize)) != quantize:
        files.delete_artifacts(f"{GGUF}/{gguf_name(earlier)}")


def has_part(chosen: ModelVersion, part: str) -> bool:
    return _checksum_tag(part) in chosen.tags


def drop_part(client: MlflowClient, chosen: ModelVersion, part: str) -> None:
    if has_part(chosen, part):
        client.delete_model_version_tag(chosen.name, chosen.version, _checksum_tag(part))


def stored_copy(chosen: ModelVersion, part: str) -> Artifact | None:
    return (
        open_store().with_checksum(STAGE_OF[part], chosen.tags[_checksum_tag(part)]) if has_part(chosen, part) else None
    )


def weights_checksum(model: Path) -> str:
    """The same whatever the sampling defaults, and wherever the folder was copied."""
    return value_checksum(file_checksums(sorted(model.glob("model*.safetensors"))))[:32]


def remove_version(client: MlflowClient, chosen: ModelVersion) -> None:
    """MLflow only marks what it deletes, and would keep the files."""
    files = _files_of(client, chosen)
    # The version first, so that none is ever left without its files.
    client.delete_model_version(chosen.name, chosen.version)
    files.delete_artifacts()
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
    return version_folder(client, chosen, MODEL)


def version_folder(client: MlflowClient, chosen: ModelVersion, part: str) -> Path:
    """One on this machine is not copied. Any other is fetched once, into the store."""
    from mlflow.artifacts import download_artifacts
    from mlflow.utils.uri import is_local_uri

    restore_if_lost(client, chosen, part)
    place = f"{client.get_model_version_download_uri(chosen.name, chosen.version)}/{part}"
    if is_local_uri(place, is_tracking_or_registry_uri=False):
        return Path(download_artifacts(artifact_uri=place, tracking_uri=client.tracking_uri))
    identity = [chosen.name, str(chosen.version), chosen.creation_timestamp, part]
    return _fetched(identity, Unhashed((place, client.tracking_uri))).path / part


def restore_if_lost(client: MlflowClient, chosen: ModelVersion, part: str) -> None:
    if not has_part(chosen, part) or _is_whole(_files_of(client, chosen), chosen, part):
        return
    lost = f"MLflow's artifacts have lost files of {chosen.name} version {chosen.version}, in its folder {part}"
    if not (kept := stored_copy(chosen, part)):
        raise KilnError(
            f"{lost}, and the store no longer has them.\n"
            f"Restore {chosen.source}, or choose another champion with `lmkiln promote {chosen.name} VERSION`."
        )
    add_part(client, chosen, part, kept)
    log.warning("%s. They are restored from the store.", lost)


def _is_whole(files: Any, chosen: ModelVersion, part: str) -> bool:
    """On this machine by their checksums. Elsewhere by their names, since reading them would take long."""
    if not (root := _local_folder(files)):
        names = [file.path for file in files.list_artifacts(part)]
        return any(name.endswith(".safetensors") for name in names) if part == MODEL else bool(names)
    folder = root / part
    names = sorted(path.relative_to(folder).as_posix() for path in folder.rglob("[!.]*") if path.is_file())
    if content_checksum(found := named_checksums(folder, names), ()) == chosen.tags[_checksum_tag(part)]:
        return True
    # Someone may have added a file.
    if kept := stored_copy(chosen, part):
        own = [path.relative_to(kept.path).as_posix() for path in kept.path.rglob("*") if path.is_file()]
        return named_checksums(kept.path, own).items() <= found.items()
    return part == MODEL and weights_checksum(folder) == chosen.tags[WEIGHTS_TAG] and "config.json" in found


def _checksum_tag(part: str) -> str:
    return CHECKSUM_TAG if part == MODEL else f"{CHECKSUM_TAG}.{part}"


def _files_of(client: MlflowClient, chosen: ModelVersion) -> Any:
    return _files_at(client, client.get_model_version_download_uri(chosen.name, chosen.version))


def _files_at(client: MlflowClient, place: str) -> Any:
    from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

    return get_artifact_repository(place, tracking_uri=client.tracking_uri)


def _local_folder(files: Any) -> Path | None:
    from mlflow.utils.file_utils import local_file_uri_to_path
    from mlflow.utils.uri import is_local_uri

    is_local = is_local_uri(files.artifact_uri, is_tracking_or_registry_uri=False)
    return Path(local_file_uri_to_path(files.artifact_uri)) if is_local else None


def _put(files: Any, part: str, artifact: Artifact) -> None:
    """Weights go around MLflow's flavor, which would copy them twice."""
    weights = [path for pattern in WEIGHT_FILES for path in artifact.path.rglob(pattern)]
    with TemporaryDirectory() as scratch:
        small, laid_out = Path(scratch, "small"), Path(scratch, "laid-out")
        shutil.copytree(artifact.path, small / part, ignore=shutil.ignore_patterns(*WEIGHT_FILES))
        if part == MODEL:
            _save_flavored(small / part, laid_out, sum(path.stat().st_size for path in weights))
        files.log_artifacts(str(laid_out if part == MODEL else small))
    for path in weights:
        name = part / path.relative_to(artifact.path)
        if not ((root := _local_folder(files)) and _linked(path, root / name)):
            files.log_artifact(str(path), name.parent.as_posix())


def _linked(source: Path, target: Path) -> bool:
    """A hard link is as much the file as its first name, and outlives that. Another file system refuses one."""
    target.parent.mkdir(parents=True, exist_ok=True)
    target.unlink(missing_ok=True)
    try:
        target.hardlink_to(source)
    except OSError:
        return False
    return True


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


def _save_flavored(model: Path, target: Path, absent_bytes: int) -> None:
    from mlflow.models import Model
    from mlflow.transformers import save_model

    requirements = [f"{name}=={version(name).partition('+')[0]}" for name in ("torch", "transformers")]
    save_model(str(model), str(target), task="text-generation", pip_requirements=requirements)
    described = Model.load(target)
    described.model_size_bytes += absent_bytes
    # MLflow's own loader would echo the prompt, and its signature would refuse a chat.
    described.flavors["python_function"] |= {"loader_module": "lmkiln.tracking.serving", "data": MODEL}
    described.signature = None
    described.save(target / "MLmodel")
    # MLflow writes a guess at a Hub address into this, made from the local path.
    (target / "LICENSE.txt").unlink(missing_ok=True)
