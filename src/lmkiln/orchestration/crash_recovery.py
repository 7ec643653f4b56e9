"""Closes the flow runs of this home whose process died, in Prefect and in MLflow.

Each run holds a record, and a small process waits beside it for that record's release. If the record is still there
then, the run never reached its last state. If that process died too, the next run or `lmkiln up` steps in.
"""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any
from uuid import UUID

from lmkiln.runtime.addresses import services_folder
from lmkiln.runtime.processes import held, hold, wait_for_release

DIED = "Its process ended without a word. If it was killed, the same command resumes it."


class RunRecord:
    def __init__(self, run_id: str, api: str) -> None:
        self.path = _folder() / run_id
        # A run that was resumed at once may still be saving in its earlier process.
        wait_for_release(self.path)
        # It gets its name only once it is held.
        (unnamed := self.path.with_suffix(".new")).touch()
        self.file = hold(unnamed)
        unnamed.rename(self.path)
        self.recovery = _start_recovery(self.path, api)

    def close(self, ended: bool) -> None:
        if ended:
            self.path.unlink(missing_ok=True)
            self.recovery.kill()
        self.file.close()
        self.recovery.wait()


def has_record(run_id: str) -> bool:
    return (_folder() / run_id).exists()


def recover_in_subprocess(api: str) -> None:
    """For a command that has neither imported Prefect nor pointed it at the server."""
    for record in list(_lost_records())[:1]:
        _start_recovery(record, api).wait()


def close_lost_runs() -> None:
    """While the server is away the records stay."""
    from httpx import HTTPError
    from prefect import get_client
    from prefect.exceptions import ObjectNotFound

    with suppress(HTTPError):
        for record in _lost_records():
            with suppress(ObjectNotFound), get_client(sync_client=True) as client:
                _close(client, client.read_flow_run(UUID(record.name)))
            record.unlink()


def announce_failure(run_id: UUID, reason: str) -> None:
    from prefect.events import emit_event

    emit_event("lmkiln.run.failed", {"prefect.resource.id": f"prefect.flow-run.{run_id}"}, payload={"reason": reason})


def close_children(client: Any, run: Any, state: Any) -> None:
    """Its tasks and subflows that are still under way."""
    from prefect.client.schemas.filters import FlowRunFilter, TaskRunFilter

    only, under_way = {"any_": [run.id]}, {"state": {"type": {"any_": ["PENDING", "RUNNING", "CANCELLING"]}}}
    children = FlowRunFilter.model_validate({"parent_flow_run_id": only} | under_way)
    for child in client.read_flow_runs(flow_run_filter=children):
        close_children(client, child, state)
        client.set_flow_run_state(child.id, state, force=True)
    its_own, tasks = FlowRunFilter.model_validate({"id": only}), TaskRunFilter.model_validate(under_way)
    for task in client.read_task_runs(flow_run_filter=its_own, task_run_filter=tasks):
        client.set_task_run_state(task.id, state, force=True)


def _close(client: Any, run: Any) -> None:
    from prefect.states import Cancelled, Crashed

    state: Any = Cancelled() if run.state_type in ("CANCELLING", "CANCELLED") else Crashed(message=DIED)
    close_children(client, run, state)
    if run.state and run.state.is_final():
        state = run.state
    else:
        client.set_flow_run_state(run.id, state)
    if state.is_crashed():
        announce_failure(run.id, state.message or DIED)


def _lost_records() -> Iterator[Path]:
    """Each is named by its run's id, and held while the caller deals with it."""
    for path in [path for path in _folder().iterdir() if not path.suffix]:
        with suppress(FileNotFoundError, BlockingIOError), held(path, wait=False):
            if path.exists():
                yield path


def _start_recovery(record: Path, api: str) -> subprocess.Popen[bytes]:
    with (services_folder() / "crash-recovery.log").open("a") as log:
        return subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, str(record)],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            env=os.environ | {"PREFECT_API_URL": api},
            start_new_session=True,
        )


def _folder() -> Path:
    folder = services_folder() / "runs"
    folder.mkdir(exist_ok=True)
    return folder


if __name__ == "__main__":
    wait_for_release(Path(sys.argv[1]))
    from lmkiln.tracking.claims import close_abandoned_runs

    close_lost_runs()
    close_abandoned_runs()
