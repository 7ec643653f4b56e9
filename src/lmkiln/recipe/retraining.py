"""How a model is retrained."""

from typing import Literal

from pydantic import NonNegativeInt

from lmkiln.recipe.section import Section


class Keeping(Section):
    keep_champions: NonNegativeInt | None = None
    """How many past champions keep their weights, beside the present one. By default all."""
    keep_rejected: NonNegativeInt = 5
    """How many of the latest rejected models keep their weights. Older runs keep their scores."""


class Retraining(Keeping):
    start: Literal["base", "champion"] = "base"
    """Train anew each time, from scratch or from model.pretrained, or go on from the champion's weights."""
