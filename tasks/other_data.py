"""What to do when the coco recipe's published data is out of reach."""

import shlex
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from lmkiln.recipe.loading import load_recipe
from lmkiln.recipe.merging import Settings
from lmkiln.recipe.schema import Recipe
from lmkiln.sources.source import SourceUnavailable

OWN_COPY = {"data.source": "/path/to/data.pt"}
SYNTHETIC = {"data.source": "builtin://captions"}


@contextmanager
def offering_other_data(spec: Recipe, command: Callable[[Settings], str], if_synthetic: Settings) -> Iterator[None]:
    """`command` spells out what to paste, with some overrides."""
    try:
        yield
    except SourceUnavailable as error:
        if spec.data.source != load_recipe("coco").data.source:
            raise
        raise SourceUnavailable(
            f"{error}\nWith your own copy of data.pt:\n{command(OWN_COPY)}\n"
            f"With synthetic captions, which need no data at all:\n{command(SYNTHETIC | if_synthetic)}"
        ) from error


def lmkiln_command(words: Sequence[str], overrides: Settings) -> str:
    return shlex.join(["lmkiln", *words, *(f"{key}={value}" for key, value in overrides.items())])
