"""Hub data sets. `datasets` says which files make up a split; only those are downloaded, and our readers read them."""

import json
from pathlib import Path
from typing import Any

from lmkiln.errors import KilnError
from lmkiln.recipe.reading import Origin
from lmkiln.redaction import without_secrets
from lmkiln.sources.hub import LOG_IN, Snapshot, explaining_failures, patiently
from lmkiln.sources.saved_datasets import choose_split
from lmkiln.sources.source import Found, SourceUnavailable
from lmkiln.store.artifact import Counts
from lmkiln.store.stage import stage
from lmkiln.wording import listed

# The readers' names for the builders of `datasets`. Its text builder makes a row of each line.
BUILDERS = {"parquet": None, "arrow": None, "json": None, "csv": None, "text": "lines"}


def find_hub_dataset(snapshot: Snapshot, origin: Origin, notes: list[str]) -> Found:
    layout = json.loads((dataset_layout(snapshot.repo, snapshot.commit, origin.config).path / "layout").read_bytes())
    if others := [name for name in layout["configs"] if name != layout["config"]]:
        notes.append(f"{snapshot.repo}: read the config {layout['config']}, and not {listed(others)}.")
    names = layout["splits"][choose_split(snapshot.repo, list(layout["splits"]), origin.split, notes)]
    folder = snapshot.fetch(names)
    files, heeded = {name: folder / name for name in names}, frozenset({"revision", "config", "split"})
    return Found(files, notes, forced_format=layout["format"], heeded=heeded)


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
