"""`lmkiln promote`: a champion chosen by hand."""

from typing import Any

from lmkiln.errors import KilnError
from lmkiln.tasks.publish import republish
from lmkiln.tracking.client import connection
from lmkiln.tracking.promotion import promote
from lmkiln.tracking.registry import named_version


def promote_version(name: str, label: str) -> dict[str, Any]:
    with connection() as client:
        chosen = named_version(client, name, label)
        rolled_back = promote(client, chosen)
    try:
        published = republish(name)
    except KilnError as error:
        raise KilnError(
            f"{name}@champion is now version {chosen.version}, but the Hub still has the one before. "
            f"The same command tries again.\n{error}"
        ) from error
    return {
        "name": name,
        "champion_version": int(chosen.version),
        "rolled_back": rolled_back,
        "published": published and published.summary(),
    }
