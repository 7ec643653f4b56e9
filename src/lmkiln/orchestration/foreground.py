"""Runs a flow in this process, against a given server."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from httpx import TransportError
from prefect import Flow, get_client
from prefect.events.worker import EventsWorker
from prefect.exceptions import CancelledRun
from prefect.flow_engine import run_flow
from prefect.logging.handlers import APILogHandler
from prefect.settings import PREFECT_API_URL, temporary_settings

from lmkiln.runtime.errors import KilnError
from lmkiln.runtime.processes import interruptibly
from lmkiln.runtime.redaction import redacted_values

log = logging.getLogger(__name__)
# They warn whenever they have something left to send at the end, which is always.
for sender in ("EventsWorker", "APILogWorker"):
    logging.getLogger(sender).setLevel(logging.ERROR)


def run_here(flow: Flow[..., Any], api: str, parameters: dict[str, Any]) -> Any:
    with temporary_settings({PREFECT_API_URL: api}), _prefect_off_the_terminal():
        try:
            # The flow gets its parameters as they are, and the server as they may be shown.
            with get_client(sync_client=True) as client:
                run = client.create_flow_run(flow, parameters=redacted_values(flow.serialize_parameters(parameters)))
            return run_flow(flow, run, parameters)
        except CancelledRun as stop:
            log.info("%s", stop)
            raise KeyboardInterrupt from None
        except TransportError as error:
            raise KilnError(
                f"The Prefect server at {api} does not answer. Start it, and the same command resumes."
            ) from error
        finally:
            # In a thread, since beside a notebook's event loop these two would not wait.
            interruptibly(_send_what_is_left)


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
