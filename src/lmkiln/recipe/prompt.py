"""The template around each text, and the conditions that fill it."""

from lmkiln.recipe.section import Section


class Condition(Section):
    column: str
    """The column of scores."""
    percentiles: list[float]
    """Where the training side's scores are cut. A score at a cut takes the lower level."""
    levels: list[str]
    """The names of the levels, lowest first: one more than there are cuts."""


class Prompt(Section):
    template: str
    """The text of an example. A placeholder is a condition or a column; loss falls on {text} and the end token."""
    conditions: dict[str, Condition] = {}
    """Placeholders that stand for the level of a score."""
