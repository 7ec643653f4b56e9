"""How a model is retrained, and when a new one replaces the champion."""

from typing import Literal

from pydantic import Field, NonNegativeInt

from lmkiln.recipe.section import Section


class Gate(Section):
    tolerance: float = Field(0.02, ge=0, lt=1)
    """By what share of its bits per byte a candidate may be worse on any held-out text, and still be promoted."""


class Keeping(Section):
    keep_champions: NonNegativeInt | None = None
    """How many past champions keep their weights, beside the present one. By default all."""
    keep_rejected: NonNegativeInt = 5
    """How many of the latest rejected models keep their weights. Older runs keep their scores."""


class Retraining(Keeping):
    start: Literal["base", "champion"] = "base"
    """Train anew each time, from scratch or from model.pretrained, or go on from the champion's weights."""
