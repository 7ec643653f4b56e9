"""Shows a flow's log lines and how it ended in Prefect: its UI, and the terminal of `--watch`."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import copy_context
from functools import partial, wraps
from typing import Any, ParamSpec

from prefect.context import FlowRunContext
from prefect.logging.handlers import APILogHandler
from prefect.runtime import flow_run
from prefect.states import Cancelled, State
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
        call = partial(_failing_quietly, partial(function, *args, **kwargs))
        with _sending_logs():
            context = FlowRunContext.get()
            if not context or not context.flow_run or context.flow_run.parent_task_run_id:
                return call()
            with supervised(context.client, context.flow_run):
                return _as_main_flow(call)

    return run


def _as_main_flow(call: Callable[[], Any]) -> Any:
    """All this covers its subflows too."""
    with redacting_logs(), showing_progress_in_prefect():
        log.info("Graph: %s", flow_run_link())
        try:
            result = call()
        except KeyboardInterrupt:
            return Cancelled(message="Stopped. The same command resumes it.")
    if isinstance(result, State) and result.is_failed():
        announce_failure(flow_run.id, result.message or "")
    return result


def _failing_quietly(call: Callable[[], Any]) -> Any:
    try:
        return call()
    except Exception as error:
        log.error("%s", error, exc_info=not isinstance(error, KilnError), extra={"only_for_prefect": True})
        return failed(error)


def _fit_for_watching(record: logging.LogRecord) -> bool:
    """For Prefect's own lines, which quote our errors. It stays on, since the last come after the flow has returned."""
    record.msg = escape(redact_record(record).getMessage())
    record.exc_text = record.exc_text and escape(record.exc_text)
    # For a task that returned a failed state, it logs a traceback of no exception at all.
    return not (record.exc_info and isinstance(record.exc_info[1], KilnError | None))


class _LogSender(APILogHandler):
    def __init__(self) -> None:
        super().__init__()
        # Threads of ours know neither the run nor its server.
        self.context = copy_context()

    def emit(self, record: logging.LogRecord) -> None:
        self.context.copy().run(super().emit, record)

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
