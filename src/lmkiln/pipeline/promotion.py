"""`lmkiln promote`: a champion chosen by hand."""

from collections.abc import Callable
from typing import Any

from lmkiln.pipeline.publishing import republish
from lmkiln.runtime.errors import KilnError
from lmkiln.tracking.client import connection, run_link
from lmkiln.tracking.promotion import promote
from lmkiln.tracking.registry import champion_of, named_version


def promote_version(name: str, label: str, announce: Callable[[str, str, int, str, str], None]) -> dict[str, Any]:
    with connection() as client:
        chosen = named_version(client, name, label)
        before, rolled_back = champion_of(client, name), promote(client, chosen)
        if not before or before.version != chosen.version:
            link = run_link(client.get_run(chosen.run_id)) if chosen.run_id else ""
            announce(name, "promoted", int(chosen.version), "Promoted by hand.", link)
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
