"""Sends a model to the Hub: the champion after a run or a promotion, or any model by hand.

Publishing is not cached: the Hub is asked whether the model is already there.
"""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from lmkiln.pipeline.model_names import name_and_label
from lmkiln.publishing.release import Published, Release
from lmkiln.recipe.loading import load_settings
from lmkiln.recipe.schema import Publishing
from lmkiln.runtime.errors import KilnError
from lmkiln.sources.repos import resolve_repo
from lmkiln.store.opening import open_store
from lmkiln.store.stage import WouldBuild

if TYPE_CHECKING:
    from lmkiln.tracking.client import MlflowClient


def check_publishing(settings: Publishing) -> None:
    """Before any work, so that no night of training ends at a bad token."""
    if settings.repo:
        from lmkiln.publishing.access import check_access

        check_access(settings.repo, settings)


def find_publication(name: str, settings: Publishing) -> Published:
    from lmkiln.tracking.client import connection

    with connection() as client:
        if published := _still_there(client, name, settings):
            return published
    raise WouldBuild(f"{settings.repo} is not known to hold the champion")


def publish_champion(name: str, settings: Publishing) -> Published:
    from lmkiln.publishing.upload import upload
    from lmkiln.tracking.client import connection
    from lmkiln.tracking.published import Publication, record_publication, release_of
    from lmkiln.tracking.registry import champion_of

    # The champion is read under the lock, so of two runs the later one never sends the older model.
    with open_store().lock("publish", name), connection() as client:
        if published := _still_there(client, name, settings):
            return published
        if not (champion := champion_of(client, name)):
            raise KilnError(f"{name} has no champion to publish. Choose one with `lmkiln promote {name} VERSION`.")
        published = upload(release := release_of(client, champion), str(settings.repo), settings)
        record_publication(client, name, Publication(settings, published, release.gguf))
        return published


def _still_there(client: "MlflowClient", name: str, settings: Publishing) -> Published | None:
    from lmkiln.publishing.upload import is_untouched
    from lmkiln.tracking.published import last_publication
    from lmkiln.tracking.registry import GGUF_TAG, champion_of

    champion, last = champion_of(client, name), last_publication(client, name)
    wanted = champion and (settings, int(champion.version), champion.tags.get(GGUF_TAG))
    if last and (last.settings, last.published.version, last.gguf) == wanted and is_untouched(last.published, settings):
        return last.published
    return None


def republish(name: str) -> Published | None:
    """Sends the champion to where this model was last published, if anywhere."""
    settings = _last_settings(name)
    return publish_champion(name, settings) if settings.repo else None


def _last_settings(name: str) -> Publishing:
    from lmkiln.tracking.client import connection
    from lmkiln.tracking.published import last_publication

    with connection() as client:
        last = last_publication(client, name)
    return last.settings if last else Publishing()


def publish_model(model: str, repo: str, stated: dict[str, Any], dry_run: bool, out: Path | None) -> dict[str, Any]:
    if out and not dry_run:
        raise KilnError("--out names the folder of a dry run. Add --dry-run, or leave it out.")
    stated = {key: value for key, value in stated.items() if value is not None} | {"repo": repo}
    settings = load_settings({"publish": stated}).publish
    from lmkiln.publishing.upload import upload, write_folder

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
    known = _last_settings(name).model_dump(exclude_defaults=True) or release.recipe.get("publish", {})
    return known | {"private": True}
