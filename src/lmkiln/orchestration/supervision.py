"""Watches over a flow run from inside, and stops it when it is cancelled, paused or deleted, or its worker dies.

Prefect stops a cancelled run only through a worker, heeds a pause only between tasks, and overlooks a deletion. Here
all three arrive as Ctrl-C does, so training saves a checkpoint first.
"""

import logging
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar, copy_context
from pathlib import Path
from typing import Any

from httpx import HTTPError
from prefect.client.schemas.objects import FlowRun
from prefect.exceptions import Abort, ObjectNotFound, Pause
from prefect.states import Cancelled, State, Suspended

from lmkiln.orchestration.crash_recovery import RunRecord, close_children, close_lost_runs
from lmkiln.runtime.daemons import MARK
from lmkiln.runtime.processes import SECONDS_TO_SAVE, wait_for_release
from lmkiln.runtime.scopes import scoped

log = logging.getLogger(__name__)
SECONDS_BETWEEN_QUESTIONS = 5
# Not SIGINT, which a shell's background job ignores.
STOP_SIGNAL = signal.SIGUSR1
STOPPED = "Stopped. The same command resumes it."
DELETED = "Its run was deleted in Prefect, so it has stopped. The same command resumes it."
_supervisor: ContextVar["Supervisor"] = ContextVar("supervisor")


class Supervisor:
    def __init__(self, client: Any, run: FlowRun) -> None:
        self.client, self.run = client, run
        # The run as the server last showed it, or None once it is deleted.
        self.latest: FlowRun | None = run
        self.stopping = threading.Event()

    def call(self, flow: Callable[[], Any]) -> Any:
        """Gives what the flow is to return, or raises the signal on which Prefect leaves the run's state alone."""
        record = RunRecord(str(self.run.id), str(self.client.api_url))
        close_lost_runs()
        if worker := os.environ.get(MARK):
            threading.Thread(target=_stop_with_worker, args=(Path(worker),), daemon=True).start()
        try:
            with scoped(_supervisor, self), self._watching():
                result = flow()
        except (KeyboardInterrupt, Pause):
            self._ask_briefly()
            if ending := self._deletion_or_pause():
                record.close(ended=True)
                raise ending from None
            result = Cancelled(message=STOPPED)
        # After SIGTERM this is not reached, and the record is found lost.
        threading.Thread(target=self._close_once_over, args=(record,)).start()
        return result

    def check(self) -> None:
        self._ask_briefly()
        if self._must_stop():
            self.stopping.set()
            raise KeyboardInterrupt

    def _must_stop(self) -> bool:
        if not self.latest:
            return True
        # A run that is Scheduled or Pending again was paused and resumed since the last question.
        return self.latest.state_type in ("CANCELLING", "CANCELLED", "PAUSED", "SCHEDULED", "PENDING") or (
            self.latest.run_count > self.run.run_count
        )

    def _deletion_or_pause(self) -> BaseException | None:
        if not self.latest:
            return Abort(DELETED)
        if not self._must_stop() or not (state := self.latest.state) or state.is_cancelling() or state.is_final():
            return None
        log.info("Paused. Resume in Prefect continues it from here.")
        close_children(self.client, self.run, Cancelled(message="Its flow run was paused."))
        if state.is_paused() and not state.state_details.pause_reschedule:
            # Resuming from that kind of pause would start nothing.
            self.client.set_flow_run_state(self.run.id, state := Suspended(), force=True)
        return Pause(state=state)

    def _ask(self) -> None:
        # The client is closed, and says so with a RuntimeError, if the run ends meanwhile.
        with suppress(HTTPError, RuntimeError):
            try:
                self.latest = self.client.read_flow_run(self.run.id)
            except ObjectNotFound:
                self.latest = None

    def _ask_briefly(self) -> None:
        """The work must not wait for a server that is away."""
        (asking := threading.Thread(target=copy_context().run, args=(self._ask,), daemon=True)).start()
        asking.join(SECONDS_BETWEEN_QUESTIONS)

    @contextmanager
    def _watching(self) -> Iterator[None]:
        """Signals reach only the main thread. A run in another stops before its next task."""
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        before = signal.signal(STOP_SIGNAL, signal.default_int_handler)
        threading.Thread(target=copy_context().run, args=(self._watch, threading.get_ident()), daemon=True).start()
        try:
            yield
        finally:
            self.stopping.set()
            signal.signal(STOP_SIGNAL, before)

    def _watch(self, main: int) -> None:
        while not self.stopping.wait(SECONDS_BETWEEN_QUESTIONS):
            self._ask()
            # A worker sends SIGTERM, and a second signal would cut the saving short.
            if self.run.work_queue_id and self.latest and self.latest.state_type == "CANCELLING":
                continue
            if self._must_stop() and not self.stopping.is_set():
                self.stopping.set()
                signal.pthread_kill(main, STOP_SIGNAL)

    def _close_once_over(self, record: RunRecord) -> None:
        """Prefect sets the last state only after the flow has returned, and may fail to."""
        while True:
            exiting, over = not threading.main_thread().is_alive(), _is_over(self.run.state)
            if over or exiting:
                return record.close(ended=over)
            time.sleep(0.02)


def stop_if_asked() -> None:
    """Before each task, so that a run that was just cancelled or deleted promotes and publishes nothing."""
    if supervisor := _supervisor.get(None):
        supervisor.check()


def _is_over(state: State | None) -> bool:
    return bool(state and (state.is_final() or state.is_paused()))


def _stop_with_worker(record: Path) -> None:
    wait_for_release(record)
    # The worker was reading this process's output.
    for stream in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(SECONDS_TO_SAVE + 2)
    os._exit(1)
