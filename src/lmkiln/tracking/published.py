"""What MLflow knows of a version that is to be published, and where a model was last published."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

from mlflow import MlflowClient
from mlflow.entities.model_registry import ModelVersion

from lmkiln.evaluation.reference import REFERENCE_FILE, Reference
from lmkiln.publishing.release import SCORE_NAMES, Published, Release
from lmkiln.recipe.schema import Publishing
from lmkiln.recipe.yaml_text import parse_yaml
from lmkiln.sources.repos import resolve_repo
from lmkiln.tracking.parents import ORIGIN_TAG
from lmkiln.tracking.registry import GGUF_TAG, find_registered, model_folder
from lmkiln.tracking.review import RECIPE_FILE

PUBLISHED_TAG = "lmkiln.published"


@dataclass(frozen=True)
class Publication:
    settings: Publishing
    published: Published
    gguf: str | None


def last_publication(client: MlflowClient, name: str) -> Publication | None:
    model = find_registered(client, name)
    if not (saved := model and json.loads(model.tags.get(PUBLISHED_TAG, "null"))):
        return None
    published = replace(Published(**saved["published"]), cached=True)
    return Publication(Publishing(**saved["settings"]), published, saved.get("gguf"))


def record_publication(client: MlflowClient, name: str, publication: Publication) -> None:
    settings, published = publication.settings, publication.published
    saved = {"format": 1, "settings": settings.model_dump(exclude_defaults=True), "published": published.summary()}
    saved["gguf"] = publication.gguf
    client.set_registered_model_tag(name, PUBLISHED_TAG, json.dumps(saved, ensure_ascii=False))


def release_of(client: MlflowClient, version: ModelVersion) -> Release:
    model = replace(resolve_repo(str(model_folder(client, version))), name=f"{version.name}@{version.version}")
    metrics = client.get_run(version.run_id).data.metrics
    with TemporaryDirectory() as scratch:
        saved = Path(client.download_artifacts(version.run_id, RECIPE_FILE, scratch)).read_bytes()
    recipe, scores = parse_yaml(saved, f"The recipe of {model.name}"), {name: metrics[name] for name in SCORE_NAMES}
    if ORIGIN_TAG in version.tags:
        # A registered parent is no model that a reader could look up. What its line began with is.
        own = {key: value for key, value in recipe["model"].items() if key != "pretrained"}
        recipe["model"] = own | {key: value for key, value in json.loads(version.tags[ORIGIN_TAG]).items() if value}
    reference = reference_of(client, version)
    return Release(model, int(version.version), recipe, scores, reference, version.tags.get(GGUF_TAG))


def reference_of(client: MlflowClient, version: ModelVersion) -> Reference:
    with TemporaryDirectory() as scratch:
        return Reference.read(Path(client.download_artifacts(version.run_id, REFERENCE_FILE, scratch)))
