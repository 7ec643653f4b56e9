"""Folders written by `save_to_disk`, whose bookkeeping files are not data."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from lmkiln.errors import KilnError
from lmkiln.sources.source import Found
from lmkiln.wording import listed


def narrow_to_saved_split(found: Found, split: str | None) -> Found:
    """Of each saved data set among the files, keep only the tables of one split."""
    files, notes, heeded = found.files, list(found.notes), found.heeded
    for folder in _folders_with("dataset_dict.json", files):
        splits = _field(files[f"{folder}dataset_dict.json"], "splits")
        heeded |= {"split"}
        chosen = choose_split(folder or "The saved data set", splits, split, notes)
        files = {n: path for n, path in files.items() if not n.startswith(folder) or n.startswith(f"{folder}{chosen}/")}
    for folder in _folders_with("dataset_info.json", files):
        if state := files.get(f"{folder}state.json"):
            tables = [folder + table["filename"] for table in _field(state, "_data_files")]
            if missing := [name for name in tables if name not in files]:
                raise KilnError(f"The saved data set lacks {listed(missing)}. Copy or save it again.")
            files = {name: path for name, path in files.items() if not name.startswith(folder) or name in tables}
    return replace(found, files=files, notes=notes, heeded=heeded)


def choose_split(dataset: str, splits: list[str], wanted: str | None, notes: list[str]) -> str:
    chosen = wanted or "train"
    if chosen not in splits:
        raise KilnError(f"{dataset} has no split {chosen}. Its splits are {listed(splits)}. Name one with data.split.")
    if others := [name for name in splits if name != chosen]:
        notes.append(f"{dataset}: read the split {chosen}, and not {listed(others)}.")
    return chosen


def _folders_with(file_name: str, files: dict[str, Path]) -> list[str]:
    return [name.removesuffix(file_name) for name in files if name.rpartition("/")[2] == file_name]


def _field(path: Path, name: str) -> Any:
    try:
        return json.loads(path.read_bytes())[name]
    except (ValueError, LookupError, TypeError):
        raise KilnError(f"{path} is not as save_to_disk writes it. Save the data set again.") from None
