"""Which versions keep their weights. Every run keeps its scores, samples and verdict."""

from mlflow import MlflowClient
from mlflow.entities.model_registry import ModelVersion

from lmkiln.recipe.retraining import Keeping
from lmkiln.store.opening import open_store
from lmkiln.tracking.promotion import CROWNED_TAG, tag_run_of
from lmkiln.tracking.registry import CHAMPION, MODEL_ID_TAG, remove_version, versions_of

PRUNED_TAG = "lmkiln.pruned"


def prune_versions(client: MlflowClient, name: str, keeping: Keeping) -> list[int]:
    """Gives those that went. One that has an alias stays, and so does one that someone else registered."""
    with open_store().lock("register", name):
        aliases = {alias: str(number) for alias, number in client.get_registered_model(name).aliases.items()}
        ours = [
            version
            for version in versions_of(client, name)
            if MODEL_ID_TAG in version.tags and str(version.version) != aliases.get(CHAMPION)
        ]
        surplus = [
            *_but_last([version for version in ours if CROWNED_TAG in version.tags], keeping.keep_champions),
            *_but_last([version for version in ours if CROWNED_TAG not in version.tags], keeping.keep_rejected),
        ]
        going = [version for version in surplus if str(version.version) not in aliases.values()]
        for version in going:
            tag_run_of(client, version, {PRUNED_TAG: "true"})
            remove_version(client, version)
    return sorted(int(version.version) for version in going)


def _but_last(versions: list[ModelVersion], count: int | None) -> list[ModelVersion]:
    return [] if count is None else versions[::-1][count:]
