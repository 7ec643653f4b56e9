"""train, retrain, prepare and plan."""

from collections.abc import Callable
from typing import Any

from lmkiln import api
from lmkiln.cli.output import JsonOption, RecipeArguments, print_json

Result = dict[str, Any]


def train(arguments: RecipeArguments, as_json: JsonOption = False) -> None:
    """Train, evaluate and register the model that a recipe describes."""
    _run(api.train, arguments, as_json, _summary_text)


def retrain(arguments: RecipeArguments, as_json: JsonOption = False) -> None:
    """Do now what a scheduled run does: train again if the data or the recipe changed, judge, publish and prune."""
    _run(api.retrain, arguments, as_json, _summary_text)


def prepare(arguments: RecipeArguments, as_json: JsonOption = False) -> None:
    """Download, clean, split and tokenize a recipe's data."""
    _run(api.prepare, arguments, as_json, _summary_text)


def plan(arguments: RecipeArguments, as_json: JsonOption = False) -> None:
    """Say which stages would run, and which input changed. Builds nothing."""
    _run(api.plan, arguments, as_json, _plan_text)


def _run(call: Callable[..., Result], arguments: list[str], as_json: bool, describe: Callable[[Result], str]) -> None:
    from lmkiln.recipe.loading import split_arguments

    result = call(*split_arguments(arguments))
    if as_json:
        print_json(result)
    else:
        print(describe(result))


def _summary_text(summary: Result) -> str:
    from lmkiln.evaluation.summary_text import summary_text

    return summary_text(summary)


def _plan_text(plan: Result) -> str:
    return "\n".join(
        f"{name:<15} {stage['status']:<9}  {stage['reason']}".rstrip() for name, stage in plan["stages"].items()
    )
