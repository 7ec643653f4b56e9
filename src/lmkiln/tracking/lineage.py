"""What a version carries beside its model, for those that come after it. None of it is published."""

import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from mlflow import MlflowClient
from mlflow.entities.model_registry import ModelVersion
from pydantic import BaseModel, ValidationError

from lmkiln.data.templates import FittedCondition
from lmkiln.evaluation.data_record import (
    Baseline,
    BaseRun,
    Records,
    read_baselines,
    read_records,
    stored_baselines,
    stored_records,
)
from lmkiln.runtime.errors import KilnError
from lmkiln.store.artifact import Artifact, Counts
from lmkiln.store.stage import Unhashed, stage
from lmkiln.tokenizer.stages import TokenizerFiles
from lmkiln.tracking.client import all_pages
from lmkiln.tracking.registry import (
    BASELINES,
    DATA,
    LINEAGE,
    WEIGHTS_TAG,
    add_part,
    has_part,
    version_folder,
    weights_checksum,
)

LINEAGE_FILE = "pedigree.json"


class Lineage(BaseModel):
    """What retraining may take over."""

    format: Literal[1, 2] = 2
    """Format 1 also has holdout rules, in place of a record of the data."""
    conditions: dict[str, FittedCondition]
    plan: dict[str, Any]
    """How it was trained, with every default resolved."""
    tokenizer_checksum: str
    tokenizer_counts: dict[str, Any]
    tokenizer_request: str
    """The checksum of what its recipe asked for."""
    model_request: str
    base_run: BaseRun | None = None
    """Its own training, or the one that it went on from under `retrain.start: auto`."""
    file_sizes: dict[str, dict[str, int]] = {}
    """By part."""


@stage("lineage", version=1)
def stored_lineage(lineage: Lineage, tokenizer: Artifact, *, out: Path) -> Counts:
    # The model's own copy of the tokenizer may have been adjusted for transformers.
    shutil.copytree(tokenizer.path, out / "tokenizer")
    (out / LINEAGE_FILE).write_text(lineage.model_dump_json(), "utf-8")
    return {}


def lineage_of(client: MlflowClient, version: ModelVersion) -> Lineage | None:
    """None for a version that lmkiln did not register."""
    if WEIGHTS_TAG not in version.tags:
        return None
    path = version_folder(client, version, LINEAGE) / LINEAGE_FILE
    try:
        return Lineage.model_validate_json(path.read_bytes())
    except (ValidationError, FileNotFoundError):
        raise KilnError(
            f"The {LINEAGE_FILE} of {version.name} version {version.version} is damaged, or a newer lmkiln wrote it.\n"
            f"Upgrade, or choose another champion with `lmkiln promote {version.name} VERSION`."
        ) from None


def records_of(client: MlflowClient, version: ModelVersion) -> Records:
    """None for a version of format 1, until it is given one."""
    return read_records(version_folder(client, version, DATA)) if has_part(version, DATA) else {}


def add_records(client: MlflowClient, version: ModelVersion, records: Records) -> None:
    add_part(client, version, DATA, stored_records(records))


def baselines_of(client: MlflowClient, version: ModelVersion) -> list[Baseline]:
    return read_baselines(version_folder(client, version, BASELINES)) if has_part(version, BASELINES) else []


def add_baselines(client: MlflowClient, version: ModelVersion, baselines: list[Baseline]) -> None:
    add_part(client, version, BASELINES, stored_baselines(baselines))


def version_with_weights(client: MlflowClient, model: Path) -> ModelVersion | None:
    """Of any name, so it is found also where a recipe names its folder as model.pretrained."""
    return next(all_pages(client.search_model_versions, f"tags.`{WEIGHTS_TAG}` = '{weights_checksum(model)}'"), None)


def tokenizer_of(client: MlflowClient, version: ModelVersion, lineage: Lineage) -> TokenizerFiles:
    """It has the checksum that it had then, so the shards that it tokenized are found again."""
    folder = version_folder(client, version, LINEAGE) / "tokenizer"
    return replace(_restored(lineage.tokenizer_checksum, Unhashed((folder, lineage.tokenizer_counts))), cached=True)


@stage("champion-tokenizer", version=1, result=TokenizerFiles)
def _restored(checksum: str, original: Unhashed[tuple[Path, Counts]], *, out: Path) -> Counts:
    folder, counts = original.value
    shutil.copytree(folder, out, dirs_exist_ok=True)
    return counts
