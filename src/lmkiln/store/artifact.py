"""What a stage makes, and its manifest, which is sealed with a checksum of its own since counts can rot too."""

import json
import time
from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Self, TypedDict, cast

from lmkiln.runtime.errors import KilnError
from lmkiln.store.checksums import value_checksum

# What a stage reports of its work. It lies in the manifest and is in no checksum.
Counts = dict[str, Any]
# Under this count, an artifact gives another checksum by which later stages know it.
STANDS_FOR = "stands_for"

MANIFEST_FORMAT = 1
MANIFEST = "manifest.json"
Name = tuple[str, str]  # a stage and a key


@dataclass(frozen=True)
class Artifact:
    """A local folder of finished files. The key says what made it, the checksum what it holds.

    A stage's own type of result adds keyword-only fields, which are filled from the counts of the same names.
    """

    stage: str
    key: str
    checksum: str
    path: Path
    counts: Counts
    parts: tuple["Artifact", ...] = ()
    cached: bool = False
    # When its files were last known to be whole.
    checked: float = field(default_factory=time.time, compare=False)

    @classmethod
    def of(cls, artifact: "Artifact") -> Self:
        own = {each.name: getattr(artifact, each.name) for each in fields(Artifact)}
        names = {each.name for each in fields(cls) if each.kw_only}
        return cls(**own, **{name: artifact.counts[name] for name in names & artifact.counts.keys()})


@dataclass(frozen=True)
class Composite:
    """What a stage returns when its artifact also consists of others, such as one for each shard."""

    counts: Counts
    parts: tuple[Artifact, ...]


class Manifest(TypedDict):
    format: int
    folder: str
    files: dict[str, str]
    parts: list[Name]
    checksum: str
    inputs: dict[str, Any]
    counts: dict[str, Any]


def content_checksum(files: dict[str, str], parts: Iterable[str]) -> str:
    return value_checksum([files, list(parts)])


def manifest_bytes(manifest: Manifest) -> bytes:
    as_read = json.loads(json.dumps(manifest))
    return json.dumps({**as_read, "seal": value_checksum(as_read)}, indent=1).encode()


def parse_manifest(data: bytes, place: object) -> Manifest | None:
    """None if it is damaged."""
    try:
        manifest = json.loads(data)
    except ValueError:
        return None
    if not isinstance(manifest, dict) or not isinstance(manifest.get("format"), int):
        return None
    seal = manifest.pop("seal", None)
    # A later format may have no seal.
    if manifest["format"] > MANIFEST_FORMAT and seal in (None, value_checksum(manifest)):
        raise KilnError(f"{place} was written by a newer lmkiln. Upgrade to read it.")
    return cast(Manifest, manifest) if seal == value_checksum(manifest) else None
