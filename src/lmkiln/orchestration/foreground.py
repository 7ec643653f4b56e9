"""Runs a flow in this process, against a given server."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from typing import Any

from httpx import TransportError
from prefect import Flow
from prefect.events.worker import EventsWorker
from prefect.exceptions import CancelledRun
from prefect.logging.handlers import APILogWorker
from prefect.settings import PREFECT_API_URL, temporary_settings

from lmkiln.runtime.errors import KilnError
from lmkiln.runtime.redaction import redacted_values

log = logging.getLogger(__name__)
# They warn whenever they have something left to send at the end, which is always.
for sender in (EventsWorker, APILogWorker):
    logging.getLogger(sender.__name__).setLevel(logging.ERROR)


def run_here(flow: Flow[..., Any], api: str, parameters: dict[str, Any]) -> Any:
    with temporary_settings({PREFECT_API_URL: api}), _prefect_off_the_terminal():
        try:
            return _storing_no_secret(flow)(**parameters)
        except CancelledRun as stop:
            log.info("%s", stop)
            raise KeyboardInterrupt from None
        except TransportError as error:
            raise KilnError(
                f"The Prefect server at {api} does not answer. Start it, and the same command resumes."
            ) from error
        finally:
            # Task states and log lines travel in the background, and the server may be about to stop.
            EventsWorker.drain_all()
            APILogWorker.drain_all()


def _storing_no_secret(flow: Flow[..., Any]) -> Flow[..., Any]:
    """The flow gets its parameters as they are, and the server as they may be shown."""
    careful = copy(flow)
    careful.serialize_parameters = lambda parameters: redacted_values(flow.serialize_parameters(parameters))  # type: ignore[method-assign]
    return careful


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
