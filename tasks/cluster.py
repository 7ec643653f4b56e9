"""Sends the shards of a stage to a Dask cluster. The stage stays one Prefect task, so the workers need no Prefect."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from operator import call
from typing import Any

from lmkiln.errors import KilnError

log = logging.getLogger(__name__)
WAY_OUT = "Finished shards are kept, so run again; or set data.cluster=null to work on this machine."
SENT_AT_ONCE = 256


def fanning_out(address: str | None) -> AbstractContextManager[object]:
    """The cluster is called on only if a shard has to be built."""
    from lmkiln.corpus.fan_out import using_cluster

    return using_cluster(partial(_run_all, address) if address else None)


def _run_all(address: str, errands: Sequence[Callable[[], None]], on_done: Callable[[int], None]) -> None:
    """Awaited in order, so that the first mistake in the data is the one reported. Leaving cancels the rest."""
    with _connected(address) as client:
        if not client.scheduler_info()["n_workers"]:
            log.info("The Dask cluster at %s has no workers yet. Waiting for one.", address)
        # Not pure: a result that Dask remembers says nothing of what the store holds now.
        futures = client.map(call, errands, pure=False, key="shard", batch_size=SENT_AT_ONCE)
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
        from distributed.client import ClosedClientError
        from distributed.comm import CommClosedError
        from prefect_dask.client import PrefectDaskClient
    except ImportError:
        raise KilnError("data.cluster needs prefect-dask. Install lmkiln with its extra `dask`.") from None
    try:
        client = PrefectDaskClient(address, set_as_default=False, name="lmkiln")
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
