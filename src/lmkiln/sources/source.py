"""Data from anywhere, as local files known by their bytes."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from lmkiln.errors import KilnError
from lmkiln.sources.kinds import Kind, kind_of
from lmkiln.store.artifact import Artifact
from lmkiln.store.checksums import value_checksum


class SourceUnavailable(KilnError):
    """What a recipe names cannot be had: it is unreachable, refused or not there."""


@dataclass(frozen=True)
class SourceFile:
    path: Path
    name: str
    checksum: str
    size: int
    modified: int
    forced_format: str | None = None

    @cached_property
    def kind(self) -> Kind:
        return kind_of(self.name, self.forced_format)

    def has_changed(self) -> bool:
        stat = self.path.stat()
        return (stat.st_size, stat.st_mtime_ns) != (self.size, self.modified)

    @property
    def identity(self) -> list[str | None]:
        """All that reading depends on. The name and the path are no part of it."""
        return [self.checksum, self.kind.format, self.kind.compression, self.forced_format]


@dataclass(frozen=True)
class Source:
    files: list[SourceFile] = field(repr=False)
    notes: list[str] = field(default_factory=list)
    cached: bool = False

    @cached_property
    def checksum(self) -> str:
        return value_checksum([file.identity for file in self.files])

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)


@dataclass(frozen=True)
class Found:
    """What one location yielded: local files under the names that the user knows them by, in reading order."""

    files: dict[str, Path]
    notes: list[str] = field(default_factory=list)
    artifacts: list[Artifact] = field(default_factory=list)
    passed_over: list[str] = field(default_factory=list)
    forced_format: str | None = None
    heeded: frozenset[str] = frozenset()
    """Which of the settings revision, config and split had a meaning here."""
