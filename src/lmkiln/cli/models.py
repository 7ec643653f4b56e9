"""generate and promote."""

from typing import Annotated

import typer

from lmkiln import api
from lmkiln.cli.output import JsonOption, print_json
from lmkiln.errors import KilnError


def generate(
    model: Annotated[str, typer.Argument(help="A folder, a Hub id, or NAME@champion, NAME@latest or NAME@3.")],
    prompt: Annotated[str, typer.Option(help="How the text begins.")] = "",
    condition: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=LEVEL", help="Repeatable. One that is left out takes a random level."),
    ] = None,
    count: Annotated[int, typer.Option(min=1, help="How many samples.")] = 1,
    seed: Annotated[int | None, typer.Option(help="Gives the same samples again.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Write text with a model, from the prompt that it was trained on."""
    for sample in api.generate(model, prompt, dict(map(_split_condition, condition or [])), count, seed):
        if as_json:
            print_json(sample)
        else:
            print(sample["text"])


def promote(name: str, version: str) -> None:
    """Make a version of a registered model its champion."""
    from lmkiln.tracking import promotion
    from lmkiln.tracking.client import connection
    from lmkiln.tracking.registry import named_version

    with connection() as client:
        chosen = named_version(client, name, version)
        promotion.promote(client, chosen)
    print(f"{name}@champion is now version {chosen.version}.")


def _split_condition(text: str) -> tuple[str, str]:
    name, equals, level = text.partition("=")
    if not equals:
        raise KilnError(f"--condition {text} names no level. Write it as NAME=LEVEL.")
    return name, level
