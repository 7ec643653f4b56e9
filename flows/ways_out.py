"""The commands to paste when the coco recipe's published data is out of reach."""

import json
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from prefect.runtime import deployment

from lmkiln.recipe.loading import load_recipe
from lmkiln.recipe.schema import Recipe
from lmkiln.sources.source import SourceUnavailable

OWN_COPY = {"data.source": "/path/to/data.pt"}
SYNTHETIC = {
    "data.source": "builtin://captions",
    "train.steps": 100,
    "train.batch_size": 32,
    "train.lr": 0.0003,
    "train.warmup": 10,
}


@contextmanager
def offering_other_data(spec: Recipe) -> Iterator[None]:
    try:
        yield
    except SourceUnavailable as error:
        if spec.data.source != load_recipe("coco").data.source:
            raise
        command = deployment_command if deployment.id else _foreground_command
        raise SourceUnavailable(
            f"{error}\nTo train on your own copy of data.pt:\n{command(OWN_COPY)}\n"
            f"To fine-tune GPT-2 on synthetic captions, with no data at all:\n{command(SYNTHETIC)}"
        ) from error


def deployment_command(overrides: dict[str, Any]) -> str:
    parameters = f" -p overrides={shlex.quote(json.dumps(overrides))}" if overrides else ""
    return f"prefect deployment run train-lm/coco --watch{parameters}"


def _foreground_command(overrides: dict[str, Any]) -> str:
    return shlex.join(["lmkiln", "train", "coco", *(f"{key}={value}" for key, value in overrides.items())])
