"""`lmkiln publish`: any model, outside a run."""

from pathlib import Path
from typing import Any

from lmkiln.errors import KilnError
from lmkiln.publishing.release import Release
from lmkiln.recipe.loading import load_settings
from lmkiln.sources.repos import resolve_repo
from lmkiln.tasks.named_model import name_and_label
from lmkiln.tasks.publish import last_settings, publish_champion


def publish_model(model: str, repo: str, stated: dict[str, Any], dry_run: bool, out: Path | None) -> dict[str, Any]:
    if out and not dry_run:
        raise KilnError("--out names the folder of a dry run. Add --dry-run, or leave it out.")
    stated = {key: value for key, value in stated.items() if value is not None} | {"repo": repo}
    settings = load_settings({"publish": stated}).publish
    from lmkiln.publishing.dry_run import write_folder
    from lmkiln.publishing.upload import upload

    if registered := name_and_label(model):
        name, label = registered
        release = _registered(name, label)
        settings = load_settings({"publish": _card_settings(name, release) | stated}).publish
        if label == "champion" and not dry_run:
            return publish_champion(name, settings).summary()
    elif "/" not in model and not Path(model).exists():
        raise KilnError(f"{model} is neither a folder nor a Hub id. For a registered model, write {model}@champion.")
    else:
        release = Release(resolve_repo(model))
    if dry_run:
        return {"repo": repo, "folder": str(write_folder(release, repo, settings, out))}
    return upload(release, repo, settings).summary()


def _registered(name: str, label: str) -> Release:
    from lmkiln.tracking.client import connection
    from lmkiln.tracking.published import release_of
    from lmkiln.tracking.registry import named_version

    with connection() as client:
        return release_of(client, named_version(client, name, label))


def _card_settings(name: str, release: Release) -> dict[str, Any]:
    """The card reads as it last did, or as the recipe says. Consent to go public is never inherited."""
    known = last_settings(name).model_dump(exclude_defaults=True) or release.recipe.get("publish", {})
    return known | {"private": True}
