"""A store in a bucket. Stages work on this machine's copy, and every look-up brings the two into agreement.

Nothing is locked among machines. Of two that build one key, the first to create the manifest wins, and the other takes
the winner's files.
"""

import logging
import time
import uuid
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import copy_context
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from lmkiln.runtime.progress import progress
from lmkiln.store.artifact import MANIFEST, Artifact, Manifest, Name, manifest_bytes, parse_manifest
from lmkiln.store.checksums import named_checksums
from lmkiln.store.folder import Builder, Store
from lmkiln.store.leases import last_used
from lmkiln.store.s3 import Objects, StoreUnavailable

USED = "used"

log = logging.getLogger(__name__)
SIDE_BY_SIDE = 16
# A round is lost only to damage or to another writer.
MOST_ROUNDS = 6
SECONDS_IN_A_DAY = 86_400


class Damaged(Exception):
    """What the bucket holds is not what was written."""


@dataclass(frozen=True)
class Bucket:
    objects: Objects

    def keys(self, stage: str, prefix: str) -> set[str]:
        paths = (listed.name.split("/") for listed in self.objects.listing(f"{stage}/{prefix}"))
        return {path[1] for path in paths if path[2:] == [MANIFEST]}

    def manifest(self, stage: str, key: str) -> Manifest | None:
        return self._parse(stage, key, self.objects.read(f"{stage}/{key}/{MANIFEST}"))

    def upload(self, stage: str, key: str, manifest: Manifest, files: Path) -> bool:
        """Whether ours is now the bucket's. Each upload has a folder of its own, so no two writers share a name."""
        folder = uuid.uuid4().hex[:12]
        paths = {f"{stage}/{key}/{folder}/{name}": files / name for name in manifest["files"]}
        with progress("Uploading", sum(path.stat().st_size for path in paths.values()), "bytes") as work:
            self.objects.upload(paths, work.advance)
        if self.objects.create(f"{stage}/{key}/{MANIFEST}", manifest_bytes({**manifest, "folder": folder})):
            return True
        self.objects.delete(list(paths))
        return False

    def download(self, stage: str, key: str, manifest: Manifest, out: Path) -> None:
        prefix = f"{stage}/{key}/{manifest['folder']}/"
        there = {listed.name.removeprefix(prefix): listed for listed in self.objects.listing(prefix)}
        if missing := manifest["files"].keys() - there.keys():
            raise Damaged(f"{min(missing)} is missing")
        files = {there[name]: out / name for name in manifest["files"]}
        with progress("Fetching", sum(listed.size for listed in files), "bytes") as work:
            self.objects.download(files, work.advance)
        if changed := named_checksums(out, manifest["files"]).items() - manifest["files"].items():
            raise Damaged(f"{min(changed)[0]} has changed")

    def discard(self, stage: str, key: str, damaged: Manifest | None) -> None:
        """Takes that manifest (None: one that is unreadable) and its files, but not what has replaced it since."""
        data = self.objects.read(name := f"{stage}/{key}/{MANIFEST}")
        if data is not None and self._parse(stage, key, data) == damaged:
            self.objects.delete([name])
        if damaged:
            self.objects.delete([each.name for each in self.objects.listing(f"{stage}/{key}/{damaged['folder']}/")])

    def remove(self, stage: str, key: str) -> None:
        self.objects.delete([f"{stage}/{key}/{MANIFEST}"])
        self.objects.delete([listed.name for listed in self.objects.listing(f"{stage}/{key}/")])

    def mark_used(self, stage: str, key: str) -> None:
        # Whoever may only read can still use the store.
        with suppress(StoreUnavailable):
            self.objects.write(f"{stage}/{key}/{USED}", time.strftime("%F").encode())

    def _parse(self, stage: str, key: str, data: bytes | None) -> Manifest | None:
        if not data or not (manifest := parse_manifest(data, f"{self.objects.url}/{stage}/{key}")):
            return None
        # These become paths on this machine.
        names = map(
            PurePosixPath,
            [manifest["folder"], *manifest["files"], *(word for part in manifest["parts"] for word in part)],
        )
        return None if any(name.is_absolute() or ".." in name.parts for name in names) else manifest


@dataclass(frozen=True)
class SharedStore(Store):
    bucket: Bucket

    @property
    def location(self) -> str:
        return self.bucket.objects.url

    @property
    def local(self) -> Store:
        return Store(self.root)

    def keys(self, stage: str, prefix: str = "") -> list[str]:
        return sorted({*self.local.keys(stage, prefix), *self.bucket.keys(stage, prefix)})

    def manifest(self, stage: str, key: str) -> Manifest | None:
        return self.local.manifest(stage, key) or self.bucket.manifest(stage, key)

    def find(self, stage: str, key: str, fetch_parts: bool = True) -> Artifact | None:
        was_used_today = self._was_used_today(stage, key)
        here, there = self._find_here(stage, key, fetch_parts), self.bucket.manifest(stage, key)
        if (here and here.checksum) != (there and there["checksum"]):
            with self.lock(stage, key):
                # Another process may have fetched it while we waited.
                here = self._agree(stage, key, here or self._find_here(stage, key, fetch_parts), fetch_parts)
        if here and not was_used_today:
            self.bucket.mark_used(stage, key)
        return here

    def find_all(self, names: Sequence[Name]) -> list[Artifact | None]:
        found, context = [], copy_context()
        with progress("Looking up", len(names), "artifacts") as work, ThreadPoolExecutor(SIDE_BY_SIDE) as pool:
            for artifact in pool.map(lambda name: context.copy().run(self.find, *name), names):
                found.append(artifact)
                work.advance()
        return found

    def share(self, artifact: Artifact) -> Artifact | None:
        with self.lock(artifact.stage, artifact.key):
            return self._agree(artifact.stage, artifact.key, artifact, fetch_parts=True)

    def remove(self, stage: str, key: str) -> None:
        self.local.remove(stage, key)
        self.bucket.remove(stage, key)

    def remove_before(self, stage: str, prefix: str, first_kept: str) -> None:
        self.local.remove_before(stage, prefix, first_kept)
        keys = {listed.name.split("/")[1] for listed in self.bucket.objects.listing(f"{stage}/{prefix}")}
        for key in keys:
            if key < first_kept:
                self.bucket.remove(stage, key)

    def _build(self, stage: str, key: str, inputs: dict[str, Any], build: Builder) -> Artifact:
        """The work is safe in the copy before the upload begins, and the next look-up finishes one that was cut."""
        built = super()._build(stage, key, inputs, build)
        return self.share(built) or built

    def _agree(self, stage: str, key: str, here: Artifact | None, fetch_parts: bool) -> Artifact | None:
        for _ in range(MOST_ROUNDS):
            if not (there := self.bucket.manifest(stage, key)):
                if not here or not (ours := self.local.manifest(stage, key)):
                    return None
                if self.bucket.upload(stage, key, ours, here.path):
                    return here
            elif here and here.checksum == there["checksum"]:
                return here
            else:
                try:
                    return self._fetch(stage, key, there, fetch_parts)
                except Damaged as damage:
                    log.warning("%s/%s/%s is damaged (%s), and is set aside.", self.location, stage, key, damage)
            self.bucket.discard(stage, key, there)
        raise StoreUnavailable(f"{self.location}/{stage}/{key} keeps changing. Run the same command again.")

    def _fetch(self, stage: str, key: str, manifest: Manifest, fetch_parts: bool) -> Artifact:
        """Our own copy gives way only once the bucket's has proved whole."""
        if (parts := self._whole_parts(manifest, fetch_parts)) is None:
            raise Damaged("a part of it is missing")
        with self.scratch() as arrived:
            self.bucket.download(stage, key, manifest, arrived)
            self.local.remove(stage, key)
            (folder := self.root / stage / key / manifest["folder"]).parent.mkdir(parents=True, exist_ok=True)
            arrived.rename(folder)
        self._commit(folder, manifest)
        return Artifact(stage, key, manifest["checksum"], folder, manifest["counts"], parts, cached=True)

    def _whole_parts(self, manifest: Manifest, fetch: bool) -> tuple[Artifact, ...] | None:
        return super()._whole_parts(manifest, fetch) if fetch else ()

    def _was_used_today(self, stage: str, key: str) -> bool:
        """The bucket hears of a use once a day, which is enough to prune by."""
        with suppress(FileNotFoundError):
            return last_used(self.root / stage / key) // SECONDS_IN_A_DAY == time.time() // SECONDS_IN_A_DAY
        return False
