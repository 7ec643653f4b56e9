"""Shows a flow's log lines, its progress and how it ended in Prefect: its UI, and the terminal of `--watch`."""

import json
import logging
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import copy_context
from functools import partial, wraps
from typing import Any, ParamSpec
from uuid import UUID

from prefect.artifacts import create_markdown_artifact, create_progress_artifact, update_progress_artifact
from prefect.context import FlowRunContext
from prefect.logging.handlers import APILogHandler
from prefect.runtime import flow_run
from prefect.states import Cancelled, Failed, State
from rich.markup import escape

from lmkiln.evaluation.summary_text import Summary, summary_text
from lmkiln.orchestration.crash_recovery import announce_failure
from lmkiln.orchestration.supervision import supervised
from lmkiln.runtime.addresses import flow_run_page
from lmkiln.runtime.errors import KilnError
from lmkiln.runtime.progress import Progress, showing_progress, throttled
from lmkiln.runtime.redaction import redact_record, redacted, redacting_logs

log = logging.getLogger(__name__)
P = ParamSpec("P")
SUMMARY_ARTIFACT = "summary"
SUMMARY_LOG = "lmkiln.summary"


@contextmanager
def showing_progress_in_prefect() -> Iterator[None]:
    with ThreadPoolExecutor(1) as thread, showing_progress(throttled(_Bars(thread).show, first_after=5, every=30)):
        yield


class _Bars:
    """Sends from a thread and never asks how that went: the work must not wait for a server that is away."""

    def __init__(self, thread: ThreadPoolExecutor) -> None:
        self.thread = thread
        self.sending: Future[None] | None = None
        self.ids: dict[Progress, UUID] = {}

    def show(self, work: Progress) -> None:
        if not work.closed:
            log.info("%s: %s", work.title, work.summary(), extra={"only_for_prefect": True})
        if work.closed or not self.sending or self.sending.done():
            self.sending = self.thread.submit(copy_context().run, self._send, work)

    def _send(self, work: Progress) -> None:
        description = f"{work.title}: {work.summary()}"
        if work in self.ids:
            update_progress_artifact(self.ids[work], 100 * work.fraction, description)
        else:
            self.ids[work] = create_progress_artifact(100 * work.fraction, description=description)  # type: ignore[assignment]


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
        log.info("Graph: %s", flow_run_page(flow_run.id))
        try:
            result = call()
        except KeyboardInterrupt:
            return Cancelled(message="Stopped. The same command resumes it.")
    if isinstance(result, State) and result.is_failed():
        announce_failure(flow_run.id, result.message or "")
    return result


def shown_in_prefect(summary: Summary, in_words: Callable[[Summary], str] = summary_text) -> Summary:
    """A deployment's run has no caller to print it."""
    logging.getLogger(SUMMARY_LOG).info("%s", in_words(summary), extra={"only_for_prefect": True})
    create_markdown_artifact(f"```json\n{json.dumps(summary, indent=1)}\n```", key=SUMMARY_ARTIFACT)
    return summary


def failed(error: Exception) -> State:
    """The state to return for an error. Raised, Prefect would log a traceback and store its text, secrets and all."""
    return Failed(message=redacted(str(error)).partition("\n")[0] or type(error).__name__, data=error)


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
