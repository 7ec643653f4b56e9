"""A registered version as the base of another model: how that shows in MLflow, and what keeps it from being pruned."""

import json
from dataclasses import dataclass
from pathlib import Path

from mlflow import MlflowClient
from mlflow.entities.model_registry import ModelVersion

from lmkiln.tracking.client import all_pages, run_link, unless_missing
from lmkiln.tracking.registry import champion_of, model_folder, named_version

# On a child's run and version. The ancestors are NAME@VERSION, the nearest first.
PARENT_TAG = "lmkiln.parent"
PARENT_RUN_TAG = "lmkiln.parent_run"
ANCESTORS_TAG = "lmkiln.ancestors"
# The `pretrained` and `revision` of the first of them, whose licence the child inherits.
ORIGIN_TAG = "lmkiln.origin"
# On the parent's registered model, with a child's name: the version that this child was last given.
IN_USE_BY = "lmkiln.in_use_by."


@dataclass(frozen=True)
class Parent:
    name: str
    version: int
    folder: Path
    tags: dict[str, str]
    """For its child."""

    @property
    def ancestors(self) -> list[str]:
        return self.tags[ANCESTORS_TAG].split()


def find_parent(client: MlflowClient, name: str, label: str) -> Parent:
    version = named_version(client, name, label)
    own, run = f"{name}@{version.version}", version.run_id and unless_missing(client.get_run, version.run_id)
    base = {key: run.data.params.get(f"model.{key}") for key in ("pretrained", "revision")} if run else {}
    tags = {
        PARENT_TAG: own,
        ANCESTORS_TAG: f"{own} {version.tags.get(ANCESTORS_TAG, '')}".strip(),
        ORIGIN_TAG: version.tags.get(ORIGIN_TAG) or json.dumps(base),
        **({PARENT_RUN_TAG: run_link(run)} if run else {}),
    }
    return Parent(name, int(version.version), model_folder(client, version), tags)


def note_use(client: MlflowClient, parent: Parent, child: str) -> None:
    client.set_registered_model_tag(parent.name, IN_USE_BY + child, str(parent.version))


def is_in_use(client: MlflowClient, version: ModelVersion) -> bool:
    """By a child's latest run, which may still be training, or by a child's champion."""
    tags = client.get_registered_model(version.name).tags
    if any(key.startswith(IN_USE_BY) and number == str(version.version) for key, number in tags.items()):
        return True
    children = all_pages(client.search_model_versions, f"tags.`{PARENT_TAG}` = '{version.name}@{version.version}'")
    return any((best := champion_of(client, child.name)) and best.version == child.version for child in children)
