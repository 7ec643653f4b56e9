"""From a folder, a Hub id or NAME@champion to the files of a model."""

from pathlib import Path

from lmkiln.sources.repos import Repo, resolve_repo


def name_and_label(model: str) -> tuple[str, str] | None:
    """Of a registered model. A folder may have an @ in its name too."""
    name, at, label = model.partition("@")
    return (name, label) if at and not Path(model).exists() else None


def resolve_model(model: str) -> Repo:
    if not (registered := name_and_label(model)):
        return resolve_repo(model)
    from lmkiln.tracking.client import connection
    from lmkiln.tracking.registry import model_folder, named_version

    with connection() as client:
        return resolve_repo(str(model_folder(client, named_version(client, *registered))))
