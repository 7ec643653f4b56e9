"""What all parts of a recipe have in common."""

from typing import TypeVar

from pydantic import BaseModel, ConfigDict

S = TypeVar("S", bound="Section")


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True, defer_build=True
    )

    def part(self, kind: type[S]) -> S:
        """Only the settings of one base class, so that a stage is passed nothing that it should not depend on."""
        return kind.model_construct(**{name: getattr(self, name) for name in kind.model_fields})
