"""init, doctor and recipe."""

import shlex
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from lmkiln import api
from lmkiln.cli.arguments import JsonOption, complete_recipe_argument, print_json

OptionalRecipe = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[RECIPE... [KEY=VALUE...]]",
        help="Also checks its device and the repo that it publishes to.",
        autocompletion=complete_recipe_argument,
    ),
]

app = typer.Typer(help="Import other trainers' settings, or print the recipe's schema.", no_args_is_help=True)


def init(folder: Annotated[Path, typer.Argument(metavar="[DIR]")] = Path(), as_json: JsonOption = False) -> None:
    """Make a project folder with a recipe, deployments and editor completion. Keeps the files that it finds."""
    project = api.init(folder)
    if as_json:
        print_json(project)
        return
    print(f"Wrote {', '.join(project['written'])} in {project['folder']}")
    if project["kept"]:
        print(f"Kept your {', '.join(project['kept'])}")
    print("\nPut your text in its data/ folder, then:\n")
    print(f"cd {shlex.quote(project['folder'])}\nlmkiln up\nlmkiln train recipe.yaml")


def doctor(arguments: OptionalRecipe = None, as_json: JsonOption = False) -> None:
    """Check the devices, precision, services, store and Hub access, and give the fix for each problem."""
    from lmkiln.recipe.loading import split_arguments

    findings = api.doctor(*split_arguments(arguments)) if arguments else api.doctor()
    if as_json:
        print_json(findings)
    else:
        for finding in findings:
            print(f"{finding['check']:<10} {finding['status']:<8} {finding['detail']}")
            for line in finding["fix"].splitlines():
                print(f"{'':<11}{'fix':<9}{line}")
    if any(finding["status"] == "problem" for finding in findings):
        raise typer.Exit(1)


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
    from lmkiln.recipe.reference import editor_schema_text

    print(editor_schema_text(), end="")
