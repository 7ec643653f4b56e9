"""Watches over a flow run from inside: stops it when it is cancelled or its worker dies, and records that it lives."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import copy_context
from pathlib import Path
from typing import Any

from httpx import HTTPError
from prefect.client.schemas.objects import FlowRun
from prefect.exceptions import ObjectNotFound

from lmkiln.orchestration.crash_recovery import RunRecord, close_lost_runs
from lmkiln.runtime.daemons import MARK
from lmkiln.runtime.processes import SECONDS_TO_SAVE, wait_for_release

SECONDS_BETWEEN_QUESTIONS = 5
# Not SIGINT, which a shell's background job ignores.
CANCEL_SIGNAL = signal.SIGUSR1


@contextmanager
def supervised(client: Any, run: FlowRun) -> Iterator[None]:
    record = RunRecord(str(run.id), str(client.api_url))
    close_lost_runs()
    with ExitStack() as stack:
        if worker := os.environ.get(MARK):
            threading.Thread(target=_stop_with_worker, args=(Path(worker),), daemon=True).start()
        elif not run.deployment_id and threading.current_thread() is threading.main_thread():
            stack.enter_context(_obeying_cancel(client, run))
        yield
    # After a signal this is not reached, and the record is found lost.
    threading.Thread(target=_close_once_final, args=(record, run)).start()


def _close_once_final(record: RunRecord, run: FlowRun) -> None:
    """Prefect sets the last state only after the flow has returned, and may fail to."""
    while True:
        exiting, final = not threading.main_thread().is_alive(), bool(run.state and run.state.is_final())
        if final or exiting:
            return record.close(ended=final)
        time.sleep(0.02)


def _stop_with_worker(record: Path) -> None:
    wait_for_release(record)
    # The worker was reading this process's output.
    for stream in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(SECONDS_TO_SAVE + 2)
    os._exit(1)


@contextmanager
def _obeying_cancel(client: Any, run: FlowRun) -> Iterator[None]:
    """Prefect leaves cancelling to a run's worker, and a run in the foreground has none."""
    over, main = threading.Event(), threading.get_ident()

    def ask() -> None:
        while not over.wait(SECONDS_BETWEEN_QUESTIONS):
            # The client is closed, and says so with a RuntimeError, if the run ends meanwhile.
            with suppress(HTTPError, ObjectNotFound, RuntimeError):
                state = client.read_flow_run(run.id).state_type
                if state in ("CANCELLING", "CANCELLED") and not over.is_set():
                    over.set()
                    signal.pthread_kill(main, CANCEL_SIGNAL)

    before = signal.signal(CANCEL_SIGNAL, signal.default_int_handler)
    threading.Thread(target=copy_context().run, args=(ask,), daemon=True).start()
    try:
        yield
    finally:
        over.set()
        signal.signal(CANCEL_SIGNAL, before)
