"""Builds a stage's shards on a Dask cluster. No data travels with a job: that lies in the store."""

import logging
import pickle
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib import import_module
from io import BytesIO
from operator import call as run_job
from pathlib import Path
from socket import gethostname
from typing import Any

from lmkiln.runtime.errors import KilnError
from lmkiln.sources.source import SourceFile
from lmkiln.store.artifact import Artifact
from lmkiln.store.folder import Store
from lmkiln.store.opening import open_store, using_store
from lmkiln.store.stage import Stage

log = logging.getLogger(__name__)
WAY_OUT = "Finished shards are kept, so run again; or set data.cluster=null to work on this machine."
SENT_AT_ONCE = 256
SHARE = "Mount it there at the same path, or keep the data and LMKILN_STORE in S3."


@dataclass(frozen=True)
class ShardJob:
    store: str
    witness: Path | None
    """A new folder in a store that is a folder. A worker that sees it has that very store, and not one of its name."""
    module: str
    function: str
    key: str
    arguments: bytes

    def __call__(self) -> None:
        if self.witness and not self.witness.exists():
            raise KilnError(f"The Dask worker on {gethostname()} does not see this run's store, {self.store}. {SHARE}")
        with using_store(self.store):
            stage = getattr(import_module(self.module), self.function)
            arguments = _Unpacker(BytesIO(self.arguments)).load()
            if stage.key(*arguments) != self.key:
                raise KilnError(f"The Dask worker on {gethostname()} has another version of lmkiln. Install this one.")
            stage(*arguments)


def pack_job(store: Store, scratch: Path, stage: Stage, call: tuple[Any, ...]) -> ShardJob:
    is_folder = store.local is store
    _Packer(arguments := BytesIO(), None if is_folder else store.root).dump(call)
    name = stage.function.__module__, stage.function.__name__
    return ShardJob(store.location, scratch if is_folder else None, *name, stage.key(*call), arguments.getvalue())


class _Packer(pickle.Pickler):
    """Leaves out where this machine keeps its copy of a store in a bucket. The worker fetches a copy of its own."""

    def __init__(self, file: BytesIO, copy: Path | None) -> None:
        super().__init__(file)
        self.copy = copy

    def persistent_id(self, value: Any) -> tuple[Any, ...] | None:
        if isinstance(value, Artifact):
            return "artifact", value.stage, value.key
        if not isinstance(value, SourceFile):
            return None
        fields = value.name, value.checksum, value.size, value.modified, value.forced_format
        if self.copy and value.path.is_relative_to(self.copy):
            stage, key, _, *name = value.path.relative_to(self.copy).parts
            return "download", stage, key, Path(*name), fields
        return "file", value.path, fields


class _Unpacker(pickle.Unpickler):
    def __init__(self, file: BytesIO) -> None:
        super().__init__(file)
        self.found: dict[tuple[str, str], Artifact] = {}

    def persistent_load(self, reference: tuple[Any, ...]) -> Any:
        kind, *details = reference
        finders: dict[str, Any] = {"artifact": self._artifact, "download": self._download, "file": _shared_file}
        return finders[kind](*details)

    def _artifact(self, stage: str, key: str) -> Artifact:
        if not (artifact := self.found.get((stage, key)) or open_store().find(stage, key, fetch_parts=False)):
            raise KilnError(f"The Dask worker on {gethostname()} finds {stage}/{key} missing or damaged. Run again.")
        return self.found.setdefault((stage, key), artifact)

    def _download(self, stage: str, key: str, name: Path, fields: tuple[Any, ...]) -> SourceFile:
        path = self._artifact(stage, key).path / name
        return replace(SourceFile(path, *fields), modified=path.stat().st_mtime_ns)


def _shared_file(path: Path, fields: tuple[Any, ...]) -> SourceFile:
    if not path.exists():
        raise KilnError(f"The Dask worker on {gethostname()} does not see {path}. {SHARE}")
    return SourceFile(path, *fields)


def run_all(address: str, jobs: Sequence[Callable[[], None]], on_done: Callable[[int], None]) -> None:
    """Awaited in order, so that the first mistake in the data is the one reported. Leaving cancels the rest."""
    with _connected(address) as client:
        if not client.scheduler_info()["n_workers"]:
            log.info("The Dask cluster at %s has no workers yet. Waiting for one.", address)
        # Not pure: a result that Dask remembers says nothing of what the store holds now.
        futures = client.map(run_job, jobs, pure=False, key="shard", batch_size=SENT_AT_ONCE)
        for number, future in enumerate(futures):
            # Dask's own ways to wait can hang for good when the scheduler dies.
            while not future.done() and client.status == "running":
                time.sleep(0.02)
            if future.status == "error":
                raise _explained(future.exception(), address)
            if future.status != "finished":
                raise ConnectionError("it was lost, or cancelled the work")
            future.release()
            on_done(number)


@contextmanager
def _connected(address: str) -> Iterator[Any]:
    try:
        from distributed.client import Client, ClosedClientError
        from distributed.comm import CommClosedError
    except ImportError:
        raise KilnError("data.cluster needs Dask. Install lmkiln with its extra `dask`.") from None
    try:
        client = Client(address, set_as_default=False, name="lmkiln")
    except (OSError, RuntimeError) as error:
        raise KilnError(f"data.cluster: no Dask scheduler answers at {address} ({error}).\n{WAY_OUT}") from None
    try:
        yield client
    except (ConnectionError, CommClosedError, ClosedClientError) as error:
        raise KilnError(f"The Dask scheduler at {address} failed: {error}.\n{WAY_OUT}") from None
    finally:
        client.close()


def _explained(error: BaseException, address: str) -> BaseException:
    from distributed import KilledWorker

    if isinstance(error, KilledWorker):
        return KilnError(
            f"{error.allowed_failures + 1} Dask workers died on one shard. Give them more memory.\n{WAY_OUT}"
        )
    if isinstance(error, ImportError) or (isinstance(error, RuntimeError) and "deserialization" in str(error)):
        return KilnError(
            f"Install this lmkiln on the Dask scheduler at {address} and on its workers. One said: {error}"
        )
    return error
