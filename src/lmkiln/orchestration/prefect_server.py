"""Prefect's server: ours or the user's, a client for it, and the events that are sent to it."""

import base64
import logging
import os
import subprocess
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import httpx
from filelock import FileLock

from lmkiln.runtime.addresses import HOST, free_port, port_of, prefect_api, prefect_is_external, services_folder
from lmkiln.runtime.daemons import SERVING, Service, answers, wait_until
from lmkiln.runtime.environment import home_folder, load_env_file
from lmkiln.runtime.processes import OWNER, as_owner

PREFECT = Service("prefect")
# The deployment under which the runs of the commands and the Python calls are shown.
FOREGROUND = "in the foreground"
# A server for one run must start no scheduled work, and nobody will open its pages.
FOR_ONE_RUN = {
    "PREFECT_SERVER_UI_ENABLED": "false",
    "PREFECT_SERVER_SERVICES_SCHEDULER_ENABLED": "false",
    "PREFECT_SERVER_SERVICES_LATE_RUNS_ENABLED": "false",
    "PREFECT_SERVER_REGISTER_BLOCKS_ON_START": "false",
    # Or it would note the blocks as registered, and the next server would believe that.
    "PREFECT_SERVER_MEMOIZE_BLOCK_AUTO_REGISTRATION": "false",
}
# Seconds between the server's rounds. Most are 5 by default, and take their time from training.
ROUNDS = {"SCHEDULER_RECENT_DEPLOYMENTS": 15} | dict.fromkeys(
    ("CLEANUP_RECONCILER", "CANCELLATION_CLEANUP", "LATE_RUNS", "FOREMAN"), 60
)

log = logging.getLogger(__name__)


def client_settings(api: str) -> dict[str, str]:
    """Prefect keeps its state in our home, so the user's own profile and database are left alone."""
    home = home_folder() / "prefect"
    home.mkdir(parents=True, exist_ok=True)
    return {"PREFECT_HOME": str(home), "PREFECT_PROFILES_PATH": str(home / "profiles.toml"), "PREFECT_API_URL": api}


def server_settings(api: str) -> dict[str, str]:
    rounds = {f"PREFECT_SERVER_SERVICES_{name}_LOOP_SECONDS": str(seconds) for name, seconds in ROUNDS.items()}
    return {
        **client_settings(api),
        **rounds,
        "PREFECT_SERVER_EVENTS_PROACTIVE_GRANULARITY": "PT1M",
        # Without these, `--watch` shows states but no log lines.
        "PREFECT_SERVER_LOGS_STREAM_OUT_ENABLED": "true",
        "PREFECT_SERVER_LOGS_STREAM_PUBLISHING_ENABLED": "true",
        # In memory, a restart would forget a run's slot and so end the run.
        "PREFECT_SERVER_CONCURRENCY_LEASE_STORAGE": "prefect.server.concurrency.lease_storage.filesystem",
        # It ends a healthy run whose slot lapsed while the server was away. We free dead runs' slots ourselves.
        "PREFECT_SERVER_SERVICES_REPOSSESSOR_ENABLED": "false",
        # It fails a run whose pause has run out. The UI promises that such a run resumes, and we see to that.
        "PREFECT_SERVER_SERVICES_PAUSE_EXPIRATIONS_ENABLED": "false",
        "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
        # Task runs are written at once, so that none is lost when the server stops.
        "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_BATCH_SIZE": "1",
    }


def start_prefect(project: Path) -> None:
    PREFECT.start(server_settings(prefect_api()), project, str(port_of(prefect_api())))


def is_healthy(api: str) -> bool:
    return answers(f"{api}/health")


def migration_lock() -> FileLock:
    """Two servers that start on one new database would both create its tables."""
    return FileLock(services_folder() / "prefect.lock")


@contextmanager
def server_for_a_run() -> Iterator[Callable[[], str]]:
    """Gives a function that waits for the address. The caller can do its slow imports before calling it."""
    # A notebook may have imported lmkiln long ago.
    load_env_file()
    if prefect_is_external() or (PREFECT.process and is_healthy(prefect_api())):
        yield prefect_api
        return
    api, log = f"http://{HOST}:{free_port()}/api", services_folder() / "prefect-for-one-run.log"
    command = [*SERVING, "prefect_for_one_run", str(port_of(api))]
    with as_owner() as owner, ExitStack() as starting, log.open("w") as output:
        environment = os.environ | server_settings(api) | FOR_ONE_RUN | {OWNER: owner}
        starting.enter_context(migration_lock())
        # In its own session, so that Ctrl-C leaves it time to record how the run ended.
        server = subprocess.Popen(command, stdout=output, stderr=output, env=environment, start_new_session=True)

        def address() -> str:
            wait_until(lambda: is_healthy(api), lambda: server.poll() is None, PREFECT.name, log)
            starting.close()
            return api

        try:
            yield address
        finally:
            server.terminate()
            server.wait()


def pause_has_run_out(state: Any) -> bool:
    return bool((end := state.state_details.pause_timeout) and end < datetime.now(UTC))


def has_server() -> bool:
    return bool(prefect_is_external() or PREFECT.process)


def prefect_client() -> httpx.Client:
    login, key = os.environ.get("PREFECT_API_AUTH_STRING"), os.environ.get("PREFECT_API_KEY")
    proof = f"Basic {base64.b64encode(login.encode()).decode()}" if login else key and f"Bearer {key}"
    headers = {"Authorization": proof} if proof else {}
    return httpx.Client(base_url=prefect_api(), headers=headers, trust_env=prefect_is_external(), timeout=30)


def model_event(name: str, outcome: str, version: int, reason: str, url: str) -> dict[str, Any]:
    return {
        "event": f"lmkiln.model.{outcome}",
        "resource": {"prefect.resource.id": f"lmkiln.model.{name}", "prefect.resource.name": name},
        "payload": {"version": version, "reason": reason, "url": url},
    }


def send_event(event: dict[str, Any]) -> None:
    """From outside a flow. With no server there is no automation to hear it."""
    if not has_server():
        return
    stamp = {"id": str(uuid.uuid4()), "occurred": datetime.now(UTC).isoformat()}
    try:
        with prefect_client() as client:
            client.post("/events", json=[event | stamp]).raise_for_status()
    except httpx.HTTPError as error:
        log.warning("Prefect did not take the event %s (%s).", event["event"], type(error).__name__)
