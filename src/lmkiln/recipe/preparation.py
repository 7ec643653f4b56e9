"""How documents are cleaned and split."""

from pydantic import Field

from lmkiln.recipe.section import Section


class Holdout(Section):
    fraction: float = Field(0.05, gt=0, lt=1)
    """The share of the data that is kept out of training and scored."""
    group_by: str | None = None
    """A column whose rows stay on one side together, such as an image id."""
    seed: int = 0
    """Chooses which part is held out."""


class Preparation(Section):
    holdout: Holdout = Holdout()
    """Which documents are kept out of training."""
