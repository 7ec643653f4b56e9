"""The template around each text, and the conditions that fill it."""

from itertools import pairwise
from string import Formatter
from typing import NamedTuple, Self

from pydantic import ConfigDict, Field, field_validator, model_validator

from lmkiln.recipe.section import Section

TEXT = "text"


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
    """The column of scores."""
    percentiles: list[float] = Field(min_length=1)
    """Where the training side's scores are cut, from 0 to 100. A score at a cut takes the lower level."""
    levels: list[str]
    """The names of the levels, lowest first: one more than there are cuts."""

    @model_validator(mode="after")
    def _check_levels(self) -> Self:
        if any(low >= high for low, high in pairwise([0, *self.percentiles, 100])):
            raise ValueError("the percentiles must rise, and lie between 0 and 100, as in [33, 66].")
        if self.percentiles[-1] < 1 and len(self.percentiles) > 1:
            raise ValueError("the percentiles count from 0 to 100: write [33, 66], not [0.33, 0.66].")
        if not len(set(self.levels)) == len(self.levels) == len(self.percentiles) + 1:
            raise ValueError(f"these percentiles need {len(self.percentiles) + 1} levels, each with its own name.")
        return self


class Prompt(Section):
    template: str
    """The text of an example. A placeholder is a condition or a column; loss falls on {text} and the end token."""
    conditions: dict[str, Condition] = Field(default_factory=dict)
    """Placeholders that stand for the level of a score."""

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
