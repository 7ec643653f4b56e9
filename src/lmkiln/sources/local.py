"""Files, folders and globs on this machine."""

# ruff: noqa: PTH110, PTH112, PTH113 (pathlib is slow for many files, and raises for a loop of links)

import glob
import heapq
import os
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from lmkiln.recipe.data import Origin
from lmkiln.runtime.errors import did_you_mean
from lmkiln.runtime.formatting import listed
from lmkiln.sources.source import (
    PROJECT_FILES,
    SCHEMA_FILE,
    Found,
    SourceUnavailable,
    fixed_folder,
    is_hidden,
    require_readable,
    select_readable,
)


def find_local(location: str, origin: Origin) -> Found:
    path = Path(location.removeprefix("file://")).expanduser().absolute()
    if path.is_file():
        require_readable(path.name, origin)
        return Found.on_disk({path.name: path.parent.resolve() / path.name})
    if path.is_dir():
        paths = dict(_walk(path))
    elif path.exists():
        raise SourceUnavailable(f"{path} is a pipe or a device, which cannot be read twice. Save it to a file first.")
    else:
        paths = _expand_glob(path)
    own = {name for name, file in paths.items() if _belongs_to_a_project(file)}
    readable, others = select_readable(paths.keys() - own, origin)
    files = _each_once({name: paths[name] for name in readable})
    passed_over = {"the project's own files": sorted(own), "other names of files": sorted(set(readable) - set(files))}
    notes = [f"Passed over {what}: {listed(names)}." for what, names in passed_over.items() if names]
    return Found.on_disk(files, notes=notes, passed_over=others)


def files_under(folder: Path) -> list[str]:
    """Relative names."""
    return [name for name, _ in _walk(folder)]


def _walk(root: Path, pattern: Sequence[str] = ()) -> Iterator[tuple[str, Path]]:
    """The files that the parts of a glob match, and all that lies in the folders that they match.

    Links are followed, unless they lead up. A folder is entered once for each part, by the way with the fewest links.
    """
    root = root.resolve()
    waiting, seen = [(0, "", root, 0)], set()
    while waiting:
        links, prefix, folder, at = heapq.heappop(waiting)
        if (folder, at) in seen:
            continue
        seen.add((folder, at))
        part = pattern[at] if at < len(pattern) else None
        if part == "**":
            heapq.heappush(waiting, (links, prefix, folder, at + 1))
        elif part == "..":
            heapq.heappush(waiting, (links, f"{prefix}../", folder.parent, at + 1))
        below = at if part in (None, "**") else at + 1
        for entry in list(os.scandir(folder)):
            if is_hidden(entry.name) or not (part is None or fnmatchcase(entry.name, part)):
                continue
            if os.path.isdir(entry):
                inner = Path(entry).resolve() if entry.is_symlink() else Path(entry)
                if not (entry.is_symlink() and (inner in folder.parents or inner in root.parents or inner == folder)):
                    heapq.heappush(waiting, (links + entry.is_symlink(), f"{prefix}{entry.name}/", inner, below))
            # A dangling link stays in, so that it is reported rather than missed.
            elif below == len(pattern) and (os.path.isfile(entry) or not os.path.exists(entry)):
                yield prefix + entry.name, Path(entry)


def _belongs_to_a_project(file: Path) -> bool:
    return file.name in (SCHEMA_FILE, *PROJECT_FILES) and file.with_name(SCHEMA_FILE).exists()


def _each_once(files: dict[str, Path]) -> dict[str, Path]:
    """A file that links lead to as well keeps its own name."""
    names: dict[str, str] = {}
    links = {name for name, file in files.items() if file.is_symlink()}
    for name in sorted(files, key=links.__contains__):
        if name in links and not os.path.exists(files[name]):
            raise SourceUnavailable(f"Cannot read {files[name]}: the link leads to no file. Repair it, or remove it.")
        names.setdefault(str(files[name].resolve() if name in links else files[name]), name)
    kept = set(names.values())
    return {name: file for name, file in files.items() if name in kept}


def _expand_glob(pattern: Path) -> dict[str, Path]:
    # The nearest folder that exists is taken as it is spelled, even with brackets in its name.
    root = next(folder for folder in pattern.parents if folder.is_dir())
    rest = pattern.relative_to(root)
    if paths := dict(_walk(root, rest.parts)):
        return paths
    if glob.has_magic(str(rest)) and not fixed_folder(str(rest)):
        raise SourceUnavailable(f"No file matches {pattern}. Correct data.source.")
    nearest = did_you_mean(rest.parts[0], sorted(path.name for path in root.iterdir()))
    hint = nearest if nearest.endswith("?") else "Correct data.source."
    raise SourceUnavailable(f"{pattern} does not exist. {hint}")
