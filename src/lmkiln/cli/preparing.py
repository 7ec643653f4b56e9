"""The first stages without Prefect, for the commands that only show or export data. They share a run's cache."""

from collections.abc import Sequence
from inspect import unwrap

from lmkiln.errors import KilnError, did_you_mean
from lmkiln.recipe.loading import load_recipe, split_arguments
from lmkiln.recipe.model import Model
from lmkiln.recipe.reading import Origin, Reading
from lmkiln.recipe.schema import Data, Recipe
from lmkiln.recipe.tokenizer import Tokenizer
from lmkiln.store.artifact import Artifact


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
    from lmkiln.tasks.download import download
    from lmkiln.tasks.preprocess import preprocess

    return unwrap(preprocess)(unwrap(download)(spec.data, Tokenizer(), Model()), spec.data, spec.prompt)


def documents_and_tokenizer_of(spec: Recipe) -> tuple[Artifact, Artifact]:
    from lmkiln.tasks.download import download
    from lmkiln.tasks.preprocess import preprocess
    from lmkiln.tasks.train_tokenizer import train_tokenizer

    inputs = unwrap(download)(spec.data, spec.tokenizer, spec.model)
    documents = unwrap(preprocess)(inputs, spec.data, spec.prompt)
    return documents, unwrap(train_tokenizer)(documents, inputs, spec.tokenizer, spec.prompt)
