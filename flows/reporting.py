"""Shows a flow's log lines and how it ended in Prefect: its UI, and the terminal of `--watch`."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any, ParamSpec

from prefect.logging.handlers import APILogHandler
from prefect.runtime import flow_run
from prefect.states import Cancelled
from rich.markup import escape

from lmkiln.errors import KilnError
from lmkiln.flows.aftermath import announce_failure
from lmkiln.flows.progress_artifacts import showing_progress_in_prefect
from lmkiln.flows.supervision import supervised
from lmkiln.redaction import redact_record, redacting_logs
from lmkiln.tasks.run_description import flow_run_link
from lmkiln.tasks.stage_task import failed

log = logging.getLogger(__name__)
P = ParamSpec("P")


def reported(function: Callable[P, Any]) -> Callable[P, Any]:
    """Goes under @flow. A user's mistake ends the run as Failed with no traceback, and Ctrl-C as Cancelled."""

    @wraps(function)
    def run(*args: P.args, **kwargs: P.kwargs) -> Any:
        for name in ("prefect.flow_runs", "prefect.task_runs", "prefect.engine"):
            logging.getLogger(name).addFilter(_fit_for_watching)
        with supervised(), redacting_logs(), _sending_logs(), showing_progress_in_prefect():
            if not flow_run.parent_flow_run_id:
                log.info("Graph: %s", flow_run_link())
            try:
                return function(*args, **kwargs)
            except KeyboardInterrupt as interrupt:
                return Cancelled(message="It was stopped by hand. The same command resumes it.", data=interrupt)
            except Exception as error:
                return _failure(error)

    return run


def _failure(error: Exception) -> Any:
    log.error("%s", error, exc_info=not isinstance(error, KilnError), extra={"only_for_prefect": True})
    state = failed(error)
    announce_failure(flow_run.id, state.message)
    return state


def _fit_for_watching(record: logging.LogRecord) -> bool:
    """For Prefect's own lines, which quote our errors. It stays on, since the last come after the flow has returned."""
    record.msg = escape(redact_record(record).getMessage())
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
