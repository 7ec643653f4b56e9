"""lmkiln promote."""

from typing import Annotated

import typer

from lmkiln import api
from lmkiln.cli.output import JsonOption, print_json


def promote(
    name: Annotated[str, typer.Argument(metavar="NAME", help="The registered model.")],
    version: Annotated[str, typer.Argument(metavar="VERSION", help="A number, an alias or latest.")],
    as_json: JsonOption = False,
) -> None:
    """Make a version the champion, over the gate's verdict or to roll back. A published model is sent again."""
    result = api.promote(name, version)
    if as_json:
        print_json(result)
        return
    print(f"{name}@champion is now version {result['champion_version']}.")
    if rolled_back := result["rolled_back"]:
        print(f"Rolled back, and promoted again only by hand: version {', '.join(map(str, rolled_back))}.")
    if published := result["published"]:
        print(f"Hub: {published['url']}")
