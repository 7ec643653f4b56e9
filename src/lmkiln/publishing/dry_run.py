"""Writes the folder that an upload would send."""

import shutil
from pathlib import Path

from lmkiln.errors import KilnError
from lmkiln.exports.destination import scratch_in
from lmkiln.home import home_folder
from lmkiln.publishing.release import Release
from lmkiln.publishing.upload import assembled, check_release
from lmkiln.recipe.publishing import Publishing


def write_folder(release: Release, repo: str, settings: Publishing, out: Path | None) -> Path:
    """Only our own folder, the default, is ever replaced."""
    if out and out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise KilnError(f"{out} exists and is no empty folder. Name a new one.")
    folder = out.resolve() if out else home_folder() / "publish" / repo
    with assembled(release, repo, settings) as files, scratch_in(folder.parent) as scratch:
        check_release(release, files)
        for name, path in files.items():
            (scratch / "model" / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, scratch / "model" / name)
        if not out and folder.exists():
            folder.rename(scratch / "old")
        (scratch / "model").replace(folder)
    return folder
