"""The project's own Prefect server: in the background, or for the length of one run."""

import subprocess
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock

from lmkiln.env_file import load_env_file
from lmkiln.home import home_folder
from lmkiln.lifeline import owned_environment
from lmkiln.services.addresses import HOST, free_port, port_of, prefect_api, prefect_is_external, services_folder
from lmkiln.services.processes import SERVING, Service, answers, wait_until

PREFECT = Service("prefect")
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
    ("PAUSE_EXPIRATIONS", "CLEANUP_RECONCILER", "CANCELLATION_CLEANUP", "LATE_RUNS", "FOREMAN"), 60
)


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
    environment = owned_environment(**server_settings(api), **FOR_ONE_RUN)
    with ExitStack() as starting, log.open("w") as output:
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
