"""The template around each text, and the conditions that fill it."""

from itertools import pairwise
from string import Formatter
from typing import NamedTuple, Self

from pydantic import ConfigDict, Field, field_validator, model_validator

from lmkiln.recipe.section import Section

TEXT = "text"
MOST_FOUND_LEVELS = 50


class Placeholder(NamedTuple):
    name: str


def parse_template(template: str) -> list[str | Placeholder]:
    """Wording and placeholders in order. Whatever stands between braces is a name, never an expression."""
    try:
        fields = list(Formatter().parse(template))
    except ValueError:
        raise ValueError("a brace has no partner. Write {{ and }} for braces that are part of the wording.") from None
    parts: list[str | Placeholder] = []
    for wording, name, format_spec, conversion in fields:
        if name == "" or format_spec or conversion:
            raise ValueError("a placeholder is just a name, as in {text}. Write {{ and }} for braces in the wording.")
        if parts and isinstance(parts[-1], str):
            parts[-1] += wording
        elif wording:
            parts.append(wording)
        if name:
            parts.append(Placeholder(name))
    return parts


class Condition(Section):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    column: str
    """The column of scores, or of categories if there are neither percentiles nor thresholds."""
    percentiles: list[float] | None = Field(default=None, min_length=1)
    """Where the training split's scores are cut, from 0 to 100. A score at a cut takes the lower level."""
    thresholds: list[float] | None = Field(default=None, min_length=1)
    """Fixed scores to cut at, in place of percentiles."""
    levels: list[str] | None = Field(default=None, min_length=1)
    """For scores, the levels' names, lowest first: one more than the cuts. For categories, the values allowed."""

    @property
    def cuts(self) -> list[float]:
        return self.percentiles or self.thresholds or []

    @model_validator(mode="after")
    def _check_cuts(self) -> Self:
        if self.percentiles and self.thresholds:
            raise ValueError("give percentiles or thresholds, and set the other to null.")
        if any(low >= high for low, high in pairwise(self.thresholds or [])):
            raise ValueError("the thresholds must rise, as in [2.5, 4].")
        if any(low >= high for low, high in pairwise([0, *(self.percentiles or []), 100])):
            raise ValueError("the percentiles must rise, and lie between 0 and 100, as in [33, 66].")
        if self.percentiles and self.percentiles[-1] < 1 and len(self.percentiles) > 1:
            raise ValueError("the percentiles count from 0 to 100: write [33, 66], not [0.33, 0.66].")
        return self

    @model_validator(mode="after")
    def _check_levels(self) -> Self:
        levels = self.levels or []
        if self.cuts and not len(set(levels)) == len(levels) == len(self.cuts) + 1:
            raise ValueError(f"these cuts need {len(self.cuts) + 1} levels, each with its own name.")
        if len(set(levels)) < len(levels):
            raise ValueError("a level is listed twice. Remove one.")
        return self


class Prompt(Section):
    template: str
    """The text of an example. A placeholder is a condition or a column; loss falls on {text} and the end token."""
    conditions: dict[str, Condition] = Field(default_factory=dict)
    """Placeholders that stand for the level of a score, or for a category."""

    @field_validator("template")
    @classmethod
    def _check_template(cls, template: str) -> str:
        if parse_template(template).count(Placeholder(TEXT)) != 1:
            raise ValueError("it must hold {text} once, where the column that data.text names goes.")
        # A YAML block ends in a line break that nobody means the model to write.
        return template[:-1] if template.endswith("{text}\n") else template

    @model_validator(mode="after")
    def _check_conditions(self) -> Self:
        for name in self.conditions:
            if name not in placeholder_names(self.template):
                raise ValueError(f"the template has no place for the condition {name}. Add one, or remove {name}.")
        return self

    @property
    def columns(self) -> list[str]:
        """The placeholders that are filled straight from a column."""
        return [name for name in placeholder_names(self.template) if name not in self.conditions]


def placeholder_names(template: str) -> list[str]:
    """Each placeholder but the text, once."""
    names = (part.name for part in parse_template(template) if isinstance(part, Placeholder))
    return [name for name in dict.fromkeys(names) if name != TEXT]
