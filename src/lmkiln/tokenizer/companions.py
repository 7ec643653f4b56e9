"""The files that belong with a tokenizer's own."""

from dataclasses import replace
from pathlib import Path

from lmkiln.sources.repos import Repo

MERGES_FILE = "merges.txt"
CHAT_TEMPLATE_FILE = "chat_template.jinja"
JSON_SIDECARS = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "config.json")
COMPANIONS = (MERGES_FILE, CHAT_TEMPLATE_FILE, *JSON_SIDECARS)


def named_file(repo: Repo) -> Path | None:
    """The file, if the source is one rather than a folder or a Hub repo."""
    path = Path(repo.name).expanduser()
    return path if not repo.commit and path.is_file() else None


def with_companions(repo: Repo) -> Repo:
    """A single file is read together with those beside it, so they belong in its checksum."""
    if not (path := named_file(repo)):
        return repo
    return replace(repo, files=sorted({path.name, *(name for name in COMPANIONS if path.with_name(name).is_file())}))
