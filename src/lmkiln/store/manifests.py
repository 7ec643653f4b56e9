"""A manifest says what an artifact holds. It is sealed with its own checksum, since counts and inputs can rot too."""

import json
from collections.abc import Iterable
from typing import Any, TypedDict, cast

from lmkiln.errors import KilnError
from lmkiln.store.checksums import value_checksum

MANIFEST_FORMAT = 1
MANIFEST = "manifest.json"
Name = tuple[str, str]  # a stage and a key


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
