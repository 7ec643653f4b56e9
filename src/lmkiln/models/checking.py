"""Checks a recipe's architecture before any work."""

from pathlib import Path

from lmkiln.recipe.model import Shape
from lmkiln.store.artifact import Counts
from lmkiln.store.stage import stage


def check_architecture(shape: Shape) -> None:
    if shape.architecture or shape.config:
        _checked(shape)


# Only transformers knows the names, and importing it takes seconds. As a stage, a cached run need not.
@stage("check-architecture", version=1)
def _checked(model: Shape, *, out: Path) -> Counts:
    from lmkiln.models.architectures import DEFAULT_ARCHITECTURE, config_values

    config_values(
        model.architecture or DEFAULT_ARCHITECTURE, model.depth or 2, model.context_length or 256, model.config
    )
    return {}
