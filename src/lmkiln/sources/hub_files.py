"""hf://[datasets/]OWNER/NAME[@REVISION][/PATH or GLOB]. The Hub is always asked: a cached part is not the data."""

import re
from glob import has_magic
from urllib.parse import unquote

from lmkiln.errors import KilnError
from lmkiln.recipe.reading import Origin
from lmkiln.sources.hub import Snapshot, current_snapshot
from lmkiln.sources.hub_datasets import find_hub_dataset
from lmkiln.sources.selecting import matching, require_readable, select_readable
from lmkiln.sources.source import Found, SourceUnavailable
from lmkiln.wording import listed

HUB_URL = re.compile(
    r"hf://(?:(?P<type>dataset|space|model)s/)?(?P<repo>[^/@]+/[^/@]+)"
    r"(?:@(?P<revision>refs/(?:pr|convert)/[^/]+|[^/]+))?(?:/(?P<path>.*))?"
)


def find_on_hub(location: str, origin: Origin) -> Found:
    if not (url := HUB_URL.fullmatch(location)):
        raise KilnError(f"{location} names no repo. Write hf://OWNER/NAME/PATH, or hf://datasets/OWNER/NAME.")
    revision = unquote(url["revision"]) if url["revision"] else origin.revision
    snapshot = current_snapshot(url["repo"], url["type"] or "model", revision)
    notes = [f"{snapshot.repo} on the Hub, at commit {snapshot.commit}."]
    if url["type"] == "dataset" and not url["path"]:
        return find_hub_dataset(snapshot, origin, notes)
    names, others = _select(snapshot, url["path"] or "", origin)
    folder = snapshot.fetch(names)
    return Found({name: folder / name for name in names}, notes, passed_over=others, heeded=frozenset({"revision"}))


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
