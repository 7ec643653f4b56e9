"""hf:// sources, and folders written by `save_to_disk`.

`datasets` says which files make up a split. Only those are downloaded, and our readers read them. The Hub is always
asked, since a cached part is not the whole.
"""

import json
import re
from dataclasses import replace
from glob import has_magic
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from lmkiln.recipe.data import Origin
from lmkiln.runtime.errors import KilnError
from lmkiln.runtime.formatting import listed
from lmkiln.runtime.redaction import without_secrets
from lmkiln.sources.hub import LOG_IN, Snapshot, current_snapshot, explaining_failures, patiently
from lmkiln.sources.source import Found, SourceUnavailable, matching, require_readable, select_readable
from lmkiln.store.artifact import Counts
from lmkiln.store.stage import stage

# The readers' names for the builders of `datasets`. Its text builder makes a row of each line.
BUILDERS = {"parquet": None, "arrow": None, "json": None, "csv": None, "text": "lines"}

HUB_URL = re.compile(
    r"hf://(?:(?P<type>dataset|space|model)s/)?(?P<repo>[^/@]+/[^/@]+)"
    r"(?:@(?P<revision>refs/(?:pr|convert)/[^/]+|[^/]+))?(?:/(?P<path>.*))?"
)


def narrow_to_saved_split(found: Found, split: str | None) -> Found:
    """Of each saved data set among the files, keep only the tables of one split."""
    names, notes, heeded = found.names, list(found.notes), found.heeded

    def field(name: str, key: str) -> Any:
        return _field(found.fetch([name]).files[name], key)

    for folder in _folders_with("dataset_dict.json", names):
        heeded |= {"split"}
        chosen = choose_split(
            folder or "The saved data set", field(f"{folder}dataset_dict.json", "splits"), split, notes
        )
        names = [name for name in names if not name.startswith(folder) or name.startswith(f"{folder}{chosen}/")]
    for folder in _folders_with("dataset_info.json", names):
        if (state := f"{folder}state.json") in names:
            tables = [folder + table["filename"] for table in field(state, "_data_files")]
            if missing := [name for name in tables if name not in names]:
                raise KilnError(f"The saved data set lacks {listed(missing)}. Copy or save it again.")
            names = [name for name in names if not name.startswith(folder) or name in tables]
    return replace(found, names=names, notes=notes, heeded=heeded)


def choose_split(dataset: str, splits: list[str], wanted: str | None, notes: list[str]) -> str:
    chosen = wanted or "train"
    if chosen not in splits:
        raise KilnError(f"{dataset} has no split {chosen}. Its splits are {listed(splits)}. Name one with data.split.")
    if others := [name for name in splits if name != chosen]:
        notes.append(f"{dataset}: read the split {chosen}, and not {listed(others)}.")
    return chosen


def _folders_with(file_name: str, names: list[str]) -> list[str]:
    return [name.removesuffix(file_name) for name in names if name.rpartition("/")[2] == file_name]


def _field(path: Path, name: str) -> Any:
    try:
        return json.loads(path.read_bytes())[name]
    except (ValueError, LookupError, TypeError):
        raise KilnError(f"{path} is not as save_to_disk writes it. Save the data set again.") from None


def find_hub_dataset(snapshot: Snapshot, origin: Origin, notes: list[str]) -> Found:
    layout = json.loads((dataset_layout(snapshot.repo, snapshot.commit, origin.config).path / "layout").read_bytes())
    if others := [name for name in layout["configs"] if name != layout["config"]]:
        notes.append(f"{snapshot.repo}: read the config {layout['config']}, and not {listed(others)}.")
    names = layout["splits"][choose_split(snapshot.repo, list(layout["splits"]), origin.split, notes)]
    heeded = frozenset({"revision", "config", "split"})
    return snapshot.found(list(dict.fromkeys(names)), notes=notes, forced_format=layout["format"], heeded=heeded)


@stage("dataset-layout", version=1)
def dataset_layout(repo: str, commit: str, config: str | None, *, out: Path) -> Counts:
    """Kept for each commit, so that a repeated run does not import `datasets`."""
    builder = _load_builder(repo, commit, config)
    if builder.name not in BUILDERS:
        raise KilnError(
            f"{repo} is a data set of the kind {builder.name}. Name its text files: hf://datasets/{repo}/PATH."
        )
    by_document = getattr(builder.config, "sample_by", "line") == "document"
    layout = {
        "config": builder.config.name,
        "configs": list(builder.builder_configs),
        "format": "text" if by_document else BUILDERS[builder.name],
        "splits": {
            str(split): [_path_in_repo(url, repo, commit) for url in urls]
            for split, urls in builder.config.data_files.items()
        },
    }
    (out / "layout").write_text(json.dumps(layout))
    return {}


def _load_builder(repo: str, commit: str, config: str | None) -> Any:
    import datasets

    datasets.disable_progress_bars()
    # Else it reports each load to a counter of its own, whatever HF_ENDPOINT says.
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    with explaining_failures(repo, commit):
        try:
            return patiently(datasets.load_dataset_builder, repo, config, revision=commit)
        except datasets.exceptions.DatasetNotFoundError as error:
            # The commit was just listed, so this is how `datasets` tells of a gated one.
            raise SourceUnavailable(f"{error}\nWith access to it, {LOG_IN}.") from None
        except (ValueError, RuntimeError, FileNotFoundError) as error:
            cause = without_secrets(str(error)).partition("\nExample of usage")[0]
            raise KilnError(
                f"{repo} cannot be opened as a data set: {cause}\n"
                f"Choose a configuration with data.config, or name its files: hf://datasets/{repo}/PATH."
            ) from None


def _path_in_repo(url: str, repo: str, commit: str) -> str:
    _, found, path = url.partition(f"@{commit}/")
    if not found:
        raise KilnError(f"{repo} takes its data from {without_secrets(url)}. Name that in data.source.")
    return path


def find_on_hub(location: str, origin: Origin) -> Found:
    if not (url := HUB_URL.fullmatch(location)):
        raise KilnError(f"{location} names no repo. Write hf://OWNER/NAME/PATH, or hf://datasets/OWNER/NAME.")
    revision = unquote(url["revision"]) if url["revision"] else origin.revision
    snapshot = current_snapshot(url["repo"], url["type"] or "model", revision)
    notes = [f"{snapshot.repo} on the Hub, at commit {snapshot.commit}."]
    if url["type"] == "dataset" and not url["path"]:
        return find_hub_dataset(snapshot, origin, notes)
    names, others = _select(snapshot, url["path"] or "", origin)
    return snapshot.found(names, notes=notes, passed_over=others, heeded=frozenset({"revision"}))


def _select(snapshot: Snapshot, pattern: str, origin: Origin) -> tuple[list[str], list[str]]:
    matches, holdings = matching(snapshot.sizes, pattern), f"It holds {listed(sorted(snapshot.sizes), most=50)}."
    if not matches:
        raise SourceUnavailable(f"No file of {snapshot.repo} matches {pattern}. {holdings}")
    # A glob that spells out a file's name is a search for that one file.
    if len(matches) > 1 and has_magic(pattern) and not has_magic(pattern.rpartition("/")[2]):
        raise SourceUnavailable(
            f"Several files of {snapshot.repo} match {pattern}: {listed(matches)}. {holdings}\n"
            f"Name one, as in {matches[0]}, or take them all with {pattern}*."
        )
    if matches == [pattern]:
        require_readable(pattern, origin)
        return matches, []
    return select_readable(matches, origin)
