"""What the commands share: their common arguments, and how results are printed."""

import json
import re
import sys
from typing import Annotated, Any

import typer

from lmkiln.cli.completion import complete_recipe_argument

RecipeArguments = Annotated[
    list[str],
    typer.Argument(
        metavar="RECIPE... [KEY=VALUE...]",
        help="YAML files or built-in names, then overrides.",
        autocompletion=complete_recipe_argument,
    ),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]


def print_json(value: Any) -> None:
    # json escapes only the first 32 control characters.
    print(re.sub("[\x7f-\x9f]", lambda found: f"\\u{ord(found[0]):04x}", json.dumps(value, ensure_ascii=False)))


def print_styled(text: str) -> None:
    """Our own colours go as bytes, which standard output lets pass. Any data in `text` must be printable already."""
    typer.echo(text.encode() if sys.stdout.isatty() else text)
