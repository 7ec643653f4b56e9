"""lmkiln init."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from lmkiln import api
from lmkiln.cli.output import JsonOption, print_json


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
