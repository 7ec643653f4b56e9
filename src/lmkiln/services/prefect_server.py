"""The project's own Prefect server: in the background, or for the length of one run."""

import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from filelock import FileLock

from lmkiln.home import home_folder
from lmkiln.lifeline import owned_environment
from lmkiln.services.addresses import HOST, free_port, port_of, prefect_api, prefect_is_external, services_folder
from lmkiln.services.processes import Service, answers, wait_until

PREFECT = Service("prefect")
# A server for one run must start no scheduled work, and nobody will open its pages.
FOR_ONE_RUN = {
    "PREFECT_SERVER_UI_ENABLED": "false",
    "PREFECT_SERVER_SERVICES_SCHEDULER_ENABLED": "false",
    "PREFECT_SERVER_SERVICES_LATE_RUNS_ENABLED": "false",
}


def client_settings(api: str) -> dict[str, str]:
    """Prefect keeps its state in our home, so the user's own profile and database are left alone."""
    home = home_folder() / "prefect"
    home.mkdir(parents=True, exist_ok=True)
    return {"PREFECT_HOME": str(home), "PREFECT_PROFILES_PATH": str(home / "profiles.toml"), "PREFECT_API_URL": api}


def server_settings(api: str) -> dict[str, str]:
    return client_settings(api) | {
        # By default any web page could start runs.
        "PREFECT_SERVER_API_CORS_ALLOWED_ORIGINS": f"http://{HOST}:{port_of(api)},http://localhost:{port_of(api)}",
        # Without these, `--watch` shows states but no log lines.
        "PREFECT_SERVER_LOGS_STREAM_OUT_ENABLED": "true",
        "PREFECT_SERVER_LOGS_STREAM_PUBLISHING_ENABLED": "true",
        "PREFECT_SERVER_CONCURRENCY_LEASE_STORAGE": "prefect.server.concurrency.lease_storage.filesystem",
        "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
        # Task runs are written at once, so that none is lost when the server stops.
        "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_BATCH_SIZE": "1",
    }


def server_arguments(api: str) -> list[str]:
    return ["--no-prompt", "server", "start", "--host", HOST, "--port", str(port_of(api))]


def is_healthy(api: str) -> bool:
    return answers(f"{api}/health")


def migration_lock() -> FileLock:
    """Two servers that start on one new database would both create its tables."""
    return FileLock(services_folder() / "prefect.lock")


@contextmanager
def server_for_a_run() -> Iterator[Callable[[], str]]:
    """Gives a function that waits for the address. The caller can do its slow imports before calling it."""
    if prefect_is_external() or (PREFECT.process and is_healthy(prefect_api())):
        yield prefect_api
        return
    api, log = f"http://{HOST}:{free_port()}/api", services_folder() / "prefect-for-one-run.log"
    command = [sys.executable, "-P", "-m", "lmkiln.services.owned_prefect", *server_arguments(api)]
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
