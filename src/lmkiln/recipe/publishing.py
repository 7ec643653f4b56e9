"""Where the champion is published, and what its card says."""

import re
from typing import Any

from pydantic import Field, field_validator

from lmkiln.recipe.section import Section
from lmkiln.redaction import redacted

# The Hub's rule for either half of a repo's name.
_NAME = r"\w(?:[\w.-]{0,94}\w)?"
REPO_NAME = re.compile(rf"(?!.*(?:--|\.\.|\.git$)){_NAME}/{_NAME}", re.ASCII)


class Publishing(Section):
    repo: str | None = None
    """The Hub repo, as OWNER/NAME, that holds the champion after every run. By default nothing is published."""
    private: bool = True
    """Whether a new repo is private. If true, nothing is sent to a public one."""
    license: str | None = None
    """The Hub's name of the model's licence, such as apache-2.0. By default the base model's, else none."""
    languages: list[str] = Field(default_factory=list)
    """The codes of the text's languages, such as en."""
    datasets: list[str] = Field(default_factory=list)
    """Hub data sets to credit, besides those that data.source names."""
    tags: list[str] = Field(default_factory=list)
    """Tags for the model's page."""
    description: str | None = Field(default=None, max_length=3000)
    """Markdown for the top of the model's card."""

    @property
    def metadata(self) -> dict[str, Any]:
        """What is stated, under the keys of a card's header."""
        stated = {"license": self.license, "language": self.languages, "datasets": self.datasets, "tags": self.tags}
        return {key: value for key, value in stated.items() if value}

    @field_validator("languages", "datasets", "tags", mode="before", json_schema_input_type=str | list[str])
    @classmethod
    def _allow_one(cls, values: object) -> object:
        return [values] if isinstance(values, str) else values

    @field_validator("description")
    @classmethod
    def _holds_no_secret(cls, description: str | None) -> str | None:
        return description and redacted(description)

    @field_validator("repo")
    @classmethod
    def _names_a_repo(cls, repo: str | None) -> str | None:
        if repo is not None and not REPO_NAME.fullmatch(repo):
            raise ValueError("name a Hub repo as OWNER/NAME, in letters, digits, and single dots and dashes.")
        return repo
