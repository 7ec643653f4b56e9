"""lmkiln promote."""


def promote(name: str, version: str) -> None:
    """Make a version of a registered model its champion."""
    from lmkiln.tracking import promotion
    from lmkiln.tracking.client import connection
    from lmkiln.tracking.registry import named_version

    with connection() as client:
        chosen = named_version(client, name, version)
        promotion.promote(client, chosen)
    print(f"{name}@champion is now version {chosen.version}.")
