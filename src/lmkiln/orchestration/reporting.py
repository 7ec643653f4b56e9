"""What a flow shows in Prefect, in its UI and the terminal of `--watch`: form, name, log, progress and summary."""

import json
import logging
import re
import textwrap
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import copy_context
from functools import partial, wraps
from pathlib import Path
from typing import Annotated, Any, ParamSpec
from uuid import UUID

from prefect.artifacts import create_markdown_artifact, create_progress_artifact
from prefect.context import FlowRunContext, TaskRunContext
from prefect.exceptions import TerminationSignal
from prefect.logging.handlers import APILogHandler
from prefect.runtime import flow_run
from prefect.states import Cancelled, Failed, State
from pydantic import WithJsonSchema
from rich.markup import escape

from lmkiln.evaluation.summary_text import Summary, summary_text, verdict_line
from lmkiln.orchestration.crash_recovery import announce_failure
from lmkiln.orchestration.supervision import Supervisor
from lmkiln.recipe.loading import load_recipe, recipe_list
from lmkiln.runtime.addresses import flow_run_page
from lmkiln.runtime.errors import KilnError
from lmkiln.runtime.formatting import printable, printable_lines, shortened
from lmkiln.runtime.progress import Progress, showing_progress, throttled
from lmkiln.runtime.redaction import redact_record, redacted, redacting_logs

log = logging.getLogger(__name__)
P = ParamSpec("P")
JSON_ARTIFACT = "summary-json"
SUMMARY_LOG = "lmkiln.summary"
# The form of a custom run has no input for a dict among several types. For a value of no type it has a JSON editor.
Overrides = Annotated[
    dict[str, Any] | None, WithJsonSchema({"not": {"type": ["string", "number", "boolean", "array"]}})
]


def run_name() -> str:
    """The model, and what this run sets or sweeps. For `flow_run_name`."""
    given = flow_run.parameters
    overrides = given.get("overrides") or {}
    name = given.get("source") or " + ".join(Path(each).stem for each in recipe_list(given["recipe"]))
    # The flow itself says what is wrong with a recipe.
    with suppress(Exception):
        name = load_recipe(given["recipe"], overrides).name
    settings = [*given.get("grid", {}), *(f"{key}={value}" for key, value in overrides.items() if key != "name")]
    name = plain_name(f"{name}: {', '.join(settings)}" if settings else name)
    if is_foreground():
        return name
    # The name that it has may be one that a person typed, or, after a pause, ours.
    return before if (before := str(flow_run.name)).startswith(name) else f"{name} ({before})"


def is_foreground() -> bool:
    context = FlowRunContext.get()
    return not (context and context.flow_run and context.flow_run.work_queue_id)


def plain_name(text: str) -> str:
    """`--watch` reads names as Rich markup."""
    return shortened(printable(redacted(text)).replace("[", "(").replace("]", ")"), 100)


@contextmanager
def _showing_progress_in_prefect(client: Any) -> Iterator[None]:
    with ThreadPoolExecutor(1) as thread, showing_progress(throttled(_Bars(thread, client).show, 5, every=30)):
        yield


class _Bars:
    """Sends from a thread and never asks how that went: the work must not wait for a server that is away."""

    def __init__(self, thread: ThreadPoolExecutor, client: Any) -> None:
        self.thread, self.client = thread, client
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
            # `update_progress_artifact` would also emit an event, which `--watch` prints.
            values = {"data": 100 * work.fraction, "description": description}
            self.client.request("PATCH", "/artifacts/{id}", path_params={"id": self.ids[work]}, json=values)
        else:
            self.ids[work] = create_progress_artifact(100 * work.fraction, description=description)  # type: ignore[assignment]


def reported(function: Callable[P, Any]) -> Callable[P, Any]:
    """Goes under @flow. A user's mistake ends the run as Failed with no traceback, and Ctrl-C as Cancelled."""

    @wraps(function)
    def run(*args: P.args, **kwargs: P.kwargs) -> Any:
        for name in ("prefect.flow_runs", "prefect.task_runs", "prefect.engine"):
            logging.getLogger(name).addFilter(_fit_for_watching)
        call, context = partial(function, *args, **kwargs), FlowRunContext.get()
        if not context or not context.flow_run:
            return call()
        with _sending_logs(context.flow_run.id):
            if context.flow_run.parent_task_run_id:
                return ending_calmly(partial(_logging_errors, call))
            return Supervisor(context.client, context.flow_run).call(partial(_as_main_flow, call, context.client))

    return run


def _as_main_flow(call: Callable[[], Any], client: Any) -> Any:
    """All this covers its subflows too."""
    with redacting_logs(), _showing_progress_in_prefect(client):
        log.info("Graph: %s", flow_run_page(flow_run.id))
        result = _logging_errors(call)
    if isinstance(result, State) and result.is_failed():
        announce_failure(flow_run.id, result.message or "")
    return result


def shown_in_prefect(summary: Summary, in_words: Callable[[Summary], str] = summary_text) -> Summary:
    """A deployment's run has no caller to print it."""
    words = in_words(summary)
    logging.getLogger(SUMMARY_LOG).info("%s", words, extra={"only_for_prefect": True})
    create_markdown_artifact(f"```json\n{json.dumps(summary, indent=1)}\n```", key=JSON_ARTIFACT)
    create_markdown_artifact(_as_markdown(summary, words), key="summary")
    return summary


def _as_markdown(summary: Summary, words: str) -> str:
    """Users' text stays text: it is escaped in the verdict, and the rest is indented as code."""
    run, parts = summary.get("best", summary), []
    if "outcome" in run:
        parts.append(re.sub(r"[!-/:-@\[-`{-~]", r"\\\g<0>", verdict_line(run)))
        parts.append(f"[Curves, samples and the model in MLflow](<{summary['mlflow_url']}>)")
    rows = (f"| {name} | {stage['status']} | {stage['seconds']:,.1f} |" for name, stage in run["stages"].items())
    table = "\n".join(["| Stage | Status | Seconds |", "| --- | --- | ---: |", *rows])
    return "\n\n".join([*parts, textwrap.indent(printable_lines(words), "    "), table])


class _Stopped(Exception):
    """Holds the real exception, which would end the event loop in which Prefect reads a state's result."""


def result_of(state: Any) -> Any:
    try:
        return state.result()
    except _Stopped as stopped:
        raise stopped.args[0] from None


def ending_calmly(call: Callable[[], Any]) -> Any:
    """For a task or a subflow, of which Prefect would report a stop as a crash. `result_of` raises it again."""
    try:
        return call()
    except (KeyboardInterrupt, TerminationSignal) as stop:
        return Cancelled(message="Its flow run was stopped.", data=_Stopped(stop))
    except Exception as error:
        return _failed(error)


def _failed(error: Exception) -> State:
    """The state to return for an error. Raised, Prefect would log a traceback and store its text, secrets and all."""
    return Failed(message=redacted(str(error)).partition("\n")[0] or type(error).__name__, data=error)


def _logging_errors(call: Callable[[], Any]) -> Any:
    try:
        return call()
    except Exception as error:
        log.error("%s", error, exc_info=not isinstance(error, KilnError), extra={"only_for_prefect": True})
        return _failed(error)


def _fit_for_watching(record: logging.LogRecord) -> bool:
    """For Prefect's own lines, which quote our errors. It stays on, since the last come after the flow has returned."""
    record.msg = escape(redact_record(record).getMessage())
    record.exc_text = record.exc_text and escape(record.exc_text)
    if record.msg.startswith("Finished in state Cancelled"):
        record.levelno = logging.INFO
    # For a task that returned a failed state, it logs a traceback of no exception at all.
    return not (record.exc_info and isinstance(record.exc_info[1], KilnError | None))


class _LogSender(APILogHandler):
    def __init__(self, run_id: UUID) -> None:
        super().__init__()
        self.run_id, self.context = run_id, copy_context()

    def emit(self, record: logging.LogRecord) -> None:
        # Threads of ours know neither the run nor its server, and a subflow's lines go to its parent too.
        in_own_task = (task := TaskRunContext.get()) and task.task_run.flow_run_id == self.run_id
        (copy_context() if in_own_task else self.context.copy()).run(super().emit, record)

    def format(self, record: logging.LogRecord) -> str:
        # `--watch` reads log lines as Rich markup, and dies of a text such as "[/b]".
        return escape(super().format(record))


@contextmanager
def _sending_logs(run_id: UUID) -> Iterator[None]:
    logger, sender = logging.getLogger("lmkiln"), _LogSender(run_id)
    logger.setLevel(logging.INFO)
    logger.addHandler(sender)
    try:
        yield
    finally:
        logger.removeHandler(sender)
