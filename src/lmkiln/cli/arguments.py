"""What the commands share: their common arguments, shell completion, and how results are printed."""

import json
import re
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

JsonOption = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]


def complete_recipe_argument(context: typer.Context, incomplete: str) -> list[str]:
    from lmkiln.recipe.loading import builtin_recipes
    from lmkiln.recipe.reference import recipe_keys

    given = list(context.params.get("arguments") or [])
    # bash makes three words of KEY=VALUE.
    if "=" in incomplete or given[-1:] == ["="]:
        return []
    offers = [*builtin_recipes(), *(path.name for path in Path.cwd().glob("*.y*ml") if path.stem != "prefect")]
    keys = [f"{key}=" for key, _, _ in recipe_keys()] if given else []
    matches = [offer for offer in offers + keys if offer.startswith(incomplete)]
    # After a lone match the shell would add a space, just where the value goes.
    return [*matches, f"{matches[0]}null"] if len(matches) == 1 and matches[0] in keys else matches


RecipeArguments = Annotated[
    list[str],
    typer.Argument(
        metavar="RECIPE... [KEY=VALUE...]",
        help="YAML files or built-in names, then overrides.",
        autocompletion=complete_recipe_argument,
    ),
]


def print_json(value: Any) -> None:
    # json escapes only the first 32 control characters.
    print(re.sub("[\x7f-\x9f]", lambda found: f"\\u{ord(found[0]):04x}", json.dumps(value, ensure_ascii=False)))


def print_styled(text: str) -> None:
    """Our own colours go as bytes, which standard output lets pass. Any data in `text` must be printable already."""
    typer.echo(text.encode() if sys.stdout.isatty() else text)
