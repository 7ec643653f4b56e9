"""Prefect's process worker, made to outlast the server, follow .env, and let its runs save before it stops."""

import asyncio
import logging
import os
import signal
import socket
from abc import ABC
from contextlib import suppress
from typing import Any

import psutil
from httpx import HTTPError, TransportError
from prefect import get_client
from prefect.client.orchestration import PrefectClient
from prefect.client.schemas.filters import FlowRunFilter, WorkPoolFilter
from prefect.client.schemas.objects import FlowRun
from prefect.events.clients import get_events_subscriber
from prefect.events.filters import EventFilter
from prefect.exceptions import ObjectNotFound
from prefect.states import Cancelled, Crashed, Scheduled
from prefect.workers.process import ProcessWorker

from lmkiln.orchestration.crash_recovery import has_record
from lmkiln.orchestration.prefect_server import is_healthy, pause_has_run_out
from lmkiln.orchestration.services import POOL, SOLE_WORKER
from lmkiln.runtime.addresses import prefect_api
from lmkiln.runtime.environment import prefer_env_file
from lmkiln.runtime.errors import KilnError
from lmkiln.runtime.processes import SECONDS_TO_SAVE


# With ABC among its bases, Prefect does not register it in place of its own.
class _Worker(ProcessWorker, ABC):
    """Prefect's gives up on a server that stays away, and kills its runs as it goes."""

    stopping = False

    async def get_and_submit_flow_runs(self) -> list[Any]:
        # A run takes its environment from this process. An unreadable file is for the run to report.
        with suppress(KilnError):
            prefer_env_file()
        with suppress(TransportError):
            if not self.stopping:
                await _resume_where_the_pause_has_run_out(self.client)
                return await super().get_and_submit_flow_runs()
        return []

    async def sync_with_backend(self) -> None:
        with suppress(TransportError):
            await super().sync_with_backend()


def work() -> None:
    # It would add five lines about its own steps to each run's log.
    logging.getLogger("prefect.flow_runs.worker").setLevel(logging.WARNING)
    # For the runs only, this process having read its settings: they wait half an hour for a server that is away.
    os.environ.setdefault("PREFECT_CLIENT_MAX_RETRIES", "10")
    with suppress(asyncio.CancelledError):
        asyncio.run(_work())


async def _work() -> None:
    if os.environ.get(SOLE_WORKER):
        # It is started together with the server, so that their imports overlap.
        while not is_healthy(prefect_api()):
            await asyncio.sleep(0.05)
        await _close_runs_never_started()
    worker = _Worker(POOL, name=f"{socket.gethostname()} {os.getpid()}")
    working = asyncio.create_task(worker.start(printer=lambda line: print(line, flush=True)))
    for asked in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(asked, lambda: asyncio.create_task(_stop(worker, working)))
    listening = asyncio.create_task(_take_new_runs_at_once(worker))
    await working
    listening.cancel()


async def _take_new_runs_at_once(worker: _Worker) -> None:
    """Asking for work each second instead would take 2% of a core from training."""
    scheduled = EventFilter.model_validate(
        {"event": {"name": ["prefect.flow-run.Scheduled", "prefect.flow-run.Resuming"]}}
    )
    while True:
        # Whatever goes wrong here, the next question finds the run.
        with suppress(Exception):
            async with get_events_subscriber(scheduled) as events:
                async for _ in events:
                    await worker.get_and_submit_flow_runs()
        await asyncio.sleep(2)


async def _stop(worker: _Worker, working: asyncio.Task[None]) -> None:
    worker.stopping = True
    runs = psutil.Process().children
    for run in runs():
        with suppress(psutil.NoSuchProcess):
            run.terminate()
    with suppress(TimeoutError):
        async with asyncio.timeout(SECONDS_TO_SAVE + 5):
            while runs():
                await asyncio.sleep(0.1)
    working.cancel()


async def _runs_of_the_pool(client: PrefectClient, *states: str) -> list[FlowRun]:
    return await client.read_flow_runs(
        work_pool_filter=WorkPoolFilter.model_validate({"name": {"any_": [POOL]}}),
        flow_run_filter=FlowRunFilter.model_validate({"state": {"type": {"any_": states}}}),
    )


async def _resume_where_the_pause_has_run_out(client: PrefectClient) -> None:
    with suppress(HTTPError, ObjectNotFound):
        for run in await _runs_of_the_pool(client, "PAUSED"):
            if run.state and run.state.state_details.pause_reschedule and pause_has_run_out(run.state):
                await client.set_flow_run_state(run.id, Scheduled(name="Resuming"), force=True)


async def _close_runs_never_started() -> None:
    """The worker before this one took them, and died with them before they had a record. They hold their slots."""
    async with get_client() as client:
        for run in await _runs_of_the_pool(client, "PENDING", "RUNNING", "CANCELLING"):
            if not has_record(str(run.id)):
                ended = Cancelled if run.state_type == "CANCELLING" else Crashed
                await client.set_flow_run_state(run.id, ended(message="Its worker ended before it began."))
