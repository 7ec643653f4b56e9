"""Shows a flow's log lines, progress and mistakes in Prefect: its UI, and the terminal of `--watch`."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import wraps
from typing import Any, ParamSpec
from uuid import UUID

from httpx import HTTPError
from prefect.artifacts import create_progress_artifact, update_progress_artifact
from prefect.logging.handlers import APILogHandler
from prefect.runtime import flow_run
from rich.markup import escape

from lmkiln.errors import KilnError
from lmkiln.progress import Progress, showing_progress, throttled
from lmkiln.tasks.stage_task import failed

log = logging.getLogger(__name__)
P = ParamSpec("P")


def reported(function: Callable[P, Any]) -> Callable[P, Any]:
    """Goes under @flow. A user's mistake ends the run as Failed, with its message and no traceback."""

    @wraps(function)
    def run(*args: P.args, **kwargs: P.kwargs) -> Any:
        for name in ("prefect.flow_runs", "prefect.task_runs"):
            logging.getLogger(name).addFilter(_fit_for_watching)
        with _sending_logs(), showing_progress(throttled(_ProgressArtifacts().show, first_after=5, every=10)):
            try:
                return function(*args, **kwargs)
            except KilnError as error:
                log.error("%s", error, extra={"only_for_prefect": True})
                return failed(error)

    return run


def _fit_for_watching(record: logging.LogRecord) -> bool:
    """For Prefect's own lines, which quote our errors. It stays on, since the last come after the flow has returned."""
    record.msg, record.args = escape(record.getMessage()), ()
    # For a task that returned a failed state, it logs a traceback of no exception at all.
    return not (record.exc_info and isinstance(record.exc_info[1], KilnError | None))


class _LogSender(APILogHandler):
    def __init__(self) -> None:
        super().__init__()
        # Threads of ours have no Prefect context to find it in.
        self.flow_run_id = flow_run.id

    def prepare(self, record: logging.LogRecord) -> dict[str, Any]:
        record.flow_run_id = self.flow_run_id
        return super().prepare(record)

    def format(self, record: logging.LogRecord) -> str:
        # `--watch` reads log lines as Rich markup, and dies of a text such as "[/b]".
        return escape(super().format(record))


@contextmanager
def _sending_logs() -> Iterator[None]:
    logger, sender = logging.getLogger("lmkiln"), _LogSender()
    logger.setLevel(logging.INFO)
    logger.addHandler(sender)
    try:
        yield
    finally:
        logger.removeHandler(sender)


class _ProgressArtifacts:
    def __init__(self) -> None:
        self.ids: dict[Progress, UUID] = {}
        self.log_now_and_then = throttled(self._log, first_after=0, every=30)

    def show(self, work: Progress) -> None:
        self.log_now_and_then(work)
        description = f"{work.title}: {work.summary()}"
        # The work matters more than its display.
        with suppress(HTTPError):
            if work in self.ids:
                update_progress_artifact(self.ids[work], 100 * work.fraction, description)
            else:
                self.ids[work] = create_progress_artifact(100 * work.fraction, description=description)  # type: ignore[assignment]

    def _log(self, work: Progress) -> None:
        if not work.closed:
            log.info("%s: %s", work.title, work.summary(), extra={"only_for_prefect": True})
