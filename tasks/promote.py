"""`lmkiln promote`: a champion chosen by hand."""

from typing import Any

from lmkiln.errors import KilnError
from lmkiln.services.prefect_http import model_event, send_event
from lmkiln.tasks.publish import republish
from lmkiln.tracking.client import connection, run_link
from lmkiln.tracking.promotion import promote
from lmkiln.tracking.registry import champion_of, named_version


def promote_version(name: str, label: str) -> dict[str, Any]:
    with connection() as client:
        chosen = named_version(client, name, label)
        before, rolled_back = champion_of(client, name), promote(client, chosen)
        if not before or before.version != chosen.version:
            link = run_link(client.get_run(chosen.run_id)) if chosen.run_id else ""
            send_event(model_event(name, "promoted", int(chosen.version), "Promoted by hand.", link))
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
