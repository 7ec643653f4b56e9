"""lmkiln doctor."""

from typing import Annotated

import typer

from lmkiln import api
from lmkiln.cli.completion import complete_recipe_argument
from lmkiln.cli.output import JsonOption, print_json

OptionalRecipe = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[RECIPE... [KEY=VALUE...]]",
        help="Also checks its device and the repo that it publishes to.",
        autocompletion=complete_recipe_argument,
    ),
]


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
