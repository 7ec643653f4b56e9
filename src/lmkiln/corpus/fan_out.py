"""Runs a stage once for each shard, on all cores, building only what the store lacks."""

import os
from collections.abc import Sequence
from concurrent.futures import CancelledError, Executor, Future, ThreadPoolExecutor, wait
from contextvars import ContextVar
from dataclasses import dataclass
from importlib import import_module
from typing import Any

from lmkiln.progress import progress
from lmkiln.store.artifact import Artifact
from lmkiln.store.folder import open_store
from lmkiln.store.stage import Stage

# Each holds a few batches in memory, and more of them only wait for the disk.
MAX_WORKERS = 16
# Less work than this is over before new processes have started.
BYTES_WORTH_PROCESSES = 4 << 20


@dataclass
class Meter:
    """Shared by the thread that works on a shard and the one that waits for it."""

    size: int
    done: int = 0
    cancelled: bool = False


_meter: ContextVar[Meter | None] = ContextVar("meter", default=None)


def map_shards(stage: Stage, calls: Sequence[tuple[Any, ...]], title: str, runs_python: bool = False) -> list[Artifact]:
    """Each call's first argument is its shard, which has a size."""
    store = open_store()
    found = [store.find(stage.name, stage.key(*call)) for call in calls]
    missing = [call for call, artifact in zip(calls, found, strict=True) if not artifact]
    built = iter(_build(stage, missing, title, runs_python) if missing else ())
    return [artifact or next(built) for artifact in found]


def batch_done(size: int) -> None:
    """Called by a shard's stage between batches, so that a very large shard shows progress and can be stopped."""
    if meter := _meter.get():
        meter.done = min(meter.done + size, meter.size)
        if meter.cancelled:
            raise CancelledError


def _build(stage: Stage, calls: list[tuple[Any, ...]], title: str, runs_python: bool) -> list[Artifact]:
    meters, workers = [Meter(call[0].size) for call in calls], min(len(calls), _cores(), MAX_WORKERS)
    in_processes = runs_python and workers > 1 and sum(meter.size for meter in meters) > BYTES_WORTH_PROCESSES
    name = stage.function.__module__, stage.function.__name__
    with _process_pool(workers) if in_processes else ThreadPoolExecutor(workers) as pool:
        futures = [pool.submit(_call, *name, call, meter) for call, meter in zip(calls, meters, strict=True)]
        try:
            return _results(futures, meters, title)
        finally:
            for future, meter in zip(futures, meters, strict=True):
                meter.cancelled = True
                future.cancel()


def _results(futures: list[Future[Artifact]], meters: list[Meter], title: str) -> list[Artifact]:
    """In order, so that the first mistake in the data is the one reported."""
    results: list[Artifact] = []
    finished = 0
    with progress(title, sum(meter.size for meter in meters) / 1e6, "MB") as work:
        while (next_one := len(results)) < len(futures):
            if wait([futures[next_one]], timeout=0.25).done:
                results.append(futures[next_one].result())
                finished += meters[next_one].size
            under_way = sum(meter.done for meter in meters[len(results) : len(results) + 4 * MAX_WORKERS])
            work.advance((finished + under_way) / 1e6 - work.done)
    return results


def _call(module: str, name: str, arguments: tuple[Any, ...], meter: Meter) -> Artifact:
    """A stage travels to another process by its name."""
    _meter.set(meter)
    return getattr(import_module(module), name)(*arguments)


def _process_pool(workers: int) -> Executor:
    # The standard pool either forks, which is unsafe beside threads, or runs the caller's script again.
    from loky import ProcessPoolExecutor

    # Idle workers leave, so none outlives a parent that was killed.
    return ProcessPoolExecutor(workers, timeout=10)


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
