"""Files, folders and globs on this machine."""

import glob
import os
from collections.abc import Iterator
from pathlib import Path

from lmkiln.errors import did_you_mean
from lmkiln.recipe.reading import Origin
from lmkiln.sources.kinds import is_hidden
from lmkiln.sources.selecting import fixed_folder, require_readable, select_readable
from lmkiln.sources.source import Found, SourceUnavailable


def find_local(location: str, origin: Origin) -> Found:
    path = Path(location.removeprefix("file://")).expanduser().absolute()
    if path.is_file():
        require_readable(path.name, origin)
        return Found({path.name: path})
    if path.is_dir():
        root, names = path, list(files_under(path))
    elif path.exists():
        raise SourceUnavailable(f"{path} is a pipe or a device, which cannot be read twice. Save it to a file first.")
    else:
        root, names = _expand_glob(path)
    readable, others = select_readable(names, origin)
    return Found({name: root / name for name in readable}, passed_over=others)


def files_under(folder: Path, prefix: str = "", ancestors: frozenset[Path] = frozenset()) -> Iterator[str]:
    """Relative names. Links are followed, unless they lead back to a folder above."""
    if (real := folder.resolve()) in ancestors:
        return
    for entry in list(os.scandir(folder)):
        if is_hidden(entry.name):
            continue
        if entry.is_dir():
            yield from files_under(Path(entry), f"{prefix}{entry.name}/", ancestors | {real})
        # A dangling link stays in, so that it is reported rather than missed.
        elif entry.is_file() or not Path(entry).exists():
            yield prefix + entry.name


def _expand_glob(pattern: Path) -> tuple[Path, list[str]]:
    # The nearest folder that exists is taken as it is spelled, even with brackets in its name.
    root = next(folder for folder in pattern.parents if folder.is_dir())
    rest = str(pattern.relative_to(root))
    names: set[str] = set()
    for name in glob.iglob(rest, root_dir=root, recursive=True):  # noqa: PTH207 (Path.glob finds no files with **)
        if not (root / name).is_dir():
            names.add(name)
        elif not rest.endswith("**"):
            names.update(files_under(root / name, f"{name.rstrip('/')}/"))
    if names:
        return root, list(names)
    if glob.has_magic(rest) and not fixed_folder(rest):
        raise SourceUnavailable(f"No file matches {pattern}. Correct data.source.")
    nearest = did_you_mean(rest.split("/")[0], sorted(path.name for path in root.iterdir()))
    hint = nearest if nearest.endswith("?") else "Correct data.source."
    raise SourceUnavailable(f"{pattern} does not exist. {hint}")
