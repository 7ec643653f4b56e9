"""A model as it is about to be published, and where it then lies."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from lmkiln.data.templates import PROMPT_FORMAT_FILE, PromptFormat, load_prompt_format
from lmkiln.evaluation.reference import Reference
from lmkiln.models.files import NOTICES, fetch_model, is_model_file
from lmkiln.sources.repos import Repo

CARD_FILE = "README.md"
SCORE_NAMES = {"holdout_bits_per_byte": "Held-out bits per byte", "holdout_loss": "Held-out loss per token"}


@dataclass(frozen=True)
class Release:
    """Only a registered version has more than its files."""

    model: Repo
    version: int | None = None
    recipe: dict[str, Any] = field(default_factory=dict)
    scores: dict[str, float] = field(default_factory=dict)
    reference: Reference = field(default_factory=Reference)
    gguf: str | None = None
    """The type of the GGUF that goes with it."""

    def files(self, scratch: Path) -> dict[str, Path]:
        """What is sent in another form than it is kept is written to `scratch`."""
        fetch_model(self.model)
        names = [name for name in self.model.files if is_model_file(name) or name in (CARD_FILE, *NOTICES)]
        folder = self.model.fetch(names)
        files = {name: folder / name for name in names}
        if PROMPT_FORMAT_FILE in files and (public := self.prompt_format(folder)) != load_prompt_format(folder):
            settings = json.loads(files[PROMPT_FORMAT_FILE].read_bytes()) | asdict(public)
            files[PROMPT_FORMAT_FILE] = scratch / PROMPT_FORMAT_FILE
            files[PROMPT_FORMAT_FILE].write_text(json.dumps(settings, indent=2) + "\n")
        return files

    def prompt_format(self, folder: Path) -> PromptFormat:
        """As strangers may see it. Without a recipe, no level of a category is known to be its author's own word."""
        conditions = (self.recipe.get("prompt") or {}).get("conditions", {})
        return load_prompt_format(folder).published([name for name, each in conditions.items() if each.get("levels")])


@dataclass(frozen=True)
class Published:
    repo: str
    url: str
    private: bool
    version: int | None
    tag: str
    commit: str
    cached: bool

    def summary(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        return f"{self.url} ({'private' if self.private else 'public'}), tag {self.tag}"
