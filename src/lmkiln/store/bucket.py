"""Artifacts in a bucket, laid out as in a folder. Files come first, and the manifest last and only if absent."""

import time
import uuid
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from lmkiln.progress import progress
from lmkiln.store.checksums import named_checksums
from lmkiln.store.manifests import MANIFEST, Manifest, manifest_bytes, parse_manifest
from lmkiln.store.s3 import Objects, StoreUnavailable

USED = "used"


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
