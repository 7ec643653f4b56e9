"""What the commands share: their common arguments, and how results are printed."""

import json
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
    print(json.dumps(value, ensure_ascii=False))
