"""Frees space, sparing what a run is using or could resume from: by age, or by what a model's earlier runs used."""

import logging
import shutil
import time
import uuid
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from lmkiln.runtime.atomic_files import replace_text
from lmkiln.runtime.environment import home_folder
from lmkiln.store.artifact import MANIFEST, STANDS_FOR, Name
from lmkiln.store.folder import UNFINISHED, Store, noting_use
from lmkiln.store.inventory import Holding, holdings, holdings_under
from lmkiln.store.leases import LOCKS, holding_users_back, in_use_since, last_used
from lmkiln.store.opening import open_store
from lmkiln.store.shared import SECONDS_IN_A_DAY, SharedStore

IN_USE = "in use"
RESUMABLE = "needed to resume"
TRAINED = "trained weights"

log = logging.getLogger(__name__)
SUFFIX = ".used-1"


@dataclass(frozen=True)
class Pruning:
    taken: list[Holding]
    spared: list[tuple[Holding, str]]


def plan_pruning(
    store: Store, unused_since: float, stages: Collection[str] = (), abandon: bool = False, only_here: bool = False
) -> Pruning:
    """With `abandon`, interrupted runs and downloads are given up. Trained weights go only if `stages` names them.

    `only_here` plans for `store.local`, where nothing that the bucket holds too is a loss. What is in use is spared
    whatever is asked.
    """
    everything = holdings(store)
    precious = {} if abandon else dict.fromkeys(_needed_to_resume(everything), RESUMABLE)
    if "train" not in stages:
        precious |= {(each.stage, each.key): TRAINED for each in everything if each.stage == "train" and each.manifest}
    if only_here:
        everything = [holding for holding in everything if holding.path]
        for holding in everything:
            if holding.in_bucket:
                precious.pop((holding.stage, holding.key), None)
    asked = [each for each in everything if each.last_used <= unused_since and (not stages or each.stage in stages)]
    return _sparing(store, asked, precious)


def prune(store: Store, plan: Pruning) -> Pruning:
    """What was done, which is less than the plan if a run has touched something since."""
    done = Pruning([], list(plan.spared))
    for holding in plan.taken:
        if not _remove_unused(store, holding):
            done.spared.append((holding, IN_USE))
            continue
        if isinstance(store, SharedStore):
            store.bucket.remove(holding.stage, holding.key)
        done.taken.append(holding)
    return done


def prune_named(store: Store, names: Collection[Name]) -> Pruning:
    """Just these, unless they are in use. A training's job and checkpoints go with it."""
    trainings = [key for stage, key in names if stage == "train"]
    prefixes = {*names, *(("job", key) for key in trainings), *(("checkpoint", f"{key}-") for key in trainings)}
    return prune(store, _sparing(store, holdings_under(store, prefixes), {}))


def _sparing(store: Store, asked: list[Holding], precious: dict[Name, str]) -> Pruning:
    since = in_use_since(store.root) if any(holding.path for holding in asked) else float("inf")
    pruning = Pruning([], [])
    for holding in asked:
        # Another machine needs no lease on what is whole, since it has a copy. But its upload may be under way.
        may_be_arriving = not holding.path and not holding.in_bucket
        if holding.last_used >= (time.time() - SECONDS_IN_A_DAY if may_be_arriving else since):
            pruning.spared.append((holding, IN_USE))
        elif reason := precious.get((holding.stage, holding.key)):
            pruning.spared.append((holding, reason))
        else:
            pruning.taken.append(holding)
    return pruning


def _remove_unused(store: Store, holding: Holding) -> bool:
    """It makes no folder, so that it works on a full disk."""
    if not (path := holding.path):
        return True
    with holding_users_back(store.root):
        if not path.exists():
            return True
        if last_used(path) > holding.last_used:
            return False
        # Runs wait only for this. If we are killed, the rest is an unfinished writer's, for the next pruning.
        (path / MANIFEST).unlink(missing_ok=True)
        trash = path.rename(path.with_name(uuid.uuid4().hex))
        (store.root / LOCKS / holding.stage / holding.key).unlink(missing_ok=True)
    shutil.rmtree(trash, ignore_errors=True)
    return True


def _needed_to_resume(everything: list[Holding]) -> set[Name]:
    """Partial downloads, and of each unfinished training its job, its checkpoints and all that they were made from."""
    by_name = {(holding.stage, holding.key): holding for holding in everything}
    by_checksum = _by_checksum(everything)
    trained = {holding.key for holding in everything if holding.stage == "train" and holding.manifest}
    pending = [
        (stage, key)
        for stage, key in by_name
        if stage == UNFINISHED or (stage in ("job", "checkpoint") and key.partition("-")[0] not in trained)
    ]
    needed: set[Name] = set()
    while pending:
        if (name := pending.pop()) in needed or name not in by_name:
            continue
        needed.add(name)
        if manifest := by_name[name].manifest:
            pending += [(stage, key) for stage, key in manifest["parts"]]
            pending += [found for checksum in _strings(manifest["inputs"]) for found in by_checksum.get(checksum, [])]
    return needed


def _by_checksum(everything: list[Holding]) -> dict[str, list[Name]]:
    names = defaultdict(list)
    for holding in everything:
        if manifest := holding.manifest:
            names[manifest["counts"].get(STANDS_FOR, manifest["checksum"])].append((holding.stage, holding.key))
    return names


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)


class Ledger:
    """A line for each artifact, written at once, so that what a killed run made is freed too."""

    def __init__(self, name: str) -> None:
        self.path = home_folder() / "retraining" / f"{name}{SUFFIX}"
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.earlier, self.used = set[Name](), set[Name]()

    @contextmanager
    def noting(self) -> Iterator[None]:
        """One run of a model at a time, since each frees what the others used."""
        lock = FileLock(self.path.with_suffix(".lock"))
        try:
            held = lock.acquire(timeout=0)
        except Timeout:
            log.info("Waiting for the retraining of %s that is under way.", self.path.stem)
            held = lock.acquire()
        with held, noting_use(self._note):
            self.earlier = _read(self.path)
            yield

    def prune(self) -> int:
        """Frees what only this model's earlier runs used, and gives its bytes."""
        others = (name for path in self.path.parent.glob(f"*{SUFFIX}") if path != self.path for name in _read(path))
        pruning = prune_named(open_store(), self.earlier - self.used - set(others))
        # A checkpoint's key is that of its training, and its step.
        spared = {holding.key.partition("-")[0] for holding, _ in pruning.spared}
        self.earlier = self.used | {name for name in self.earlier if name[1].partition("-")[0] in spared}
        replace_text(self.path, "".join(_line(*name) for name in sorted(self.earlier)))
        return sum(holding.size for holding in pruning.taken)

    def _note(self, stage: str, key: str) -> None:
        if (stage, key) not in self.used and (stage, key) not in self.earlier:
            with self.path.open("a") as file:
                file.write(_line(stage, key))
        self.used.add((stage, key))


def _line(stage: str, key: str) -> str:
    return f"{stage} {key}\n"


def _read(path: Path) -> set[Name]:
    # A full disk may have cut a line short.
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return {(words[0], words[1]) for words in map(str.split, lines) if len(words) == 2}
