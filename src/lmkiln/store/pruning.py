"""Frees space, sparing what a run is using or could resume from."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

from lmkiln.store.artifact import STANDS_FOR
from lmkiln.store.folder import UNFINISHED, Store
from lmkiln.store.inventory import Holding, holdings
from lmkiln.store.leases import LOCKS, holding_users_back, in_use_since, last_used

IN_USE = "in use"
RESUMABLE = "needed to resume"
Name = tuple[str, str]


@dataclass(frozen=True)
class Pruning:
    taken: list[Holding]
    spared: list[tuple[Holding, str]]


def plan_pruning(store: Store, unused_since: float, stages: Collection[str] = (), abandon: bool = False) -> Pruning:
    """With `abandon`, interrupted runs and downloads are given up. What is in use is spared whatever is asked."""
    everything = holdings(store)
    since = in_use_since(store.root) if everything else 0
    resumable = set() if abandon else _needed_to_resume(everything)
    pruning = Pruning([], [])
    for holding in everything:
        if holding.last_used > unused_since or (stages and holding.stage not in stages):
            continue
        if holding.last_used >= since:
            pruning.spared.append((holding, IN_USE))
        elif (holding.stage, holding.key) in resumable:
            pruning.spared.append((holding, RESUMABLE))
        else:
            pruning.taken.append(holding)
    return pruning


def prune(store: Store, plan: Pruning) -> Pruning:
    """What was done, which is less than the plan if a run has touched something since."""
    done = Pruning([], list(plan.spared))
    for holding in plan.taken:
        with store.scratch() as trash, holding_users_back(store.root):
            if not holding.path.exists():
                continue
            if last_used(holding.path) != holding.last_used:
                done.spared.append((holding, IN_USE))
                continue
            # One step, so runs wait only for that, and never see half an artifact.
            holding.path.rename(trash / holding.key)
            (store.root / LOCKS / holding.stage / holding.key).unlink(missing_ok=True)
            done.taken.append(holding)
    return done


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
