"""What the store holds, and whether it is still as it was written. Looking does not count as use."""

import re
from dataclasses import dataclass
from pathlib import Path

from lmkiln.store.artifact import Manifest
from lmkiln.store.checksums import file_checksums
from lmkiln.store.folder import Store
from lmkiln.store.leases import LOCKS, last_used

# The store may share its folder with files that are not ours to list or delete.
OUR_KEY = re.compile(r"[0-9a-f]{32}(-\d+)?")


@dataclass(frozen=True)
class Holding:
    """An artifact or, without a manifest, what an unfinished writer has there."""

    stage: str
    key: str
    path: Path
    size: int
    last_used: float
    manifest: Manifest | None


def holdings(store: Store) -> list[Holding]:
    found = []
    for path in sorted(store.root.glob("*/*/")):
        stage, key = path.parent.name, path.name
        if stage != LOCKS and OUR_KEY.fullmatch(key):
            try:
                size = sum(file.stat().st_size for file in path.rglob("*") if file.is_file())
                found.append(Holding(stage, key, path, size, last_used(path), store.manifest(stage, key)))
            except FileNotFoundError:
                # A run removed it, or a file of it, while we looked.
                continue
    return found


def damage(store: Store, holding: Holding) -> list[str]:
    """Reads every byte. A run would trust a checksum that it remembers, and so learns from this too."""
    if not (manifest := holding.manifest):
        return ["its manifest is unreadable"] if (holding.path / "manifest.json").exists() else []
    problems = []
    for name, expected in manifest["files"].items():
        try:
            if file_checksums([holding.path / manifest["folder"] / name], reread=True) != [expected]:
                problems.append(f"{name} has changed")
        except FileNotFoundError:
            problems.append(f"{name} is missing")
    # What a run has removed meanwhile, such as an old checkpoint, is not damaged.
    return problems if store.manifest(holding.stage, holding.key) == manifest else []
