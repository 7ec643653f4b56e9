"""Replaces a small file in one step, so that neither a reader nor a crash meets half of it."""

import shutil
from pathlib import Path


def replace_text(path: Path, text: str, encoding: str = "utf-8", newline: str = "\n") -> None:
    """A link stays a link, and the file keeps its permissions."""
    draft = (target := path.resolve()).with_name(f".{target.name}.draft")
    draft.write_text(text, encoding, newline=newline)
    if target.exists():
        shutil.copymode(target, draft)
    draft.replace(target)
