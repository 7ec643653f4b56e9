"""lmkiln recipe import and schema."""

import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from lmkiln.cli.output import JsonOption, print_json

app = typer.Typer(help="Import other trainers' settings, or print the recipe's schema.", no_args_is_help=True)


@app.command("import")
def import_files(
    files: Annotated[list[Path], typer.Argument(metavar="FILE...", help="Later files go over earlier ones.")],
    as_json: JsonOption = False,
) -> None:
    """Print the recipe for Helibrunna's YAML files, and name every key that is not carried over."""
    from lmkiln.recipe.helibrunna import import_helibrunna
    from lmkiln.recipe.yaml_text import format_yaml

    imported = import_helibrunna(files)
    if as_json:
        print_json(asdict(imported))
        return
    print(format_yaml(imported.recipe), end="", flush=True)
    left = (f"Not carried over: {key} ({reason})." for key, reason in imported.not_carried.items())
    for line in (*left, *imported.notes):
        print(line, file=sys.stderr)


@app.command()
def schema() -> None:
    """Print the JSON Schema from which editors complete and check recipes."""
    from lmkiln.recipe.editor import editor_schema_text

    print(editor_schema_text(), end="")
