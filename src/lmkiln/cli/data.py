"""What the commands that read data outside a run share."""

import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import partial

from lmkiln.pipeline.coco_fallback import lmkiln_command, offering_other_data
from lmkiln.recipe.data import Origin, Reading
from lmkiln.recipe.loading import load_settings, split_arguments
from lmkiln.recipe.schema import Data, Recipe
from lmkiln.runtime.errors import KilnError, did_you_mean


def data_from(source: str, cleaners: list[str], arguments: Sequence[str]) -> Data:
    """For a command without a recipe. The readers' errors name keys, so it takes those."""
    allowed = [f"data.{key}" for key in Origin.model_fields | Reading.model_fields if key != "source"]
    for argument in arguments:
        if "=" not in argument or argument.partition("=")[0] not in allowed:
            hint = did_you_mean(argument.partition("=")[0], allowed)
            raise KilnError(f"{argument} is no KEY=VALUE that says how files are read. {hint}")
    _, overrides = split_arguments(["export", *arguments])
    return load_settings({"data.source": source, "data.clean": cleaners, **overrides}).data


def offering_to_repeat(spec: Recipe) -> AbstractContextManager[None]:
    """The command as it was typed, on other data."""
    return offering_other_data(spec, partial(lmkiln_command, sys.argv[1:]), {})
