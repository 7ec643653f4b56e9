"""What the store holds, and whether it is still as it was written. Looking does not count as use."""

import re
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

from lmkiln.store.artifact import MANIFEST, Manifest, Name
from lmkiln.store.checksums import file_checksums
from lmkiln.store.folder import Store
from lmkiln.store.leases import LOCKS, last_used
from lmkiln.store.s3 import Listed
from lmkiln.store.shared import SIDE_BY_SIDE, USED, Bucket, Damaged, SharedStore

# The store may share its folder with files that are not ours to list or delete.
OUR_KEY = re.compile(r"[0-9a-f]{32}(-\d+)?")


@dataclass(frozen=True)
class Holding:
    """An artifact or, without a manifest, what an unfinished writer has there."""

    stage: str
    key: str
    path: Path | None  # None if it is only in the bucket
    size: int
    last_used: float
    manifest: Manifest | None
    in_bucket: bool = False  # with its manifest


def holdings(store: Store) -> list[Holding]:
    names = {(path.parent.name, path.name) for path in store.root.glob("*/*/")}
    return _holdings(store, names, _listing(store, ""))


def holdings_under(store: Store, prefixes: set[Name]) -> list[Holding]:
    """Those of each stage whose keys begin so, without a walk through all."""

    def look(stage: str, prefix: str) -> list[Holding]:
        # Only a checkpoint's key goes on after the checksum, and a glob would read a large folder for each name.
        paths = (store.root / stage).glob(f"{prefix}*") if prefix.endswith("-") else [store.root / stage / prefix]
        return _holdings(store, {(stage, path.name) for path in paths}, _listing(store, f"{stage}/{prefix}"))

    return [holding for name in sorted(prefixes) for holding in look(*name)]


def damage(store: Store, holding: Holding) -> list[str]:
    """Reads every byte. A run would trust a checksum that it remembers, and so learns from this too."""
    problems = _damage_here(store.local, holding.stage, holding.key)
    if isinstance(store, SharedStore) and holding.in_bucket:
        problems += _damage_in_bucket(store, holding.stage, holding.key)
    return problems


def _holdings(store: Store, local: set[Name], listing: dict[Name, list[Listed]]) -> list[Holding]:
    names = sorted(name for name in {*local, *listing} if name[0] != LOCKS and OUR_KEY.fullmatch(name[1]))
    here = [_held_here(store.local, *name) for name in names]
    if not isinstance(store, SharedStore):
        return list(filter(None, here))
    with ThreadPoolExecutor(SIDE_BY_SIDE) as pool:
        both = pool.map(lambda name, copy: _with_bucket(store.bucket, name, copy, listing.get(name, [])), names, here)
        return list(filter(None, both))


def _listing(store: Store, prefix: str) -> dict[Name, list[Listed]]:
    listing = defaultdict(list)
    for listed in store.bucket.objects.listing(prefix) if isinstance(store, SharedStore) else ():
        stage, key, *_ = f"{listed.name}/".split("/")
        listing[stage, key].append(listed)
    return listing


def _held_here(store: Store, stage: str, key: str) -> Holding | None:
    path = store.root / stage / key
    try:
        size = sum(file.stat().st_size for file in path.rglob("*") if file.is_file())
        return Holding(stage, key, path, size, last_used(path), store.manifest(stage, key))
    except FileNotFoundError:
        # It is only in the bucket, or a run removed it while we looked.
        return None


def _with_bucket(bucket: Bucket, name: Name, copy: Holding | None, objects: list[Listed]) -> Holding | None:
    if not objects:
        return copy
    in_bucket = any(listed.name.split("/")[2:] == [MANIFEST] for listed in objects)
    size = sum(listed.size for listed in objects if listed.name.split("/")[2:] != [USED])
    holding = copy or Holding(*name, None, size, 0, None)
    return replace(
        holding,
        last_used=max(holding.last_used, *(listed.written for listed in objects)),
        manifest=holding.manifest or (bucket.manifest(*name) if in_bucket else None),
        in_bucket=in_bucket,
    )


def _damage_here(store: Store, stage: str, key: str) -> list[str]:
    if not (manifest := store.manifest(stage, key)):
        return ["its manifest is unreadable"] if (store.root / stage / key / MANIFEST).exists() else []
    problems = []
    for name, expected in manifest["files"].items():
        try:
            if file_checksums([store.root / stage / key / manifest["folder"] / name], reread=True) != [expected]:
                problems.append(f"{name} has changed")
        except FileNotFoundError:
            problems.append(f"{name} is missing")
    # What a run has removed meanwhile, such as an old checkpoint, is not damaged.
    return problems if store.manifest(stage, key) == manifest else []


def _damage_in_bucket(store: SharedStore, stage: str, key: str) -> list[str]:
    """What is damaged is set aside, so that a machine with a whole copy uploads it when it next uses it."""
    if not (manifest := store.bucket.manifest(stage, key)):
        return ["its manifest is unreadable in the bucket"] if store.bucket.keys(stage, key) else []
    try:
        with store.scratch() as copy:
            store.bucket.download(stage, key, manifest, copy)
    except Damaged as problem:
        if store.bucket.manifest(stage, key) == manifest:
            store.bucket.discard(stage, key, manifest)
            return [f"{problem} in the bucket"]
    return []
