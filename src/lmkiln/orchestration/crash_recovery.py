"""Makes the states of runs that died true: `python -m lmkiln.orchestration.crash_recovery`."""

import gc
from contextlib import suppress
from uuid import UUID

from httpx import HTTPError
from prefect import get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.filters import FlowRunFilter, TaskRunFilter
from prefect.client.schemas.objects import FlowRun
from prefect.events import emit_event
from prefect.exceptions import ObjectNotFound
from prefect.states import Cancelled, Crashed, State

from lmkiln.orchestration.run_records import lost_records

DIED = "Its process ended without a word. If it was killed, the same command resumes it."
UNDER_WAY = TaskRunFilter.model_validate({"state": {"type": {"any_": ["PENDING", "RUNNING"]}}})


def announce_failure(run_id: UUID, reason: str) -> None:
    emit_event("lmkiln.run.failed", {"prefect.resource.id": f"prefect.flow-run.{run_id}"}, payload={"reason": reason})


def close_lost_runs() -> None:
    """While the server is away the records stay, for the next run or the next `up`."""
    with suppress(HTTPError):
        for record in lost_records():
            with suppress(ObjectNotFound), get_client(sync_client=True) as client:
                _close(client, client.read_flow_run(UUID(record.name)))
            record.unlink()


def _close(client: SyncPrefectClient, run: FlowRun, parent_cancelled: bool = False) -> None:
    cancelled = parent_cancelled or run.state_type in ("CANCELLING", "CANCELLED")
    state: State = Cancelled() if cancelled else Crashed(message=DIED)
    only = {"any_": [run.id]}
    for child in client.read_flow_runs(flow_run_filter=FlowRunFilter.model_validate({"parent_flow_run_id": only})):
        _close(client, child, cancelled)
    its_own = FlowRunFilter.model_validate({"id": only})
    for task in client.read_task_runs(flow_run_filter=its_own, task_run_filter=UNDER_WAY):
        client.set_task_run_state(task.id, state, force=True)
    if run.state and run.state.is_final():
        state = run.state
    else:
        client.set_flow_run_state(run.id, state)
    if state.is_crashed() and not run.parent_task_run_id:
        announce_failure(run.id, state.message or DIED)


if __name__ == "__main__":
    gc.disable()
    close_lost_runs()
    from lmkiln.tracking.claims import close_abandoned_runs

    close_abandoned_runs()
    gc.freeze()
