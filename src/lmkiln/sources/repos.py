"""Pretrained models and tokenizers: a local file or folder, or a Hub repo pinned to a commit."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from lmkiln.runtime.errors import KilnError
from lmkiln.runtime.formatting import listed
from lmkiln.sources.hub import HubCache, HubUnreachable, Snapshot, cached_snapshot, current_snapshot
from lmkiln.sources.local import files_under
from lmkiln.sources.source import SourceUnavailable
from lmkiln.store.checksums import file_checksums, value_checksum

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Repo:
    name: str
    files: list[str] = field(repr=False)
    place: Path | Snapshot = field(repr=False)

    @property
    def commit(self) -> str | None:
        return self.place.commit if isinstance(self.place, Snapshot) else None

    @cached_property
    def checksum(self) -> str:
        if isinstance(self.place, Snapshot):
            return self.place.commit
        return value_checksum([self.files, file_checksums([self.place / name for name in self.files])])

    def fetch(self, names: Iterable[str]) -> Path:
        """A local folder that holds at least these files."""
        names = list(names)
        if absent := sorted(set(names) - set(self.files)):
            raise KilnError(f"{self.name} has no {listed(absent)}. It holds {listed(self.files)}.")
        return self.place.fetch(names) if isinstance(self.place, Snapshot) else self.place


def resolve_repo(location: str, revision: str | None = None) -> Repo:
    path = Path(location).expanduser().absolute()
    if path.exists():
        if revision:
            raise KilnError(f"{location} lies on this machine, so it has no revision {revision}. Leave that out.")
        if path.is_dir():
            return Repo(location, sorted(files_under(path)), path)
        return Repo(location, [path.name], path.parent)
    if location.startswith(("/", ".", "~")):
        raise KilnError(f"{location} does not exist. Name a file, a folder or a Hub repo, as in owner/name.")
    snapshot = _snapshot(location.removeprefix("hf://"), revision)
    return Repo(snapshot.repo, sorted(snapshot.sizes), snapshot)


def _snapshot(repo: str, revision: str | None) -> Snapshot:
    try:
        return current_snapshot(repo, "model", revision)
    except HubUnreachable as error:
        if not (cached := cached_snapshot(repo, "model", revision)):
            cache = HubCache(repo, "model")
            held = cache.folder_of(cache.commit_of(revision or "main"))
            hint = f"\nAnother program cached files of it, which may not be all. If they are, name {held}."
            raise KilnError(f"{error}{hint if held.is_dir() else ''}") from None
    except SourceUnavailable as error:
        # Other data would be no way out of this.
        raise KilnError(str(error)) from None
    log.warning("The Hub is out of reach, so %s is used as cached, at commit %s.", repo, cached.commit[:12])
    return cached
