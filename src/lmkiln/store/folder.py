"""The store: STAGE/KEY/manifest.json names a folder beside it. Files come first, the manifest last."""

import json
import os
import shutil
import threading
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock

from lmkiln.runtime.scopes import scoped
from lmkiln.store.artifact import (
    MANIFEST,
    MANIFEST_FORMAT,
    Artifact,
    Composite,
    Counts,
    Manifest,
    Name,
    content_checksum,
    manifest_bytes,
    parse_manifest,
)
from lmkiln.store.checksums import named_checksums
from lmkiln.store.disk_space import needing_room
from lmkiln.store.leases import LOCKS, mark_used, take_lease

UNFINISHED = "unfinished"
SCRATCH = "scratch"
Builder = Callable[[Path], Counts | Composite]
_note_use: ContextVar[Callable[[str, str], object]] = ContextVar("note", default=lambda stage, key: None)
_held_locks: set[tuple[int, Path]] = set()


@dataclass(frozen=True)
class Store:
    root: Path

    @property
    def location(self) -> str:
        """As LMKILN_STORE would name it."""
        return str(self.root)

    @property
    def local(self) -> "Store":
        """What of it lies on this machine."""
        return self

    def keys(self, stage: str, prefix: str = "") -> list[str]:
        return sorted(path.parent.name for path in (self.root / stage).glob(f"{prefix}*/{MANIFEST}"))

    def manifest(self, stage: str, key: str) -> Manifest | None:
        try:
            return parse_manifest((self.root / stage / key / MANIFEST).read_bytes(), self.root / stage / key)
        except FileNotFoundError:
            return None

    def find(self, stage: str, key: str, fetch_parts: bool = True) -> Artifact | None:
        """The artifact, if it is there with every file and part as it was written.

        Without `fetch_parts`, a store in a bucket leaves the parts there, unchecked, and gives none.
        """
        return self._find_here(stage, key, fetch_parts)

    def with_checksum(self, stage: str, checksum: str) -> Artifact | None:
        """For one whose key is not known. It reads every manifest of the stage."""
        keys = (
            key for key in self.keys(stage) if (self.manifest(stage, key) or {"checksum": ""})["checksum"] == checksum
        )
        return next(filter(None, (self.find(stage, key) for key in keys)), None)

    def find_all(self, names: Sequence[Name]) -> list[Artifact | None]:
        return [self.find(*name) for name in names]

    def find_or_build(self, stage: str, key: str, inputs: dict[str, Any], build: Builder) -> Artifact:
        with needing_room(self.root):
            if found := self.find(stage, key):
                return found
            with self.lock(stage, key):
                if found := self.find(stage, key):
                    return found
                # Whatever lies here is damaged, or was left by a writer that was killed.
                self.local.remove(stage, key)
                return self._build(stage, key, inputs, build)

    def share(self, artifact: Artifact) -> Artifact | None:
        """Lets other machines have what was built in `local`. Gives what the store now holds under its key."""
        return artifact

    def remove(self, stage: str, key: str) -> None:
        (self.root / stage / key / MANIFEST).unlink(missing_ok=True)
        shutil.rmtree(self.root / stage / key, ignore_errors=True)

    def remove_before(self, stage: str, prefix: str, first_kept: str) -> None:
        """Of the keys with a prefix, those that sort before one, whether their writers finished or not."""
        for folder in (self.root / stage).glob(f"{prefix}*"):
            if folder.name < first_kept:
                self.local.remove(stage, folder.name)

    @contextmanager
    def lock(self, stage: str, key: str) -> Iterator[None]:
        """The operating system's lock, so a killed process leaves none. The thread that holds it may take it again."""
        path = self.root / LOCKS / stage / key
        if (holder := (threading.get_ident(), path)) in _held_locks:
            yield
            return
        with FileLock(path):
            _held_locks.add(holder)
            try:
                yield
            finally:
                _held_locks.remove(holder)

    @contextmanager
    def unfinished(self, key: str) -> Iterator[Path]:
        """A folder that outlives a failure, so that the next attempt can go on from what it holds."""
        with self.lock(UNFINISHED, key):
            (folder := self.root / UNFINISHED / key).mkdir(parents=True, exist_ok=True)
            _note_use.get()(UNFINISHED, key)
            mark_used(self.root, folder)
            yield folder
            shutil.rmtree(folder)

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        """Temporary space on the store's disk. What a killed process leaves there is pruned."""
        with needing_room(self.root):
            take_lease(self.root)
            (folder := self.root / SCRATCH / uuid.uuid4().hex).mkdir(parents=True)
            try:
                yield folder
            finally:
                shutil.rmtree(folder, ignore_errors=True)

    def _find_here(self, stage: str, key: str, fetch_parts: bool) -> Artifact | None:
        _note_use.get()(stage, key)
        mark_used(self.root, self.root / stage / key)
        if not (manifest := self.local.manifest(stage, key)):
            return None
        folder = self.root / stage / key / manifest["folder"]
        try:
            if named_checksums(folder, manifest["files"]) != manifest["files"]:
                return None
        except FileNotFoundError:
            return None
        if (parts := self._whole_parts(manifest, fetch_parts)) is None:
            return None
        return Artifact(stage, key, manifest["checksum"], folder, manifest["counts"], parts, cached=True)

    def _whole_parts(self, manifest: Manifest, fetch: bool) -> tuple[Artifact, ...] | None:
        parts = tuple(filter(None, self.find_all(manifest["parts"]))) if manifest["parts"] else ()
        is_whole = content_checksum(manifest["files"], (part.checksum for part in parts)) == manifest["checksum"]
        return parts if is_whole else None

    def _build(self, stage: str, key: str, inputs: dict[str, Any], build: Builder) -> Artifact:
        folder = self.root / stage / key / uuid.uuid4().hex[:12]
        try:
            folder.mkdir(parents=True)
            result = build(folder)
            counts, parts = (result.counts, result.parts) if isinstance(result, Composite) else (result, ())
            manifest = _describe(folder, inputs, counts, parts)
            won = self._commit(folder, manifest)
        except BaseException:
            # An interrupt may come just after the manifest has appeared.
            if (self.local.manifest(stage, key) or {"folder": ""})["folder"] != folder.name:
                _discard(folder)
            raise
        if won:
            # Through JSON, so that a built artifact reports exactly what a cached one will.
            return Artifact(stage, key, manifest["checksum"], folder, json.loads(json.dumps(counts)), parts)
        _discard(folder)
        return self.find_or_build(stage, key, inputs, build)

    def _commit(self, folder: Path, manifest: Manifest) -> bool:
        """A hard link appears whole, and only if the name is free."""
        draft = folder.with_suffix(".json")
        try:
            draft.write_bytes(manifest_bytes(manifest))
            os.link(draft, folder.parent / MANIFEST)
        except FileExistsError:
            return False
        finally:
            draft.unlink(missing_ok=True)
        return True


def noting_use(note: Callable[[str, str], object]) -> AbstractContextManager[object]:
    """`note` is given the stage and key of all that is looked up, found or not: maybe twice, or from other threads."""
    return scoped(_note_use, note)


def _describe(folder: Path, inputs: dict[str, Any], counts: Counts, parts: tuple[Artifact, ...]) -> Manifest:
    names = sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
    files = named_checksums(folder, names)
    return Manifest(
        format=MANIFEST_FORMAT,
        folder=folder.name,
        files=files,
        parts=[(part.stage, part.key) for part in parts],
        checksum=content_checksum(files, (part.checksum for part in parts)),
        inputs=inputs,
        counts=counts,
    )


def _discard(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    with suppress(OSError):
        folder.parent.rmdir()
