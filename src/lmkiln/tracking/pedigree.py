"""What a version carries for those that come after it: what it never trained on, and what they may take over."""

import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from mlflow import MlflowClient
from mlflow.entities.model_registry import ModelVersion
from pydantic import BaseModel, ValidationError

from lmkiln.corpus.conditions import FittedCondition
from lmkiln.corpus.holdout_rules import HoldoutRule
from lmkiln.errors import KilnError
from lmkiln.store.artifact import Artifact, Counts
from lmkiln.store.checksums import file_checksums, value_checksum
from lmkiln.store.keys import Unhashed
from lmkiln.store.stage import stage
from lmkiln.tracking.registry import version_folder, versions_of

WEIGHTS_TAG = "lmkiln.weights"
# Beside the model's folder and not in it, so that it is never published.
FOLDER = "lmkiln"
PEDIGREE_FILE = "pedigree.json"


class Pedigree(BaseModel):
    format: Literal[1] = 1
    rules: list[HoldoutRule]
    """Its own, then those of the versions whose weights it started from."""
    conditions: dict[str, FittedCondition]
    plan: dict[str, Any]
    """How it was trained, with every default resolved."""
    tokenizer_checksum: str
    tokenizer_counts: dict[str, Any]
    tokenizer_request: str
    """The checksum of what its recipe asked for."""
    model_request: str

    def save(self, tokenizer: Artifact, around_model: Path) -> None:
        # The model's own copy of the tokenizer may have been adjusted for transformers.
        shutil.copytree(tokenizer.path, around_model / FOLDER / "tokenizer")
        (around_model / FOLDER / PEDIGREE_FILE).write_text(self.model_dump_json(), "utf-8")


def pedigree_of(client: MlflowClient, version: ModelVersion) -> Pedigree | None:
    """None for a version that lmkiln did not register."""
    if WEIGHTS_TAG not in version.tags:
        return None
    path = version_folder(client, version, FOLDER) / PEDIGREE_FILE
    try:
        return Pedigree.model_validate_json(path.read_bytes())
    except (ValidationError, FileNotFoundError):
        raise KilnError(
            f"The {PEDIGREE_FILE} of {version.name} version {version.version} is damaged, or a newer lmkiln wrote it.\n"
            f"Upgrade, or choose another champion with `lmkiln promote {version.name} VERSION`."
        ) from None


def weights_checksum(model: Path) -> str:
    """The same whatever the sampling defaults, and wherever the folder was copied."""
    return value_checksum(file_checksums(sorted(model.glob("model*.safetensors"))))[:32]


def ancestors_rules(client: MlflowClient, name: str, start: Path) -> list[HoldoutRule]:
    """Found by the weights, so it holds also where a recipe names an earlier version as model.pretrained."""
    parents = versions_of(client, name, f"tags.`{WEIGHTS_TAG}` = '{weights_checksum(start)}'")
    return pedigree.rules if parents and (pedigree := pedigree_of(client, parents[-1])) else []


def tokenizer_of(client: MlflowClient, version: ModelVersion, pedigree: Pedigree) -> Artifact:
    """It has the checksum that it had then, so the shards that it tokenized are found again."""
    folder = version_folder(client, version, FOLDER) / "tokenizer"
    return replace(_restored(pedigree.tokenizer_checksum, Unhashed((folder, pedigree.tokenizer_counts))), cached=True)


@stage("champion-tokenizer", version=1)
def _restored(checksum: str, original: Unhashed[tuple[Path, Counts]], *, out: Path) -> Counts:
    folder, counts = original.value
    shutil.copytree(folder, out, dirs_exist_ok=True)
    return counts
