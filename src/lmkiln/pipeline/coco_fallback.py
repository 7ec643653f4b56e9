"""What to do when the coco recipe's published data is out of reach."""

import json
import shlex
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from lmkiln.recipe.loading import Settings, load_recipe
from lmkiln.recipe.schema import Recipe
from lmkiln.sources.source import SourceUnavailable

OWN_COPY = {"data.source": "/path/to/data.pt"}
SYNTHETIC = {"data.source": "builtin://captions"}
# It takes a few minutes on a CPU.
SHORT_RUN = {"train.steps": 100, "train.batch_size": 32, "train.lr": 0.0003, "train.warmup": 10}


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


def deployment_command(overrides: Settings) -> str:
    parameters = f" -p overrides={shlex.quote(json.dumps(overrides))}" if overrides else ""
    return f"prefect deployment run train-lm/coco --watch{parameters}"
