"""The first stages without Prefect, for the commands that only show or export data. They share a run's cache."""

import shlex
import sys
from collections.abc import Sequence
from inspect import unwrap
from typing import TYPE_CHECKING

from lmkiln.errors import KilnError, did_you_mean
from lmkiln.recipe.loading import load_recipe, split_arguments
from lmkiln.recipe.model import Model
from lmkiln.recipe.reading import Origin, Reading
from lmkiln.recipe.schema import Data, Recipe
from lmkiln.recipe.tokenizer import Tokenizer
from lmkiln.store.artifact import Artifact

if TYPE_CHECKING:
    from lmkiln.tasks.download import Inputs


def recipe_from(arguments: Sequence[str]) -> Recipe:
    return load_recipe(*split_arguments(arguments))


def data_from(source: str, cleaners: list[str], arguments: Sequence[str]) -> Data:
    """For a command without a recipe. The readers' errors name keys, so it takes those."""
    allowed = [f"data.{key}" for key in Origin.model_fields | Reading.model_fields if key != "source"]
    for argument in arguments:
        if "=" not in argument or argument.partition("=")[0] not in allowed:
            hint = did_you_mean(argument.partition("=")[0], allowed)
            raise KilnError(f"{argument} is no KEY=VALUE that says how files are read. {hint}")
    _, overrides = split_arguments(["export", *arguments])
    return load_recipe([], {"name": "export", "data.source": source, "data.clean": cleaners, **overrides}).data


def documents_of(spec: Recipe) -> Artifact:
    """Asks for no model and no tokenizer, so local data needs no network."""
    from lmkiln.tasks.preprocess import preprocess

    return unwrap(preprocess)(_inputs(spec, Tokenizer(), Model()), spec.data, spec.prompt)


def documents_and_tokenizer_of(spec: Recipe) -> tuple[Artifact, Artifact]:
    from lmkiln.tasks.preprocess import preprocess
    from lmkiln.tasks.train_tokenizer import train_tokenizer

    inputs = _inputs(spec, spec.tokenizer, spec.model)
    documents = unwrap(preprocess)(inputs, spec.data, spec.prompt)
    return documents, unwrap(train_tokenizer)(documents, inputs, spec.tokenizer, spec.prompt)


def _inputs(spec: Recipe, tokenizer: Tokenizer, model: Model) -> "Inputs":
    from lmkiln.sources.source import SourceUnavailable
    from lmkiln.tasks.download import download

    try:
        return unwrap(download)(spec.data, tokenizer, model)
    except SourceUnavailable as error:
        if spec.data.source != load_recipe("coco").data.source:
            raise
        typed = shlex.join(["lmkiln", *sys.argv[1:]])
        raise SourceUnavailable(
            f"{error}\nWith your own copy of data.pt:\n{typed} data.source=/path/to/data.pt\n"
            f"With synthetic captions:\n{typed} data.source=builtin://captions"
        ) from error
