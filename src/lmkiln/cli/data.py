"""What the commands that read data outside a run share."""

import shlex
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from lmkiln.errors import KilnError, did_you_mean
from lmkiln.recipe.loading import load_recipe, load_settings, split_arguments
from lmkiln.recipe.reading import Origin, Reading
from lmkiln.recipe.schema import Data, Recipe
from lmkiln.sources.source import SourceUnavailable


def data_from(source: str, cleaners: list[str], arguments: Sequence[str]) -> Data:
    """For a command without a recipe. The readers' errors name keys, so it takes those."""
    allowed = [f"data.{key}" for key in Origin.model_fields | Reading.model_fields if key != "source"]
    for argument in arguments:
        if "=" not in argument or argument.partition("=")[0] not in allowed:
            hint = did_you_mean(argument.partition("=")[0], allowed)
            raise KilnError(f"{argument} is no KEY=VALUE that says how files are read. {hint}")
    _, overrides = split_arguments(["export", *arguments])
    return load_settings({"data.source": source, "data.clean": cleaners, **overrides}).data


@contextmanager
def offering_other_data(spec: Recipe) -> Iterator[None]:
    """Repeats the command as it was typed, for when the coco recipe's published data is out of reach."""
    try:
        yield
    except SourceUnavailable as error:
        if spec.data.source != load_recipe("coco").data.source:
            raise
        typed = shlex.join(["lmkiln", *sys.argv[1:]])
        raise SourceUnavailable(
            f"{error}\nWith your own copy of data.pt:\n{typed} data.source=/path/to/data.pt\n"
            f"With synthetic captions:\n{typed} data.source=builtin://captions"
        ) from error
