"""What all parts of a recipe have in common."""

from typing import Any, TypeVar, cast

from pydantic import BaseModel, ConfigDict, ValidatorFunctionWrapHandler, field_validator
from pydantic_core import PydanticCustomError

S = TypeVar("S", bound="Section")


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True, defer_build=True
    )

    @field_validator("*", mode="wrap")
    @classmethod
    def _truth_is_no_number(cls, given: Any, validate: ValidatorFunctionWrapHandler) -> Any:
        value = validate(given)
        if isinstance(given, bool) and not isinstance(value, bool):
            raise PydanticCustomError("number_type", "should be a number")
        return value

    def part(self, kind: type[S]) -> S:
        """Only the settings of one base class, so that a stage is passed nothing that it should not depend on."""
        return cast(S, kind.model_construct(**{name: getattr(self, name) for name in kind.model_fields}))
