"""The store: STAGE/KEY/manifest.json names a folder beside it. Files come first, the manifest last."""

import json
import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock

from lmkiln.errors import KilnError
from lmkiln.home import home_folder
from lmkiln.store.artifact import MANIFEST_FORMAT, Artifact, Composite, Counts, Manifest
from lmkiln.store.checksums import file_checksums, value_checksum
from lmkiln.store.leases import LOCKS, mark_used, take_lease

UNFINISHED = "unfinished"
SCRATCH = "scratch"
Builder = Callable[[Path], Counts | Composite]


@dataclass(frozen=True)
class Store:
    root: Path

    def keys(self, stage: str) -> list[str]:
        return sorted(path.parent.name for path in (self.root / stage).glob("*/manifest.json"))

    def manifest(self, stage: str, key: str) -> Manifest | None:
        try:
            manifest: Manifest = json.loads((self.root / stage / key / "manifest.json").read_bytes())
        except (FileNotFoundError, ValueError):
            return None
        if not isinstance(manifest, dict) or not isinstance(manifest.get("format"), int):
            return None
        if manifest["format"] > MANIFEST_FORMAT:
            raise KilnError(f"{self.root / stage / key} was written by a newer lmkiln. Upgrade to read it.")
        return manifest if manifest.keys() >= Manifest.__required_keys__ else None

    def find(self, stage: str, key: str) -> Artifact | None:
        """The artifact, if it is there with every file and part as it was written."""
        mark_used(self.root, self.root / stage / key)
        if not (manifest := self.manifest(stage, key)):
            return None
        folder = self.root / stage / key / manifest["folder"]
        parts = tuple(filter(None, (self.find(*part) for part in manifest["parts"])))
        try:
            files = _checksums(folder, list(manifest["files"]))
        except FileNotFoundError:
            return None
        if _content_checksum(files, parts) != manifest["checksum"]:
            return None
        return Artifact(stage, key, manifest["checksum"], folder, manifest["counts"], parts, cached=True)

    def find_or_build(self, stage: str, key: str, inputs: dict[str, Any], build: Builder) -> Artifact:
        if found := self.find(stage, key):
            return found
        with self.lock(stage, key):
            if found := self.find(stage, key):
                return found
            # Whatever lies here is damaged, or was left by a writer that was killed.
            self.remove(stage, key)
            return self._build(stage, key, inputs, build)

    def remove(self, stage: str, key: str) -> None:
        (self.root / stage / key / "manifest.json").unlink(missing_ok=True)
        shutil.rmtree(self.root / stage / key, ignore_errors=True)

    @contextmanager
    def lock(self, stage: str, key: str) -> Iterator[None]:
        """The operating system's lock, so a killed process leaves none."""
        with FileLock(self.root / LOCKS / stage / key):
            yield

    @contextmanager
    def unfinished(self, key: str) -> Iterator[Path]:
        """A folder that outlives a failure, so that the next attempt can go on from what it holds."""
        with self.lock(UNFINISHED, key):
            (folder := self.root / UNFINISHED / key).mkdir(parents=True, exist_ok=True)
            mark_used(self.root, folder)
            yield folder
            shutil.rmtree(folder)

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        """Temporary space on the store's disk. What a killed process leaves there is pruned."""
        take_lease(self.root)
        (folder := self.root / SCRATCH / uuid.uuid4().hex).mkdir(parents=True)
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def _build(self, stage: str, key: str, inputs: dict[str, Any], build: Builder) -> Artifact:
        folder = self.root / stage / key / uuid.uuid4().hex[:12]
        folder.mkdir(parents=True)
        try:
            result = build(folder)
            counts, parts = (result.counts, result.parts) if isinstance(result, Composite) else (result, ())
            manifest = _describe(folder, inputs, counts, parts)
            won = _create_manifest(folder, manifest)
        except BaseException:
            _discard(folder)
            raise
        if won:
            # Through JSON, so that a built artifact reports exactly what a cached one will.
            return Artifact(stage, key, manifest["checksum"], folder, json.loads(json.dumps(counts)), parts)
        _discard(folder)
        return self.find_or_build(stage, key, inputs, build)


def open_store() -> Store:
    location = os.environ.get("LMKILN_STORE") or str(home_folder() / "store")
    if "://" in location:
        raise KilnError("LMKILN_STORE is a URL, but the store must be a folder. Set it to a path, or unset it.")
    return Store(Path(location).expanduser().resolve())


def _checksums(folder: Path, names: list[str]) -> dict[str, str]:
    return dict(zip(names, file_checksums([folder / name for name in names]), strict=True))


def _content_checksum(files: dict[str, str], parts: tuple[Artifact, ...]) -> str:
    return value_checksum([files, [part.checksum for part in parts]])


def _describe(folder: Path, inputs: dict[str, Any], counts: Counts, parts: tuple[Artifact, ...]) -> Manifest:
    files = _checksums(
        folder, sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
    )
    return Manifest(
        format=MANIFEST_FORMAT,
        folder=folder.name,
        files=files,
        parts=[(part.stage, part.key) for part in parts],
        checksum=_content_checksum(files, parts),
        inputs=inputs,
        counts=counts,
    )


def _create_manifest(folder: Path, manifest: Manifest) -> bool:
    """A hard link appears whole, and only if the name is free."""
    draft = folder.with_suffix(".json")
    try:
        draft.write_text(json.dumps(manifest, indent=1))
        os.link(draft, folder.parent / "manifest.json")
    except FileExistsError:
        return False
    finally:
        draft.unlink(missing_ok=True)
    return True


def _discard(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    with suppress(OSError):
        folder.parent.rmdir()
