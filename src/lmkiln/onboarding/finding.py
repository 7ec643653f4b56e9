"""What one of doctor's checks found."""

from dataclasses import dataclass
from typing import Literal, Self

from lmkiln.runtime.errors import KilnError


@dataclass(frozen=True)
class Finding:
    """A problem stops work or wastes the hardware. A note matters only for some uses."""

    check: str
    status: Literal["ok", "note", "problem"]
    detail: str
    fix: str = ""

    @classmethod
    def of(cls, check: str, error: KilnError) -> Self:
        cause, _, way_out = str(error).partition("\n" if "\n" in str(error) else ". ")
        return cls(check, "problem", cause.rstrip("."), way_out)
