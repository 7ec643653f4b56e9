"""Runs a stage once for each shard, on all cores, building only what the store lacks."""

import os
from collections.abc import Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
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


def map_shards(stage: Stage, calls: Sequence[tuple[Any, ...]], title: str, runs_python: bool = False) -> list[Artifact]:
    """Each call's first argument is its shard, which has a size."""
    store = open_store()
    found = [store.find(stage.name, stage.key(*call)) for call in calls]
    missing = [call for call, artifact in zip(calls, found, strict=True) if not artifact]
    built = iter(_build(stage, missing, title, runs_python))
    return [artifact or next(built) for artifact in found]


def _build(stage: Stage, calls: list[tuple[Any, ...]], title: str, runs_python: bool) -> list[Artifact]:
    workers, size = min(len(calls), _cores(), MAX_WORKERS), sum(call[0].size for call in calls)
    if len(calls) <= 1:
        return [stage(*call) for call in calls]
    pool = _process_pool(workers) if runs_python and size > BYTES_WORTH_PROCESSES else ThreadPoolExecutor(workers)
    futures = [pool.submit(_call, stage.function.__module__, stage.function.__name__, call) for call in calls]
    try:
        with progress(title, size / 1e6, "MB") as work:
            for call, future in zip(calls, futures, strict=True):
                future.result()
                work.advance(call[0].size / 1e6)
    finally:
        for future in futures:
            future.cancel()
        pool.shutdown()
    return [future.result() for future in futures]


def _call(module: str, name: str, arguments: tuple[Any, ...]) -> Artifact:
    """A stage travels to another process by its name."""
    return getattr(import_module(module), name)(*arguments)


def _process_pool(workers: int) -> Executor:
    # The standard pool either forks, which is unsafe beside threads, or runs the caller's script again.
    from loky import ProcessPoolExecutor

    return ProcessPoolExecutor(workers)


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
