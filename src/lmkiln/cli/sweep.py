"""lmkiln sweep."""

from typing import Annotated

import typer

from lmkiln import api
from lmkiln.cli.output import JsonOption, print_json

GridArguments = Annotated[
    list[str],
    typer.Argument(
        metavar="RECIPE... KEY=VALUE,VALUE...",
        help="YAML files or built-in names, then settings: with several values to try, or with one for all.",
    ),
]


def sweep(arguments: GridArguments, as_json: JsonOption = False) -> None:
    """Train every combination of some settings, rank them, and send the best to the gate."""
    from lmkiln.recipe.grid import split_grid

    result = api.sweep(*split_grid(arguments))
    if as_json:
        print_json(result)
    else:
        from lmkiln.evaluation.ranking_text import ranking_text

        print(ranking_text(result))
