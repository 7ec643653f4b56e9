"""Makes the paths in a layer of settings absolute, so that they mean the same wherever the run happens."""

# ruff: noqa: PTH110, PTH111 (pathlib raises for a name that is too long, or an unknown ~user)

import os
from pathlib import Path
from typing import Any

from lmkiln.errors import KilnError
from lmkiln.recipe.merging import Settings
from lmkiln.recipe.preparation import anchor_cleaner

SOURCE_KEYS = {"data.source", "data.holdout.source"}
# Here "owner/name" is a Hub repo, unless it is there on disk.
REPO_KEYS = {"model.pretrained", "tokenizer.source"}


def anchor_paths(settings: Settings, folder: Path, section: str = "") -> Settings:
    return {key: _anchor(value, folder, f"{section}.{key}".lstrip(".")) for key, value in settings.items()}


def anchor_source(source: str, folder: Path) -> str:
    """In a chain such as zip://member::archive.zip, the last link is the place."""
    *inner, place = source.split("::")
    # ${NAME} is filled in from the environment later, and may be a URL.
    if "://" in place or place.startswith("${") or not place:
        return source
    return "::".join([*inner, str(folder / os.path.expanduser(place))])


def anchor_repo(repo: str, folder: Path) -> str:
    is_path = repo.startswith((".", "~")) or os.path.exists(folder / repo)
    return anchor_source(repo, folder) if is_path else repo


def _anchor(value: Any, folder: Path, key: str) -> Any:
    if isinstance(value, dict):
        return anchor_paths(value, folder, key)
    if isinstance(value, list):
        return [_anchor(item, folder, key) for item in value]
    if isinstance(value, str) and "\0" in value and key in {*SOURCE_KEYS, *REPO_KEYS, "data.clean"}:
        raise KilnError(f"{key} is {value!r:.80}, but no path can hold a zero byte. Remove it.")
    if isinstance(value, str) and key in SOURCE_KEYS:
        return anchor_source(value, folder)
    if isinstance(value, str) and key in REPO_KEYS:
        return anchor_repo(value, folder)
    if isinstance(value, str) and key == "data.clean":
        return anchor_cleaner(value, folder)
    return value
