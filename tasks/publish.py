"""The publish task. It is an effect, so the Hub is asked whether it is done, not the store."""

from lmkiln.errors import KilnError
from lmkiln.publishing.release import Published
from lmkiln.recipe.publishing import Publishing
from lmkiln.store.opening import open_store
from lmkiln.store.stage import WouldBuild, is_looking_only
from lmkiln.tasks.stage_task import stage_task


def check_publishing(settings: Publishing) -> None:
    """Before any work, so that no night of training ends at a bad token."""
    if settings.repo and not is_looking_only():
        from lmkiln.publishing.access import check_access

        check_access(settings.repo, settings)


def publish(name: str, settings: Publishing, after: object = None) -> Published | None:
    """`after` is the result of the stage that may have changed the champion."""
    return _publish_task(after, name, settings) if settings.repo else None


def republish(name: str) -> Published | None:
    """Sends the champion to where this model was last published, if anywhere."""
    settings = last_settings(name)
    return publish_champion(name, settings) if settings.repo else None


def last_settings(name: str) -> Publishing:
    from lmkiln.tracking.client import connection
    from lmkiln.tracking.published import last_publication

    with connection() as client:
        last = last_publication(client, name)
    return last.settings if last else Publishing()


def publish_champion(name: str, settings: Publishing) -> Published:
    from lmkiln.publishing.upload import is_untouched, upload
    from lmkiln.tracking.client import connection
    from lmkiln.tracking.published import last_publication, record_publication, release_of
    from lmkiln.tracking.registry import champion_of

    # The champion is read under the lock, so of two runs the later one never sends the older model.
    with open_store().lock("publish", name), connection() as client:
        champion, last = champion_of(client, name), last_publication(client, name)
        wanted = champion and (settings, int(champion.version))
        if last and (last.settings, last.published.version) == wanted and is_untouched(last.published, settings):
            return last.published
        if is_looking_only():
            raise WouldBuild(f"{settings.repo} is not known to hold the champion")
        if not champion:
            raise KilnError(f"{name} has no champion to publish. Choose one with `lmkiln promote {name} VERSION`.")
        published = upload(release_of(client, champion), str(settings.repo), settings)
        record_publication(client, name, settings, published)
        return published


@stage_task("publish", str)
def _publish_task(after: object, name: str, settings: Publishing) -> Published:
    return publish_champion(name, settings)
