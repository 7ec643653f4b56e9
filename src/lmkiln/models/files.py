"""Which files of a repo make a transformers model."""

from fnmatch import filter as matching
from pathlib import Path

from lmkiln.corpus.framing import FRAMING_FILE
from lmkiln.errors import KilnError
from lmkiln.sources.repos import Repo
from lmkiln.wording import listed

# In order of preference. transformers reads the second kind with weights_only, which runs no code.
WEIGHTS = ("model*.safetensors*", "pytorch_model*.bin*")
SETTINGS = ("config.json", "generation_config.json", FRAMING_FILE)


def fetch_model(repo: Repo) -> Path:
    weights = next(filter(None, (matching(repo.files, pattern) for pattern in WEIGHTS)), [])
    if not weights or "config.json" not in repo.files:
        raise KilnError(
            f"{repo.name} is not a model: it needs config.json and weights, but holds {listed(repo.files)}."
        )
    return repo.fetch([*weights, *(name for name in SETTINGS if name in repo.files)])
