"""Runs a stage once for each shard, on all cores or on a cluster, building only what the store lacks."""

from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError, Executor, Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from importlib import import_module
from threading import current_thread, main_thread
from typing import Any

from lmkiln.data.cluster import pack_job, run_all
from lmkiln.runtime.environment import collecting_seldom
from lmkiln.runtime.processes import as_owner, exit_with_owner
from lmkiln.runtime.progress import progress
from lmkiln.runtime.scopes import scoped
from lmkiln.store.artifact import Artifact
from lmkiln.store.opening import open_store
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
_cluster: ContextVar[str | None] = ContextVar("cluster", default=None)


def on_cluster(address: str | None) -> AbstractContextManager[object]:
    """The Dask scheduler there is called on only if a shard has to be built."""
    return scoped(_cluster, address)


def map_shards(stage: Stage, calls: Sequence[tuple[Any, ...]], title: str, runs_python: bool = False) -> list[Artifact]:
    """Each call's first argument is its shard, which has a size."""
    found = open_store().find_all([(stage.name, stage.key(*call)) for call in calls])
    missing = [call for call, artifact in zip(calls, found, strict=True) if not artifact]
    if missing and (cluster := _cluster.get()):
        _build_on_cluster(cluster, stage, missing, title)
        # This machine now only finds them, and so checks them.
        title, runs_python = "Checking", False
    built = iter(_build(stage, missing, title, runs_python) if missing else ())
    return [artifact or next(built) for artifact in found]


def batch_done(size: int) -> None:
    """Called by a shard's stage between batches, so that a very large shard shows progress and can be stopped."""
    if meter := _meter.get():
        meter.done = min(meter.done + size, meter.size)
        if meter.cancelled:
            raise CancelledError


def _build(stage: Stage, calls: list[tuple[Any, ...]], title: str, runs_python: bool) -> list[Artifact]:
    from loky import cpu_count

    meters, workers = [Meter(call[0].size) for call in calls], min(len(calls), cpu_count(), MAX_WORKERS)
    in_processes = runs_python and workers > 1 and sum(meter.size for meter in meters) > BYTES_WORTH_PROCESSES
    name = stage.function.__module__, stage.function.__name__
    with _process_pool(workers) if in_processes else _thread_pool(workers, meters) as pool:
        futures = [pool.submit(_call, *name, call, meter) for call, meter in zip(calls, meters, strict=True)]
        return _results(futures, meters, title)


def _build_on_cluster(address: str, stage: Stage, calls: list[tuple[Any, ...]], title: str) -> None:
    store, sizes = open_store(), [call[0].size / 1e6 for call in calls]
    with store.scratch() as scratch, progress(title, sum(sizes), "MB") as work:
        jobs = [pack_job(store, scratch, stage, call) for call in calls]
        run_all(address, jobs, lambda number: work.advance(sizes[number]))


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
    # Chats are many small objects. Threads share the setting of whoever started them.
    with collecting_seldom() if current_thread() is main_thread() else nullcontext():
        return getattr(import_module(module), name)(*arguments)


@contextmanager
def _thread_pool(workers: int, meters: list[Meter]) -> Iterator[Executor]:
    pool = ThreadPoolExecutor(workers)
    try:
        yield pool
    finally:
        for meter in meters:
            meter.cancelled = True
        pool.shutdown(cancel_futures=True)


@contextmanager
def _process_pool(workers: int) -> Iterator[Executor]:
    # The standard pool either forks, which is unsafe beside threads, or runs the caller's script again.
    from loky import ProcessPoolExecutor

    with as_owner() as owner:
        pool = ProcessPoolExecutor(workers, initializer=exit_with_owner, initargs=(owner,))
        try:
            yield pool
        finally:
            # Whatever is still under way is no longer wanted, and a meter does not reach into another process.
            pool.shutdown(kill_workers=True)
