"""Frees space, sparing what a run is using or could resume from."""

import shutil
import time
import uuid
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

from lmkiln.store.artifact import STANDS_FOR
from lmkiln.store.folder import UNFINISHED, Store
from lmkiln.store.inventory import Holding, holdings, holdings_under
from lmkiln.store.leases import LOCKS, holding_users_back, in_use_since, last_used
from lmkiln.store.manifests import MANIFEST, Name
from lmkiln.store.shared import SECONDS_IN_A_DAY, SharedStore

IN_USE = "in use"
RESUMABLE = "needed to resume"
TRAINED = "trained weights"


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
