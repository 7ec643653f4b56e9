"""How documents are cleaned, deduplicated and split."""

import os
from pathlib import Path
from typing import Literal, Self

from pydantic import Field, field_validator, model_validator

from lmkiln.errors import did_you_mean
from lmkiln.recipe.section import Section

CLEANER_NAMES = ("ftfy", "wikitext", "collapse_whitespace", "strip_final_period")
# Larger documents are read in pieces, and their length is not known while they are cleaned.
MAX_LENGTH_BOUND = 1_000_000


class Holdout(Section):
    fraction: float = Field(default=0.05, gt=0, lt=1)
    """The share of the data that is kept out of training and scored."""
    group_by: str | None = Field(default=None, coerce_numbers_to_str=True)
    """A column whose rows stay on one side together, such as an image id."""
    seed: int = Field(default=0, ge=0, lt=2**63)
    """Chooses which part is held out."""
    source: str | list[str] | None = None
    """A holdout of your own, read like data.source. All of data.source is then trained on."""
    split: str | None = None
    """The split of that source, if it is a Hub data set or was written by `save_to_disk`. By default train."""

    @model_validator(mode="after")
    def _check_split(self) -> Self:
        if self.split and not self.source:
            raise ValueError("a split needs its data set. Name that in data.holdout.source, even if it is data.source.")
        return self


class Spreading(Section):
    """Changes only where the work is done, so it is in no key."""

    cluster: str | None = Field(default=None, pattern=r"^((tcp|tls)://)?([\w.-]+|\[[\da-fA-F:]+\]):\d{1,5}$")
    """A Dask scheduler, as tcp://HOST:8786, whose workers read, clean and tokenize. By default this machine does."""


class Preparation(Spreading):
    clean: list[str] = Field(default_factory=list)
    """Cleaners, in order: ftfy, wikitext, collapse_whitespace, strip_final_period, or your own as module:function."""
    min_chars: int = Field(default=0, ge=0, le=MAX_LENGTH_BOUND)
    """Drop documents with fewer characters after cleaning."""
    max_chars: int | None = Field(default=None, gt=0, le=MAX_LENGTH_BOUND)
    """Drop documents with more characters after cleaning."""
    min_unique_tokens: int = Field(default=0, ge=0)
    """Drop documents with fewer distinct tokens."""
    dedup: Literal["none", "exact", "near"] = "none"
    """Keep one of each set of equal documents (exact), or of those that share most of their phrases (near)."""
    holdout: Holdout = Holdout()
    """Which documents are kept out of training."""

    @field_validator("clean", mode="before")
    @classmethod
    def _allow_one_name(cls, names: object) -> object:
        return [names] if isinstance(names, str) else names

    @field_validator("clean")
    @classmethod
    def _check_cleaners(cls, names: list[str]) -> list[str]:
        for name in names:
            if name not in CLEANER_NAMES and ":" not in name:
                hint = did_you_mean(name, CLEANER_NAMES)
                raise ValueError(f"there is no cleaner {name}. {hint} Name one of your own as module:function.")
        return names

    @model_validator(mode="after")
    def _check_bounds(self) -> Self:
        if self.max_chars and self.min_chars > self.max_chars:
            raise ValueError("min_chars is over max_chars, so nothing would be kept. Lower the one or raise the other.")
        return self


def anchor_cleaner(name: str, folder: Path) -> str:
    """A module that lies in the folder becomes a file's absolute path, so that any process finds it."""
    module, _, function = name.rpartition(":")
    if module.endswith(".py"):
        return f"{folder / os.path.expanduser(module)}:{function}"  # noqa: PTH111 (never raises)
    file = folder / f"{module.replace('.', '/')}.py"
    return f"{file}:{function}" if module and os.path.isfile(file) else name  # noqa: PTH113 (never raises)
