"""Data from anywhere, as local files known by their bytes, and what a file's name says about how to read it."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from glob import has_magic
from pathlib import Path
from posixpath import splitext
from typing import IO, Any, Self

from lmkiln.recipe.data import Origin
from lmkiln.runtime.errors import KilnError
from lmkiln.store.artifact import Artifact
from lmkiln.store.checksums import value_checksum

FORMATS = {
    ".txt": "text",
    ".text": "text",
    ".md": "text",
    ".markdown": "text",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "tsv",
    ".tab": "tsv",
    ".parquet": "parquet",
    ".arrow": "arrow",
    ".feather": "arrow",
    ".pt": "pt",
    ".pth": "pt",
    ".zip": "zip",
    ".tar": "tar",
}
ARCHIVES = ("zip", "tar")
# Under fsspec's names for them.
COMPRESSIONS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd", ".xz": "xz", ".bz2": "bz2"}
TAR_SHORTHANDS = {".tgz": "gzip", ".tzst": "zstd", ".txz": "xz", ".tbz2": "bz2"}
GZIP_MARK = b"\x1f\x8b\x08"
CHUNK_BYTES = 16 << 20
SCHEMA_FILE = "recipe.schema.json"
# What `lmkiln init` writes beside the schema.
PROJECT_FILES = ("prefect.yaml", "prefect.toml", "recipe.yaml")
UNKNOWN_KIND_HINT = f"lmkiln reads {' '.join(FORMATS)}. To read another kind as one of these, set data.format."


@dataclass(frozen=True)
class Kind:
    format: str | None
    compression: str | None = None

    @property
    def is_readable(self) -> bool:
        """A compressed file that says no more about itself may be a tar, as OpenWebText's are."""
        return bool(self.format or self.compression)


def kind_of(name: str, forced_format: str | None = None) -> Kind:
    stem, suffix = splitext(name.lower())
    if suffix in TAR_SHORTHANDS:
        return Kind("tar", TAR_SHORTHANDS[suffix])
    compression = COMPRESSIONS.get(suffix)
    named = FORMATS.get(splitext(stem)[1] if compression else suffix)
    return Kind(named if named in ARCHIVES else forced_format or named, compression)


def is_hidden(name: str) -> bool:
    return any(part == "__MACOSX" or (part.startswith(".") and part not in (".", "..")) for part in name.split("/"))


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
class FileInfo:
    """What is known of a file without fetching it."""

    address: str
    """Without login and query."""
    version: str | None
    """Changes whenever the bytes do. None if the server gives no way to tell."""
    size: int | None
    read_range: Callable[[int, int], Iterator[bytes]]
    missing: int = 0
    """How many of its bytes are still to be downloaded."""


@dataclass(frozen=True)
class Fetched:
    files: dict[str, Path]
    artifacts: list[Artifact] = field(default_factory=list)


@dataclass(frozen=True)
class Found:
    """What one location holds: files under the names that the user knows them by, in reading order."""

    names: list[str]
    info: Callable[[str], FileInfo]
    fetch: Callable[[Sequence[str]], Fetched]
    downloads_to: Path | None = None
    notes: list[str] = field(default_factory=list)
    artifacts: list[Artifact] = field(default_factory=list)
    """Those that it took to find the files."""
    passed_over: list[str] = field(default_factory=list)
    forced_format: str | None = None
    heeded: frozenset[str] = frozenset()
    """Which of the settings revision, config and split had a meaning here."""
    shown: Callable[[str], str] = str
    """A name as it may appear in reports."""

    @classmethod
    def on_disk(cls, files: dict[str, Path], **rest: Any) -> Self:
        def info(name: str) -> FileInfo:
            path, stat = files[name], files[name].stat()
            return FileInfo(
                str(path), f"{stat.st_mtime_ns} {stat.st_ctime_ns}", stat.st_size, partial(read_range, path)
            )

        return cls(list(files), info, lambda names: Fetched({name: files[name] for name in names}), **rest)


def read_range(path: Path, start: int, stop: int) -> Iterator[bytes]:
    with path.open("rb") as file:
        yield from chunks_between(file, start, stop)


def chunks_between(file: IO[bytes], start: int, stop: int | None) -> Iterator[bytes]:
    file.seek(start)
    while chunk := file.read(CHUNK_BYTES if stop is None else min(CHUNK_BYTES, stop - file.tell())):
        yield chunk


def select_readable(names: Iterable[str], origin: Origin) -> tuple[list[str], list[str]]:
    """The names to read, and those of other kinds. Both are sorted, and hidden files are in neither."""
    readable: list[str] = []
    others: list[str] = []
    for name in sorted(names):
        if not is_hidden(name):
            (readable if kind_of(name, origin.format).is_readable else others).append(name)
    return readable, others


def require_readable(name: str, origin: Origin) -> None:
    if not kind_of(name, origin.format).is_readable:
        raise KilnError(f"The name of {name} does not say what it holds.\n{UNKNOWN_KIND_HINT}")


def matching(names: Iterable[str], pattern: str) -> list[str]:
    """The names that a glob matches, or that are or lie under a plain path."""
    from fsspec.utils import glob_translate

    names, pattern = list(names), pattern.strip("/")
    plain = [name for name in names if not pattern or f"{name}/".startswith(f"{pattern}/")]
    if plain or not has_magic(pattern):
        return plain
    try:
        return list(filter(re.compile(glob_translate(pattern)).match, names))
    except ValueError as error:
        raise KilnError(f"{pattern} is not a glob: {error}. Write it as in **/*.txt.") from None


def fixed_folder(pattern: str) -> str:
    """The part of a glob that lies above its first wildcard."""
    return re.split(r"[*?\[]", pattern, maxsplit=1)[0].rpartition("/")[0]
