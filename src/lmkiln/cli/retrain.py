"""lmkiln retrain."""

from lmkiln import api
from lmkiln.cli.output import JsonOption, RecipeArguments, print_json


def retrain(arguments: RecipeArguments, as_json: JsonOption = False) -> None:
    """Do now what a scheduled run does: train again if the data or the recipe changed, judge, publish and prune."""
    from lmkiln.recipe.loading import split_arguments

    summary = api.retrain(*split_arguments(arguments))
    from lmkiln.evaluation.summary_text import summary_text

    if as_json:
        print_json(summary)
    else:
        print(summary_text(summary))
