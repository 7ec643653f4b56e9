"""lmkiln evaluate."""

from typing import Annotated

import typer

from lmkiln import api
from lmkiln.cli.output import JsonOption, RecipeArguments, print_json
from lmkiln.evaluation.lines import bits_line


def evaluate(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="NAME@champion, NAME@VERSION, a folder or a Hub id.")],
    arguments: RecipeArguments,
    as_json: JsonOption = False,
) -> None:
    """Score any model on a recipe's holdout, in bits per byte."""
    from lmkiln.recipe.loading import split_arguments

    scores = api.evaluate(model, *split_arguments(arguments))
    if as_json:
        print_json(scores)
    else:
        print(f"Held-out loss {scores['holdout_loss']:.4f}, {bits_line(scores)}")
        print(f"Scored {scores['scored_bytes']:,} bytes in {scores['scored_tokens']:,} tokens.")
