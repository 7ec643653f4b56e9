"""Runs a flow in this process, against a given server."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from prefect import Flow
from prefect.events.worker import EventsWorker
from prefect.logging.handlers import APILogWorker
from prefect.settings import PREFECT_API_URL, temporary_settings


def run_here(flow: Flow[..., Any], api: str, parameters: dict[str, Any]) -> Any:
    with temporary_settings({PREFECT_API_URL: api}), _prefect_off_the_terminal():
        try:
            return flow(**parameters)
        finally:
            # Task states and log lines travel in the background, and the server may be about to stop.
            EventsWorker.drain_all()
            APILogWorker.drain_all()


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
