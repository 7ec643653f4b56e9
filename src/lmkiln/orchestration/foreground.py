"""Runs a flow in this process, against a given server, and does for it what a worker would."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from httpx import HTTPStatusError, TransportError
from prefect import Flow, get_client
from prefect.client.schemas.objects import FlowRun
from prefect.events.worker import EventsWorker
from prefect.exceptions import Abort, CancelledRun, ObjectNotFound, Pause
from prefect.flow_engine import run_flow
from prefect.logging.handlers import APILogHandler
from prefect.settings import PREFECT_API_URL, temporary_settings
from prefect.states import Cancelled, Pending

from lmkiln.orchestration.crash_recovery import RunRecord
from lmkiln.orchestration.prefect_server import FOREGROUND, has_server, pause_has_run_out
from lmkiln.orchestration.supervision import DELETED, STOPPED
from lmkiln.runtime.errors import KilnError
from lmkiln.runtime.processes import interruptibly
from lmkiln.runtime.redaction import redacted_values

log = logging.getLogger(__name__)
ABOUT_FOREGROUND = "The runs that were started from a terminal or from Python. It has no worker, and cannot start any."
# They warn whenever they have something left to send at the end, which is always.
for sender in ("EventsWorker", "APILogWorker"):
    logging.getLogger(sender).setLevel(logging.ERROR)


def run_here(flow: Flow[..., Any], api: str, parameters: dict[str, Any]) -> Any:
    with temporary_settings({PREFECT_API_URL: api}), _prefect_off_the_terminal():
        try:
            run = _create_run(flow, parameters)
            while True:
                with suppress(Pause):
                    # With a deployment, the engine would open a WebSocket to hear what the supervisor asks anyway.
                    return run_flow(flow, run.model_copy(update={"deployment_id": None}), parameters)
                run = _wait_for_resume(run, api)
        except CancelledRun as stop:
            log.info("%s", stop)
            raise KeyboardInterrupt from None
        except (Abort, ObjectNotFound) as stop:
            raise KilnError(str(stop) if isinstance(stop, Abort) else DELETED) from None
        except TransportError as error:
            raise KilnError(
                f"The Prefect server at {api} does not answer. Start it, and the same command resumes."
            ) from error
        finally:
            # In a thread, since beside a notebook's event loop these two would not wait.
            interruptibly(_send_what_is_left)


def _create_run(flow: Flow[..., Any], parameters: dict[str, Any]) -> FlowRun:
    """The server gets the parameters as they may be shown. Its UI offers Cancel and Pause only under a deployment."""
    shown = redacted_values(flow.serialize_parameters(parameters))
    with get_client(sync_client=True) as client:
        # A team's server may let this user create no deployment.
        with suppress(HTTPStatusError):
            if has_server():
                deployment = _foreground_deployment(client, flow)
                return client.create_flow_run_from_deployment(deployment, parameters=shown, state=Pending())
        return client.create_flow_run(flow, parameters=shown)


def _foreground_deployment(client: Any, flow: Flow[..., Any]) -> Any:
    try:
        return client.read_deployment_by_name(f"{flow.name}/{FOREGROUND}").id
    except ObjectNotFound:
        return client.create_deployment(client.create_flow(flow), FOREGROUND, description=ABOUT_FOREGROUND)


def _wait_for_resume(run: FlowRun, api: str) -> FlowRun:
    # If this process dies meanwhile, nothing could resume the run.
    record, ended = RunRecord(str(run.id), api), False
    with get_client(sync_client=True) as client:
        try:
            with suppress(KeyboardInterrupt):
                while (state := client.read_flow_run(run.id).state) and state.is_paused():
                    if pause_has_run_out(state):
                        break
                    time.sleep(2)
                if state and not (state.is_final() or state.is_cancelling()):
                    client.set_flow_run_state(run.id, Pending(), force=True)
                    log.info("Resumed.")
                    ended = True
                    return client.read_flow_run(run.id)
            client.set_flow_run_state(run.id, Cancelled(message=STOPPED))
            raise CancelledRun(STOPPED)
        finally:
            record.close(ended)


def _send_what_is_left() -> None:
    """Task states and log lines travel in the background, and the server may be about to stop."""
    EventsWorker.drain_all()
    APILogHandler().flush()


@contextmanager
def _prefect_off_the_terminal() -> Iterator[None]:
    """Its lines still reach its UI. Ours say the same more briefly."""
    logger, nowhere = logging.getLogger("prefect"), logging.NullHandler()
    before, logger.propagate = logger.propagate, False
    logger.addHandler(nowhere)
    try:
        yield
    finally:
        logger.propagate = before
        logger.removeHandler(nowhere)
