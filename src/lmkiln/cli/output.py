"""What the commands share: their common arguments, and how results are printed."""

import json
from typing import Annotated, Any

import typer

RecipeArguments = Annotated[
    list[str],
    typer.Argument(metavar="RECIPE... [KEY=VALUE...]", help="YAML files or built-in names, then overrides."),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]


def print_json(value: Any) -> None:
    print(json.dumps(value, ensure_ascii=False))
