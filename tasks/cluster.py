"""Sends the shards of a stage to a Dask cluster. The stage stays one Prefect task, so the workers need no Prefect."""

import logging
from collections.abc import Iterator
from concurrent.futures import CancelledError, Executor
from contextlib import AbstractContextManager, contextmanager
from functools import partial

from lmkiln.errors import KilnError

log = logging.getLogger(__name__)
WAY_OUT = "Finished shards are kept, so run again; or set data.cluster=null to work on this machine."


def fanning_out(address: str | None) -> AbstractContextManager[None]:
    """The cluster is called on only if a shard has to be built."""
    from lmkiln.corpus.fan_out import using_cluster

    return using_cluster(partial(_workers, address) if address else None)


@contextmanager
def _workers(address: str) -> Iterator[Executor]:
    try:
        from distributed import KilledWorker
        from prefect_dask.client import PrefectDaskClient
    except ImportError:
        raise KilnError("data.cluster needs prefect-dask. Install lmkiln with its extra `dask`.") from None
    try:
        client = PrefectDaskClient(address, set_as_default=False, name="lmkiln")
    except (OSError, RuntimeError) as error:
        raise KilnError(f"data.cluster: no Dask scheduler answers at {address} ({error}).\n{WAY_OUT}") from None
    with client:
        if not client.nthreads():
            log.info("The Dask cluster at %s has no workers yet. Waiting for one.", address)
        try:
            # Not pure: a result that Dask remembers says nothing of what the store holds now.
            yield client.get_executor(pure=False)
        except KilledWorker as error:
            cause = f"{error.allowed_failures + 1} Dask workers died on one shard. Give them more memory."
            raise KilnError(f"{cause}\n{WAY_OUT}") from None
        except CancelledError:
            raise KilnError(f"The Dask scheduler at {address} was lost, or cancelled the work.\n{WAY_OUT}") from None
        except (ImportError, RuntimeError) as error:
            if isinstance(error, RuntimeError) and "deserialization" not in str(error):
                raise
            raise KilnError(f"Install this lmkiln on the Dask scheduler at {address}, and on its workers.") from None
